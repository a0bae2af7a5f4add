"""Runs a forward pass as an executable for each of its parts, where layers of a kind share one.

XLA's CPU backend compiles every layer of a program anew, which takes seconds for each size of step
with the portable kernels. A call costs only microseconds there.
"""

from collections.abc import Callable

from jaxtyping import PyTree

from fnllm import platforms
from fnllm.models.transformer import Jit
from fnllm.runtime.aot import Executable, ExecutableFactory
from fnllm_kernels import Backend


def is_layerwise(backend: Backend) -> bool:
    """Whether a whole forward pass is too slow to compile as one program."""
    return platforms.current().compile_by_layer and backend is Backend.PORTABLE


class _Part:
    """Until it `is_traced`, a call takes shapes and returns shapes."""

    def __init__(
        self, factory: ExecutableFactory, fn: Callable[..., PyTree], donate: tuple[int, ...]
    ) -> None:
        self._factory, self._fn, self._donate = factory, fn, donate
        self.executable: Executable | None = None
        self.is_traced = False

    def __call__(self, *args: PyTree) -> PyTree:
        self.executable = self.executable or self._factory(self._fn, *args, donate=self._donate)
        return self.executable(*args) if self.is_traced else self.executable.out_info


class LayerwiseExecutable:
    """Stands in for the `Executable` of the function that `build` returns."""

    def __init__(
        self,
        factory: ExecutableFactory,
        build: Callable[[Jit], Callable[..., PyTree]],
        *args: PyTree,
    ) -> None:
        parts: list[_Part] = []

        def jit(fn: Callable[..., PyTree], donate: tuple[int, ...] = ()) -> _Part:
            parts.append(_Part(factory, fn, donate))
            return parts[-1]

        self._run, self._parts = build(jit), parts
        self._run(*args)
        for part in parts:
            part.is_traced = True

    def compile(self) -> None:
        for part in self._parts:
            assert part.executable
            part.executable.compile()

    def __call__(self, *args: PyTree) -> PyTree:
        return self._run(*args)
