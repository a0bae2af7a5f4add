"""One XLA product for the whole batch. XLA picks its order of summation by shape."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.matmul.activations import AnyActivation
from fnllm_kernels.matmul.groups import Groups
from fnllm_kernels.matmul.lora import Lora, check_lora
from fnllm_kernels.matmul.portable import activate, dequantized_for, head_operands
from fnllm_kernels.quantized import Encoding, Matrix, Quantized

# A grouped product copies the matrix of each tile. It takes the tiles in so many parts, which
# bounds the copies' memory, and skips the parts that have no real tile.
GROUPED_PARTS = 8

Rows = Float[Array, "tokens columns"]


def matmul(
    x: Rows,
    weight: Matrix,
    bias: Float[Array, " outputs"] | None,
    lora: Lora | None,
    slot: Int32[Array, " tokens"] | None,
    live: Int32[Array, ""] | None,
    *,
    dtype: DTypeLike,
    activation: AnyActivation | None = None,
) -> Rows:
    check_lora(x, weight, lora, slot)
    sums = _multiply(x, weight)
    if lora is not None and slot is not None:
        is_own = slot[:, None, None] == jnp.arange(len(lora.a))[:, None]
        low = jnp.where(is_own, einsum("ti,sri->tsr", x, lora.a), 0)
        sums += einsum("tsr,osr->to", low.astype(x.dtype), lora.b)
    sums = sums if bias is None else sums + bias
    return (activate(activation, sums, ungated=True) if activation else sums).astype(dtype)


def gated_matmul(*args: Any, activation: AnyActivation) -> Rows:
    return gated_matmul_and_sums(*args, activation=activation)[0]


def gated_matmul_and_sums(x: Rows, *args: Any, activation: AnyActivation) -> tuple[Rows, Rows]:
    sums = matmul(x, *args, dtype=jnp.float32)
    return activate(activation, sums).astype(x.dtype), sums.astype(x.dtype)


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
    at_once = -(-len(tiles) // GROUPED_PARTS)

    def multiply_part(part: Int32[Array, ""], out: Array) -> Array:
        first = part * at_once  # A slice is clamped, so the last part may overlap its neighbour.
        own, owner = (lax.dynamic_slice_in_dim(y, first, at_once) for y in (tiles, groups.owner))
        sums = _multiply(own, jax.tree.map(lambda y: y[owner], weights))
        if bias is not None:
            sums += jnp.asarray(bias)[owner, None]
        result = activate(activation, sums, ungated) if activation else sums
        return lax.dynamic_update_slice_in_dim(out, result.astype(x.dtype), first, 0)

    outputs = weights.shape[1] // (2 if activation and not ungated else 1)
    out = jnp.zeros((*tiles.shape[:2], outputs), x.dtype)
    return lax.fori_loop(0, -(-groups.count // at_once), multiply_part, out).reshape(len(x), -1)


def head_matmul(
    x: Float[Array, "tokens heads columns"],
    weights: Float[Array, "heads all_rows width"],
    live: Int32[Array, ""] | None,
    *,
    rows: range,
    transposed: bool,
) -> Float[Array, "tokens heads outputs"]:
    return einsum("thi,hoi->tho", *head_operands(x, weights, rows, transposed)).astype(x.dtype)


def einsum(
    indices: str, x: Float[Array, "..."], y: Float[Array, "..."], dtype: DTypeLike = jnp.float32
) -> Float[Array, "..."]:
    """Multiplies in the type of `x`. By default an accelerator would shorten float32."""
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum(
        indices, x, y.astype(x.dtype), precision=precision, preferred_element_type=dtype
    )


def _multiply(
    x: Float[Array, "*matrices tokens inputs"], weight: Matrix
) -> Float32[Array, "*matrices tokens outputs"]:
    if not isinstance(weight, Quantized) or weight.encoding is not Encoding.FP8:
        return einsum("...ti,...oi->...to", x, dequantized_for(x, weight))
    # Without the barrier, XLA could widen every layer's matrix first and hold them all.
    values, x = lax.optimization_barrier((weight.values, x))
    return _multiply(x, values) * weight.scale[..., None, :]
