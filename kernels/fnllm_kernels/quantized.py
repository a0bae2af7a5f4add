"""Matrices of 8 or 4 bits: how they are held, and how they are made from wider ones."""

import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int8, Int32, Shaped

from fnllm_kernels.fixed_order import round_to
from fnllm_kernels.fp8 import FP8, LARGEST, to_fp8

# Codes of 4 bits are packed in blocks of 32 inputs: nibble `j` of halfword `h` is input `8j + h`.
# A shift and a mask then give 8 adjacent inputs in the lanes of a CPU, or of the tensor cores.
BLOCK, NIBBLES = 32, 4
INT4_OFFSET = 8  # A nibble is its code plus this.
E2M1_VALUES = tuple(sign * x for sign in (1, -1) for x in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
GROUP = 64  # Of `quantize`. Nearly every model's widths are multiples of it.

# Of a scale in FP8. Within these, a weight and the Pallas kernel's factor are normal bfloat16.
_EXPONENTS = -100, 7
# A group's range is divided into each of these numbers of steps, and the least error wins. With
# more steps than the codes span, the extremes are clipped and the other weights get a finer grid.
_STEPS = {8: (127.0,), 4: (14.6, 15.0, 15.4, 15.8)}

AnyArray = Array | np.ndarray


class Encoding(enum.StrEnum):
    FP8 = "fp8"  # e4m3, with a power of two for each row, so that every weight is a bfloat16.
    E4M3 = "e4m3"  # With any scales.
    INT8 = "int8"
    INT4 = "int4"
    E2M1 = "e2m1"  # The codes of MXFP4.

    @property
    def bits(self) -> int:
        return 4 if self in (Encoding.INT4, Encoding.E2M1) else 8

    @property
    def is_integer(self) -> bool:
        return self in (Encoding.INT8, Encoding.INT4)

    @property
    def dtype(self) -> np.dtype:
        """Of a matrix's `values`."""
        return np.dtype(np.uint16 if self.bits == 4 else np.int8 if self.is_integer else FP8)


@struct.dataclass
class Quantized:
    """Matrices whose weights are `(code - zero) * scale`, for each group of adjacent inputs.

    A group is whole blocks, or a whole row. The scales of one group lie side by side, as a GPU's
    tile reads them. Those of `Encoding.FP8` have no axis of groups.
    """

    values: Shaped[Array, "*matrices outputs packed_inputs"]
    scale: Float[Array, "*matrices groups outputs"]
    zero: Int8[Array, "*matrices groups outputs"] | None = None
    encoding: Encoding = struct.field(pytree_node=False, default=Encoding.FP8)

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, packed = self.values.shape
        return *outer, packed * (NIBBLES if self.encoding.bits == 4 else 1)

    @property
    def group(self) -> int:
        """The inputs that share a scale."""
        return self.shape[-1] // (1 if self.encoding is Encoding.FP8 else self.scale.shape[-2])

    def __len__(self) -> int:
        return self.values.shape[0]

    def check(self) -> None:
        """Raises unless the arrays fit each other, as the kernels trust them to."""
        *matrices, outputs, inputs = self.shape
        groups = () if self.encoding is Encoding.FP8 else self.scale.shape[-2:-1] or (1,)
        if self.values.dtype != self.encoding.dtype:
            raise ValueError(
                f"{self.encoding} weights are held as {self.encoding.dtype}, "
                f"not as {self.values.dtype}."
            )
        if self.scale.dtype not in (jnp.float16, jnp.bfloat16, jnp.float32):
            raise ValueError(f"Scales are floats of 16 or 32 bits, not {self.scale.dtype}.")
        for name, x in ("scale", self.scale), ("zero", self.zero):
            if x is not None and x.shape != (wanted := (*matrices, *groups, outputs)):
                raise ValueError(f"`{name}` has shape {x.shape}, not {wanted}.")
        if self.zero is not None and not (self.encoding.is_integer and self.zero.dtype == np.int8):
            raise ValueError(f"{self.encoding} weights take no zero points of {self.zero.dtype}.")
        _check_groups(self.encoding, inputs, *groups)


Matrix = Float[Array, "*matrices outputs inputs"] | Quantized


def pack(
    encoding: Encoding,
    codes: Shaped[AnyArray, "*matrices outputs inputs"],
    scale: Float[AnyArray, "*matrices outputs groups"],
    zero: Int8[AnyArray, "*matrices outputs groups"] | None = None,
) -> Quantized:
    """Changes no value, and keeps NumPy arrays on the host.

    Integer codes and zero points are signed int8. The codes of `E2M1` are its bits, from 0 to 15.
    """
    *outer, inputs = codes.shape
    _check_groups(encoding, inputs, scale.shape[-1])
    if encoding.bits == 4:
        nibbles = codes + INT4_OFFSET if encoding.is_integer else codes
        blocks = nibbles.reshape(*outer, -1, NIBBLES, BLOCK // NIBBLES)
        shifted = (blocks[..., j, :].astype(np.uint16) << 4 * j for j in range(NIBBLES))
        codes = functools.reduce(lambda x, y: x | y, shifted).reshape(*outer, -1)
    by_group: Any = scale[..., 0] if encoding is Encoding.FP8 else scale.swapaxes(-1, -2)
    zeros: Any = None if zero is None else zero.swapaxes(-1, -2)
    packed = Quantized(codes, by_group, zeros, encoding)  # type: ignore[arg-type]
    packed.check()
    return packed


def unpack(weight: Quantized) -> tuple[Array, Array, Array | None]:
    """The codes, scales and zero points that `pack` takes."""
    codes, encoding = weight.values, weight.encoding
    if encoding.bits == 4:
        blocks = codes.reshape(*codes.shape[:-1], -1, 1, BLOCK // NIBBLES)
        nibbles = blocks >> np.arange(0, 16, 4, dtype=np.uint16)[:, None] & 0xF
        codes = nibbles.reshape(weight.shape).astype(np.int8)
        codes = codes - INT4_OFFSET if encoding.is_integer else codes
    scale = weight.scale[..., None] if encoding is Encoding.FP8 else weight.scale.swapaxes(-1, -2)
    return codes, scale, None if weight.zero is None else weight.zero.swapaxes(-1, -2)


def dequantize(weight: Matrix, dtype: DTypeLike) -> Float[Array, "*matrices outputs inputs"]:
    """Computes in float32, and rounds to `dtype`. A matrix that is not quantised is left alone."""
    if not isinstance(weight, Quantized):
        return weight
    weight.check()
    codes, scale, zero = unpack(weight)
    is_e2m1 = weight.encoding is Encoding.E2M1
    wide = _from_e2m1(codes) if is_e2m1 else jnp.asarray(codes, jnp.float32)
    wide = wide.reshape(*scale.shape, -1)
    if zero is not None:
        wide -= zero[..., None].astype(jnp.float32)
    wide = (wide * scale[..., None].astype(jnp.float32)).reshape(weight.shape)
    return wide.astype(dtype) if weight.encoding is Encoding.FP8 else round_to(wide, dtype)


def take_rows(weight: Quantized, rows: Int32[Array, " rows"]) -> Quantized:
    """Of one matrix, such as an embedding. An index outside it gets the nearest row."""
    take = functools.partial(jnp.take, indices=rows, mode="clip")
    scale, zero = jax.tree.map(functools.partial(take, axis=-1), (weight.scale, weight.zero))
    return Quantized(take(weight.values, axis=0), scale, zero, weight.encoding)


def quantize(
    weight: Float[Array, "*matrices outputs inputs"],
    encoding: Encoding = Encoding.FP8,
    group: int | None = None,
) -> Quantized:
    """A group's codes depend on that group alone. One that is not finite gets a scale of NaN.

    `FP8` gives each row the least scale at which it fits. The integers have scales in bfloat16,
    or in float16 if the weight is, and `INT4` has zero points. Their `group` is by default 64
    inputs, or else 32, or else the row.
    """
    dtype = jnp.float16 if weight.dtype == jnp.float16 else jnp.bfloat16
    weight, inputs = jnp.asarray(weight, jnp.float32), weight.shape[-1]
    if encoding is Encoding.FP8 and group is None:
        return _quantize_fp8(weight)
    if not encoding.is_integer:
        raise ValueError(f"Only integers can be quantised in groups, and not {encoding}.")
    group = group or next(x for x in (GROUP, BLOCK, inputs) if inputs % x == 0)
    if inputs % group:
        raise ValueError(f"Groups of {group} do not divide {inputs} inputs.")
    groups = weight.reshape(*weight.shape[:-1], -1, group)
    codes, scale, zero = _fit(groups, encoding.bits, dtype)
    return pack(encoding, codes.reshape(weight.shape), scale, zero if encoding.bits == 4 else None)


def _check_groups(encoding: Encoding, inputs: int, groups: int = 1) -> None:
    if (groups > 1 or encoding.bits == 4) and inputs % (groups * BLOCK):
        raise ValueError(
            f"{encoding} weights need groups of a multiple of {BLOCK} inputs, "
            f"not of {inputs / groups:g}."
        )


def _from_e2m1(bits: Int8[AnyArray, "*shape"]) -> Float32[Array, "*shape"]:
    size = bits & 7
    doubled = jnp.where(size < 5, size, jnp.where(size < 7, 2 * size - 4, 12)).astype(jnp.float32)
    return jnp.where(bits < 8, 0.5, -0.5) * doubled


def _quantize_fp8(weight: Float32[Array, "*matrices outputs inputs"]) -> Quantized:
    peak = _peak(weight)
    fraction, exponent = jnp.frexp(peak)
    exponent = jnp.clip(exponent - 9 + (fraction > LARGEST / 2**9), *_EXPONENTS)
    scale = jnp.where(jnp.isfinite(peak), _power_of_two(exponent), jnp.nan)
    return Quantized(to_fp8(weight * _power_of_two(-exponent)[..., None]), scale)


def _fit(
    groups: Float32[Array, "*groups group"], bits: int, dtype: DTypeLike
) -> tuple[Array, Array, Array]:
    """Codes, scales and zero points. With 8 bits, the zero points are 0."""
    top, peak = 2 ** (bits - 1), _peak(groups)[..., None]
    low = groups.min(axis=-1, keepdims=True, initial=0)
    high = groups.max(axis=-1, keepdims=True, initial=0)
    least = 2.0**-17 if dtype == jnp.float16 else 2.0**-100  # So that no scale is 0.
    span = jnp.maximum(high - low if bits == 4 else peak, least)

    def candidate(steps: Any) -> tuple[Array, Array, Array]:
        scale = round_to(span * (1 / steps), dtype).astype(jnp.float32)
        inverse, zero = 1 / scale, jnp.zeros_like(scale)
        if bits == 4:  # The middle of the range meets the middle of the codes.
            zero = jnp.clip(-jnp.floor((low + high) * 0.5 * inverse) - 1, -top, top - 1)
        return jnp.clip(jnp.round(groups * inverse) + zero, -top, top - 1), scale, zero

    def error(steps: float) -> Array:
        codes, scale, zero = candidate(np.float32(steps))
        # In integers, whose sum no order changes.
        missed = (((codes - zero) * scale - groups) * (2**11 / span)).astype(jnp.int32)
        return (missed * missed).sum(axis=-1, keepdims=True)

    steps = jnp.float32(_STEPS[bits])
    best = jnp.stack([error(x) for x in _STEPS[bits]]).argmin(axis=0) if len(steps) > 1 else 0
    codes, scale, zero = candidate(steps[best])
    scale = jnp.where(jnp.isfinite(peak), scale, jnp.nan).astype(dtype)
    return codes.astype(jnp.int8), scale[..., 0], zero[..., 0].astype(jnp.int8)


def _peak(x: Float32[Array, "*rows columns"]) -> Float32[Array, " *rows"]:
    """As integers, since a CPU's maximum of floats may drop a NaN."""
    return jnp.abs(x).view(jnp.int32).max(axis=-1).view(jnp.float32)


def _power_of_two(exponent: Array) -> Float32[Array, "*shape"]:
    return lax.bitcast_convert_type((exponent.astype(jnp.int32) + 127) << 23, jnp.float32)
