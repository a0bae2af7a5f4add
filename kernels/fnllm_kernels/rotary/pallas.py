"""One block per token and one warp per head, writing into the arena in place."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16, Float, Float32, Int32

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.fp8 import FP8, to_fp8
from fnllm_kernels.mosaic import Ref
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
        qkv: Ref, qk_scale: Ref, cos_sin: Ref, scalars: Ref, slots: Ref, pages: Ref, queries: Ref
    ) -> None:
        token = lax.axis_index("token")
        # A store waits for the whole block, so all the loads come first and overlap.
        layer, live = (ref[0] for ref in scalars)
        first, offset = (ref[token] for ref in slots)
        q = _load_pieces(qkv.at[token, :heads], pieces)
        k = _load_pieces(qkv.at[token, heads : heads + kv_heads], pieces)
        v = _load_pieces(qkv.at[token, heads + kv_heads : heads + 2 * kv_heads], 2)
        if qk_scale is not None:
            q = _normalize(q, qk_scale.at[0], eps, scale_offset)
            k = _normalize(k, qk_scale.at[1], eps, scale_offset)
        if cos_sin is not None:
            q, k = _rotate_pieces(q, cos_sin.at[token]), _rotate_pieces(k, cos_sin.at[token])
        _store_pieces(queries.at[token], q)

        @pl.when((token < live) & (first >= 0) & (first < sheets - layer))
        def _() -> None:
            _store_pieces(pages.at[first + layer, 0, :, offset], k)
            _store_pieces(pages.at[first + layer, 1, :, offset], v)

    queries = mosaic.launch(
        body,
        name="rotate_and_store",
        backend=backend,
        out_type=jax.ShapeDtypeStruct((tokens, heads, head_dim), qkv.dtype),
        grid={"token": tokens},
    )(qkv, qk_scale, cos_sin, (layer[None], live[None]), (sheet, offset), pages)
    return queries, jax.freeze(pages)


@functools.partial(jax.jit, static_argnames=("eps", "backend"))
def rotate_and_store_latent(
    q: BFloat16[Array, "tokens heads query_dim"],
    projected: BFloat16[Array, "tokens columns"],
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
) -> tuple[BFloat16[Array, "tokens heads rotary_dim"], Arena]:
    """One block per token, which norms its latent, and rotates its key and queries."""
    mosaic.require_dtype(jnp.bfloat16, q=q, projected=projected, arena=arena)
    (tokens, heads, query_dim), columns, rank = q.shape, projected.shape[1], len(scale)
    rotary, sheets = arena.shape[-1] - rank, len(arena)
    if rotary not in HEAD_DIMS or rank % 64:
        raise ValueError(
            f"The Pallas kernel takes a latent of a multiple of 64 and a rotary key of a size in "
            f"{HEAD_DIMS}, not {rank} and {rotary}."
        )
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
            queries, key = (_rotate_pieces(x, cos_sin.at[token]) for x in (queries, key))
        _store_pieces(out.at[token], queries)

        @pl.when((token < live) & (first >= 0) & (first < sheets - layer))
        def _() -> None:
            lanes.store(pages.at[first + layer, 0, 0, offset, :rank], latent)
            _store_pieces(pages.at[first + layer, 0, :, offset, rank:], key)

    rotated = mosaic.launch(
        body,
        name="rotate_and_store_latent",
        backend=backend,
        out_type=jax.ShapeDtypeStruct((tokens, heads, rotary), q.dtype),
        grid={"token": tokens},
    )(q, projected[:, None], scale, cos_sin, (layer[None], live[None]), (sheet, offset), pages)
    return rotated, jax.freeze(pages)


def _normalize(x: Pieces, scale: Ref, eps: float, scale_offset: float) -> Pieces:
    shape, squares = x[0].shape, functools.reduce(jnp.add, [part * part for part in x])
    factor = lanes.spread(lax.rsqrt(squares.sum(axis=1) / scale.shape[0] + eps), 0, shape)
    gains = [lanes.load_for_all(scale.at[piece], shape) for piece in _cut(scale, len(x))]
    if scale_offset:
        gains = [gain + scale_offset for gain in gains]
    return [part * factor * gain for part, gain in zip(x, gains, strict=True)]


def _rotate_pieces(x: Pieces, cos_sin: Ref) -> Pieces:
    low, high, *rest = x
    cos, sin = (lanes.load_for_all(cos_sin.at[i], low.shape) for i in range(2))
    return [low * cos - high * sin, high * cos + low * sin, *rest]


def _cut(ref: Ref, pieces: int) -> list[slice]:
    size = ref.shape[-1] // pieces
    return [slice(i * size, (i + 1) * size) for i in range(pieces)]


def _load_pieces(ref: Ref, pieces: int) -> Pieces:
    heads, size = ref.shape[0], ref.shape[1] // pieces
    if heads == 1:  # JAX 0.10 cannot address a strided matrix of one row, so it goes as a vector.
        return [lanes.load_for_all(ref.at[0, piece], (1, size)) for piece in _cut(ref, pieces)]
    layout = lanes.matrix_layout(heads, size)
    return [lanes.load(ref.at[:, piece], layout) for piece in _cut(ref, pieces)]


def _store_pieces(ref: Ref, x: Pieces) -> None:
    for piece, part in zip(_cut(ref, len(x)), x, strict=True):
        if len(part) == 1:
            _store(ref.at[0, piece], part.max(axis=0))
        else:
            _store(ref.at[:, piece], part)


def _store(ref: Ref, x: Float32[Array, "*shape"]) -> None:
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
