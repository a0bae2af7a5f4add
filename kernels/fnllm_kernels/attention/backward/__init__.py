"""Flash attention's backward pass, over sequences that may share their prefixes.

One kernel serves two launches. A block holds some tokens as the rows of its tiles, while the tokens
that they meet stream past as the columns. With queries as the rows it finds their gradient, and
their softmax denominators too, which the forward kernel does not keep. With keys as the rows it
finds the gradients of keys and values. No sum is atomic, so the bits repeat from run to run.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from fnllm_kernels import gpu_target, mosaic
from fnllm_kernels.attention.backward import kernel
from fnllm_kernels.attention.backward.inner_loop import BackwardLogits, TokenArrays
from fnllm_kernels.attention.backward.tile_lists import list_tiles, visible_tiles
from fnllm_kernels.attention.block_shapes import ROWS, STRIP, WIDEST_FULL_TILE, WIDEST_HEAD, padded
from fnllm_kernels.attention.online_softmax import LOG2_E
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.paging import TokenTree

Heads = Float[Array, "tokens heads size"]
Sinks = Float[Array, " heads"]


@functools.partial(jax.jit, static_argnames=("scale", "window", "soft_cap", "backend"))
def flash_backward(
    q: Heads,
    k: Heads,
    v: Heads,
    tree: TokenTree,
    sinks: Sinks | None,
    out: Heads,
    cotangent: Heads,
    *,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    backend: Backend,
) -> tuple[Heads, Heads, Heads, Sinks | None]:
    """The cotangents of `q`, `k`, `v` and `sinks`."""
    mosaic.require_half_precision(q=q, k=k, v=v, cotangent=cotangent)
    (tokens, heads, _), kv_heads, sizes = q.shape, k.shape[1], (k.shape[2], v.shape[2])
    if max(sizes) > WIDEST_HEAD:
        raise ValueError(f"Attention's gradient needs heads of up to {WIDEST_HEAD}, not {sizes}.")

    def pad(x: Array) -> Array:
        of_heads = [(0, 0), (0, _width(x.shape[2]) - x.shape[2])] if x.ndim == 3 else []
        return jnp.pad(x, [(0, -tokens % (2 * ROWS)), *of_heads])

    def scalars(heads: int, *columns: Array) -> Float32[Array, "heads 4 tokens"]:
        rows = [jnp.broadcast_to(x, (heads, len(index))).astype(jnp.float32) for x in columns]
        return jnp.stack(rows, axis=1)

    q, k, v, out, cotangent, position = map(pad, (q, k, v, out, cotangent, tree.position))
    index = jnp.arange(len(q), dtype=jnp.int32)
    end = jnp.maximum(pad(tree.end), index + 1)
    delta = jnp.sum(out.astype(jnp.float32) * cotangent.astype(jnp.float32), axis=2).T
    keys = TokenArrays(k, v, scalars(kv_heads, index, position, end, end))
    queries = TokenArrays(q, cotangent, scalars(heads, index, position, delta, delta))
    width = k.shape[2] + v.shape[2]
    with gpu_target.for_shapes(max(sizes) <= WIDEST_FULL_TILE):
        shape = kernel.choose_blocks(width)
        scoring = BackwardLogits(scale, window, soft_cap)
        launch = functools.partial(kernel.launch, shape=shape, scoring=scoring, backend=backend)
        rows, columns = shape.warpgroups * ROWS, shape.columns
        lists = list_tiles(*visible_tiles(position, end, window, rows, columns))
        dq, log_mass = launch(("q",), queries, keys, lists)
        d_sinks = None
        if sinks is not None:
            dq, log_mass, d_sinks = _with_sinks(dq, log_mass, delta, sinks)
        queries = queries._replace(scalars=scalars(heads, index, position, delta, log_mass))
        lists = list_tiles(*(x.T for x in visible_tiles(position, end, window, columns, rows)))
        launches = [("k", "v")] if width <= kernel.NARROW else [("k",), ("v",)]
        by_query_head = [x for wanted in launches for x in launch(wanted, keys, queries, lists)]
    dk, dv = (
        x.reshape(len(q), kv_heads, heads // kv_heads, -1).sum(axis=2, dtype=jnp.float32)
        for x in by_query_head
    )
    found = zip((dq, dk, dv), (sizes[0], *sizes), strict=True)
    dq, dk, dv = (x[:tokens, :, :size].astype(q.dtype) for x, size in found)
    return dq, dk, dv, d_sinks


def _with_sinks(
    dq: Heads,
    log_mass: Float32[Array, "heads tokens"],
    delta: Float32[Array, "heads tokens"],
    sinks: Sinks,
) -> tuple[Heads, Float32[Array, "heads tokens"], Sinks]:
    """A sink shrinks all of a query's weights by one factor. Also returns the sinks' cotangent."""
    logits = sinks.astype(jnp.float32)[:, None] * LOG2_E
    total = jnp.logaddexp2(log_mass, logits)
    d_sinks = -jnp.sum(jnp.exp2(logits - total) * delta, axis=1)
    return dq * jnp.exp2(log_mass - total).T[..., None], total, d_sinks.astype(sinks.dtype)


def _width(size: int) -> int:
    """A head with its padding of zeros. Two blocks share the gradient of a wide one."""
    return padded(size) if size <= WIDEST_FULL_TILE else size + -size % (2 * STRIP)
