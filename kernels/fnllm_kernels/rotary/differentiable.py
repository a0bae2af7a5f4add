"""QK norm and RoPE for their derivatives, in the form whose transpose XLA fuses best."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from fnllm_kernels.norm.portable import normalize

Heads = Float[Array, "tokens heads head_dim"]


def rotate(
    qkv: Float[Array, "tokens heads+2*kv_heads head_dim"],
    qk_scale: Float[Array, "2 head_dim"] | None,
    cos_sin: Float32[Array, "tokens 2 pairs"] | None,
    kv_heads: int,
    eps: float,
    scale_offset: float,
    norm_values: bool = False,
) -> tuple[Heads, Heads, Heads]:
    """The queries, keys and values of `rotate_and_store`."""

    def turn(which: int, heads: Heads) -> Heads:
        x = heads.astype(jnp.float32)
        if qk_scale is not None:
            x = normalize(x, qk_scale[which], eps, scale_offset)
        if cos_sin is not None:
            turned, rest = jnp.split(x, [2 * cos_sin.shape[2]], axis=2)
            halves, cos, sin = (
                turned.reshape(*x.shape[:2], 2, -1),
                *jnp.split(cos_sin[:, None], 2, 2),
            )
            halves = halves * cos + halves[:, :, ::-1] * (sin * jnp.float32([[-1], [1]]))
            x = jnp.concatenate([halves.reshape(turned.shape), rest], axis=2)
        return x.astype(heads.dtype)

    # Without the barrier XLA fuses all this into the sum that is a bias's gradient, which is slow.
    ends = [qkv.shape[1] - 2 * kv_heads, qkv.shape[1] - kv_heads]
    q, k, v = jnp.split(lax.optimization_barrier(qkv), ends, axis=1)
    if norm_values:
        v = normalize(v.astype(jnp.float32), None, eps).astype(v.dtype)
    return turn(0, q), turn(1, k), v
