"""What the Mosaic GPU kernels share: how they are launched, and how tiles are laid out."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from fnllm_kernels import gpu_target
from fnllm_kernels.dispatch import MMA_JAX, Backend, jax_too_old

# Pallas has no public types for these.
Ref = Any  # A kernel's reference to memory, or in its arguments the array behind one.
RegisterLayout = Any
MlirValue = Any

SCALAR = plgpu.Layout.WG_SPLAT(())  # The layout of a value that every lane has.
LANES = 128  # The CUDA threads in a warpgroup, which Pallas treats as one thread.
HALF_PRECISION = jnp.bfloat16, jnp.float16
# JAX 0.12 refuses inline code that may write to an input. Earlier versions lack the option.
READ_ONLY = plgpu.RefType(**{"write": False} if hasattr(plgpu.RefType, "write") else {})  # type: ignore[arg-type]

_is_interpreted = jax.make_user_context(False)


def launch(
    body: Callable[..., None],
    *,
    name: str,
    backend: Backend,
    out_type: Any,
    grid: Mapping[str, int],
    scratch: Sequence[Any] | Mapping[str, Any] = (),
    warpgroups: int = 1,
    detect_races: bool = True,
    **compiler_params: Any,
) -> Callable[..., Any]:
    """Makes `body(*inputs, *outputs, *scratch)` a function of the inputs.

    `lax.axis_index` reads the axes named in `grid`, the last of which varies fastest, and the axis
    "warpgroup". Other keywords go to `plgpu.CompilerParams`.
    """
    if gpu_target.requested():
        _lower_for_the_requested_gpu()
    # JAX's default differs between versions. With lane semantics no layout is inferred, so the
    # source alone fixes the order of a reduction.
    compiler_params.setdefault("lowering_semantics", plgpu.LoweringSemantics.Lane)
    # The persistent kernel has one setting for the routines of all the others.
    compiler_params.setdefault("approx_math", True)
    interpret = None
    if backend is Backend.INTERPRET:
        interpret = plgpu.InterpretGPUParams(detect_races=detect_races)  # type: ignore[attr-defined]

    @functools.wraps(body)
    def traced_body(*args: Ref, **keywords: Ref) -> None:
        with _is_interpreted(backend is Backend.INTERPRET):
            body(*args, **keywords)

    kernel = plgpu.kernel(
        traced_body,
        out_type=out_type,
        scratch_types=scratch,
        compiler_params=plgpu.CompilerParams(**compiler_params),
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        interpret=interpret,
    )
    # JAX 0.10 cannot write to a `jax.Ref` through the `custom_vmap` that wraps a kernel.
    call = kernel.fun if jax.__version_info__ < (0, 11) else kernel
    # The bodies' Python integers must be int32, also in a program that has switched x64 on.
    return jax.enable_x64(False)(call)


@functools.cache
def _lower_for_the_requested_gpu() -> contextlib.ExitStack:
    """For the rest of the process, since a kernel is lowered long after it is traced."""
    stack = contextlib.ExitStack()
    stack.enter_context(_mosaic_limited_to(gpu_target.of_device()))
    return stack


@contextlib.contextmanager
def lowering_for(gpu: gpu_target.Gpu) -> Iterator[None]:
    """To lower a program for a GPU that this machine need not have."""
    with gpu_target.tracing_for(gpu), _mosaic_limited_to(gpu):
        yield


@contextlib.contextmanager
def _mosaic_limited_to(gpu: gpu_target.Gpu) -> Iterator[None]:
    """Mosaic has no option for the instructions that it may use."""
    if jax.__version_info__ < MMA_JAX:
        if not gpu.is_hopper:
            raise ValueError(f"For another GPU than Hopper {jax_too_old()}")
        yield
        return
    with (
        mock.patch.object(mgpu.utils, "_infer_arch", lambda: gpu.capability),
        mgpu.core.artificial_shared_memory_limit(gpu.shared_memory),
    ):
        yield


def is_interpreted() -> bool:
    """In a kernel's body."""
    return _is_interpreted.value


def uses_hopper_instructions() -> bool:
    """In a kernel's body. The interpreter has no others, whatever GPU the tiles are cut for."""
    return is_interpreted() or gpu_target.current().is_hopper


def await_inputs(backend: Backend) -> None:
    """Waits for the previous kernel, then lets the next one start up while this one runs.

    A kernel that calls this is launched early, so every thread must call it before it reads or
    writes global memory. Prefetching may come first, because the L2 cache is coherent.
    """
    # The interpreter runs one kernel at a time.
    if backend is Backend.PALLAS and gpu_target.current().is_hopper:
        plgpu.griddepcontrol_wait()
        plgpu.griddepcontrol_launch_dependents()


def swizzled(dtype: DTypeLike, columns: int = 128) -> tuple[Any, ...]:
    """The transforms of a tile that `wgmma` reads: 8 rows by up to 128 bytes of its `columns`."""
    size = jnp.dtype(dtype).itemsize
    swizzle = math.gcd(128, columns * size)
    return plgpu.TilingTransform((8, swizzle // size)), plgpu.SwizzleTransform(swizzle)


def full(shape: Any, value: Any, layout: RegisterLayout, dtype: DTypeLike = jnp.float32) -> Array:
    """A constant in registers of that layout."""
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def load(ref: Ref, layout: RegisterLayout) -> Array:
    """Reads untiled memory into registers of any layout."""
    whole = [...] if jax.__version_info__ < (0, 11) else []
    return plgpu.load(ref, *whole, layout=layout, optimized=False)


def store(ref: Ref, value: Array) -> None:
    """Writes registers of any layout to untiled memory."""
    if jax.__version_info__ < (0, 12):
        ref[...] = value
    else:  # Here a plain store must fill whole cache lines, which half of a small head does not.
        plgpu.store(ref, value, optimized=False)  # type: ignore[attr-defined]


def store_transposed(ref: Ref, tile: Array) -> None:
    """Writes a tile in `wgmma`'s layout, so that its columns are the rows of `ref`."""
    store(ref.transpose((1, 0)), plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED))


def require_half_precision(**arrays: Array | None) -> None:
    """All must have one type, which is bfloat16 or float16."""
    first = next(iter(arrays.values()))
    assert first is not None
    require_dtype(first.dtype if first.dtype in HALF_PRECISION else jnp.bfloat16, **arrays)


def require_dtype(dtype: DTypeLike, **arrays: Array | None) -> None:
    for name, array in arrays.items():
        if array is not None and array.dtype != dtype:
            raise ValueError(
                f"The Pallas kernel needs `{name}` in {jnp.dtype(dtype)}, not {array.dtype}. "
                "The portable backend takes other types."
            )
