"""Each kernel's table of implementations, by back end, and what each of them supports."""

import enum
import functools
import importlib
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

CPU = "cpu"
HOPPER_CAPABILITY = "9.0"
MMA_JAX = 0, 11, 2  # Before this version of JAX, Mosaic GPU builds these kernels only for Hopper.


class Backend(enum.StrEnum):
    """Which implementation runs. One that cannot run raises; none falls back to another."""

    PORTABLE = "portable"
    NATIVE = "native"
    PALLAS = "pallas"
    XLA = "xla"  # Plain JAX on whole batches, for any accelerator. It is not batch-invariant.
    INTERPRET = "interpret"  # The Pallas implementation in the Mosaic interpreter, on a CPU.
    PERSISTENT = "persistent"  # Within `scan_layers`, which makes one Pallas kernel of them all.
    DIFFERENTIABLE = "differentiable"  # For gradients. It has no KV cache, and is not invariant.

    @property
    def is_pallas(self) -> bool:
        """Whether it launches the Pallas kernels, on a GPU or in the interpreter."""
        return self in (Backend.PALLAS, Backend.INTERPRET)


class Feature(enum.StrEnum):
    """What a model may need of a kernel, and some implementations lack."""

    SCORE_BIAS = "a bias on the attention scores"
    NON_CAUSAL = "attention that is not causal"


class Devices(enum.StrEnum):
    ANY = "any device"
    CPUS = "a CPU"
    SINCE_AMPERE = "an NVIDIA GPU of compute capability 8.0 or later"

    def include(self, device: str | None) -> bool:
        if self is Devices.SINCE_AMPERE:
            capability = re.fullmatch(r"(\d+)\.\d+", device or "")
            return capability is not None and int(capability[1]) >= 8
        return self is Devices.ANY or device == CPU


class Implementation(NamedTuple):
    """A module with all of one kernel's functions. Each checks its shapes as it is traced."""

    module: str  # In the kernel's folder. It is imported on first use, as Mosaic is slow to import.
    features: frozenset[Feature] = frozenset()
    dtypes: tuple[str, ...] = ("float32", "bfloat16", "float16")
    devices: Devices = Devices.ANY
    takes_backend: bool = False  # Whether its functions do, as they serve several back ends.


PORTABLE = Implementation("portable")
XLA = Implementation("xla")
PORTABLE_OR_XLA = Implementation("portable", takes_backend=True)  # They differ by `rows_to_loop`.
DIFFERENTIABLE = Implementation("differentiable")
PERSISTENT = Implementation("persistent")
NATIVE = Implementation("native", dtypes=("float32", "bfloat16"), devices=Devices.CPUS)
PALLAS = Implementation(
    "pallas", dtypes=("bfloat16", "float16"), devices=Devices.SINCE_AMPERE, takes_backend=True
)


class Kernel:
    """One folder's implementations, whose functions have the same names and arguments."""

    def __init__(self, package: str, implementations: Mapping[Backend, Implementation]) -> None:
        self.package, self.implementations = package, implementations
        self.name = package.rpartition(".")[2]
        _KERNELS.append(self)

    def get(
        self, function: str, backend: Backend, features: Collection[Feature] = ()
    ) -> Callable[..., Any]:
        if cause := self.lacks(backend, features):
            raise ValueError(cause)
        implementation = self.implementation(backend)
        module = importlib.import_module(f"{self.package}.{implementation.module}")
        found = getattr(module, function)
        return functools.partial(found, backend=backend) if implementation.takes_backend else found

    def implementation(self, backend: Backend) -> Implementation:
        listed = Backend.PALLAS if backend is Backend.INTERPRET else backend
        if listed not in self.implementations:
            known = ", ".join(self.implementations)
            raise ValueError(f"The {self.name} kernel has no {backend} implementation: {known}.")
        return self.implementations[listed]

    def lacks(self, backend: Backend, features: Collection[Feature]) -> str | None:
        """Names one of `features` that this kernel has, but not on that back end."""
        for feature in sorted(set(features) - self.implementation(backend).features):
            if others := [x for x, own in self.implementations.items() if feature in own.features]:
                return f"The {backend} {self.name} kernel lacks {feature}; use {others[0]}."
        return None


_KERNELS: list[Kernel] = []


def unsupported(
    backend: Backend, dtype: np.dtype, device: str | None, features: Collection[Feature] = ()
) -> str | None:
    """Why a back end cannot run a model of that dtype on that device, or None if it can.

    `device` is `CPU` for this machine's processor, an NVIDIA GPU's compute capability, or any other
    name for another accelerator.
    """
    if cause := next(filter(None, (x.lacks(backend, features) for x in _KERNELS)), None):
        return cause
    for kernel in _KERNELS:
        own = kernel.implementation(backend)
        if dtype.name not in own.dtypes or not own.devices.include(device):
            dtypes = " or ".join(own.dtypes)
            return f"The {backend} {kernel.name} kernel needs {dtypes} on {own.devices}."
    if backend is Backend.NATIVE:
        from fnllm_kernels.native import target  # LLVM is slow to import.

        return target.unsupported()
    if backend is Backend.PALLAS and device != HOPPER_CAPABILITY and jax.__version_info__ < MMA_JAX:
        return f"On compute capability {device} {jax_too_old()}"
    return None


def jax_too_old() -> str:
    return (
        f"the pallas kernels need JAX 0.11.2 or later, not {jax.__version__}: with Python 3.12 or"
        " later, run pip install -U 'jax[cuda13]'."
    )
