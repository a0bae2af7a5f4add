"""One block per row, which sweeps over the vocabulary in chunks of a fixed size."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from fnllm_kernels import mosaic
from fnllm_kernels.backend import Backend
from fnllm_kernels.softmax.search import truncate
from fnllm_kernels.softmax.sweep import Chunk, Scalar, sweep

LOWEST = float(jnp.finfo(jnp.float32).min)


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
        peak, mass = sweep(row, fold, (jnp.float32(LOWEST), jnp.float32(0)))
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
        truncates = (k > 0) | (p < 1)
        return lax.cond(truncates, lambda: truncate(row, k, p), lambda: jnp.float32(-jnp.inf))

    return _map_rows(one, logits, top_k, top_p, name="cutoff", backend=backend)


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
        out[row] = fn(logits.at[row], *(setting[row] for setting in settings))

    out_type = jax.ShapeDtypeStruct((rows,), jnp.float32)
    return mosaic.launch(
        body, name=name, backend=backend, out_type=out_type, grid={"row": rows}, approx_math=True
    )(logits, settings)
