"""Numbers of eight bits: e4m3, which has three bits of mantissa and reaches 448."""

import jax.numpy as jnp
from jaxtyping import Array, Float

FP8 = jnp.float8_e4m3fn
LARGEST = 448.0


def to_fp8(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Rounds to the nearest. A plain cast would make NaN of what is too large."""
    return jnp.clip(x, -LARGEST, LARGEST).astype(FP8)
