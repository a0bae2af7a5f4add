"""Finds a row's top-k and top-p threshold without sorting.

A search takes eleven sweeps. So it first runs on a shortlist of large logits, held in registers,
and reads the whole row only if a logit left off the list could change the answer.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from fnllm_kernels import lanes
from fnllm_kernels.softmax.sweep import Chunk, Scalar, sweep

SLOTS = 2048
RANKS = 3
DIGIT_BITS = 3  # Each sweep of a search settles this many bits of the threshold.
INFINITY_BITS = 0x7F800000

Sweep = Callable[[Callable[[Any, Chunk], Any], Any], Any]  # Takes a fold and its first state.
Weigh = Callable[[Chunk], Any]


def truncate(row: Any, top_k: Int32[Array, ""], top_p: Scalar) -> Scalar:
    chunks, best_omitted = _shortlist(row)
    whole_row = functools.partial(sweep, row)

    def shortlist(fold: Callable[[Any, Chunk], Any], state: Any) -> Any:
        return functools.reduce(fold, chunks, state)

    def search(weigh: Weigh, goal: Scalar) -> Scalar:
        found = _search(shortlist, weigh, goal)
        return lax.cond(
            found <= best_omitted, lambda: _search(whole_row, weigh, goal), lambda: found
        )

    def mass_from(floor: Scalar) -> Scalar:
        return lax.cond(
            floor <= best_omitted,
            lambda: _weights_from(whole_row, jnp.exp, [floor])[0],
            lambda: _weights_from(shortlist, jnp.exp, [floor])[0],
        )

    count = top_k.astype(jnp.float32)
    floor = lax.cond(top_k > 0, lambda: search(lambda _: 1.0, count), lambda: jnp.float32(-jnp.inf))
    return lax.cond(top_p < 1, lambda: search(jnp.exp, top_p * mass_from(floor)), lambda: floor)


def _shortlist(row: Any) -> tuple[list[Chunk], Scalar]:
    """The `RANKS` largest logits of each id modulo `SLOTS`, and the largest logit left out."""

    def insert(state: tuple[list[Chunk], list[Chunk]], chunk: Chunk) -> Any:
        ranks, remainders = state
        if len(chunk) < SLOTS:
            return ranks, [*remainders, chunk]
        for start in range(0, len(chunk), SLOTS):
            x, better = chunk[start : start + SLOTS], []
            for rank in ranks:
                better.append(jnp.maximum(rank, x))
                x = jnp.minimum(rank, x)
            ranks = better
        return ranks, remainders

    empty = plgpu.layout_cast(jnp.full(SLOTS, -jnp.inf, jnp.float32), lanes.row_layout(SLOTS))
    remainders: list[Chunk] = []
    (*ranks, omitted), remainders = sweep(row, insert, ([empty] * (RANKS + 1), remainders))
    return ranks + remainders, omitted.max()


def _search(logits: Sweep, weigh: Weigh, goal: Scalar) -> Scalar:
    """The highest threshold that keeps `goal` of the weight, or -inf if none does.

    Non-negative floats are ordered as their bit patterns are, so the threshold's magnitude can be
    found a digit at a time, from the top.
    """

    def threshold(bits: Int32[Array, ""]) -> Scalar:
        return -lax.bitcast_convert_type(jnp.minimum(bits, INFINITY_BITS), jnp.float32)

    def settle_digit(i: Int32[Array, ""], bits: Int32[Array, ""]) -> Int32[Array, ""]:
        # The last digit overlaps the one before it, which does no harm.
        place = 1 << jnp.maximum(31 - DIGIT_BITS * (i + 1), 0)
        trials = [threshold(bits + digit * place - 1) for digit in range(1, 2**DIGIT_BITS)]
        weights = _weights_from(logits, weigh, trials)
        bits += sum(jnp.where(weight < goal, place, 0) for weight in weights)
        return jnp.minimum(bits, INFINITY_BITS)

    return threshold(lax.fori_loop(0, pl.cdiv(31, DIGIT_BITS), settle_digit, jnp.int32(0)))


def _weights_from(logits: Sweep, weigh: Weigh, thresholds: list[Scalar]) -> list[Scalar]:
    """The weight at or above each threshold. One order of summation keeps them monotonic."""

    def fold(sums: list[Scalar], x: Chunk) -> list[Scalar]:
        weight = weigh(x)
        kept = [((x >= threshold).astype(x.dtype) * weight).sum() for threshold in thresholds]
        return [before + more for before, more in zip(sums, kept, strict=True)]

    return logits(fold, [jnp.float32(0)] * len(thresholds))
