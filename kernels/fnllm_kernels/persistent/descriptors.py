"""A copy from one of many matrices, chosen as the kernel runs.

A copy names its source by a TMA descriptor, and Mosaic has no way to choose among them. A branch
for each layer would do, but takes a minute to compile. So this reaches into Mosaic's lowering.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import SCALAR, MlirValue, Ref
from fnllm_kernels.persistent.program import Index


def copy_from_one_of(
    matrices: Sequence[Ref], which: Index, at: Any, target: Ref, arrived: Ref, backend: Backend
) -> None:
    """Starts to copy `matrices[which].at[at]`, which must be a tile and not one contiguous run."""
    copies = [
        functools.partial(plgpu.copy_gmem_to_smem, x.at[at], target, arrived) for x in matrices
    ]
    if backend is Backend.INTERPRET:
        lax.switch(which, copies)
        return

    @plgpu.inline_mgpu(arg_types=([plgpu.RefType()] * len(matrices), SCALAR))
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
        context.scratch.host_init.append(functools.partial(_lighten_launch, context.scratch))

    redirect_the_next_copy(list(matrices), which)
    copies[0]()


def _lighten_launch(scratch: Any, descriptors: MlirValue) -> None:
    """Runs as Mosaic writes the host's code that makes the `descriptors`.

    That code passes them as one array of bytes, and its compile time is the square of their number.
    """
    (load,) = (x.owner for x in descriptors.uses if x.owner.operation.name == "llvm.load")
    words = ir.Type.parse(f"!llvm.array<{scratch.next_offset // 8} x i64>")
    load.results[0].set_type(words)
    scratch.descriptor_offsets = []  # Or every block would prefetch them all as it starts.
    scratch.descriptor_prefetch = []
