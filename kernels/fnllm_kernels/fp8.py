"""Numbers of eight bits: e4m3, which has three bits of mantissa and reaches 448."""

import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

FP8 = jnp.float8_e4m3fn
LARGEST = 448.0
# Of a row's scale. Within these, a weight and the Pallas kernel's factor are normal in bfloat16.
_EXPONENTS = -100, 7


@struct.dataclass
class Quantized:
    """Matrices in FP8, with a scale for each row.

    A scale is a power of two, so every weight is a bfloat16, and a product gives the very bits that
    it would with the `dequantize` matrix.
    """

    values: Float[Array, "*matrices outputs inputs"]
    scale: Float32[Array, "*matrices outputs"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)


Matrix = Float[Array, "*matrices outputs inputs"] | Quantized


def to_fp8(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Rounds to the nearest. A plain cast would make NaN of what is too large."""
    return jnp.clip(x, -LARGEST, LARGEST).astype(FP8)


def quantize(weight: Float[Array, "*matrices outputs inputs"]) -> Quantized:
    """Gives each row the least scale at which it fits. One that is not finite gets NaN."""
    weight = weight.astype(jnp.float32)
    # As integers, since a CPU's maximum of floats may drop a NaN.
    peak = jnp.abs(weight).view(jnp.int32).max(axis=-1).view(jnp.float32)
    fraction, exponent = jnp.frexp(peak)
    exponent = jnp.clip(exponent - 9 + (fraction > LARGEST / 2**9), *_EXPONENTS)
    scale = jnp.where(jnp.isfinite(peak), _power_of_two(exponent), jnp.nan)
    return Quantized(to_fp8(weight * _power_of_two(-exponent)[..., None]), scale)


def dequantize(weight: Matrix, dtype: DTypeLike) -> Float[Array, "*matrices outputs inputs"]:
    """Rounds nothing. A matrix that is not quantised is left as it is."""
    if not isinstance(weight, Quantized):
        return weight
    return (weight.values.astype(jnp.float32) * weight.scale[..., None]).astype(dtype)


def _power_of_two(exponent: Array) -> Float32[Array, "*shape"]:
    return lax.bitcast_convert_type((exponent.astype(jnp.int32) + 127) << 23, jnp.float32)
