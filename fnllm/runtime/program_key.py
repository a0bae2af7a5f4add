"""Names a program by all that its machine code depends on, without tracing it."""

import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import marshal
import os
import site
import sys
import sysconfig
from pathlib import Path
from types import FunctionType, ModuleType, NoneType
from typing import Any

import jax
import numpy as np

import fnllm_kernels
from fnllm import version

_FOLDERS = tuple(Path(str(x.__file__)).parent for x in (version, fnllm_kernels))
_PACKAGES = "fnllm.", "fnllm_kernels."
_LIBRARIES = "flax", "jax", "jaxlib", "llvmlite", "ml_dtypes", "numpy"
_LIBRARY_FOLDERS = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
_VARIABLES = "FNLLM_CPU_TARGET", "FNLLM_GPU_TARGET", "XLA_FLAGS"
_SCALARS = NoneType, bool, int, float, str
_JITTED, _SCOPED = type(jax.jit(abs)), jax.named_scope("")(abs).__code__  # Of decorated functions.


class UncacheableError(Exception):
    """The program may depend on something that no key covers, such as a user's function."""


def of(*parts: object) -> str:
    """`parts` are the function, with all that it closes over, and how it is to be compiled."""
    settings = {name: x for name, x in jax.config.values.items() if "_cache" not in name}
    variables = [os.environ.get(name) for name in _VARIABLES]
    return _digest([_installation(), sorted(settings.items()), variables, _describe(parts)])


def definitions() -> dict[str, str]:
    """A digest for each imported module, which changes if a number or a function is replaced.

    A key cannot hold these, since tracing imports further modules. The source must still be what
    was imported, or a program would be stored under the hash of code that did not make it.
    """
    if max(x.stat().st_ctime for x in _sources()) > version.IMPORTED_AT.timestamp():
        raise UncacheableError("fnllm's source has changed since it was imported")
    own = {name: x for name, x in sys.modules.copy().items() if f"{name}.".startswith(_PACKAGES)}
    return {name: _digest(_members(x, name)) for name, x in own.items() if name != "fnllm"}


def _describe(x: Any) -> object:
    """Plain data whose `repr` is the same in every process. What is unknown is refused."""
    kind = type(x)
    if kind in _SCALARS or isinstance(x, np.dtype):
        return x
    if kind in (tuple, list, dict):
        return kind, [*map(_describe, x.items() if kind is dict else x)]
    if kind is np.ndarray or isinstance(x, np.generic):
        return x.shape, x.dtype, x.tobytes()
    if kind is jax.ShapeDtypeStruct:
        return x.shape, x.dtype, x.weak_type
    if kind is jax.tree_util.PyTreeDef:
        return _describe((x.node_data(), x.children()))
    if kind is functools.partial:
        return kind, _describe((x.func, x.args, x.keywords))
    if kind is _JITTED or getattr(x, "__code__", None) is _SCOPED:
        return _describe(x.__wrapped__)
    if kind is FunctionType and any(map(Path(x.__code__.co_filename).is_relative_to, _FOLDERS)):
        held = [y.cell_contents for y in x.__closure__ or ()], x.__defaults__, x.__kwdefaults__
        return marshal.dumps(x.__code__, 2), _describe(held)  # Later formats vary between runs.
    if isinstance(x, type) and (x.__module__ == "builtins" or x.__module__.startswith(_PACKAGES)):
        return x.__module__, x.__qualname__
    if kind.__module__.startswith(_PACKAGES):
        if isinstance(x, enum.Enum | tuple):
            return _describe((kind, x.name if isinstance(x, enum.Enum) else tuple(x)))
        if dataclasses.is_dataclass(x):
            fields = (y.name for y in dataclasses.fields(x) if y.compare)
            return _describe((kind, [getattr(x, name) for name in fields]))
    raise UncacheableError(f"it holds {getattr(x, '__qualname__', kind)}")


def _members(namespace: ModuleType | type, module: str) -> list[object]:
    def summary(x: object) -> object:
        if _is_users(x):
            raise UncacheableError(f"{module} is patched with {x!r}")
        if isinstance(x, FunctionType):
            return x.__code__.co_filename, x.__code__.co_firstlineno
        if isinstance(x, type) and x.__module__ == module:
            return _members(x, module)
        if isinstance(x, tuple):
            return [*map(summary, x)]
        return x if isinstance(x, int | float | enum.Enum) else type(x).__name__

    # A package gains its modules as they are imported, and Python adds notes such as __slotnames__.
    members = ((k, x) for k, x in vars(namespace).copy().items() if not isinstance(x, ModuleType))
    return [(name, summary(x)) for name, x in members if callable(x) or name[:2] != "__"]


def _is_users(x: object) -> bool:
    """Whether it is a mock, or a function of neither fnllm nor an installed library."""
    if not isinstance(x, FunctionType):
        return type(x).__module__ == "unittest.mock"
    file, known = x.__globals__.get("__file__"), (*map(str, _FOLDERS), *_LIBRARY_FOLDERS)
    return not file.startswith(known) if file else x.__globals__.get("__name__") == "__main__"


@functools.cache
def _installation() -> str:
    from llvmlite import binding  # LLVM is slow to import.

    sources = [hashlib.sha256(x.read_bytes()).digest() for x in _sources()]
    versions = sys.version, [importlib.metadata.version(name) for name in _LIBRARIES]
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    return _digest([sources, versions, processor])


@functools.cache
def _sources() -> list[Path]:
    return [x for folder in _FOLDERS for x in sorted(folder.rglob("*.py"))]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
