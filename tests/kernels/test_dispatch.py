"""Each kernel's table of implementations."""

import importlib
import inspect
import re

import numpy as np
import pytest

from fnllm_kernels import Backend, dispatch
from fnllm_kernels.dispatch import Feature

BFLOAT16, FLOAT32 = np.dtype("bfloat16"), np.dtype("float32")


@pytest.mark.parametrize("kernel", dispatch._KERNELS, ids=lambda x: x.name)
def test_every_listed_implementation_has_the_entry_points_functions(kernel):
    entry_point = inspect.getsource(importlib.import_module(kernel.package))
    functions = re.findall(r'KERNEL\.get\(\s*"(\w+)"', entry_point)
    assert functions
    for backend in Backend.PORTABLE, Backend.XLA, Backend.NATIVE, Backend.PALLAS:
        assert all(callable(kernel.get(name, backend)) for name in functions)


@pytest.mark.parametrize(
    ("backend", "dtype", "gpu", "features", "cause"),
    [
        (Backend.PALLAS, FLOAT32, "9.0", (), "needs bfloat16"),
        (Backend.PALLAS, BFLOAT16, "7.5", (), "compute capability 8.0 or later"),
        (Backend.NATIVE, FLOAT32, "9.0", (), "on a CPU"),
        (Backend.PALLAS, BFLOAT16, None, (), "compute capability 8.0 or later"),
    ],
)
def test_what_a_backend_cannot_run_is_named(backend, dtype, gpu, features, cause):
    assert cause in dispatch.unsupported(backend, dtype, gpu, features)


def test_what_it_can_run_is_accepted():
    assert dispatch.unsupported(Backend.PALLAS, BFLOAT16, "9.0", tuple(Feature)) is None
    assert dispatch.unsupported(Backend.NATIVE, FLOAT32, dispatch.CPU, tuple(Feature)) is None
    assert dispatch.unsupported(Backend.PORTABLE, FLOAT32, None, tuple(Feature)) is None
