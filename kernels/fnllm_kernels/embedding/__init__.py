"""The rows of an embedding that tokens name."""

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from fnllm_kernels.dispatch import NATIVE, PORTABLE, Backend, Kernel
from fnllm_kernels.quantized import Matrix, Quantized, dequantize, take_rows

KERNEL = Kernel(
    __name__,
    {
        Backend.PORTABLE: PORTABLE,
        Backend.XLA: PORTABLE,
        Backend.NATIVE: NATIVE,
        Backend.PALLAS: PORTABLE,
        Backend.DIFFERENTIABLE: PORTABLE,
    },
)


def embed(
    table: Matrix,
    ids: Int32[Array, " tokens"],
    *,
    dtype: DTypeLike,
    backend: Backend,
) -> Float[Array, "tokens width"]:
    """`table[ids]` in `dtype`. An id outside the table gets some row of it."""
    if isinstance(table, Quantized):  # Each element is one product, so every back end agrees.
        return dequantize(take_rows(table, ids), dtype)
    return KERNEL.get("embed", backend)(table, ids, dtype)
