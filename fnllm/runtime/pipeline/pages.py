"""Between the whole model's pages, which the scheduler and other workers know, and a stage's."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnllm.arrays import OUT_OF_RANGE
from fnllm.cache.layout import LayoutSlice
from fnllm.device.page_copies import Page
from fnllm.runtime.flat_buffer import FlatBuffer
from fnllm.runtime.scheduler_runner import SchedulerOutput
from fnllm.scheduler.plan import Copies


def in_own_sheets(layout: LayoutSlice, scheduled: SchedulerOutput) -> SchedulerOutput:
    """The plan for a stage's arena, without the copies in pools where it has no layer."""

    def renumber(by_pool: np.ndarray) -> None:
        for pool, sheets in enumerate(by_pool):
            sheets[:] = layout.own_sheets(pool, sheets)

    def renumber_copies(copies: Copies, *in_arena: np.ndarray) -> None:
        for sheets in in_arena:
            renumber(sheets)
        for column in copies:
            np.asarray(column)[np.equal(layout.depths, 0)] = OUT_OF_RANGE

    batch, copies = _writable(scheduled.batch), _writable(scheduled.copies)
    stores, snapshots, loads, compaction = copies.unpack()
    renumber(batch.unpack().page_sheets)
    renumber_copies(stores, stores.source)
    renumber_copies(loads, loads.destination)
    renumber_copies(snapshots, *snapshots)
    renumber_copies(compaction, *compaction)
    if scheduled.starting:
        scheduled = scheduled._replace(new_rows=_writable(scheduled.new_rows))
        new_rows = scheduled.new_rows.unpack()
        renumber(new_rows.sheets)
        renumber_copies(new_rows.copies, *new_rows.copies)
    return scheduled._replace(batch=batch, copies=copies)


@functools.partial(jax.jit, static_argnums=(0, 1))
def join(depth: int, starts: tuple[int, ...], parts: Sequence[Page]) -> Page:
    """A whole page. Its padding, which no stage holds, is zeros."""
    page = jnp.zeros((depth, *parts[0].shape[1:]), parts[0].dtype)
    for start, part in zip(starts, parts, strict=True):
        page = lax.dynamic_update_slice_in_dim(page, part, start, axis=0)
    return page


@functools.partial(jax.jit, static_argnums=(0, 1))
def part(start: int, depth: int, page: Page) -> Page:
    return page[start : start + depth]


def _writable(buffer: FlatBuffer) -> FlatBuffer:
    """A copy on the host, whose `unpack` gives views."""
    return dataclasses.replace(buffer, words=np.array(buffer.words))
