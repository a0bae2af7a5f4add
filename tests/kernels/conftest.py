"""Runs a kernel's tests on every backend that this machine has."""

from pathlib import Path

import jax
import numpy as np
import pytest

from fnllm_kernels import Backend
from tests.marks import on_gpu


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.optimized)
        marked = item.get_closest_marker("slow_if_portable")
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if marked and params.get("backend", Backend.PORTABLE) is Backend.PORTABLE:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(
    params=[
        Backend.PORTABLE,
        Backend.NATIVE,
        pytest.param(Backend.INTERPRET, marks=pytest.mark.interpreter),
        Backend.PALLAS,
    ]
)
def backend(request):
    """A backend, with the device on which it promises invariance as the default device."""
    if request.param is Backend.PALLAS and not on_gpu():
        pytest.skip("needs a GPU")
    if request.param is Backend.INTERPRET and jax.__version_info__ < (0, 12):
        pytest.skip("the Mosaic GPU interpreter needs JAX 0.12")
    with jax.default_device(jax.devices("gpu" if request.param is Backend.PALLAS else "cpu")[0]):
        yield request.param


@pytest.fixture
def faithful_interpreter(monkeypatch):
    """`wgmma` treats all rows alike. The BLAS behind the interpreter's `np.matmul` may not."""

    def matmul(a, b, dtype):
        return np.einsum("ik,kj->ij", a.astype(dtype), b.astype(dtype))

    monkeypatch.setattr(np, "matmul", matmul)
