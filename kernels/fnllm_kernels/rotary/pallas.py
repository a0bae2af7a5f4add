"""One block per token and one warp per head, writing into the arena in place."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels import intrinsics, lanes, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.fp8 import FP8
from fnllm_kernels.mosaic import Ref, RegisterLayout
from fnllm_kernels.paging import Arena

HEAD_DIMS = range(32, 513, 16)
MOST_PIECES = 8
QUERIES, KEYS = 0, 1  # The rows of `qk_scale`.

# Some heads, cut into equal pieces so that a lane holds both elements of a pair. The rotated
# pieces come first. A piece whose size is not a power of two is padded with zeros.
Pieces = list[Float32[Array, "heads piece"]]


@functools.partial(
    jax.jit, static_argnames=("eps", "scale_offset", "spare_heads", "norm_values", "backend")
)
def rotate_and_store(
    qkv: Float[Array, "tokens heads+2*kv_heads+spare_heads head_dim"],
    qk_scale: Float[Array, "2 head_dim"] | None,
    cos_sin: Float32[Array, "tokens 2 pairs"] | None,
    arena: Arena,
    layer: Int32[Array, ""],
    sheet: Int32[Array, " tokens"],
    offset: Int32[Array, " tokens"],
    live: Int32[Array, ""],
    *,
    eps: float,
    scale_offset: float,
    spare_heads: int,
    norm_values: bool,
    backend: Backend,
) -> tuple[Float[Array, "tokens heads head_dim"], Arena]:
    _check(qkv, qk_scale, cos_sin, arena, spare_heads)
    tokens, all_heads, head_dim = qkv.shape
    sheets, _, kv_heads, _, _ = arena.shape
    heads = all_heads - 2 * kv_heads - spare_heads
    pieces = count_pieces(head_dim, cos_sin)
    pages = jax.new_ref(arena)

    def body(
        qkv: Ref, qk_scale: Ref, cos_sin: Ref, scalars: Ref, slots: Ref, pages: Ref, queries: Ref
    ) -> None:
        token = lax.axis_index("token")
        # A store waits for the whole block, so all the loads come first and overlap.
        layer, live = (ref[0] for ref in scalars)
        first, offset = (ref[token] for ref in slots)
        q = _load_pieces(qkv.at[token, :heads], pieces) if heads else []
        k = _load_pieces(qkv.at[token, heads : heads + kv_heads], pieces)
        values = qkv.at[token, heads + kv_heads : heads + 2 * kv_heads]
        v = _load_pieces(values, pieces if norm_values else 2)  # As the persistent kernel sums.
        angles = None if cos_sin is None else cos_sin.at[token]

        def transform(x: Pieces, kind: int) -> Pieces:
            scale = None if qk_scale is None else qk_scale.at[kind]
            shape = len(x[0]), head_dim // pieces
            return norm_and_rotation(scale, angles, shape, backend, eps, scale_offset)(x)

        q, k = q and transform(q, QUERIES), transform(k, KEYS)
        if norm_values:
            v = normalize(v, [], (kv_heads, head_dim // pieces), backend, eps)
        if heads:
            store_pieces(queries.at[token], q)

        @pl.when((token < live) & (first >= 0) & (first < sheets - layer))
        def _() -> None:
            store_pieces(pages.at[first + layer, 0, :, offset], k)
            store_pieces(pages.at[first + layer, 1, :, offset], v)

    like = jax.ShapeDtypeStruct((tokens, heads, head_dim), qkv.dtype)
    [queries] = mosaic.launch(
        body,
        name="rotate_and_store",
        backend=backend,
        out_type=(like if heads else None,),  # Cross-attention stores keys and values alone.
        grid={"token": tokens},
    )(qkv, qk_scale, cos_sin, (layer[None], live[None]), (sheet, offset), pages)
    return queries if heads else jnp.zeros_like(like), jax.freeze(pages)


@functools.partial(jax.jit, static_argnames=("eps", "backend"))
def rotate_and_store_latent(
    q: Float[Array, "tokens heads query_dim"],
    projected: Float[Array, "tokens columns"],
    scale: Float[Array, " rank"],
    cos_sin: Float32[Array, "tokens 2 pairs"] | None,
    arena: Arena,
    layer: Int32[Array, ""],
    sheet: Int32[Array, " tokens"],
    offset: Int32[Array, " tokens"],
    live: Int32[Array, ""],
    *,
    eps: float,
    backend: Backend,
) -> tuple[Float[Array, "tokens heads rotary_dim"], Arena]:
    """One block per token, which norms its latent, and rotates its key and queries."""
    mosaic.require_half_precision(q=q, projected=projected, arena=arena)
    (tokens, heads, query_dim), columns, rank = q.shape, projected.shape[1], len(scale)
    rotary, sheets = arena.shape[-1] - rank, len(arena)
    _check_head_dim(rotary)
    if rank % 8 or query_dim % 8 or columns % 8:
        raise ValueError(
            "The Pallas rotary kernel needs a latent, queries and rows in multiples of 8, not "
            f"{rank}, {query_dim} and {columns}."
        )
    if cos_sin is not None and cos_sin.shape != (tokens, 2, rotary // 2):
        raise ValueError(f"Keys of size {rotary} do not match angles of shape {cos_sin.shape}.")
    load = functools.partial(lanes.load, layout=lanes.row_layout(rank))
    pages = jax.new_ref(arena)

    def body(
        q: Ref, own: Ref, scale: Ref, cos_sin: Ref, scalars: Ref, slots: Ref, pages: Ref, out: Ref
    ) -> None:
        mosaic.await_inputs(backend)
        token = lax.axis_index("token")
        layer, live = (ref[0] for ref in scalars)
        first, offset = (ref[token] for ref in slots)
        queries = _load_pieces(q.at[token, :, query_dim - rotary :], 2)
        key = _load_pieces(own.at[token, :, columns - rotary :], 2)
        latent = load(own.at[token, 0, columns - rotary - rank : columns - rotary])
        latent *= lax.rsqrt((latent * latent).sum() / rank + eps) * load(scale)
        if cos_sin is not None:
            queries, key = (
                norm_and_rotation(None, cos_sin.at[token], (len(x[0]), rotary // 2), backend)(x)
                for x in (queries, key)
            )
        store_pieces(out.at[token], queries)

        @pl.when((token < live) & (first >= 0) & (first < sheets - layer))
        def _() -> None:
            lanes.store(pages.at[first + layer, 0, 0, offset, :rank], latent)
            store_pieces(pages.at[first + layer, 0, :, offset, rank:], key)

    rotated = mosaic.launch(
        body,
        name="rotate_and_store_latent",
        backend=backend,
        out_type=jax.ShapeDtypeStruct((tokens, heads, rotary), q.dtype),
        grid={"token": tokens},
    )(q, projected[:, None], scale, cos_sin, (layer[None], live[None]), (sheet, offset), pages)
    return rotated, jax.freeze(pages)


def count_pieces(head_dim: int, cos_sin: Ref | None) -> int:
    return 2 if cos_sin is None else head_dim // math.gcd(head_dim, cos_sin.shape[-1])


def norm_and_rotation(
    scale: Ref | None,
    cos_sin: Ref | None,
    shape: tuple[int, ...],
    backend: Backend,
    eps: float = 0,
    scale_offset: float = 0,
) -> Callable[[Pieces], Pieces]:
    """Loads what it takes to norm and rotate pieces of that shape before padding."""
    layout, size = lanes.matrix_layout(*shape), shape[1]
    times = functools.partial(intrinsics.multiply, layout=layout, backend=backend)
    pieces = [] if scale is None else [scale.at[x] for x in cut(scale.size, scale.size // size)]
    gains = [lanes.load_for_all(x, shape) for x in pieces]
    pairs = [] if cos_sin is None else cut(cos_sin.shape[1], cos_sin.shape[1] // size)
    angles = [[lanes.load_for_all(cos_sin.at[i, x], shape) for i in (0, 1)] for x in pairs]  # type: ignore[union-attr]

    def rotate(x: Pieces) -> Pieces:
        each = list(zip(x, x[len(angles) :], angles, strict=False))
        lows = [times(low, cos) - times(high, sin) for low, high, (cos, sin) in each]
        highs = [times(high, cos) + times(low, sin) for low, high, (cos, sin) in each]
        return [*lows, *highs, *x[2 * len(angles) :]]

    def transform(x: Pieces) -> Pieces:
        x = normalize(x, gains, shape, backend, eps, scale_offset) if gains else x
        return rotate(x) if angles else x

    return transform


def normalize(
    x: Pieces,
    gains: Pieces,
    shape: tuple[int, ...],
    backend: Backend,
    eps: float,
    scale_offset: float = 0,
) -> Pieces:
    """The RMS norm of each head. `shape` is a piece's before padding, and `gains` may be empty."""
    times = functools.partial(
        intrinsics.multiply, layout=lanes.matrix_layout(*shape), backend=backend
    )
    squares = functools.reduce(jnp.add, [times(part, part) for part in x])
    factor = lanes.spread(lax.rsqrt(squares.sum(axis=1) / (len(x) * shape[1]) + eps), 0, shape)
    if not gains:
        return [part * factor for part in x]
    shifted = [gain + scale_offset for gain in gains] if scale_offset else gains
    return [part * factor * gain for part, gain in zip(x, shifted, strict=True)]


def cut(head_dim: int, pieces: int) -> list[slice]:
    size = head_dim // pieces
    return [slice(i * size, (i + 1) * size) for i in range(pieces)]


def _load_pieces(ref: Ref, pieces: int) -> Pieces:
    heads, size = ref.shape[0], ref.shape[1] // pieces
    if heads == 1:  # JAX 0.10 cannot address a strided matrix of one row, so it goes as a vector.
        return [
            lanes.load_for_all(ref.at[0, piece], (1, size)) for piece in cut(ref.shape[1], pieces)
        ]
    layout = lanes.matrix_layout(heads, size)
    return [lanes.load(ref.at[:, piece], layout) for piece in cut(ref.shape[1], pieces)]


def store_pieces(ref: Ref, x: Pieces) -> None:
    layout = lanes.matrix_layout(*x[0].shape)
    for piece, part in zip(cut(ref.shape[1], len(x)), x, strict=True):
        if len(part) == 1:
            _store(ref.at[0, piece], part.max(axis=0), layout.reduce(0))
        else:
            _store(ref.at[:, piece], part, layout)


def _store(ref: Ref, x: Float32[Array, "*shape"], layout: RegisterLayout) -> None:
    lanes.store(ref, intrinsics.to_fp8(x) if ref.dtype == FP8 else x, layout)


def _check_head_dim(size: int) -> None:
    if size not in HEAD_DIMS:
        raise ValueError(
            f"The Pallas rotary kernel takes head sizes from 32 to 512 in steps of 16, not {size}."
        )


def _check(
    qkv: Array, qk_scale: Array | None, cos_sin: Array | None, arena: Arena, spare_heads: int
) -> None:
    mosaic.require_half_precision(qkv=qkv, arena=None if arena.dtype == FP8 else arena)
    mosaic.require_dtype(jnp.float32, cos_sin=cos_sin)
    tokens, all_heads, head_dim = qkv.shape
    _check_head_dim(head_dim)
    if qk_scale is not None and qk_scale.shape != (2, head_dim):
        raise ValueError(f"Heads of size {head_dim} do not match scales of shape {qk_scale.shape}.")
    if all_heads - spare_heads < 2 * arena.shape[2] or head_dim != arena.shape[4]:
        raise ValueError(
            f"Heads of shape {qkv.shape} do not match an arena of shape {arena.shape}."
        )
    if cos_sin is None:
        return
    fits = cos_sin.shape[:2] == (tokens, 2) and 2 * cos_sin.shape[2] <= head_dim
    if not fits or count_pieces(head_dim, cos_sin) > MOST_PIECES:
        raise ValueError(
            "The Pallas rotary kernel turns a part of a head such as a half or three quarters, so "
            f"heads of shape {qkv.shape} do not match angles of shape {cos_sin.shape}."
        )
