"""XLA's own gather."""

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32


def embed(
    table: Float[Array, "vocab width"], ids: Int32[Array, " tokens"], dtype: DTypeLike
) -> Float[Array, "tokens width"]:
    return table[ids].astype(dtype)
