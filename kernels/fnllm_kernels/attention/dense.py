"""Causal attention within one whole sequence, with no KV cache."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from fnllm_kernels.matmul.differentiable import einsum
from fnllm_kernels.paging import window_start

QUERIES = 512  # The scores of so many are held at a time, in the backward pass too.


def dense_attention(
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads value_dim"],
    *,
    scale: float,
    window: int | None,
) -> Float[Array, "tokens heads value_dim"]:
    tokens, kv_heads, head_dim = k.shape
    grouped, key = q.reshape(tokens, kv_heads, -1, head_dim), jnp.arange(tokens)

    def attend(query: Float[Array, "kv_heads group head_dim"], at: Int32[Array, ""]) -> Array:
        visible = (window_start(at, window) <= key) & (key <= at)
        weights = jax.nn.softmax(scale * einsum("hgd,khd->hgk", query, k), where=visible)
        return einsum("hgk,khd->hgd", weights.astype(v.dtype), v).astype(v.dtype)

    if tokens <= QUERIES:
        return jax.vmap(attend)(grouped, key).reshape(*q.shape[:2], -1)
    again = jax.checkpoint(lambda pair: attend(*pair))
    return lax.map(again, (grouped, key), batch_size=QUERIES).reshape(*q.shape[:2], -1)
