"""Copies between global and shared memory with Ampere's instructions, and with TMA's semantics.

Pallas's own `cp.async` knows neither bounds nor barriers. So this is a primitive with a lowering of
its own, which reaches into Pallas's. Check it against each new version of JAX.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src import state
from jax._src.pallas.mosaic_gpu import lowering
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

from fnllm_kernels.mosaic import LANES, MlirValue, Ref

VECTOR = 16  # The bytes that a lane moves at a time. Every row must begin at a multiple.

# The operands are the two addresses, whether the lane has a part, and whether that is in bounds.
_LOAD = """{{
  .reg .b32 size;
  selp.b32 size, 16, 0, $3;
  @$2 cp.async.cg.shared.global.L2::128B [$0+{shared}], [$1+{far}], 16, size;
}}"""
_STORE = """{{
  .reg .b32 a, b, c, d;
  .reg .pred p;
  and.pred p, $2, $3;
  @p ld.shared.v4.b32 {{a, b, c, d}}, [$0+{shared}];
  @p st.global.v4.b32 [$1+{far}], {{a, b, c, d}};
}}"""


def load(source: Ref, target: Ref, arrived: Ref) -> None:
    """Each lane starts its part of the copy, and arrives at the barrier once that has landed."""
    _bind(source, target, arrived)


def store(source: Ref, target: Ref) -> None:
    _bind(target, source)


def _bind(in_global: Ref, in_shared: Ref, *barrier: Ref) -> None:
    if in_global.shape != in_shared.shape or len(in_shared.shape) > 2:
        raise ValueError(f"Cannot copy between {in_global.shape} and {in_shared.shape}.")
    indexed = in_global if getattr(in_global, "transforms", ()) else in_global.at[...]
    views = indexed, in_shared, *barrier
    leaves, tree = jax.tree.flatten([getattr(x, "transforms", ()) for x in views])
    _copy_p.bind(*(getattr(x, "ref", x) for x in views), *leaves, tree=tree)


_copy_p = Primitive("cp_async")
_copy_p.multiple_results = True


@_copy_p.def_effectful_abstract_eval
def _effects(*avals: Any, tree: Any) -> Any:
    is_load = len(tree.children()) == 3
    return (), {state.ReadEffect(int(not is_load)), state.WriteEffect(int(is_load))}


class _GlobalTile(NamedTuple):
    """Sizes are in bytes."""

    address: Any
    row_stride: int
    rows_left: Any  # Before the end of the array, or None if the tile is surely within it.
    bytes_left: Any


class _SharedTile(NamedTuple):
    """Rows, in strips of `width` bytes."""

    address: Any
    rows: int
    strips: int
    width: int
    strides: tuple[int, ...]  # Of 8 rows, of a strip and of a row.
    is_swizzled: bool


@lowering.register_lowering_rule(_copy_p, mgpu.LoweringSemantics.Lane)
def _lower(ctx: Any, *args: Any, tree: Any) -> tuple[()]:
    count = len(tree.children())
    transforms, avals = tree.unflatten(args[count:]), tree.unflatten(ctx.avals_in[count:])

    def resolve(i: int, stop: int | None = None) -> Any:
        own = avals[i][:stop], transforms[i][:stop]
        return lowering._handle_transforms(ctx, ctx.avals_in[i], args[i], *own)

    size = ctx.avals_in[0].dtype.itemsize
    far = _global_tile(resolve(0, -1)[0], transforms[0][-1].indices, size)
    memory, _, layout = resolve(1)
    near = _shared_tile(memory, size, is_swizzled=bool(layout))
    if count == 3:
        mgpu.warpgroup_barrier()  # Every warp must be done with the target.
    for offsets, operands in _vectors(far, near):
        code = (_LOAD if count == 3 else _STORE).format(**offsets)
        values = [x.registers.item() for x in operands]
        llvm.inline_asm(ir.Type.parse("!llvm.void"), values, code, "r,l,b,b", has_side_effects=True)
    if count == 3:
        index = [_integer(x.indices[0]).registers.item() for x in transforms[2]]
        barrier = args[2][index[0]] if index else args[2]
        nvvm.cp_async_mbarrier_arrive(barrier.get_ptr(), noinc=True)
    return ()


def _global_tile(memory: MlirValue, indices: tuple[Any, ...], size: int) -> _GlobalTile:
    strides = [x * size for x in ir.MemRefType(memory.type).get_strides_and_offset()[0]]
    address, axes = _address(memory, 64), []
    for index, length, stride in zip(indices, memory.type.shape, strides, strict=True):
        start = index.start if isinstance(index, pl.Slice) else index
        address += _integer(start).astype(address.mlir_dtype, is_signed=True) * stride
        if isinstance(index, pl.Slice):
            is_inside = isinstance(start, int) and start + index.size <= length
            axes.append((stride, None if is_inside else length - _integer(start)))
    (row_stride, rows_left), (column_stride, columns_left) = [(0, None), *axes][-2:]
    if column_stride != size or row_stride % VECTOR:
        raise ValueError(f"A copy needs rows of a multiple of {VECTOR} bytes, not {row_stride}.")
    bytes_left = None if columns_left is None else columns_left * size
    return _GlobalTile(address, row_stride, rows_left, bytes_left)


def _shared_tile(memory: MlirValue, size: int, is_swizzled: bool) -> _SharedTile:
    shape, address = memory.type.shape, _address(memory, 32)
    strides = [x * size for x in ir.MemRefType(memory.type).get_strides_and_offset()[0]]
    if is_swizzled:
        (groups, strips, _, width), (*outer, _) = shape, strides
        return _SharedTile(address, 8 * groups, strips, width * size, tuple(outer), True)
    (rows, columns), (stride, _) = [1, *shape][-2:], [0, *strides][-2:]
    if (width := math.gcd(columns * size, 256)) < VECTOR:
        raise ValueError(
            f"A copy needs rows of a multiple of {VECTOR} bytes, not {columns * size}."
        )
    strips = columns * size // width
    return _SharedTile(address, rows, strips, width, (8 * stride, width, stride), False)


def _vectors(far: _GlobalTile, near: _SharedTile) -> Iterator[tuple[dict[str, int], list[Any]]]:
    """The static offsets and the operands of each instruction. Lanes fill whole rows of a strip."""
    lane, across = _integer(mgpu.thread_idx()) & (LANES - 1), near.width // VECTOR
    row, column = lane // across, lane % across * VECTOR
    within = row % 8 * near.strides[2] + column
    if near.is_swizzled:
        within ^= within // 128 % across * VECTOR
    shared = near.address + row // 8 * near.strides[0] + within
    offset = row.astype(far.address.mlir_dtype, is_signed=True) * far.row_stride
    address = far.address + offset + column.astype(offset.mlir_dtype, is_signed=True)
    for first, strip in itertools.product(range(0, near.rows, LANES // across), range(near.strips)):
        has_part = in_bounds = _integer(0) < 1
        if first + LANES // across > near.rows:
            has_part = row < near.rows - first
        if far.rows_left is not None:
            in_bounds &= far.rows_left - row > first
        if far.bytes_left is not None:
            in_bounds &= far.bytes_left - column > strip * near.width
        offsets = {
            "shared": first // 8 * near.strides[0] + strip * near.strides[1],
            "far": first * far.row_stride + strip * near.width,
        }
        yield offsets, [shared, address, has_part, in_bounds]


def _integer(x: Any) -> Any:
    return lowering._ensure_fa(x, jnp.dtype(jnp.int32))


def _address(memory: MlirValue, bits: int) -> Any:
    value = llvm.ptrtoint(ir.IntegerType.get_signless(bits), mgpu.utils.memref_ptr(memory))
    return mgpu.FragmentedArray.splat(value, (), is_signed=True)
