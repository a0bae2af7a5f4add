"""QK norm and RoPE a token at a time or on the whole batch, then one scatter."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.fixed_order import map_rows, round_to, rows_to_loop
from fnllm_kernels.norm.portable import normalize
from fnllm_kernels.paging import Arena, to_stored

Heads = Float[Array, "tokens heads head_dim"]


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
    qkv, looped = qkv[:, : qkv.shape[1] - spare_heads], rows_to_loop(live, backend)
    q, k, v = _rotate(qkv, qk_scale, cos_sin, arena.shape[2], looped, eps, scale_offset)
    if norm_values:
        v = map_rows(lambda row: normalize(row, None, eps), looped, v.astype(jnp.float32))
        v = round_to(v, qkv.dtype)
    return q, _store(jnp.stack([k, v], axis=1), arena, layer, sheet, offset, live)


def rotate_and_store_latent(
    q: Heads,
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
) -> tuple[Heads, Arena]:
    rotary_dim, looped = arena.shape[-1] - len(scale), rows_to_loop(live, backend)
    q, key = rotate_latent(q, projected, scale, cos_sin, rotary_dim, looped, eps)
    return q, _store(key[:, None], arena, layer, sheet, offset, live)


def rotate_latent(
    q: Heads,
    projected: Float[Array, "tokens columns"],
    scale: Float[Array, " rank"],
    cos_sin: Float32[Array, "tokens 2 pairs"] | None,
    rotary_dim: int,
    live: Int32[Array, ""] | None,
    eps: float,
) -> tuple[Heads, Heads]:
    """The queries' rotary parts, and the one key: the normed latent, then its rotary part."""
    latent, key = jnp.split(projected[:, None, -len(scale) - rotary_dim :], [len(scale)], axis=-1)
    latent = map_rows(lambda row: normalize(row, scale, eps, 0), live, latent.astype(jnp.float32))
    both = jnp.concatenate([q[..., -rotary_dim:], key], axis=1).astype(jnp.float32)
    both = round_to(map_rows(_turn, live, both, cos_sin), q.dtype)
    return both[:, :-1], jnp.concatenate([round_to(latent, q.dtype), both[:, -1:]], axis=-1)


def _rotate(
    qkv: Float[Array, "tokens heads+2*kv_heads head_dim"],
    qk_scale: Float[Array, "2 head_dim"] | None,
    cos_sin: Float32[Array, "tokens 2 pairs"] | None,
    kv_heads: int,
    live: Int32[Array, ""] | None,
    eps: float,
    scale_offset: float,
) -> tuple[Heads, Heads, Heads]:
    """The queries, keys and values."""
    heads = qkv.shape[1] - 2 * kv_heads

    def turn(x: Heads, angles: Float32[Array, "tokens 2 pairs"] | None) -> Heads:
        if qk_scale is not None:
            is_query = jnp.arange(heads + kv_heads)[:, None] < heads
            x = normalize(x, jnp.where(is_query, qk_scale[0], qk_scale[1]), eps, scale_offset)
        return _turn(x, angles)

    qk, v = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
    qk = round_to(map_rows(turn, live, qk.astype(jnp.float32), cos_sin), qkv.dtype)
    return qk[:, :heads], qk[:, heads:], v


def _turn(x: Heads, angles: Float32[Array, "tokens 2 pairs"] | None) -> Heads:
    if angles is None:
        return x
    cos, sin, pairs = angles[:, :1], angles[:, 1:], angles.shape[2]
    low, high, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)


def _store(
    new: Float[Array, "tokens parts kv_heads head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    sheet: Int32[Array, " tokens"],
    offset: Int32[Array, " tokens"],
    live: Int32[Array, ""],
) -> Arena:
    sheet = jnp.where(jnp.arange(len(new)) < live, sheet + layer, len(arena))
    # With slices between the indexed axes, XLA would transpose the whole arena on a GPU.
    token, part, head = jnp.indices(new.shape[:3], sparse=True)
    return arena.at[sheet[token], part, head, offset[token]].set(to_stored(new, arena), mode="drop")
