"""Matrix products with one accumulation order per weight shape."""

import functools

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from fnllm_kernels import derivatives
from fnllm_kernels.dispatch import (
    DIFFERENTIABLE,
    NATIVE,
    PALLAS,
    PERSISTENT,
    PORTABLE,
    XLA,
    Backend,
    Kernel,
)
from fnllm_kernels.matmul import differentiable
from fnllm_kernels.matmul.activations import Activation, AnyActivation, ClampedSwiglu, SoftCap
from fnllm_kernels.matmul.groups import Groups
from fnllm_kernels.matmul.lora import Lora, lora_shapes
from fnllm_kernels.quantized import Quantized

__all__ = [
    "Activation",
    "AnyActivation",
    "ClampedSwiglu",
    "Groups",
    "Lora",
    "SoftCap",
    "gated_matmul",
    "grouped_matmul",
    "head_matmul",
    "lora_shapes",
    "matmul",
]

KERNEL = Kernel(
    __name__,
    {
        Backend.PORTABLE: PORTABLE,
        Backend.XLA: XLA,
        Backend.NATIVE: NATIVE,
        Backend.PALLAS: PALLAS,
        Backend.PERSISTENT: PERSISTENT,
        Backend.DIFFERENTIABLE: DIFFERENTIABLE,
    },
)


def matmul(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "outputs inputs"] | Quantized,
    bias: Float[Array, " outputs"] | None = None,
    lora: Lora | None = None,
    *,
    slot: Int32[Array, " tokens"] | None = None,
    dtype: DTypeLike,
    activation: AnyActivation | None = None,
    live: Int32[Array, ""] | None = None,
    backend: Backend,
) -> Float[Array, "tokens outputs"]:
    """`activation(x @ weight.T + bias)`, computed in float32 and rounded once to `dtype`.

    With `lora`, a token's sum also takes the update in its `slot`. A token whose slot is past the
    last gets the bits that it would without `lora`. Rows from `live` on are unspecified.
    """
    product = KERNEL.get("matmul", backend)
    return product(x, weight, bias, lora, slot, live, dtype=dtype, activation=activation)


def gated_matmul(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "2*outputs inputs"] | Quantized,
    bias: Float[Array, " 2*outputs"] | None = None,
    lora: Lora | None = None,
    *,
    slot: Int32[Array, " tokens"] | None = None,
    activation: AnyActivation = Activation.SILU,
    live: Int32[Array, ""] | None,
    backend: Backend,
) -> Float[Array, "tokens outputs"]:
    """`activation(gate) * up`, the halves of one product. Rows from `live` on are unspecified."""
    product = KERNEL.get("gated_matmul", backend)
    return product(x, weight, bias, lora, slot, live, activation=activation)


@derivatives.differentiates(gated_matmul)
def _differentiable_gated_matmul(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "2*outputs inputs"] | Quantized,
    bias: Float[Array, " 2*outputs"] | None = None,
    lora: Lora | None = None,
    *,
    slot: Int32[Array, " tokens"] | None = None,
    activation: AnyActivation = Activation.SILU,
    live: Int32[Array, ""],
    backend: Backend,
) -> Float[Array, "tokens outputs"]:
    """The backward pass keeps the gates and the values, so that it need not multiply again."""
    args, product = (x, weight, bias, lora, slot), KERNEL.get("gated_matmul_and_sums", backend)
    gated, sums = derivatives.constant(product, *args, live, activation=activation)
    plain_sums = functools.partial(differentiable.matmul, *args, None, dtype=x.dtype)
    is_narrow = isinstance(weight, Quantized)  # Its widened copy is not worth keeping.
    sums = derivatives.with_gradient_of(
        sums, derivatives.recomputed(plain_sums) if is_narrow else plain_sums()
    )
    plain = functools.partial(differentiable.gated, activation)
    if not backend.is_pallas:
        return derivatives.with_gradient_of(gated, derivatives.recomputed(plain, sums))
    from fnllm_kernels.matmul.gate_backward import gate_backward  # Mosaic is slow to import.

    def backward(sums: Array, _: Array, cotangent: Array) -> Array:
        return gate_backward(activation, backend, sums, cotangent)

    return derivatives.with_backward_kernel(plain, backward, sums, gated)


def grouped_matmul(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "matrices parts*outputs inputs"] | Quantized,
    groups: Groups,
    bias: Float[Array, "matrices parts*outputs"] | None = None,
    *,
    activation: AnyActivation | None = None,
    ungated: bool = False,
    backend: Backend,
) -> Float[Array, "tiles*size outputs"]:
    """Each tile of rows times its own matrix. An `activation` gates it, unless it is `ungated`.

    The cost follows the real tiles, and the others' rows are unspecified. The Pallas version also
    takes an `x` of one tile, which then serves for all.
    """
    product = KERNEL.get("grouped_matmul", backend)
    return product(x, weights, groups, activation=activation, bias=bias, ungated=ungated)


def head_matmul(
    x: Float[Array, "tokens heads columns"],
    weights: Float[Array, "heads all_rows width"],
    rows: range,
    *,
    transposed: bool = False,
    live: Int32[Array, ""] | None,
    backend: Backend,
) -> Float[Array, "tokens heads outputs"]:
    """The first columns of each head times those `rows` of the head's own matrix.

    The rows are the outputs, or if `transposed` the inputs. Rows from `live` on are unspecified.
    """
    return KERNEL.get("head_matmul", backend)(x, weights, live, rows=rows, transposed=transposed)
