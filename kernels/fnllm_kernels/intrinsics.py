"""Operations that Pallas lacks, in inline Mosaic. The interpreter gets plain JAX in their place."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm
from jaxtyping import Array, Float, Float32

from fnllm_kernels import fp8, gpu_target, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import MlirValue, Ref, RegisterLayout

FP8_CAPABILITY = 8, 9  # From Ada on, a GPU converts to FP8.

Floats = Float[Array, "*shape"]


def fma(a: Floats, b: Floats, c: Floats, layout: RegisterLayout, backend: Backend) -> Floats:
    """`a * b + c`, rounded once.

    Given a sum of two products, the compiler fuses either one, and is free to choose differently
    in each copy of an unrolled loop. That would tie a token's bits to its place in the run.
    """
    if backend is Backend.INTERPRET:
        return (a.astype(jnp.float32) * b + c).astype(c.dtype)
    result = plgpu.ShapeDtypeStruct(c.shape, c.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * 3, return_type=result)
    def fuse(_: object, *operands: MlirValue) -> MlirValue:
        registers = zip(*(x.registers.flat for x in operands), strict=True)
        return assemble([llvm.intr_fma(*three) for three in registers], result)

    return fuse(*(plgpu.layout_cast(x, layout) for x in (a, b, c)))


def multiply(a: Floats, b: Floats, layout: RegisterLayout, backend: Backend) -> Floats:
    """`a * b`, which no compiler fuses into a sum, so that it has one rounding in every kernel."""
    if backend is Backend.INTERPRET:
        return a * b
    return fma(a, jnp.broadcast_to(b, a.shape), jnp.zeros_like(a), layout, backend)


def sum_rows(x: Float32[Array, "rows width"], backend: Backend) -> Float32[Array, " rows"]:
    """A sum in one order. On the GPU the layout fixes it; the CPU's compiler is free to choose."""
    if backend is not Backend.INTERPRET:
        return x.sum(axis=1)
    while x.shape[1] > 1:
        x = jnp.add(*jnp.split(x, 2, axis=1))
    return x[:, 0]


def reinterpret(x: Array, layout: RegisterLayout, result: Any, backend: Backend) -> Array:
    """Takes each lane's registers for those of `result`, a `plgpu.ShapeDtypeStruct`, at no cost.

    This is a bitcast and a reshape, but for an order of elements that the two layouts decide.
    """
    if backend is Backend.INTERPRET:
        bits = lax.bitcast_convert_type(x, jnp.uint16)
        halves = (2,) if result.dtype == jnp.float32 else ()
        return lax.bitcast_convert_type(bits.reshape(*result.shape, *halves), result.dtype)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def cast(_: object, x: MlirValue) -> MlirValue:
        element = mgpu.utils.dtype_to_ir_type(result.dtype)
        vector = ir.VectorType.get((result.layout.to_mgpu().vector_length,), element)
        return assemble([llvm.bitcast(vector, register) for register in x.registers.flat], result)

    return cast(x)


def concatenate(tiles: list[Array], layout: RegisterLayout) -> Array:
    """Sets matrices side by side, at no cost. JAX 0.10 cannot lower `jnp.concatenate`."""
    if len(tiles) == 1 or mosaic.is_interpreted():
        return jnp.concatenate(tiles, axis=1)
    shape = len(tiles[0]), sum(x.shape[1] for x in tiles)
    result = plgpu.ShapeDtypeStruct(shape, tiles[0].dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * len(tiles), return_type=result)
    def join(_: object, *arrays: MlirValue) -> MlirValue:
        return assemble(list(np.concatenate([x.registers for x in arrays], axis=1).flat), result)

    return join(*tiles)


def to_fp8(x: Floats) -> Float[Array, "*shape"]:
    """`fp8.to_fp8`. Ampere has no instruction for it, and gets the same bits from integers."""
    if gpu_target.current().capability >= FP8_CAPABILITY:
        return fp8.to_fp8(x)
    bits = functools.partial(lax.bitcast_convert_type, new_dtype=jnp.int32)
    size = jnp.minimum(jnp.abs(x), fp8.LARGEST)
    # Drops 20 bits of the mantissa, with ties to even, and takes the exponent's bias from 127 to 7.
    normal = ((bits(size) + (2**19 - 1) + ((bits(size) >> 20) & 1)) >> 20) - (120 << 3)
    # The last place of 2**14 is worth 2**-9, as a subnormal's is, so this sum rounds as they do.
    subnormal = bits(size + 2.0**14) & 0xF
    code = jnp.where(size < 2.0**-6, subnormal, normal) | ((bits(x) >> 24) & 0x80)
    return lax.bitcast_convert_type(jnp.where(x == x, code, 0x7F).astype(jnp.int8), fp8.FP8)


def load_masked(ref: Ref, shape: tuple[int, ...], layout: RegisterLayout) -> Array:
    """Reads floats from global memory into registers with longer rows, which end in zeros."""
    if mosaic.is_interpreted():
        return jnp.pad(ref[...], [(0, x - y) for x, y in zip(shape, ref.shape, strict=True)])
    result = plgpu.ShapeDtypeStruct(shape, ref.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(mosaic.READ_ONLY,), return_type=result)
    def load(_: object, memory: MlirValue) -> MlirValue:
        tiled = layout.to_mgpu()
        vector = ir.VectorType.get((tiled.vector_length,), memory.type.element_type)
        registers = [
            arith.select(is_inside, llvm.load(vector, address), mgpu.c(0, vector))
            for address, is_inside in _register_addresses(memory, shape, tiled)
        ]
        return assemble(registers, result)

    return load(ref)


def store_masked(ref: Ref, x: Array, layout: RegisterLayout) -> None:
    """Writes to global memory as much of each row as fits."""
    if mosaic.is_interpreted():
        mosaic.store(ref, x[..., : ref.shape[-1]])
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def store(_: object, memory: MlirValue, bits: MlirValue) -> None:
        places = _register_addresses(memory, x.shape, bits.layout)
        for register, (address, is_inside) in zip(bits.registers.flat, places, strict=True):
            with mgpu.when(is_inside):
                llvm.store(register, address)

    store(ref, lax.bitcast_convert_type(x, f"int{8 * x.itemsize}"))  # LLVM has no FP8.


def wgmma_fence(backend: Backend) -> None:
    """Before a `wgmma` in a loop. If ptxas has to add this itself, it may serialise them all."""
    if backend is not Backend.INTERPRET:
        plgpu.inline_mgpu()(lambda _: nvvm.wgmma_fence_aligned() and None)()


def prefetch(ref: Ref, backend: Backend) -> None:
    """Asks for a contiguous vector in global memory to be brought to the L2 cache, on Hopper."""
    if backend is Backend.INTERPRET or not gpu_target.current().is_hopper:
        return
    code = f"cp.async.bulk.prefetch.L2.global [$0], {ref.size * ref.dtype.itemsize};"

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def ask(_: object, memory: MlirValue) -> None:
        void, address = ir.Type.parse("!llvm.void"), mgpu.utils.memref_ptr(memory)
        with mgpu.single_thread(scope=mgpu.ThreadSubset.WARPGROUP):
            llvm.inline_asm(void, [address], code, "l", has_side_effects=True)

    ask(ref)


def assemble(registers: list[MlirValue], like: MlirValue) -> MlirValue:
    """A lane's registers as an array of floats, given its `plgpu.ShapeDtypeStruct`."""
    layout = like.layout.to_mgpu()
    array = np.fromiter(registers, object).reshape(layout.registers_shape(like.shape))
    return mgpu.FragmentedArray(_registers=array, _layout=layout, _is_signed=None)


def _register_addresses(
    memory: MlirValue, shape: tuple[int, ...], layout: Any
) -> Iterator[tuple[MlirValue, MlirValue]]:
    """Each register's address and whether it is within its row. If not, it is the row's start."""
    (*strides, _), columns = memory.type.get_strides_and_offset()[0], memory.type.shape[-1]
    if any(x % layout.vector_length for x in (*strides, columns)):
        raise ValueError(f"Rows of {memory.type} are not whole vectors of {layout.vector_length}.")
    start, end = (mgpu.c(x, ir.IndexType.get()) for x in (0, columns))
    for *row, column in layout.thread_idxs(shape):
        is_inside = arith.cmpi(arith.CmpIPredicate.ult, column, end)
        element = mgpu.memref_slice(memory, (*row, arith.select(is_inside, column, start)))
        yield mgpu.utils.memref_ptr(element), is_inside
