"""Fixed-order arithmetic in plain JAX."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from fnllm_kernels.dispatch import Backend

Out = TypeVar("Out")


def fixed_order_loop(
    start: Int32[Array, ""] | int, stop: Int32[Array, ""], body: Callable[..., Out], carry: Out
) -> Out:
    """`lax.fori_loop`, for a body whose bits must not depend on the program around it.

    On a CPU, XLA compiles a loop that touches few bytes as one function, and then its rounding can
    change with the rest of that loop. A sort prevents this, here and in every loop around it.
    """

    def trip(i: Int32[Array, ""], carry: Out) -> Out:
        return body(lax.sort(jnp.stack([i, stop]), is_stable=False)[0], carry)

    return lax.fori_loop(start, stop, trip, carry)


def map_rows(fn: Callable[..., Out], live: Int32[Array, ""] | None, *args: Any) -> Out:
    """Applies `fn` to each of the first `live` rows, as a batch of one. Other rows are zero.

    XLA picks fusions and reduction orders by shape. The body of a loop whose trip count it cannot
    know has one shape and is fused with nothing outside, whatever the batch and the caller.

    With no `live`, all rows are one batch. That fixes no order, but can be differentiated.
    """
    if live is None:
        return fn(*args)
    rows = len(jax.tree.leaves(args)[0])

    def apply(i: Int32[Array, ""] | int) -> Out:
        return fn(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, i, 1), args))

    def store(i: Int32[Array, ""], out: Out) -> Out:
        return jax.tree.map(lambda x, y: lax.dynamic_update_slice_in_dim(x, y, i, 0), out, apply(i))

    shapes = jax.eval_shape(apply, 0)
    empty = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), shapes)
    return fixed_order_loop(0, lax.optimization_barrier(live), store, empty)


def rows_to_loop(live: Int32[Array, ""] | None, backend: Backend) -> Int32[Array, ""] | None:
    """The `live` for `map_rows`, in a function that both the portable and the XLA back end run."""
    return None if backend is Backend.XLA else live


def round_to(x: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """A cast that XLA may not skip, as it may a bare one that is widened again later."""
    if x.dtype == dtype:
        return x
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(x, info.nexp, info.nmant)
    if dtype == jnp.float16:  # That flushes subnormal numbers, which here are as large as 6e-5.
        step = float(info.smallest_subnormal)
        subnormal = x + lax.stop_gradient(jnp.round(x / step) * step - x)
        rounded = jnp.where(jnp.abs(x) < float(info.tiny), subnormal, rounded)
    return rounded.astype(dtype)
