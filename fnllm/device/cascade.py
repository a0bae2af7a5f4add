"""When a step uses cascade attention, which reads a shared prefix once and changes no bit.

Finding the groups takes a GPU many small launches, so only a separate set of programs does that.
"""

from jax.typing import DTypeLike
from jaxtyping import Bool

from fnllm.arrays import HostOrDevice, ceil_div
from fnllm.cache.layout import Layout
from fnllm.device.state import DeviceConfig
from fnllm.scheduler.decisions import Decisions
from fnllm_kernels import Backend

FEWEST_RUNS = 64  # After padding. Smaller steps are not worth further programs.
LEAST_SAVED_BYTES = 2**31  # What a Hopper GPU reads in half a millisecond.


def has_shared_layers(layout: Layout, backend: Backend) -> bool:
    """Only the Pallas kernels share reads, in layers with neither a window nor a latent."""
    return backend.is_pallas and None in layout.windows and layout.parts == 2


def supports_cascade(config: DeviceConfig, runs: int) -> bool:
    return runs >= FEWEST_RUNS and has_shared_layers(config.layout, config.backend)


def least_saved_pages(layout: Layout, dtype: DTypeLike) -> int:
    page_bytes = layout.depths[layout.windows.index(None)] * layout.sheet_bytes(dtype)
    return ceil_div(LEAST_SAVED_BYTES, page_bytes)


def saves_enough(config: DeviceConfig, decisions: Decisions) -> Bool[HostOrDevice, ""]:
    """Whether the step's rows read many more pages than are in use."""
    layout = config.layout
    read = ((decisions.tokens > 0) * (decisions.position // layout.page_size)).sum()
    held = decisions.usage.held[layout.windows.index(None)]
    return read - held >= least_saved_pages(layout, config.dtype)


def use_cascade(config: DeviceConfig, runs: int, decisions: Decisions) -> bool:
    """For the Engine, whose decisions are on the host."""
    return supports_cascade(config, runs) and bool(saves_enough(config, decisions))
