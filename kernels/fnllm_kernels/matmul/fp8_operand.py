"""FP8 weights on their way to the tensor cores, which take them from registers, widened."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Float, Float32

from fnllm_kernels import copies, lanes, mosaic, tensor_cores
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.fp8 import Quantized
from fnllm_kernels.matmul.tile_scheduler import Index
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.tensor_cores import LAYOUT

CHUNK = 64  # The fewest inputs that are widened while those before them are multiplied.

# Few GPUs convert FP8 to bfloat16, so this moves the bits of two numbers into place:
# each byte is sign-extended to a half, shifted, and rid of the sign's copies. The exponent keeps
# its bias, which leaves every number, subnormal or not, too small by `_DEFICIT`.
_MOVE_BITS = """{
  .reg .b32 t;
  prmt.b32 t, $1, 0, 0x9180;
  shl.b32 t, t, 4;
  and.b32 $0, t, 0x87f087f0;
}"""
_DEFICIT = 2.0 ** (127 - 7)

Chunk = Float[Array, "rows chunk"]


class Fp8Operands(NamedTuple):
    """What a product with FP8 weights reads from global memory, past the ring."""

    scale: Ref
    tail: Ref  # Its weights have 16 bits, and do not fit a stage.
    backend: Backend

    def scales(self, rows: pl.Slice) -> Float32[Array, " rows"]:
        return lanes.load(self.scale.at[rows], LAYOUT.reduce(1))

    def chunks(
        self, stage: Ref, scales: Float32[Array, " rows"], dtype: DTypeLike
    ) -> Iterator[Chunk]:
        values, depth = mosaic.load(stage, LAYOUT), stage.shape[1]
        width = 2 * CHUNK if depth >= 8 * CHUNK else CHUNK
        for first in range(0, depth, width):
            wide = _dequantize(values[:, first : first + width], scales, self.backend)
            yield wide if wide.dtype == dtype else wide.astype(jnp.float32).astype(dtype)

    def tail_chunks(self, rows: pl.Slice, first: Index, depth: int) -> Iterator[Chunk]:
        """Past the tail's end the tokens are zeros, so any weights will do."""
        for more in range(0, depth, CHUNK):
            column = jnp.minimum(first + more, self.tail.shape[1] - CHUNK)
            yield mosaic.load(self.tail.at[rows, pl.ds(column, CHUNK)], LAYOUT)


def split(weight: Ref, tail: Ref, backend: Backend) -> tuple[Any, Fp8Operands | None]:
    """A kernel's reference to the matrix that goes through the ring, and the rest if it is FP8."""
    if isinstance(weight, Quantized):
        return weight.values, Fp8Operands(weight.scale, tail, backend)
    return weight, None


def multiply(sums: tensor_cores.Accumulators, parts: list[Iterator[Chunk]], x: Ref) -> None:
    """Adds a stage of `x` times each part's chunks, and waits until the stage has been read."""
    for i, chunks in enumerate(zip(*parts, strict=True)):
        width = chunks[0].shape[1]
        tokens = x.at[:, pl.ds(i * width, width)].transpose((1, 0))
        sums.add(*((chunk, tokens) for chunk in chunks))
        sums.wait(running=len(parts))
    copies.commit()  # Orders the plain reads before the copy that refills the stage.
    sums.wait()


def _dequantize(
    values: Float[Array, "rows chunk"], scales: Float32[Array, " rows"], backend: Backend
) -> Chunk:
    """Exact, as the scales are powers of two."""
    if backend is Backend.INTERPRET:  # It runs no inline Mosaic.
        wide = values.astype(jnp.bfloat16)
    else:
        wide, scales = _move_bits(values), scales * _DEFICIT
    factors = plgpu.layout_cast(lax.broadcast_in_dim(scales, wide.shape, [0]), LAYOUT)
    return wide * factors.astype(jnp.bfloat16)


def _move_bits(values: Float[Array, "rows chunk"]) -> Chunk:
    result = plgpu.ShapeDtypeStruct(values.shape, jnp.bfloat16, layout=LAYOUT)

    @plgpu.inline_mgpu(arg_types=(LAYOUT,), return_type=result)
    def move(_: object, narrow: Any) -> Any:
        half, word = map(ir.IntegerType.get_signless, (16, 32))

        def pair(register: Any) -> Any:
            bits = llvm.zext(word, mgpu.utils.bitcast(register, half))
            moved: Any = llvm.inline_asm(word, [bits], _MOVE_BITS, "=r,r")
            return llvm.bitcast(ir.VectorType.get((2,), ir.BF16Type.get()), moved)

        registers = np.vectorize(pair, [object])(narrow.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=narrow.layout, _is_signed=None)

    return move(values)
