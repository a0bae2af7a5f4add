"""A function compiled ahead of time for a device or a mesh, so that no call can recompile it."""

import concurrent.futures
import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import jax
from jaxtyping import PyTree

from fnllm.models import mesh
from fnllm.runtime.flat_buffer import FlatBuffer

CompilerOptions = Mapping[str, str | int | bool]

# Tracing and lowering are Python's work. Threads that take turns at them lose no time contending.
_LOWERING = threading.Lock()


class Compilable(Protocol):
    def compile(self) -> object: ...


class Executable:
    """Compiles on first use. Of `args`, only shapes and dtypes are read.

    On a mesh, `fn` is each device's function and `args` are the whole mesh's arrays. An
    argument that is a `FlatBuffer` reaches `fn` unpacked.
    """

    def __init__(
        self,
        place: mesh.Place,
        options: CompilerOptions,
        fn: Callable[..., PyTree],
        *args: PyTree,
        donate: int | tuple[int, ...] = (),
    ) -> None:
        fn = _unpacking(fn)
        if isinstance(place, jax.sharding.Mesh):
            self._jitted = jax.jit(mesh.shard_map(place, fn), donate_argnums=donate)
        else:
            sharding = jax.sharding.make_single_device_sharding(place)
            self._jitted = jax.jit(fn, donate_argnums=donate, out_shardings=sharding)
        self._args = mesh.with_shardings(place, args)
        self._options = dict(options)
        self._compiled: jax.stages.Compiled | None = None
        self._kernels = 0

    @functools.cached_property
    def traced(self) -> jax.stages.Traced:
        with jax.set_mesh(None):  # The caller's is for the caller's own arrays.
            return self._jitted.trace(*self._args)

    def compile(self) -> jax.stages.Compiled:
        if self._compiled is None:
            with jax.set_mesh(None):
                with _LOWERING:
                    lowered = self.traced.lower()
                self._compiled = lowered.compile(self._options)
        return self._compiled

    def __call__(self, *args: PyTree) -> PyTree:
        return self.compile()(*args)

    @property
    def kernels(self) -> int:
        """About how many kernels XLA has made so far. Memory and memory maps grow with this."""
        if self._compiled is not None and not self._kernels:
            modules = self._compiled.runtime_executable().hlo_modules()  # type: ignore[union-attr]
            self._kernels = sum(len(x.computations()) for x in modules)
        return self._kernels


class ExecutableFactory:
    """Makes the executables of one set, and adds up their kernels."""

    def __init__(self, place: mesh.Place, options: CompilerOptions) -> None:
        self._place, self._options = place, options
        self._executables: list[weakref.ref[Executable]] = []

    def __call__(
        self, fn: Callable[..., PyTree], *args: PyTree, donate: int | tuple[int, ...] = ()
    ) -> Executable:
        executable = Executable(self._place, self._options, fn, *args, donate=donate)
        self._executables.append(weakref.ref(executable))
        return executable

    @property
    def kernels(self) -> int:
        return sum(executable.kernels for ref in self._executables if (executable := ref()))


def compile_all(executables: Iterable[Compilable], threads: int | None = None) -> None:
    with concurrent.futures.ThreadPoolExecutor(threads or os.cpu_count()) as pool:
        list(pool.map(lambda executable: executable.compile(), executables))
    # glibc would keep the hundreds of MiB that the compiler's threads have freed.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def _unpacking(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A new function, too: JAX keeps an executable for as long as its function lives."""

    def unpacking(*args: PyTree) -> PyTree:
        return fn(*(x.unpack() if isinstance(x, FlatBuffer) else x for x in args))

    unpacking.__name__ = getattr(fn, "func", fn).__name__  # For profiles.
    return unpacking
