"""Reads a row of logits in chunks whose sizes depend on the vocabulary alone."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32, Int32

from fnllm_kernels import lanes

CHUNK = 8192
REMAINDERS = (2048, 512, 64)  # What is left is read as a multiple of each of these in turn.

State = TypeVar("State")
Scalar = Float32[Array, ""]
Chunk = Float32[Array, " chunk"]


def sweep(row: Any, fold: Callable[[State, Chunk], State], state: State) -> State:
    """Folds a row in global memory into `state`, from its first chunk to its last."""

    def read(start: Int32[Array, ""] | int, size: int) -> Chunk:
        return lanes.load(row.at[pl.ds(start, size)], lanes.row_layout(size))

    [vocab] = row.shape
    if whole := vocab // CHUNK:
        state = lax.fori_loop(0, whole, lambda i, state: fold(state, read(i * CHUNK, CHUNK)), state)
    for start, stop in itertools.pairwise(vocab - vocab % size for size in (CHUNK, *REMAINDERS)):
        if stop > start:
            state = fold(state, read(start, stop - start))
    return state
