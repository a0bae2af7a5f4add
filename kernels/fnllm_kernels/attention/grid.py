"""How the attention kernels read a work table, and share out its rows among thread blocks."""

from collections.abc import Callable

from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref


def workers(wanted: int, backend: Backend) -> dict[str, int]:
    """A grid for `share_out`. Any size gives one result, and the interpreter pays for idle ones."""
    return {"worker": min(wanted, 3) if backend is Backend.INTERPRET else wanted}


def row_count(table: Ref, row: Array | int = 0) -> Array:
    """How many of a work table's rows are real. Every row ends with that number."""
    return table[row, table.shape[1] - 1]


def read_row(table: Ref, row: Array) -> list[Array]:
    return [table[row, field] for field in range(table.shape[1] - 1)]


def share_out(table: Ref, copies: int, visit: Callable[..., None]) -> None:
    """The workers take turns to call `visit(copy, *fields)`, `copies` times for each real row."""
    worker, stride = lax.axis_index("worker"), lax.axis_size("worker")
    # Reading the count from this row brings the worker's first fields into the cache.
    tasks = row_count(table, lax.div(worker, copies)) * copies

    def take(turn: Array | int) -> None:
        task = turn * stride + worker
        visit(lax.rem(task, copies), *read_row(table, lax.div(task, copies)))

    if stride >= table.shape[0] * copies:  # Values hoisted out of a loop would hold registers.
        pl.when(worker < tasks)(lambda: take(0))
    else:
        pl.loop(0, pl.cdiv(tasks - worker, stride))(take)
