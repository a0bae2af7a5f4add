"""QK norm and RoPE a token at a time, then one scatter."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.norm.portable import rms_norm
from fnllm_kernels.paging import Arena
from fnllm_kernels.rows import map_rows, round_to

Heads = Float[Array, "tokens heads head_dim"]


def rotate_and_store(
    qkv: Float[Array, "tokens heads+2*kv_heads head_dim"],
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
) -> tuple[Float[Array, "tokens heads head_dim"], Arena]:
    q, k, v = rotate(qkv, qk_scale, cos_sin, arena.shape[2], live, eps, scale_offset)
    kv = lax.bitcast_convert_type(jnp.stack([k, v], axis=1), arena.dtype)
    sheet = jnp.where(jnp.arange(len(qkv)) < live, sheet + layer, len(arena))
    return q, arena.at[sheet, :, :, offset].set(kv, mode="drop")


def rotate(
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
            x = rms_norm(x, jnp.where(is_query, qk_scale[0], qk_scale[1]), eps, scale_offset)
        if angles is None:
            return x
        cos, sin, pairs = angles[:, :1], angles[:, 1:], angles.shape[2]
        low, high, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)

    qk, v = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
    qk = round_to(map_rows(turn, live, qk.astype(jnp.float32), cos_sin), qkv.dtype)
    return qk[:, :heads], qk[:, heads:], v
