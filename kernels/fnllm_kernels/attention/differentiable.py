"""Attention among whole sequences, with no KV cache, for its derivatives."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels import derivatives
from fnllm_kernels.attention.portable import capped
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.paging import TokenTree

QUERIES = 512  # Plain JAX holds the scores of so many at a time, in the backward pass too.

Heads = Float[Array, "tokens heads value_dim"]


class AttentionInputs(NamedTuple):
    q: Float[Array, "tokens heads head_dim"]
    k: Float[Array, "tokens kv_heads head_dim"]
    v: Float[Array, "tokens kv_heads value_dim"]
    tree: TokenTree
    sinks: Float32[Array, " heads"] | None = None


def with_attention_gradient(
    value: Heads,
    inputs: AttentionInputs,
    *,
    scale: float,
    window: int | None,
    soft_cap: float | None = None,
    backend: Backend,
) -> Heads:
    """`value`, which `paged_attention` gave for these inputs, with its derivatives.

    Its unspecified rows become zeros. Memory grows with the tokens, and not with their square.
    """
    check_soft_cap(soft_cap)
    check_sinks(inputs.sinks, inputs.q.shape[1])
    value = inputs.tree.without_padding(value)
    options: dict[str, Any] = {"scale": scale, "window": window, "soft_cap": soft_cap}
    plain = functools.partial(dense_attention, **options)
    if not backend.is_pallas:
        return derivatives.with_gradient_of(value, derivatives.recomputed(plain, inputs))
    from fnllm_kernels.attention.backward import flash_backward  # Mosaic is slow to import.

    def backward(inputs: AttentionInputs, *outputs: Heads) -> AttentionInputs:
        q, k, v, sinks = flash_backward(*inputs, *outputs, **options, backend=backend)
        return inputs._replace(q=q, k=k, v=v, sinks=sinks)

    return derivatives.with_backward_kernel(plain, backward, inputs, value)


def check_soft_cap(soft_cap: float | None) -> None:
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise ValueError(f"A soft cap must be positive and finite, or None, not {soft_cap}.")


def check_sinks(sinks: Float32[Array, " heads"] | None, heads: int) -> None:
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"{heads} heads need a sink each, not an array of shape {sinks.shape}.")


def dense_attention(
    inputs: AttentionInputs, *, scale: float, window: int | None, soft_cap: float | None
) -> Heads:
    """In plain JAX."""
    q, k, v, tree, sinks = inputs
    tokens, kv_heads, head_dim = k.shape
    grouped, key = q.reshape(tokens, kv_heads, -1, head_dim), jnp.arange(tokens)

    def attend(query: Float[Array, "kv_heads group head_dim"], at: Int32[Array, ""]) -> Array:
        visible = (key <= at) & (at < tree.end)
        if window is not None:
            visible &= tree.position[at] - tree.position < window
        scores = capped(scale * _einsum("hgd,khd->hgk", query, k), soft_cap)
        if sinks is not None:
            scores = jnp.append(scores, sinks.reshape(kv_heads, -1, 1), axis=2)
            visible = jnp.append(visible, True)
        weights = jax.nn.softmax(scores, where=visible)[..., :tokens]
        return _einsum("hgk,khd->hgd", weights.astype(v.dtype), v).astype(v.dtype)

    if tokens <= QUERIES:
        return jax.vmap(attend)(grouped, key).reshape(*q.shape[:2], -1)
    again = jax.checkpoint(lambda pair: attend(*pair))
    return lax.map(again, (grouped, key), batch_size=QUERIES).reshape(*q.shape[:2], -1)


def _einsum(indices: str, x: Float[Array, "..."], y: Float[Array, "..."]) -> Float32[Array, "..."]:
    """Multiplies in the type of `x` and sums in float32, in the backward pass too."""
    narrow = x.dtype == jnp.bfloat16
    precision = lax.DotAlgorithmPreset.BF16_BF16_F32 if narrow else lax.Precision.HIGHEST
    return jnp.einsum(indices, x, y, precision=precision, preferred_element_type=jnp.float32)
