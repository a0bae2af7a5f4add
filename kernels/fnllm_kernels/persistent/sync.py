"""How blocks wait for one another, in PTX. The interpreter gets plain JAX in its place.

A buffer starts with all its bits set, which is a NaN that no arithmetic gives. A reader polls the
data itself until none of it is so. That takes half the trips through the L2 cache that a flag or a
barrier would. A wait of several seconds can only be a bug, and stops the kernel with an error.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref
from jaxtyping import Array, Bool, Int32

from fnllm_kernels import intrinsics, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import SCALAR, MlirValue, Ref, RegisterLayout

UNWRITTEN = -1
MOST_TRIES = 2**24
TRIES_FOR_ALL_BLOCKS = 64  # About 25 µs.

# `attempt` sets `again`. The vote keeps a warp's threads together.
_RETRY = """{{
  .reg .pred again;
  .reg .b32 tries, most, halves;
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
# `most` is the greatest of the 32-bit elements, and `halves` has the greatest of the 16-bit ones.
_ANY_UNWRITTEN = """mov.b32 {low, high}, halves;
  max.u16 low, low, high;
  setp.eq.u16 again, low, 0xffff;
  setp.eq.or.u32 again, most, 0xffffffff, again;"""
# $0 is this block's rank, $1 the number of ranks, $2 the counts' address and $3 the grid's size.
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


class Read(NamedTuple):
    ref: Ref
    layout: RegisterLayout = SCALAR  # That takes the first element alone.
    where: Bool[Array, "*shape"] | None = None  # Equal for a lane's neighbours. Elsewhere is zero.
    shape: tuple[int, ...] | None = None  # For a vector that is to be read as rows.

    @property
    def type(self) -> Any:
        shape = () if self.layout is SCALAR else self.shape or self.ref.shape
        return plgpu.ShapeDtypeStruct(shape, self.ref.dtype, layout=self.layout)


def poll(reads: Sequence[Read], backend: Backend) -> list[Array]:
    """Loads parts of buffers once they are all written. The loads of each attempt overlap."""
    if backend is Backend.INTERPRET:
        return [_interpret_poll(x) for x in reads]
    results = [x.type for x in reads]
    layouts = [None if x.where is None else x.layout for x in reads]

    @plgpu.inline_mgpu(arg_types=([plgpu.RefType()] * len(reads), layouts), return_type=results)
    def load(_: object, memories: list[MlirValue], masks: list[MlirValue]) -> list[MlirValue]:
        loads = [_loads(*x) for x in zip(results, memories, masks, strict=True)]
        registers = iter(_poll([x for own in loads for x in own]))
        by_read = ([next(registers) for _ in own] for own in loads)
        return [_assemble(*x) for x in zip(by_read, results, strict=True)]

    return load([x.ref for x in reads], [x.where for x in reads])


def clear(ref: Ref, layout: RegisterLayout) -> None:
    """Marks memory as unwritten."""
    bits = mosaic.full(ref.shape, UNWRITTEN, layout, bits_of(ref.dtype))
    mosaic.store(ref, lax.bitcast_convert_type(bits, ref.dtype))


def bits_of(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"int{8 * dtype.itemsize}")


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


def count_resident_blocks(counts: Ref, place: Ref, blocks: int, backend: Backend) -> None:
    """In warpgroup 0, writes the block's rank and the number of ranks to `place`.

    On a GPU that is shared, some blocks may start only when others have ended, so waiting for them
    would hang. `counts` has the blocks that have arrived, and the number of ranks. The first block
    that sees all arrive, or times out, sets the latter. Later blocks get a rank past the last.
    """
    if backend is Backend.INTERPRET:  # It runs one block at a time.
        place[0] = counts[0] = counts[0] + 1
        place[1] = jnp.int32(1)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),) * 2)
    def count(_: object, counts: MlirValue, place: MlirValue) -> None:
        size, zero = (mgpu.c(x, ir.IntegerType.get_signless(32)) for x in (blocks, 0))
        words = _assembly(_COUNT_BLOCKS, [mgpu.utils.memref_ptr(counts), size], results=2)
        with mgpu.when(arith.cmpi(arith.CmpIPredicate.eq, mgpu.thread_idx(), zero)):
            for i, word in enumerate(words):
                memref.store(word, place, [mgpu.c(i, ir.IndexType.get())])

    count(counts, place)


class _Load(NamedTuple):
    """Of one of a lane's registers."""

    address: MlirValue
    is_wanted: MlirValue | None
    dtype: np.dtype
    length: int


def _loads(like: Any, memory: MlirValue, mask: MlirValue | None) -> list[_Load]:
    if not like.shape:
        return [_Load(mgpu.utils.memref_ptr(memory), None, like.dtype, 1)]
    layout, memory = like.layout.to_mgpu(), mgpu.memref_reshape(memory, like.shape)
    places = [mgpu.memref_slice(memory, index) for index in layout.thread_idxs(like.shape)]
    wanted = [None] * len(places) if mask is None else map(_first_element, mask.registers.flat)
    return [
        _Load(mgpu.utils.memref_ptr(place), is_wanted, like.dtype, layout.vector_length)
        for place, is_wanted in zip(places, wanted, strict=True)
    ]


def _poll(loads: list[_Load]) -> list[MlirValue]:
    ends = np.cumsum([x.length * x.dtype.itemsize // 4 for x in loads]).tolist()
    spans, operands = list(itertools.starmap(range, itertools.pairwise([0, *ends]))), []
    lines, checks = ["mov.b32 most, 0; mov.b32 halves, 0;"], []

    def operand(value: MlirValue) -> str:
        operands.append(value)
        return f"${ends[-1] + len(operands) - 1}"

    for load, span in zip(loads, spans, strict=True):
        words, guard = [f"${i}" for i in span], ""
        if load.is_wanted is not None:
            lines += [f"mov.b32 {x}, 0;" for x in words]
            guard = f"@{operand(load.is_wanted)} "
        target = f".v{len(words)}.b32 {{{', '.join(words)}}}" if words[1:] else f".b32 {words[0]}"
        lines.append(f"{guard}ld.relaxed.gpu.global{target}, [{operand(load.address)}];")
        greater = "u16x2 halves, halves" if load.dtype.itemsize == 2 else "u32 most, most"
        checks += [f"max.{greater}, {x};" for x in words]
    attempt = "\n  ".join([*lines, *checks, _ANY_UNWRITTEN])
    loaded = _assembly(_RETRY.format(most_tries=MOST_TRIES, attempt=attempt), operands, ends[-1])
    return [_join([loaded[i] for i in span], x) for x, span in zip(loads, spans, strict=True)]


def _assembly(code: str, operands: list[MlirValue], results: int = 0) -> list[MlirValue]:
    """Runs PTX that gives 32-bit words. No other access to memory moves across it."""
    kinds = {"i1": "b", "i32": "r", "!llvm.ptr": "l"}
    constraints = ["=r"] * results + [kinds[str(x.type)] for x in operands] + ["~{memory}"]
    word, fields = ir.IntegerType.get_signless(32), ", ".join(["i32"] * results)
    many = f"!llvm.struct<({fields})>" if results else "!llvm.void"
    kind = word if results == 1 else ir.Type.parse(many)
    out: Any = llvm.inline_asm(kind, operands, code, ",".join(constraints), has_side_effects=True)
    return [out] if results == 1 else [llvm.extractvalue(word, out, [i]) for i in range(results)]


def _join(words: list[MlirValue], load: _Load) -> MlirValue:
    joined = llvm.mlir_undef(ir.VectorType.get((len(words),), words[0].type))
    for i, word in enumerate(words):
        joined = llvm.insertelement(joined, word, mgpu.c(i, word.type))
    element = mgpu.utils.dtype_to_ir_type(load.dtype)
    return llvm.bitcast(ir.VectorType.get((load.length,), element), joined)


def _assemble(registers: list[MlirValue], like: Any) -> MlirValue:
    if like.shape:
        return intrinsics.assemble(registers, like)
    is_signed = mgpu.utils.is_signed(like.dtype)
    return mgpu.FragmentedArray.splat(_first_element(*registers), (), is_signed=is_signed)


def _first_element(register: MlirValue) -> MlirValue:
    return llvm.extractelement(register, mgpu.c(0, ir.IntegerType.get_signless(32)))


def _interpret_poll(read: Read) -> Array:
    def attempt() -> Array:
        bits = lax.bitcast_convert_type(read.ref[...], bits_of(read.ref.dtype))
        return bits if read.where is None else jnp.where(read.where, bits, 0)

    loaded = _interpret_retry(attempt, lambda x: (x == UNWRITTEN).any())
    return lax.bitcast_convert_type(loaded, read.ref.dtype).reshape(read.type.shape)


def _interpret_retry(attempt: Callable[[], Array], has_failed: Callable[[Array], Array]) -> Array:
    def retry(_: Array) -> Array:
        io_callback(lambda: time.sleep(0.05), None, ordered=True)  # The writer needs the GIL.
        return attempt()

    return lax.while_loop(has_failed, retry, attempt())
