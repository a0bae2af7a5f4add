"""The processor that kernels are built for, and its threads. Neither changes a result."""

import functools
import os
import platform
from typing import NamedTuple

import loky
from llvmlite import binding

MOST_THREADS = 1024
_AVX2 = "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"
_AVX512 = *_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"
# What `FNLLM_CPU_TARGET` may name, and the instructions that this processor then needs.
_NAMED = {"haswell": _AVX2, "skylake-avx512": _AVX512}


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    lanes: int  # The float32 elements in a vector register.
    registers: int

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))


def unsupported() -> str | None:
    """Why this machine cannot run the kernels, if it cannot. A bad setting raises."""
    is_arm = platform.machine() in ("aarch64", "arm64")
    if os.name != "posix" or not (is_arm or _has(_AVX2)):
        return "The native kernels need Linux or macOS, on arm64 or on x86-64 with AVX2."
    current()
    thread_count()
    return None


def thread_count() -> int:
    """The cores that this process may use, by its affinity and its cgroup."""
    given = os.environ.get("FNLLM_CPU_THREADS") or str(min(loky.cpu_count(), MOST_THREADS))
    if not (given.isdecimal() and 1 <= int(given) <= MOST_THREADS):
        raise ValueError(f"FNLLM_CPU_THREADS must be from 1 to {MOST_THREADS}, not {given!r}.")
    return int(given)


def current() -> Target:
    target = _choose(name := os.environ.get("FNLLM_CPU_TARGET", ""))
    if name != _first_name():  # JAX would go on using the kernels that it has traced.
        raise ValueError("FNLLM_CPU_TARGET must be set before the process uses a native kernel.")
    return target


@functools.cache
def _first_name() -> str:
    return os.environ.get("FNLLM_CPU_TARGET", "")


@functools.cache
def _choose(name: str) -> Target:
    triple = binding.get_process_triple()
    if not name:
        cpu, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
        shape = (16, 32) if _has(_AVX512) else (8, 16) if _has(_AVX2) else (4, 32)
        return Target(triple, cpu, features, *shape)
    if name not in _NAMED:
        raise ValueError(f"FNLLM_CPU_TARGET must be {' or '.join(_NAMED)}, not {name!r}.")
    if not _has(_NAMED[name]):
        raise ValueError(f"This processor cannot run the code of FNLLM_CPU_TARGET={name}.")
    return Target(triple, name, "", *((16, 32) if _NAMED[name] == _AVX512 else (8, 16)))


def _has(features: tuple[str, ...]) -> bool:
    own = binding.get_host_cpu_features()
    return all(own.get(x) for x in features)
