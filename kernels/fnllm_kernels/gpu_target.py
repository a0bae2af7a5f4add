"""The GPU that the Pallas kernels are built for. It decides their instructions and their tiles."""

import contextlib
import os
from typing import NamedTuple

import jax

KIB = 1024


class Gpu(NamedTuple):
    capability: tuple[int, int]
    shared_memory: int  # The bytes that one block may have.
    multiprocessors: int = 132

    @property
    def is_hopper(self) -> bool:
        """Then tiles move by TMA and meet in `wgmma`. Other GPUs use `cp.async` and `mma`."""
        return self.capability == (9, 0)


# From the table of technical specifications in NVIDIA's CUDA C++ Programming Guide.
GPUS = {
    "sm_80": Gpu((8, 0), 163 * KIB),
    "sm_86": Gpu((8, 6), 99 * KIB),
    "sm_89": Gpu((8, 9), 99 * KIB),
    "sm_90": Gpu((9, 0), 227 * KIB),
    "sm_100": Gpu((10, 0), 227 * KIB),
    "sm_120": Gpu((12, 0), 99 * KIB),
}

_chosen = jax.make_user_context(None)  # So `jit` keeps the kernels of each target apart.


def requested() -> str:
    return os.environ.get("FNLLM_GPU_TARGET", "")


def current() -> Gpu:
    return _chosen.value or of_device()


def of_device() -> Gpu:
    """The default device, as `FNLLM_GPU_TARGET` limits it. With no GPU it is a Hopper."""
    device, name = jax.local_devices()[0], requested()
    if name and name not in GPUS:
        raise ValueError(f"FNLLM_GPU_TARGET must be one of {', '.join(GPUS)}, not {name!r}.")
    if not hasattr(device, "shared_memory_per_block_optin"):
        return GPUS[name or "sm_90"]
    major, minor = map(int, device.compute_capability.split("."))
    own = Gpu((major, minor), device.shared_memory_per_block_optin, device.core_count)
    if not name:
        return own
    target = GPUS[name]._replace(multiprocessors=own.multiprocessors)
    is_older = target.capability <= own.capability and (own.is_hopper or not target.is_hopper)
    if not is_older or target.shared_memory > own.shared_memory:
        raise ValueError(f"This GPU cannot run the code of FNLLM_GPU_TARGET={name}.")
    return target


def tracing_for(gpu: Gpu) -> contextlib.AbstractContextManager[None]:
    """Within it, this thread builds kernels for `gpu`."""
    return _chosen(gpu)


def for_shapes(are_whole_tiles: bool) -> contextlib.AbstractContextManager[None]:
    """TMA cannot swizzle a part of a tile, so for other shapes Hopper counts as an Ampere."""
    gpu = current()
    if are_whole_tiles or not gpu.is_hopper:
        return contextlib.nullcontext()
    return tracing_for(gpu._replace(capability=(8, 0)))
