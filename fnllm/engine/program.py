"""A function compiled ahead of time for a device or a mesh, so that no call can recompile it."""

import concurrent.futures
import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from fnllm.models import mesh

# For later engines of the same sizes. On a CPU a set takes thousands of memory mappings, and XLA
# crashes at the 65,530 that Linux allows.
SETS_KEPT = 6
# Tracing and lowering are Python's work. Threads that take turns at them lose no time contending.
_LOWERING = threading.Lock()


class Program:
    """Compiles on first use. Of `args`, only shapes and dtypes are read.

    On a mesh, `fn` is each device's function and `args` are the whole mesh's arrays.
    """

    def __init__(
        self,
        place: Any,
        options: Mapping[str, Any],
        fn: Callable[..., Any],
        *args: Any,
        donate: int | tuple[()] = (),
    ) -> None:
        if isinstance(place, jax.sharding.Mesh):
            self._jitted = jax.jit(mesh.on_each(place, fn), donate_argnums=donate)
        else:
            there = jax.sharding.make_single_device_sharding(place)
            self._jitted = jax.jit(fn, donate_argnums=donate, out_shardings=there)
        self._args = mesh.placed(place, args)
        self._options = dict(options)
        self._compiled: Any = None

    @functools.cached_property
    def traced(self) -> Any:
        with jax.set_mesh(None):  # The caller's is for the caller's own arrays.
            return self._jitted.trace(*self._args)

    def compile(self) -> Any:
        if self._compiled is None:
            with jax.set_mesh(None):
                with _LOWERING:
                    lowered = self.traced.lower()
                self._compiled = lowered.compile(self._options)
        return self._compiled

    def __call__(self, *args: Any) -> Any:
        return self.compile()(*args)


def compile_all(programs: Iterable[Any], threads: int | None = None) -> None:
    with concurrent.futures.ThreadPoolExecutor(threads or os.cpu_count()) as pool:
        list(pool.map(lambda program: program.compile(), programs))
    # glibc would keep the hundreds of MiB that the compiler's threads have freed.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
