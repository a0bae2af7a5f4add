"""Matrix products with one accumulation order per weight shape."""

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from fnllm_kernels.backend import Backend
from fnllm_kernels.matmul import plain, portable
from fnllm_kernels.matmul.activations import Activation
from fnllm_kernels.matmul.lora import Lora, check, lora_shapes

__all__ = ["Activation", "Lora", "gated_matmul", "lora_shapes", "matmul"]


def matmul(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "outputs inputs"],
    bias: Float[Array, " outputs"] | None = None,
    lora: Lora | None = None,
    *,
    slot: Int32[Array, " tokens"] | None = None,
    dtype: DTypeLike,
    live: Int32[Array, ""] | None = None,
    backend: Backend,
) -> Float[Array, "tokens outputs"]:
    """`x @ weight.T + bias`, summed in float32 and rounded once to `dtype`.

    With `lora`, a token's sum also takes the update in its `slot`. A token whose slot is past the
    last gets the bits that it would without `lora`. Rows from `live` on are unspecified.
    """
    if backend is Backend.PLAIN:
        return plain.matmul(x, weight, bias, lora).astype(dtype)
    if lora is not None:
        check(x, weight, lora, slot)
    if backend is Backend.PORTABLE:
        return portable.matmul(x, weight, bias, lora, slot, dtype, live)
    from fnllm_kernels.matmul import pallas

    return pallas.matmul(x, weight, bias, lora, slot, dtype=dtype, backend=backend)


def gated_matmul(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "2*outputs inputs"],
    bias: Float[Array, " 2*outputs"] | None = None,
    lora: Lora | None = None,
    *,
    slot: Int32[Array, " tokens"] | None = None,
    activation: Activation = Activation.SILU,
    live: Int32[Array, ""] | None,
    backend: Backend,
) -> Float[Array, "tokens outputs"]:
    """`activation(gate) * up`, the halves of one product. Rows from `live` on are unspecified."""
    if backend is Backend.PLAIN:
        return portable.activate(activation, plain.matmul(x, weight, bias, lora)).astype(x.dtype)
    if lora is not None:
        check(x, weight, lora, slot)
    if backend is Backend.PORTABLE:
        return portable.gated_matmul(x, weight, bias, lora, slot, activation, live)
    from fnllm_kernels.matmul import pallas

    return pallas.gated_matmul(x, weight, bias, lora, slot, activation=activation, backend=backend)
