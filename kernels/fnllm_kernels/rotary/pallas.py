"""One block per token and one warp per head, writing into the arena in place."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16, Float, Float32, Int32

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.backend import Backend
from fnllm_kernels.fp8 import FP8, to_fp8
from fnllm_kernels.paging import Arena

HEAD_DIMS = (64, 128, 256)
PIECES = (2, 4, 8)

# Some heads, cut into equal pieces so that a lane holds both elements of a pair. The first two
# pieces are rotated.
Pieces = list[Float32[Array, "heads piece"]]


@functools.partial(jax.jit, static_argnames=("eps", "scale_offset", "spare_heads", "backend"))
def rotate_and_store(
    qkv: BFloat16[Array, "tokens heads+2*kv_heads+spare_heads head_dim"],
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
    backend: Backend,
) -> tuple[BFloat16[Array, "tokens heads head_dim"], Arena]:
    _check(qkv, cos_sin, arena, spare_heads)
    tokens, all_heads, head_dim = qkv.shape
    sheets, _, kv_heads, _, _ = arena.shape
    heads = all_heads - 2 * kv_heads - spare_heads
    pieces = 2 if cos_sin is None else head_dim // cos_sin.shape[2]
    pages = jax.new_ref(arena)

    def body(
        qkv: Any, qk_scale: Any, cos_sin: Any, scalars: Any, slots: Any, pages: Any, queries: Any
    ) -> None:
        token = lax.axis_index("token")
        # A store waits for the whole block, so all the loads come first and overlap.
        layer, live = (ref[0] for ref in scalars)
        first, offset = (ref[token] for ref in slots)
        q = load_pieces(qkv.at[token, :heads], pieces)
        k = load_pieces(qkv.at[token, heads : heads + kv_heads], pieces)
        v = load_pieces(qkv.at[token, heads + kv_heads : heads + 2 * kv_heads], 2)
        if qk_scale is not None:
            q = _normalize(q, qk_scale.at[0], eps, scale_offset)
            k = _normalize(k, qk_scale.at[1], eps, scale_offset)
        if cos_sin is not None:
            q, k = rotate_pieces(q, cos_sin.at[token]), rotate_pieces(k, cos_sin.at[token])
        store_pieces(queries.at[token], q)

        @pl.when((token < live) & (first >= 0) & (first < sheets - layer))
        def _() -> None:
            store_pieces(pages.at[first + layer, 0, :, offset], k)
            store_pieces(pages.at[first + layer, 1, :, offset], v)

    queries = mosaic.launch(
        body,
        name="rotate_and_store",
        backend=backend,
        out_type=jax.ShapeDtypeStruct((tokens, heads, head_dim), qkv.dtype),
        grid={"token": tokens},
    )(qkv, qk_scale, cos_sin, (layer[None], live[None]), (sheet, offset), pages)
    return queries, jax.freeze(pages)


def _normalize(x: Pieces, scale: Any, eps: float, scale_offset: float) -> Pieces:
    shape, squares = x[0].shape, functools.reduce(jnp.add, [part * part for part in x])
    factor = lanes.spread(lax.rsqrt(squares.sum(axis=1) / scale.shape[0] + eps), 0, shape)
    gains = [lanes.load_for_all(scale.at[piece], shape) for piece in _cut(scale, len(x))]
    if scale_offset:
        gains = [gain + scale_offset for gain in gains]
    return [part * factor * gain for part, gain in zip(x, gains, strict=True)]


def rotate_pieces(x: Pieces, cos_sin: Any) -> Pieces:
    low, high, *rest = x
    cos, sin = (lanes.load_for_all(cos_sin.at[i], low.shape) for i in range(2))
    return [low * cos - high * sin, high * cos + low * sin, *rest]


def _cut(ref: Any, pieces: int) -> list[slice]:
    size = ref.shape[-1] // pieces
    return [slice(i * size, (i + 1) * size) for i in range(pieces)]


def load_pieces(ref: Any, pieces: int) -> Pieces:
    heads, size = ref.shape[0], ref.shape[1] // pieces
    if heads == 1:  # JAX 0.10 cannot address a strided matrix of one row, so it goes as a vector.
        return [lanes.load_for_all(ref.at[0, piece], (1, size)) for piece in _cut(ref, pieces)]
    layout = lanes.matrix_layout(heads, size)
    return [lanes.load(ref.at[:, piece], layout) for piece in _cut(ref, pieces)]


def store_pieces(ref: Any, x: Pieces) -> None:
    for piece, part in zip(_cut(ref, len(x)), x, strict=True):
        if len(part) == 1:
            _store(ref.at[0, piece], part.max(axis=0))
        else:
            _store(ref.at[:, piece], part)


def _store(ref: Any, x: Float32[Array, "*shape"]) -> None:
    lanes.store(ref, to_fp8(x) if ref.dtype == FP8 else x)


def _check(qkv: Array, cos_sin: Array | None, arena: Arena, spare_heads: int) -> None:
    mosaic.require_dtype(jnp.bfloat16, qkv=qkv, arena=None if arena.dtype == FP8 else arena)
    mosaic.require_dtype(jnp.float32, cos_sin=cos_sin)
    tokens, all_heads, head_dim = qkv.shape
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"The Pallas rotary kernel takes head sizes {HEAD_DIMS}, not {head_dim}.")
    if all_heads - spare_heads <= 2 * arena.shape[2] or head_dim != arena.shape[4]:
        raise ValueError(
            f"Heads of shape {qkv.shape} do not match an arena of shape {arena.shape}."
        )
    if cos_sin is not None and cos_sin.shape not in [(tokens, 2, head_dim // n) for n in PIECES]:
        raise ValueError(
            "The Pallas rotary kernel turns all, half or a quarter of a head, so heads of shape "
            f"{qkv.shape} do not match angles of shape {cos_sin.shape}."
        )
