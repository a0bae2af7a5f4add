"""Small tools for the bodies of both attention kernels."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

Ref = Any


def share_out(table: Ref, copies: int, visit: Callable[..., None]) -> None:
    """Calls `visit(copy, *fields)` for `copies` of each real column, in turns over "worker"."""
    worker, workers = lax.axis_index("worker"), lax.axis_size("worker")
    fields = table.shape[0] - 1

    @pl.loop(0, lax.div(table[fields, 0] * copies - worker + workers - 1, workers))
    def _(turn: Array) -> None:
        task = turn * workers + worker
        column = lax.div(task, copies)
        visit(lax.rem(task, copies), *(table[field, column] for field in range(fields)))


def load(ref: Ref, layout: Any) -> Array:
    """Reads untiled memory into registers of any layout."""
    whole = [...] if jax.__version_info__ < (0, 11) else []
    return plgpu.load(ref, *whole, layout=layout, optimized=False)


def store(ref: Ref, value: Array) -> None:
    """Writes registers of any layout to untiled memory."""
    if jax.__version_info__ < (0, 12):
        ref[...] = value
    else:
        plgpu.store(ref, value, optimized=False)
