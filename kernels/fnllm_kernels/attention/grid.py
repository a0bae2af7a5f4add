"""Small tools for the bodies of both attention kernels."""

from collections.abc import Callable

from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref


def workers(wanted: int, backend: Backend) -> dict[str, int]:
    """A grid for `share_out`. Any size gives one result, and the interpreter pays for idle ones."""
    return {"worker": min(wanted, 3) if backend is Backend.INTERPRET else wanted}


def share_out(table: Ref, copies: int, visit: Callable[..., None]) -> None:
    """The workers take turns to call `visit(copy, *fields)`, `copies` times for each real row."""
    worker, stride = lax.axis_index("worker"), lax.axis_size("worker")
    fields = table.shape[1] - 1
    # Every row has the count. Reading it from this one brings the first fields into the cache.
    tasks = table[lax.div(worker, copies), fields] * copies

    def take(turn: Array | int) -> None:
        task = turn * stride + worker
        row = lax.div(task, copies)
        visit(lax.rem(task, copies), *(table[row, field] for field in range(fields)))

    if stride >= table.shape[0] * copies:  # Values hoisted out of a loop would hold registers.
        pl.when(worker < tasks)(lambda: take(0))
    else:
        pl.loop(0, pl.cdiv(tasks - worker, stride))(take)
