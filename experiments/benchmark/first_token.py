"""Starts an Engine with default options and random weights, on the config in a given folder.

As soon as it has a token, it prints the seconds that making the weights took.
"""

import sys
import time
from typing import Any
from unittest import mock

import jax

import fnllm
from fnllm.__main__ import hide_torch
from fnllm.core import model_source
from fnllm.models.weights import dummy_weights

PROMPT = list(range(32))


def main(folder: str) -> None:
    hide_torch()
    make, seconds = dummy_weights, []

    def timed(*args: Any, **keywords: Any) -> Any:
        began = time.perf_counter()
        weights = jax.block_until_ready(make(*args, **keywords))
        seconds.append(time.perf_counter() - began)
        return weights

    with mock.patch.object(model_source, "dummy_weights", timed):
        engine = fnllm.Engine(folder, load_format="dummy", skip_tokenizer_init=True)
    engine.generate([PROMPT], fnllm.SamplingParams(max_tokens=1), progress=False)
    print(*seconds, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
