"""From quantised codes in registers to the weights of `dequantize`, bit for bit.

A register holds two neighbours, and as far as possible each instruction works on both. The
interpreter runs no PTX, so it unpacks with plain JAX, and shares the arithmetic after that.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Float, Int8, Shaped

from fnllm_kernels import intrinsics, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.quantized import INT4_OFFSET, NIBBLES, Encoding, Quantized, dequantize
from fnllm_kernels.tensor_cores import LAYOUT, along_rows

Codes = Shaped[Array, "rows packed_columns"]
Weights = Float[Array, "rows columns"]

# Few GPUs convert narrow floats to bfloat16, so these move their bits into place. The exponent
# keeps its bias, which leaves every number, subnormal or not, too small by this factor.
DEFICITS = {Encoding.FP8: 2.0**120, Encoding.E4M3: 2.0**120, Encoding.E2M1: 2.0**126}
# Each byte is sign-extended to a half, shifted, and rid of the sign's copies.
_MOVE_E4M3 = """{
  .reg .b32 t;
  prmt.b32 t, $1, 0, 0x9180;
  shl.b32 t, t, 4;
  and.b32 $0, t, 0x87f087f0;
}"""
# The product copies the nibble to bits 12 to 15, for its sign, and to bits 6 to 9, for the rest.
_MOVE_E2M1 = """{{
  .reg .b32 t;
  shr.u32 t, $1, {byte};
  and.b32 t, t, {nibble:#x};
  mul.lo.u32 t, t, {copies:#x};
  and.b32 $0, t, 0x81c081c0;
}}"""
# The nibble becomes the mantissa of a number whose last place is worth 1. 0xea is `a & b | c`.
_MOVE_INT4 = """{{
  .reg .b32 t;
  shr.u32 t, $1, {shift};
  lop3.b32 $0, t, 0x000f000f, {base:#x}, 0xea;
}}"""
# The same for a byte's lower 7 bits, less its sign's 128. Mosaic's own conversion needs Hopper.
_MOVE_INT8 = """{{
  .reg .b32 t, low, sign, one;
  prmt.b32 t, $1, 0, 0x4140;
  lop3.b32 low, t, 0x007f007f, {base:#x}, 0xea;
  lop3.b32 sign, t, 0x00800080, {negated:#x}, 0xea;
  mov.b32 one, {one:#x};
  fma.rn.{type}x2 $0, low, one, sign;
}}"""


def widen(
    encoding: Encoding,
    codes: Codes,
    scale: Float[Array, " rows"],
    zero: Int8[Array, " rows"] | None,
    dtype: DTypeLike,
) -> Weights:
    """The codes are all of one group. Only the last multiplication rounds."""
    if encoding is Encoding.FP8:  # Its scales leave room for the deficit, and round nothing.
        moved, deficit = _floats(encoding, codes)
        wide = moved * along_rows(scale * deficit, moved.shape).astype(jnp.bfloat16)
        return wide if wide.dtype == dtype else wide.astype(jnp.float32).astype(dtype)
    if encoding.is_integer:
        exact = _integers(encoding, codes, zero, dtype)
    else:
        moved, deficit = _floats(encoding, codes)
        exact = moved * deficit
    if exact.dtype == scale.dtype == dtype:
        return exact * along_rows(scale, exact.shape)
    if encoding is Encoding.INT4 and (scale.dtype, dtype) == (jnp.float16, jnp.bfloat16):
        return _times_float16(exact, scale)
    wide = exact.astype(jnp.float32) * along_rows(scale.astype(jnp.float32), exact.shape)
    return wide.astype(dtype)


def unpacking_ptx(encoding: Encoding, dtype: DTypeLike) -> list[str]:
    """For each 8 columns in turn, the code that makes a lane's pair of `dtype` from a register."""
    base, negated, one = (_bits(x, dtype) * 0x10001 for x in (_base(dtype), -_base(dtype), 1))
    if encoding is Encoding.INT8:
        name = "bf16" if dtype == jnp.bfloat16 else "f16"
        return [_MOVE_INT8.format(base=base, negated=negated, one=one, type=name)]
    if encoding is Encoding.INT4:
        return [_MOVE_INT4.format(shift=4 * j, base=base) for j in range(NIBBLES)]
    if encoding is Encoding.E2M1:
        return [
            _MOVE_E2M1.format(byte=byte, nibble=0x000F000F << shift, copies=0x1040 >> shift)
            for byte in (0, 8)
            for shift in (0, 4)
        ]
    return [_MOVE_E4M3]


def _floats(encoding: Encoding, codes: Codes) -> tuple[Weights, float]:
    """In bfloat16, and the factor by which they are too small."""
    if mosaic.is_interpreted():  # A CPU would flush the subnormal ones.
        return _plainly(encoding, codes).astype(jnp.bfloat16), 1.0
    return _unpack(encoding, codes, jnp.bfloat16), DEFICITS[encoding]


def _integers(
    encoding: Encoding, codes: Codes, zero: Int8[Array, " rows"] | None, dtype: DTypeLike
) -> Weights:
    """`code - zero`, which either 16-bit type holds exactly."""
    if encoding is Encoding.INT8:
        wide = codes.astype(dtype) if mosaic.is_interpreted() else _unpack(encoding, codes, dtype)
        return wide if zero is None else wide - along_rows(zero.astype(dtype), wide.shape)
    offset = _base(dtype) + INT4_OFFSET
    if mosaic.is_interpreted():
        wide = (_plainly(encoding, codes) + offset).astype(dtype)
    else:
        wide = _unpack(encoding, codes, dtype)
    if zero is None:
        return wide - offset
    bits = zero.astype(jnp.int16) + _bits(offset, dtype)  # Faster than a conversion.
    return wide - along_rows(lax.bitcast_convert_type(bits, dtype), wide.shape)


def _times_float16(small: Weights, scale: Float[Array, " rows"]) -> Weights:
    """A float16 is a bfloat16 and 3 more bits, whose product with 4 bits is exact in bfloat16."""
    high = (wide := scale.astype(jnp.float32)).astype(jnp.bfloat16)
    low = (wide - high.astype(jnp.float32)).astype(jnp.bfloat16)
    high, low = (along_rows(x, small.shape) for x in (high, low))
    backend = Backend.INTERPRET if mosaic.is_interpreted() else Backend.PALLAS
    return intrinsics.fma(small, high, small * low, LAYOUT, backend)


def _base(dtype: DTypeLike) -> float:
    """The least number whose last place is worth 1."""
    return 2.0 ** jnp.finfo(dtype).nmant


def _bits(x: float, dtype: DTypeLike) -> int:
    return np.array(x, dtype).view(np.uint16).item()


@functools.partial(jax.jit, static_argnums=0)  # A kernel itself may hold no constant array.
def _plainly(encoding: Encoding, codes: Codes) -> Weights:
    ones = jnp.ones((len(codes),) if encoding is Encoding.FP8 else (1, len(codes)))
    return dequantize(Quantized(codes, ones, encoding=encoding), jnp.float32)


def _unpack(encoding: Encoding, codes: Codes, dtype: DTypeLike) -> Weights:
    pieces = unpacking_ptx(encoding, dtype)
    shape = len(codes), codes.shape[1] * len(pieces)
    result = plgpu.ShapeDtypeStruct(shape, np.dtype(dtype), layout=LAYOUT)

    @plgpu.inline_mgpu(arg_types=(LAYOUT,), return_type=result)
    def unpack(_: object, narrow: Any) -> Any:
        own, word = map(ir.IntegerType.get_signless, (16 * codes.itemsize, 32))
        pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))

        def move(register: Any, code: str) -> Any:
            bits = mgpu.utils.bitcast(register, own)
            bits = bits if own == word else llvm.zext(word, bits)
            return llvm.bitcast(pair, llvm.inline_asm(word, [bits], code, "=r,r"))  # type: ignore[arg-type]

        # The registers' first two axes count tiles of 64 rows and of 8 columns.
        moved = [np.vectorize(move, [object])(narrow.registers, code) for code in pieces]
        return intrinsics.assemble(list(np.stack(moved, axis=2).flat), result)

    return unpack(codes)
