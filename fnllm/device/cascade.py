"""When a step uses cascade attention, which reads a shared prefix once and changes no bit.

Finding the groups takes a GPU many small launches, so only a separate set of programs does that.
"""

from fnllm.device.state import DeviceConfig
from fnllm.scheduler.decisions import Decisions
from fnllm_kernels import Backend

FEWEST_RUNS = 64  # After padding. Smaller steps are not worth further programs.
LEAST_SAVED_BYTES = 2**31  # What a Hopper GPU reads in half a millisecond.


def supports_cascade(config: DeviceConfig, runs: int) -> bool:
    """Only the Pallas kernels share reads, in layers with neither a window nor a latent."""
    layout, is_pallas = config.layout, config.backend in (Backend.PALLAS, Backend.INTERPRET)
    return is_pallas and runs >= FEWEST_RUNS and None in layout.windows and layout.parts == 2


def use_cascade(config: DeviceConfig, runs: int, decisions: Decisions) -> bool:
    """Whether the step's rows read many more pages than are in use. Call this outside `jit`."""
    if not supports_cascade(config, runs):
        return False
    layout, pool = config.layout, config.layout.windows.index(None)
    read = (decisions.position[decisions.tokens > 0] // layout.page_size).sum()
    saved_sheets = int(read - decisions.usage.held[pool]) * layout.depths[pool]
    return saved_sheets * layout.sheet_bytes(config.dtype) >= LEAST_SAVED_BYTES
