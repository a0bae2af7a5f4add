"""What the persistent kernel's TMA copies need and Mosaic has no option for.

Both functions reach into Mosaic's lowering, so check them against each new version of JAX.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, nvvm

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import READ_ONLY, SCALAR, MlirValue, Ref
from fnllm_kernels.persistent.program import Index

EVICT_FIRST = 0x12F0 << 48  # What PTX's `createpolicy.fractional.L2::evict_first` gives.


def copy_from_one_of(
    matrices: Sequence[Ref],
    which: Index | int,
    at: Any,
    target: Ref,
    arrived: Ref,
    backend: Backend,
) -> None:
    """Starts to copy `matrices[which].at[at]` to a swizzled `target`.

    A branch for each matrix would bloat the kernel, so one copy is given the chosen descriptor.
    """

    def copy(matrix: Ref) -> None:
        plgpu.copy_gmem_to_smem(matrix.at[at], target, arrived)

    if backend is Backend.INTERPRET:
        lax.switch(which, [functools.partial(copy, matrix) for matrix in matrices])
        return

    @plgpu.inline_mgpu(arg_types=([READ_ONLY] * len(matrices), SCALAR))
    def redirect_the_next_copy(context: Any, memories: list[MlirValue], which: MlirValue) -> None:
        def choose(_: MlirValue, *args: Any, **keywords: Any) -> MlirValue:
            del context._get_tma_desc
            chosen, *others = (context._get_tma_desc(x, *args, **keywords) for x in memories)
            index = which.registers.item()
            for i, other in enumerate(others, 1):
                is_it = arith.cmpi(arith.CmpIPredicate.eq, index, mgpu.c(i, index.type))
                chosen = arith.select(is_it, other, chosen)
            return chosen

        context._get_tma_desc = choose

    redirect_the_next_copy(list(matrices), which)
    copy(matrices[0])


def stream_all_copies(backend: Backend) -> None:
    """Suits the kernel to many matrices that are each read once. Call it at the kernel's top."""

    def register(context: Any) -> None:
        def finish(descriptors: MlirValue) -> None:
            _pass_as_words(descriptors, context.scratch.next_offset)
            _evict_first(context.module)
            # Or every block would begin by prefetching all the descriptors.
            context.scratch.descriptor_offsets = context.scratch.descriptor_prefetch = []

        context.scratch.host_init.append(finish)  # These run once the whole kernel is lowered.

    if backend is not Backend.INTERPRET:
        plgpu.inline_mgpu()(register)()


def _pass_as_words(descriptors: MlirValue, size: int) -> None:
    """The host passes an array of bytes, which takes LLVM the square of their number to compile."""
    (load,) = (x.owner for x in descriptors.uses if x.owner.operation.name == "llvm.load")
    load.results[0].set_type(ir.Type.parse(f"!llvm.array<{size // 8} x i64>"))


def _evict_first(module: Any) -> None:
    """So that what is streamed does not push activations and tables out of the L2 cache."""
    kind, found = nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp, []

    def collect(operation: Any) -> Any:
        if operation.name == kind.OPERATION_NAME:
            found.append(operation.opview)
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    for old in found:
        with ir.InsertionPoint(old), old.location:
            hint = mgpu.c(EVICT_FIRST, ir.IntegerType.get_signless(64))
            operands: Any = old.dstMem, old.tmaDescriptor, list(old.coordinates), old.mbar, []
            kind(*operands, l2CacheHint=hint, predicate=old.predicate)
        old.erase()
