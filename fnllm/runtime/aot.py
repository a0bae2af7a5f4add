"""A function compiled ahead of time for a device or a mesh, so that no call can recompile it."""

import concurrent.futures
import contextlib
import ctypes
import functools
import logging
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

import jax
from jax.experimental import serialize_executable
from jaxtyping import PyTree

from fnllm.models import mesh
from fnllm.runtime import compile_cache, program_key
from fnllm.runtime.compile_cache import CachedProgram
from fnllm.runtime.flat_buffer import FlatBuffer
from fnllm_kernels import native

log = logging.getLogger("fnllm")

CompilerOptions = Mapping[str, str | int | bool]

# Tracing and lowering are Python's work. Threads that take turns at them lose no time contending.
_LOWERING = threading.Lock()


class Compilable(Protocol):
    def compile(self) -> object: ...


class Executable:
    """Compiles on first use, unless it is on disk. Of `args`, only shapes and dtypes are read.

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
        self._place, self._options, self._fn, self._donate = place, dict(options), fn, donate
        self._args = mesh.with_shardings(place, args)
        self._compiled: jax.stages.Compiled | None = None
        self._kernels = 0
        # Engines share executables. XLA would serialise a second compilation without its code.
        self._compiling = threading.Lock()

    @functools.cached_property
    def out_info(self) -> PyTree:
        """The shapes and dtypes of the results."""
        if self._stored:
            return self._stored.out_info
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._traced.out_info)

    def compile(self) -> jax.stages.Compiled:
        if self._compiled is None:
            with self._compiling, jax.set_mesh(None):
                self._compiled = self._compiled or self._load() or self._compile_and_store()
        return self._compiled

    def __call__(self, *args: PyTree) -> PyTree:
        return self.compile()(*args)

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    @property
    def kernels(self) -> int:
        """About how many kernels XLA has made so far. Memory and memory maps grow with this."""
        if self._compiled is not None and not self._kernels:
            modules = self._compiled.runtime_executable().hlo_modules()  # type: ignore[union-attr]
            self._kernels = sum(len(x.computations()) for x in modules)
        return self._kernels

    @functools.cached_property
    def _traced(self) -> jax.stages.Traced:
        fn = _unpacking(self._fn)
        if isinstance(self._place, jax.sharding.Mesh):
            jitted = jax.jit(mesh.shard_map(self._place, fn), donate_argnums=self._donate)
        else:
            sharding = jax.sharding.make_single_device_sharding(self._place)
            jitted = jax.jit(fn, donate_argnums=self._donate, out_shardings=sharding)
        with jax.set_mesh(None):  # The caller's is for the caller's own arrays.
            return jitted.trace(*self._args)

    @functools.cached_property
    def _key(self) -> str | None:
        if compile_cache.keeps_programs() and not isinstance(self._place, jax.sharding.Mesh):
            with self._using_cache():
                how = self._place.id, self._options, self._donate
                return program_key.of(self._fn, jax.tree.flatten(self._args), *how)
        return None

    @functools.cached_property
    def _stored(self) -> CachedProgram | None:
        with self._using_cache():
            return compile_cache.read(self._key) if self._key else None
        return None

    def _load(self) -> jax.stages.Compiled | None:
        if self._stored:
            with self._using_cache():
                native.load(self._stored.object_code)
                takes, returns = map(jax.tree.structure, [(self._args, {}), self.out_info])
                device: mesh.Device = self._place
                return serialize_executable.deserialize_and_load(
                    self._stored.executable, takes, returns, device.client, [device]
                )
        return None

    def _compile_and_store(self) -> jax.stages.Compiled:
        with _LOWERING:
            lowered = self._traced.lower()
        with compile_cache.serializable():
            compiled = lowered.compile(self._options)
            if self._key:
                with self._using_cache():
                    code, *_ = serialize_executable.serialize(compiled)
                    objects = native.object_code(lowered.as_text())
                    compile_cache.write(self._key, CachedProgram(code, objects, self.out_info))
        return compiled

    @contextlib.contextmanager
    def _using_cache(self) -> Iterator[None]:
        """As with JAX's own, a cache that fails costs a warning and a compilation."""
        try:
            yield
        except program_key.UncacheableError as cause:
            log.debug("%s is traced at every start: %s", _name(self._fn), cause)
        except Exception as error:
            warnings.warn(f"fnllm cannot use its cache of programs: {error!r}", stacklevel=1)


class ExecutableFactory:
    """Makes the executables of one set, and adds up their kernels."""

    def __init__(self, place: mesh.Place, options: CompilerOptions) -> None:
        self._place, self._options = place, options
        self._executables: list[weakref.ref[Executable]] = []

    def __call__(
        self,
        fn: Callable[..., PyTree],
        *args: PyTree,
        donate: int | tuple[int, ...] = (),
        options: CompilerOptions | None = None,
    ) -> Executable:
        executable = Executable(self._place, options or self._options, fn, *args, donate=donate)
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

    unpacking.__name__ = _name(fn)  # For profiles.
    return unpacking


def _name(fn: Callable[..., PyTree]) -> str:
    return getattr(fn, "func", fn).__name__
