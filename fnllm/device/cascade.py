"""When a step uses cascade attention, which reads a shared prefix once and changes no bit.

Finding the groups takes a GPU many small launches, so only a separate set of programs does that.
"""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Bool

from fnllm.arrays import HostOrDevice, arange, ceil_div, mask_index
from fnllm.cache.layout import Layout
from fnllm.device.state import DeviceConfig, DeviceState
from fnllm.scheduler.decisions import Decisions
from fnllm_kernels import Backend, Ragged
from fnllm_kernels.paging import Tables

FEWEST_RUNS = 64  # After padding. Smaller steps are not worth further programs.
LEAST_SAVED_BYTES = 2**31  # What a Hopper GPU reads in half a millisecond.


def has_shared_layers(layout: Layout, backend: Backend) -> bool:
    """Only the Pallas kernels share reads, in layers with neither a window nor a latent."""
    has_layers = None in layout.windows and layout.depths[_full_attention_pool(layout)] > 0
    return backend.is_pallas and has_layers and layout.parts == 2


def supports_cascade(config: DeviceConfig, runs: int) -> bool:
    return runs >= FEWEST_RUNS and has_shared_layers(config.layout, config.backend)


def least_saved_pages(layout: Layout, dtype: DTypeLike) -> int:
    page_bytes = layout.depths[_full_attention_pool(layout)] * layout.sheet_bytes(dtype)
    return ceil_div(LEAST_SAVED_BYTES, page_bytes)


def saves_enough(config: DeviceConfig, decisions: Decisions) -> Bool[HostOrDevice, ""]:
    """Whether the step's rows read many more pages than are in use."""
    layout = config.layout
    read = ((decisions.tokens > 0) * (decisions.position // layout.page_size)).sum()
    held = decisions.usage.held[_full_attention_pool(layout)]
    return read - held >= least_saved_pages(layout, config.dtype)


def use_cascade(config: DeviceConfig, runs: int, decisions: Decisions) -> bool:
    """For the Engine, whose decisions are on the host."""
    return supports_cascade(config, runs) and bool(saves_enough(config, decisions))


def page_ids(layout: Layout, device: DeviceState, runs: Ragged) -> Tables:
    """The page table of full attention, with one id for all the copies of a prompt's last page.

    Each sample computes its prompt's last token, so it has its own copy of that page. Copies that
    follow the same page and were filled with the same tokens hold the same bits.
    """
    table, size = device.tables[_full_attention_pool(layout)], layout.page_size
    place = (device.sequences.prompt_length[runs.row] - 1) // size
    # Sharing the previous page proves that two runs have the same adapter and earlier tokens.
    is_full = (runs.size > 0) & (place > 0) & (runs.first >= (place + 1) * size)
    tokens = device.sequences.tokens[runs.row[:, None], place[:, None] * size + arange(size)]
    contents = jnp.column_stack([place, table[runs.row, place - 1], tokens])
    first_copy = jnp.argmax(jnp.all(contents[:, None] == contents, axis=-1) & is_full, axis=1)
    pages = table[runs.row, place]
    return table.at[mask_index(is_full, runs.row), place].set(pages[first_copy], mode="drop")


def _full_attention_pool(layout: Layout) -> int:
    return layout.windows.index(None)
