"""How blocks wait for one another, in PTX. The interpreter gets plain JAX in its place.

A buffer starts with all its bits set, which is a NaN that no arithmetic gives. A reader polls the
data itself until none of it is so. That takes half the trips through the L2 cache that a flag or a
barrier would. A wait of several seconds can only be a bug, and stops the kernel with an error.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref
from jaxtyping import Array, Bool, Int32, Shaped

from fnllm_kernels import intrinsics
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import SCALAR, MlirValue, Ref, RegisterLayout

UNWRITTEN = -1
MOST_TRIES = 2**24
TRIES_FOR_ALL_BLOCKS = 64  # About 25 µs.

# `attempt` sets `again`. The vote keeps a warp's threads together.
_RETRY = """{{
  .reg .pred again, wanted;
  .reg .b32 tries, most;
  .reg .b16 low, high;
  mov.b32 tries, 0;
retry:
  add.u32 tries, tries, 1;
  setp.gt.u32 again, tries, {most_tries};
  @again trap;
  {attempt}
  vote.sync.any.pred again, again, -1;
  @again bra.uni retry;
}}"""
# By the size of an element: how to find the greatest, and whether that one is unwritten.
_FIND_UNWRITTEN = {
    2: ("max.u16x2", "mov.b32 {low, high}, most; max.u16 low, low, high;", "u16 again, low"),
    4: ("max.u32", "", "u32 again, most"),
}
# $0 is this block's rank, $1 the number of ranks, $2 the roster's address and $3 the grid's size.
# Whole warps wait. After a loop of one thread, ptxas would no longer trust any value to be uniform.
_COUNT_BLOCKS = f"""{{
  .reg .pred again, leads;
  .reg .b32 tries, arrived;
  mov.b32 tries, %tid.x;
  setp.eq.u32 leads, tries, 0;
  @leads atom.relaxed.gpu.global.add.u32 $0, [$2], 1;
  add.u32 $0, $0, 1;
  mov.b32 tries, 0;
retry:
  ld.relaxed.gpu.global.u32 arrived, [$2];
  add.u32 arrived, arrived, 1;
  add.u32 tries, tries, 1;
  setp.lt.u32 again, arrived, $3;
  setp.lt.and.u32 again, tries, {TRIES_FOR_ALL_BLOCKS}, again;
  vote.sync.any.pred again, again, -1;
  @again bra.uni retry;
  @leads atom.relaxed.gpu.global.cas.b32 $1, [$2+4], {UNWRITTEN}, arrived;
  setp.eq.s32 again, $1, {UNWRITTEN};
  @again mov.b32 $1, arrived;
}}"""


def poll(
    refs: Sequence[Ref],
    layout: RegisterLayout,
    backend: Backend,
    where: Bool[Array, "*shape"] | None = None,
    shape: tuple[int, ...] | None = None,
) -> list[Array]:
    """Loads parts of buffers, of one dtype, once they are written. It is zero but for `where`.

    `where` must be the same for the neighbours that a lane holds. Vectors may be given a `shape`.
    """
    if backend is Backend.INTERPRET:
        loaded = (_interpret_poll(ref, True if where is None else where) for ref in refs)
        return [x.reshape(shape or x.shape) for x in loaded]
    results = [plgpu.ShapeDtypeStruct(shape or x.shape, x.dtype, layout=layout) for x in refs]
    masks, tiled = [] if where is None else [where], layout.to_mgpu()

    @plgpu.inline_mgpu(
        arg_types=([plgpu.RefType()] * len(refs), [layout] * len(masks)), return_type=results
    )
    def load(_: object, memories: list[MlirValue], masks: list[MlirValue]) -> list[MlirValue]:
        memories = [mgpu.memref_reshape(x, shape) if shape else x for x in memories]
        addresses = [
            mgpu.utils.memref_ptr(mgpu.memref_slice(memory, index))
            for memory, like in zip(memories, results, strict=True)
            for index in tiled.thread_idxs(like.shape)
        ]
        wanted = [_first_element(x) for mask in masks for x in mask.registers.flat] * len(refs)
        registers = iter(_poll(addresses, wanted, refs[0].dtype, tiled.vector_length))
        counts = (math.prod(tiled.registers_shape(x.shape)) for x in results)
        own = ([next(registers) for _ in range(n)] for n in counts)
        return [intrinsics.assemble(*x) for x in zip(own, results, strict=True)]

    return load(list(refs), masks)


def poll_scalars(refs: Sequence[Ref], backend: Backend) -> list[Shaped[Array, ""]]:
    """The same for single int32 or float32 elements."""
    if backend is Backend.INTERPRET:
        return [_interpret_poll(ref, True)[0] for ref in refs]
    dtype = refs[0].dtype
    results = [plgpu.ShapeDtypeStruct((), dtype, layout=SCALAR)] * len(refs)

    @plgpu.inline_mgpu(arg_types=([plgpu.RefType()] * len(refs),), return_type=results)
    def load(_: object, memories: list[MlirValue]) -> list[MlirValue]:
        loaded = map(_first_element, _poll([*map(mgpu.utils.memref_ptr, memories)], [], dtype, 1))
        is_signed = mgpu.utils.is_signed(dtype)
        return [mgpu.FragmentedArray.splat(x, (), is_signed=is_signed) for x in loaded]

    return load(list(refs))


def signal(counter: Ref, backend: Backend) -> None:
    """Counts one more, and releases what the warpgroup has stored."""
    if backend is Backend.INTERPRET:
        counter[0] += 1
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def add(_: object, memory: MlirValue) -> None:
        with mgpu.single_thread(scope=mgpu.ThreadSubset.WARPGROUP):
            _assembly("red.release.gpu.global.add.u32 [$0], 1;", [mgpu.utils.memref_ptr(memory)])

    add(counter)


def await_signals(counter: Ref, signals: Int32[Array, ""], backend: Backend) -> None:
    """Afterwards plain loads see what was stored before each `signal`."""
    final = UNWRITTEN + signals
    if backend is Backend.INTERPRET:
        _interpret_retry(lambda: counter[0], lambda seen: seen != final)
        return
    attempt = "ld.acquire.gpu.global.u32 most, [$0]; setp.ne.u32 again, most, $1;"

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
    def wait(_: object, memory: MlirValue, final: MlirValue) -> None:
        code = _RETRY.format(most_tries=MOST_TRIES, attempt=attempt)
        _assembly(code, [mgpu.utils.memref_ptr(memory), final.registers.item()])

    wait(counter, final)


def count_resident_blocks(roster: Ref, place: Ref, blocks: int, backend: Backend) -> None:
    """For warpgroup 0. Writes this block's rank, and the number of ranks, to `place` in shared memory.

    On a GPU that is shared, some blocks may start only when others have ended, so waiting for them
    would hang. The first block to have seen all arrive, or to tire of waiting, closes the `roster`.
    Those that arrived later get a rank past the last.
    """
    if backend is Backend.INTERPRET:  # It runs one block at a time.
        place[0] = roster[0] = roster[0] + 1
        place[1] = jnp.int32(1)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),) * 2)
    def count(_: object, roster: MlirValue, place: MlirValue) -> None:
        size, zero = (mgpu.c(x, ir.IntegerType.get_signless(32)) for x in (blocks, 0))
        words = _assembly(_COUNT_BLOCKS, [mgpu.utils.memref_ptr(roster), size], results=2)
        with mgpu.when(arith.cmpi(arith.CmpIPredicate.eq, mgpu.thread_idx(), zero)):
            for i, word in enumerate(words):
                memref.store(word, place, [mgpu.c(i, ir.IndexType.get())])

    count(roster, place)


def _poll(
    addresses: list[MlirValue], wanted: list[MlirValue], dtype: np.dtype, length: int
) -> list[MlirValue]:
    """A vector of that length from each address. All the loads of an attempt overlap."""
    each = length * dtype.itemsize // 4
    words, lines = each * len(addresses), ["mov.b32 most, 0;"]
    for i in range(len(addresses)):
        own = [f"${i * each + j}" for j in range(each)]
        if wanted:
            lines += [f"mov.b32 {x}, 0;" for x in own]
        guard = f"@${words + len(addresses) + i} " if wanted else ""
        shape = f".v{each}.b32 {{{', '.join(own)}}}" if each > 1 else f".b32 {own[0]}"
        lines.append(f"{guard}ld.relaxed.gpu.global{shape}, [${words + i}];")
    greater, fold, operands = _FIND_UNWRITTEN[dtype.itemsize]
    lines += [f"{greater} most, most, ${i};" for i in range(words)]
    lines += [fold, f"setp.eq.{operands}, {256**dtype.itemsize - 1};"]
    code = _RETRY.format(most_tries=MOST_TRIES, attempt="\n  ".join(lines))
    loaded = _assembly(code, [*addresses, *wanted], results=words)
    vector = ir.VectorType.get((length,), mgpu.utils.dtype_to_ir_type(dtype))
    return [_join(loaded[i : i + each], vector) for i in range(0, words, each)]


def _assembly(code: str, operands: list[MlirValue], results: int = 0) -> list[MlirValue]:
    """Runs PTX that gives 32-bit words. No other access to memory moves across it."""
    kinds = {"i1": "b", "i32": "r", "!llvm.ptr": "l"}
    constraints = ["=r"] * results + [kinds[str(x.type)] for x in operands] + ["~{memory}"]
    word, fields = ir.IntegerType.get_signless(32), ", ".join(["i32"] * results)
    many = f"!llvm.struct<({fields})>" if results else "!llvm.void"
    kind = word if results == 1 else ir.Type.parse(many)
    out: Any = llvm.inline_asm(kind, operands, code, ",".join(constraints), has_side_effects=True)
    return [out] if results == 1 else [llvm.extractvalue(word, out, [i]) for i in range(results)]


def _join(words: list[MlirValue], vector: Any) -> MlirValue:
    joined = llvm.mlir_undef(ir.VectorType.get((len(words),), words[0].type))
    for i, word in enumerate(words):
        joined = llvm.insertelement(joined, word, mgpu.c(i, word.type))
    return llvm.bitcast(vector, joined)


def _first_element(register: MlirValue) -> MlirValue:
    return llvm.extractelement(register, arith.constant(ir.IntegerType.get_signless(32), 0))


def _interpret_poll(ref: Ref, where: Array | bool) -> Array:
    def attempt() -> Array:
        return jnp.where(where, lax.bitcast_convert_type(ref[...], bits), 0)

    bits = np.dtype(f"int{8 * ref.dtype.itemsize}")
    loaded = _interpret_retry(attempt, lambda x: (x == UNWRITTEN).any())
    return lax.bitcast_convert_type(loaded, ref.dtype)


def _interpret_retry(attempt: Callable[[], Array], has_failed: Callable[[Array], Array]) -> Array:
    def retry(_: Array) -> Array:
        io_callback(lambda: time.sleep(0.05), None, ordered=True)  # The writer needs the GIL.
        return attempt()

    return lax.while_loop(has_failed, retry, attempt())
