"""One block per row, which sweeps over the vocabulary in chunks of a fixed size."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32, Int32

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.backend import Backend

CHUNK = 8192
DIGIT_BITS = 3  # Each sweep of a search settles this many bits of the threshold.
LOWEST = float(jnp.finfo(jnp.float32).min)
INFINITY_BITS = 0x7F800000

State = TypeVar("State")
Scalar = Float32[Array, ""]
Chunk = Float32[Array, " chunk"]


@functools.partial(jax.jit, static_argnames="backend")
def log_sum_exp(
    logits: Float32[Array, "rows vocab"], *, backend: Backend
) -> Float32[Array, " rows"]:
    def fold(state: tuple[Scalar, Scalar], x: Chunk) -> tuple[Scalar, Scalar]:
        peak, mass = state
        new_peak = jnp.maximum(peak, x.max())
        return new_peak, mass * jnp.exp(peak - new_peak) + jnp.exp(x - new_peak).sum()

    def one(row: Any) -> Scalar:
        # A finite first peak keeps a chunk of -inf from making NaN.
        peak, mass = _sweep(row, fold, (jnp.float32(LOWEST), jnp.float32(0)))
        return peak + jnp.log(mass)

    return _map_rows(one, logits, name="log_sum_exp", backend=backend)


@functools.partial(jax.jit, static_argnames="backend")
def cutoff(
    logits: Float32[Array, "rows vocab"],
    top_k: Int32[Array, " rows"],
    top_p: Float32[Array, " rows"],
    *,
    backend: Backend,
) -> Float32[Array, " rows"]:
    mosaic.require_dtype(jnp.int32, top_k=top_k)
    mosaic.require_dtype(jnp.float32, top_p=top_p)

    def one(row: Any, k: Int32[Array, ""], p: Scalar) -> Scalar:
        def by_count() -> Scalar:
            return _search(row, lambda _: 1.0, k.astype(jnp.float32))

        def by_mass() -> Scalar:
            [total] = _weights_above(row, jnp.exp, [floor])
            return _search(row, jnp.exp, p * total)

        floor = lax.cond(k > 0, by_count, lambda: jnp.float32(-jnp.inf))
        return lax.cond(p < 1, by_mass, lambda: floor)

    return _map_rows(one, logits, top_k, top_p, name="cutoff", backend=backend)


def _search(row: Any, weigh: Callable[[Chunk], Any], goal: Scalar) -> Scalar:
    """The highest threshold that keeps `goal` of the weight, or -inf if none does.

    Non-negative floats are ordered as their bit patterns are, so the threshold's magnitude can be
    found a digit at a time, from the top.
    """
    sweeps = pl.cdiv(31, DIGIT_BITS)

    def threshold(bits: Int32[Array, ""]) -> Scalar:
        return -lax.bitcast_convert_type(jnp.minimum(bits, INFINITY_BITS), jnp.float32)

    def settle_digit(sweep: Int32[Array, ""], bits: Int32[Array, ""]) -> Int32[Array, ""]:
        # The last digit overlaps the one before it, which does no harm.
        place = 1 << jnp.maximum(31 - DIGIT_BITS * (sweep + 1), 0)
        trials = [threshold(bits + digit * place - 1) for digit in range(1, 2**DIGIT_BITS)]
        weights = _weights_above(row, weigh, trials)
        bits += sum(jnp.where(weight < goal, place, 0) for weight in weights)
        return jnp.minimum(bits, INFINITY_BITS)

    return threshold(lax.fori_loop(0, sweeps, settle_digit, jnp.int32(0)))


def _weights_above(
    row: Any, weigh: Callable[[Chunk], Any], thresholds: list[Scalar]
) -> list[Scalar]:
    """The weight at or above each threshold. One order of summation keeps them monotonic."""

    def fold(sums: list[Scalar], x: Chunk) -> list[Scalar]:
        weight = weigh(x)
        kept = [((x >= threshold).astype(x.dtype) * weight).sum() for threshold in thresholds]
        return [before + more for before, more in zip(sums, kept, strict=True)]

    return _sweep(row, fold, [jnp.float32(0)] * len(thresholds))


def _sweep(row: Any, fold: Callable[[State, Chunk], State], state: State) -> State:
    """Folds in whole chunks, then as much of the rest as lanes share evenly, then what is left."""

    def read(start: Int32[Array, ""] | int, size: int) -> Chunk:
        return lanes.load(row.at[pl.ds(start, size)], lanes.row_layout(size))

    [vocab] = row.shape
    if vocab >= CHUNK:
        state = lax.fori_loop(
            0, vocab // CHUNK, lambda i, s: fold(s, read(i * CHUNK, CHUNK)), state
        )
    whole, even = vocab - vocab % CHUNK, vocab - vocab % (4 * mosaic.LANES)
    for start, stop in (whole, even), (even, vocab):
        if stop > start:
            state = fold(state, read(start, stop - start))
    return state


def _map_rows(
    fn: Callable[..., Scalar], logits: Array, *settings: Array, name: str, backend: Backend
) -> Float32[Array, " rows"]:
    """Calls `fn` with a reference to each row of logits, and that row's settings."""
    mosaic.require_dtype(jnp.float32, logits=logits)
    rows, vocab = logits.shape
    if vocab % 64:
        raise ValueError(f"The Pallas {name} needs a multiple of 64 logits a row, not {vocab}.")
    if any(setting.shape != (rows,) for setting in settings):
        raise ValueError(f"The Pallas {name} needs one of each setting for each of {rows} rows.")

    def body(logits: Any, settings: Any, out: Any) -> None:
        row = lax.axis_index("row")
        mosaic.await_inputs(backend)
        out[row] = fn(logits.at[row], *(setting[row] for setting in settings))

    out_type = jax.ShapeDtypeStruct((rows,), jnp.float32)
    return mosaic.launch(
        body, name=name, backend=backend, out_type=out_type, grid={"row": rows}, approx_math=True
    )(logits, settings)
