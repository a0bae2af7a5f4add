"""The products in plain JAX, for their derivatives. They multiply in the type of `x`."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from fnllm_kernels.derivatives import constant, with_gradient_of
from fnllm_kernels.matmul.activations import AnyActivation
from fnllm_kernels.matmul.groups import Groups
from fnllm_kernels.matmul.lora import Lora
from fnllm_kernels.matmul.portable import activate
from fnllm_kernels.matmul.xla import einsum
from fnllm_kernels.quantized import Matrix, Quantized, dequantize

Rows = Float[Array, "tokens columns"]


def matmul(
    x: Rows,
    weight: Matrix,
    bias: Float[Array, " outputs"] | None,
    lora: Lora | None,
    slot: Int32[Array, " tokens"] | None,
    live: None,
    *,
    dtype: DTypeLike,
    activation: AnyActivation | None = None,
) -> Rows:
    """Every token must be in the first slot of `lora`."""
    weight = widened(weight, x.dtype)
    sums = _einsum("ti,oi->to", x, weight)
    if jnp.dtype(dtype).itemsize > x.dtype.itemsize:  # The backward products stay narrow.
        wide = einsum("ti,oi->to", x, weight, dtype)
        sums = with_gradient_of(wide, sums.astype(dtype))
    if lora is not None:
        sums += _einsum("tr,or->to", _einsum("ti,ri->tr", x, lora.a[0]), lora.b[:, 0])
    sums = sums if bias is None else sums + bias.astype(jnp.float32)
    if activation:
        sums = activate(activation, sums.astype(jnp.float32), ungated=True)
    return sums.astype(dtype)


def gated(activation: AnyActivation, sums: Rows) -> Rows:
    return activate(activation, sums.astype(jnp.float32)).astype(sums.dtype)


def grouped_matmul(
    x: Rows,
    weights: Matrix,
    groups: Groups,
    *,
    activation: AnyActivation | None,
    bias: Float[Array, "matrices outputs"] | None = None,
    ungated: bool = False,
) -> Rows:
    tiles = x.reshape(len(groups.owner), groups.size, -1)
    own = widened(jax.tree.map(lambda y: jnp.asarray(y)[groups.owner], weights), x.dtype)
    sums = _einsum("gti,goi->gto", tiles, own)
    if bias is not None:
        sums += bias.astype(jnp.float32)[groups.owner, None]
    if activation:
        sums = activate(activation, sums.astype(jnp.float32), ungated)
    return sums.astype(x.dtype).reshape(len(x), -1)


def widened(weight: Matrix, dtype: DTypeLike) -> Float[Array, "*matrices outputs inputs"]:
    """A quantised matrix has no derivative, though what it multiplies has."""
    return constant(dequantize, weight, dtype) if isinstance(weight, Quantized) else weight


def _einsum(indices: str, x: Float[Array, "..."], y: Float[Array, "..."]) -> Float[Array, "..."]:
    return einsum(indices, x, y, x.dtype)
