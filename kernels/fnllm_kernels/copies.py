"""How a warpgroup moves a tile between global and shared memory: by TMA, or else by `cp.async`.

A tile has one or two axes. Rows and columns past the end of the array in global memory are loaded
as zeros, and are not stored.
"""

import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array

from fnllm_kernels import cp_async, gpu_target, mosaic
from fnllm_kernels.mosaic import Ref


def load(source: Ref, target: Ref, arrived: Ref) -> None:
    """Starts a copy to shared memory, which counts as one arrival at the barrier when it ends."""
    if mosaic.uses_hopper_instructions():
        plgpu.copy_gmem_to_smem(source, target, arrived)
    else:
        cp_async.load(source, target, arrived)


def wait_with_backoff(emptied: Ref) -> None:
    """For a warpgroup that only loads. Ampere can only poll a barrier, which slows the others."""
    if mosaic.is_interpreted() or gpu_target.current().capability >= (9, 0):
        plgpu.barrier_wait(emptied)
        return

    def poll_later(_: Array) -> Array:
        _emit("nanosleep.u32 100;")
        return plgpu.barrier_test(emptied)

    lax.while_loop(jnp.logical_not, poll_later, plgpu.barrier_test(emptied))


def store(source: Ref, target: Ref) -> None:
    """Starts a copy to global memory. What the warpgroup wrote to `source` must be committed."""
    if mosaic.uses_hopper_instructions():
        plgpu.copy_smem_to_gmem(source, target)
    else:
        cp_async.store(source, target)


def commit() -> None:
    """Orders this warpgroup's reads and writes of shared memory before copies and products."""
    if mosaic.uses_hopper_instructions():
        plgpu.commit_smem()
    else:
        _synchronize()


def release_sources() -> None:
    """Waits until the sources of this warpgroup's stores may be overwritten."""
    if mosaic.uses_hopper_instructions():
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    else:
        _synchronize()


def finish() -> None:
    """Waits for this warpgroup's copies. Each warpgroup that copies calls it last."""
    if mosaic.uses_hopper_instructions():
        plgpu.wait_smem_to_gmem(0)
    else:
        _emit("cp.async.wait_all;")


def _synchronize() -> None:
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def _emit(instruction: str) -> None:
    @plgpu.inline_mgpu()
    def emit(_: object) -> None:
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], instruction, "", has_side_effects=True)

    emit()
