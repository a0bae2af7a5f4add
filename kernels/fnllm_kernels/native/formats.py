"""Conversions between float32 and the bits of narrower floats."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fnllm_kernels.fp8 import FP8, LARGEST
from fnllm_kernels.native.values import Value, minimum, where


def decode(bits: Value, dtype: DTypeLike) -> Value:
    """`bits` are unsigned integers of the dtype's size. It rounds nothing."""
    if dtype == np.float32:
        return bits.view(np.float32)
    if dtype == jnp.bfloat16:
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if dtype == np.float16:
        return bits.view(np.float16).astype(np.float32)
    if dtype == FP8:  # Its sign, exponent and mantissa make a float16 that is 256 times smaller.
        half = bits.view(np.int8).astype(np.uint16) << 7 & 0xBFFF
        return decode(where(half & 0x3F80 == 0x3F80, 0x7E00, half), np.float16) * 256
    raise ValueError(f"The native kernels cannot read {np.dtype(dtype)}.")


def encode(x: Value, dtype: DTypeLike) -> Value:
    """Rounds to the nearest, and a tie to even. What is too large for FP8 becomes its largest."""
    bits, is_nan = x.view(np.uint32), x != x
    if dtype == np.float32:
        return bits
    if dtype == jnp.bfloat16:
        return where(is_nan, 0x7FC0, _drop_bits(bits, 16)).astype(np.uint16)
    if dtype == FP8:
        size = minimum(abs(x), LARGEST)
        normal = _drop_bits(size.view(np.uint32), 20) - ((127 - 7) << 3)
        subnormal = (size + 2**14).view(np.uint32) & 0xF  # The sum's last place is FP8's least.
        signed = where(size < 2**-6, subnormal, normal) | bits >> 24 & 0x80
        return where(is_nan, 0x7F, signed).astype(np.uint8)
    raise ValueError(f"The native kernels cannot write {np.dtype(dtype)}.")


def round_to(x: Value, dtype: DTypeLike) -> Value:
    """The nearest number of that dtype, as a float32."""
    return decode(encode(x, dtype), dtype)


def _drop_bits(bits: Value, count: int) -> Value:
    return (bits + (2 ** (count - 1) - 1) + (bits >> count & 1)) >> count
