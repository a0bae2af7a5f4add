"""The rows of an embedding that tokens name."""

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from fnllm_kernels.dispatch import NATIVE, PORTABLE, Backend, Kernel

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
    table: Float[Array, "vocab width"],
    ids: Int32[Array, " tokens"],
    *,
    dtype: DTypeLike,
    backend: Backend,
) -> Float[Array, "tokens width"]:
    """`table[ids]` in `dtype`. An id outside the table gets some row of it."""
    return KERNEL.get("embed", backend)(table, ids, dtype)
