"""One product for all the rows, whose weights may be kept in a wider type than they are used in."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from fnllm_kernels.matmul.lora import Lora


def matmul(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "outputs inputs"],
    bias: Float[Array, " outputs"] | None,
    lora: Lora | None,
) -> Float32[Array, "tokens outputs"]:
    """`lora` has one slot, of any rank, and every token is in it."""
    sums = einsum("ti,oi->to", x, weight)
    if lora is not None:
        low = einsum("ti,ri->tr", x, lora.a.squeeze(0)).astype(x.dtype)
        sums += einsum("tr,or->to", low, lora.b.squeeze(1))
    return sums if bias is None else sums + bias.astype(jnp.float32)


def einsum(indices: str, x: Float[Array, "..."], y: Float[Array, "..."]) -> Float32[Array, "..."]:
    """Multiplies in the type of `x` and sums in float32, in the backward pass too."""
    narrow = x.dtype == jnp.bfloat16
    precision = lax.DotAlgorithmPreset.BF16_BF16_F32 if narrow else lax.Precision.HIGHEST
    return jnp.einsum(
        indices, x, y.astype(x.dtype), precision=precision, preferred_element_type=jnp.float32
    )
