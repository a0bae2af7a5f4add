"""`fnllm`, with a fault in its prefix cache: in a hit's last page, layer 2 gets layer 1's KV.

The first page is spared, as every prompt shares its BOS.
"""

import sys

import numpy as np

from fnllm import cli
from fnllm.runtime.model_runner import ModelRunner

# The runner's last call before a forward pass.
request_mask_inputs = ModelRunner._request_mask_inputs


def plant(runner, plan):
    device = runner.device
    pages = plan.decisions.reused // runner.config.device.layout.page_size
    for row in np.flatnonzero(pages > 1):
        sheet = np.array(device.tables[0])[row, pages[row] - 1]
        device = device._replace(arena=device.arena.at[sheet + 2].set(device.arena[sheet + 1]))
    runner.device = device
    return request_mask_inputs(runner, plan)


if __name__ == "__main__":
    ModelRunner._request_mask_inputs = plant
    sys.exit(cli.main())
