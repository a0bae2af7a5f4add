"""Cases of a parametrised test that a plain run leaves out."""

import jax
import pytest

from fnllm_kernels import gpu_target
from fnllm_kernels.dispatch import MMA_JAX


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(quick, cases):
    return [x if x == quick else slow(x) for x in cases]


def for_pallas(*values):
    """A case that is there for the Pallas kernel. The portable one has a cheaper twin."""
    return pytest.param(*values, marks=pytest.mark.slow_if_portable)


def on_hopper():
    return on_gpu() and gpu_target.current().is_hopper


def on_gpu():
    return jax.default_backend() == "gpu"


def builds_mma(test):
    is_old = jax.__version_info__ < MMA_JAX
    return pytest.mark.mma(pytest.mark.skipif(is_old, reason="`mma` needs JAX 0.11.2")(test))


needs_gpu = pytest.mark.skipif(not on_gpu(), reason="needs a GPU")
needs_hopper = pytest.mark.skipif(not on_hopper(), reason="needs a Hopper GPU")
