"""What the host must hear from the device to make a step's masks."""

from typing import NamedTuple

from jaxtyping import Array, Int32

from fnllm.arrays import arange
from fnllm.device.forward import live_rows
from fnllm.device.state import DeviceConfig, DeviceState
from fnllm.scheduler.plan import Batch


class MaskInputs(NamedTuple):
    samples: Int32[Array, " runs"]  # 1 and its drafts; 0 in mid-prompt, or if it has finished.
    generated: Int32[Array, " runs"]  # Tokens so far, committed or not.
    latest: Int32[Array, "runs 1+drafts"]  # The last known tokens: as many as a step can add.
    drafts: Int32[Array, "runs drafts"]


def mask_inputs(config: DeviceConfig, device: DeviceState, batch: Batch) -> MaskInputs:
    """Between `propose` and `forward`."""
    sequences, (row, live) = device.sequences, live_rows(device, batch, len(batch.row))
    length = sequences.length[row]
    emits = live & (sequences.computed[row] + batch.size - batch.drafts == length)
    behind, ahead = arange(1 + config.drafts) - (1 + config.drafts), arange(config.drafts)
    return MaskInputs(
        samples=emits * (1 + sequences.drafts[row]),
        generated=length - sequences.prompt_length[row],
        latest=sequences.tokens[row[:, None], length[:, None] + behind],
        drafts=sequences.tokens[row[:, None], length[:, None] + ahead],
    )
