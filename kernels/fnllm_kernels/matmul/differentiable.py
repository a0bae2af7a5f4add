"""One product for all the rows, whose weights may be kept in a wider type than they are used in."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from fnllm_kernels.fp8 import Matrix, dequantize
from fnllm_kernels.matmul.activations import Activation
from fnllm_kernels.matmul.groups import Groups
from fnllm_kernels.matmul.lora import Lora
from fnllm_kernels.matmul.portable import activate, head_operands

Rows = Float[Array, "tokens columns"]
Bias = Float[Array, " outputs"] | None


def matmul(
    x: Rows,
    weight: Matrix,
    bias: Bias,
    lora: Lora | None,
    slot: None,
    live: None,
    *,
    dtype: DTypeLike,
) -> Rows:
    """`lora` has one slot, of any rank, and every token is in it."""
    sums = einsum("ti,oi->to", x, dequantize(weight, x.dtype))
    if lora is not None:
        low = einsum("ti,ri->tr", x, lora.a.squeeze(0)).astype(x.dtype)
        sums += einsum("tr,or->to", low, lora.b.squeeze(1))
    return (sums if bias is None else sums + bias.astype(jnp.float32)).astype(dtype)


def gated_matmul(
    x: Rows,
    weight: Matrix,
    bias: Bias,
    lora: Lora | None,
    slot: None,
    live: None,
    *,
    activation: Activation,
) -> Rows:
    sums = matmul(x, weight, bias, lora, slot, live, dtype=jnp.float32)
    return activate(activation, sums).astype(x.dtype)


def grouped_matmul(
    x: Rows, weights: Matrix, groups: Groups, *, activation: Activation | None
) -> Rows:
    tiles = x.reshape(len(groups.owner), groups.size, -1)
    own = dequantize(weights, x.dtype)[groups.owner]
    sums = einsum("gti,goi->gto", tiles, own).reshape(len(x), -1)
    return (activate(activation, sums) if activation else sums).astype(x.dtype)


def head_matmul(
    x: Float[Array, "tokens heads columns"],
    weights: Float[Array, "heads all_rows width"],
    live: None,
    *,
    rows: range,
    transposed: bool,
) -> Float[Array, "tokens heads outputs"]:
    return einsum("thi,hoi->tho", *head_operands(x, weights, rows, transposed)).astype(x.dtype)


def einsum(indices: str, x: Float[Array, "..."], y: Float[Array, "..."]) -> Float32[Array, "..."]:
    """Multiplies in the type of `x` and sums in float32, in the backward pass too."""
    narrow = x.dtype == jnp.bfloat16
    precision = lax.DotAlgorithmPreset.BF16_BF16_F32 if narrow else lax.Precision.HIGHEST
    return jnp.einsum(
        indices, x, y.astype(x.dtype), precision=precision, preferred_element_type=jnp.float32
    )
