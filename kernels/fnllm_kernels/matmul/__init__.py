"""Matrix products with one accumulation order per weight shape."""

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from fnllm_kernels.backend import Backend
from fnllm_kernels.fp8 import Quantized, widened
from fnllm_kernels.matmul import plain, portable
from fnllm_kernels.matmul.activations import Activation
from fnllm_kernels.matmul.groups import Groups
from fnllm_kernels.matmul.lora import Lora, check, lora_shapes

__all__ = [
    "Activation",
    "Groups",
    "Lora",
    "gated_matmul",
    "grouped_matmul",
    "head_matmul",
    "lora_shapes",
    "matmul",
]


def matmul(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "outputs inputs"] | Quantized,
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
        return plain.matmul(x, widened(weight, x.dtype), bias, lora).astype(dtype)
    if lora is not None:
        check(x, weight, lora, slot)
    if backend is Backend.PORTABLE:
        return portable.matmul(x, weight, bias, lora, slot, dtype, live)
    from fnllm_kernels.matmul import pallas

    return pallas.matmul(x, weight, bias, lora, slot, dtype=dtype, backend=backend)


def gated_matmul(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "2*outputs inputs"] | Quantized,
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
        sums = plain.matmul(x, widened(weight, x.dtype), bias, lora)
        return portable.activate(activation, sums).astype(x.dtype)
    if lora is not None:
        check(x, weight, lora, slot)
    if backend is Backend.PORTABLE:
        return portable.gated_matmul(x, weight, bias, lora, slot, activation, live)
    from fnllm_kernels.matmul import pallas

    return pallas.gated_matmul(x, weight, bias, lora, slot, activation=activation, backend=backend)


def grouped_matmul(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "matrices parts*outputs inputs"] | Quantized,
    groups: Groups,
    *,
    activation: Activation | None = None,
    backend: Backend,
) -> Float[Array, "tiles*size outputs"]:
    """Each tile of rows times its own matrix, gated if there is an `activation`.

    The cost follows the real tiles, and the others' rows are unspecified. The Pallas version also
    takes an `x` of one tile, which then serves for all.
    """
    if backend is Backend.PLAIN:
        tiles = x.reshape(len(groups.owner), groups.size, -1)
        own = widened(weights, x.dtype)[groups.owner]
        sums = plain.einsum("gti,goi->gto", tiles, own).reshape(len(x), -1)
        return (portable.activate(activation, sums) if activation else sums).astype(x.dtype)
    if backend is Backend.PORTABLE:
        return portable.grouped_matmul(x, weights, groups, activation)
    from fnllm_kernels.matmul import pallas

    return pallas.grouped_matmul(x, weights, groups, activation=activation, backend=backend)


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
    if backend in (Backend.PALLAS, Backend.INTERPRET):
        from fnllm_kernels.matmul import pallas

        return pallas.head_matmul(x, weights, rows=rows, transposed=transposed, backend=backend)
    own = weights[:, rows.start : rows.stop]
    own = own.swapaxes(1, 2) if transposed else own
    x = x[..., : own.shape[2]]
    if backend is Backend.PLAIN:
        return plain.einsum("thi,hoi->tho", x, own).astype(x.dtype)
    return portable.head_matmul(x, own, live)
