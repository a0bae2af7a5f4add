"""What the native kernels are written in, and how they are launched."""

import concurrent.futures
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest

import fnllm
from fnllm_kernels import FP8, Backend, matmul
from fnllm_kernels.fp8 import LARGEST
from fnllm_kernels.native import ffi, functions, target
from fnllm_kernels.native.control import parallel
from fnllm_kernels.native.launch import launch, shaped
from fnllm_kernels.native.refs import vectors
from tests.kernels.arrays import assert_same_bits, normal


def each_element(x, out, *, fn):
    [row] = parallel(x.length)
    for i in vectors(x.shape[1]):
        out[row, i] = fn(x[row, i])


def elementwise(fn, x, dtype=np.float32, columns=16):
    rows = x.reshape(-1, columns)
    return np.asarray(
        launch(each_element, (rows,), (shaped(dtype, *rows.shape),), fn=fn)[0]
    ).ravel()


def same(x):
    return x


def assert_same_numbers(found, expected):
    """Any NaN will do for another."""
    found, expected = (np.where(np.isnan(x), np.nan, x) for x in map(np.float32, (found, expected)))
    assert_same_bits(found, expected)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("columns", [1, 16])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, FP8])
def test_every_narrow_float_is_read_exactly(dtype, columns):
    size = np.dtype(dtype).itemsize
    every = np.arange(256**size, dtype=f"u{size}").view(dtype)
    assert_same_numbers(elementwise(same, every, columns=columns), every)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, FP8])
def test_a_store_rounds_to_the_nearest_and_a_tie_to_even(dtype):
    around_ties = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | around_ties).view(np.float32).ravel()
    expected = (x.clip(-LARGEST, LARGEST) if dtype is FP8 else x).astype(dtype)
    assert_same_numbers(elementwise(same, x, dtype), expected)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("fn", "exact", "x", "ulps"),
    [
        (functions.exp, np.exp, np.linspace(-87, 88, 2**20), 1),
        (functions.log, np.log, np.geomspace(1e-37, 1e38, 2**20), 2),
        (functions.log, np.log, np.linspace(0.5, 2, 2**20), 2),
        (functions.log1p, np.log1p, -np.geomspace(1e-12, 1 - 2**-24, 2**20), 4),
        (functions.sigmoid, sigmoid, np.linspace(-80, 80, 2**20), 3),
        (functions.softplus, lambda x: np.logaddexp(0, x), np.linspace(-80, 200, 2**20), 4),
    ],
)
def test_functions_match_float64(fn, exact, x, ulps):
    x = np.float32(x)
    expected = exact(np.float64(x))
    assert (
        abs(elementwise(fn, x) - expected) <= ulps * np.spacing(np.float32(abs(expected)))
    ).all()


def test_exp_at_its_ends():
    x = np.float32([0, -np.inf, -1e30, -88, 89, np.inf, np.nan])
    expected = [1, 0, 0, 0, np.inf, np.inf, np.nan]
    assert_same_numbers(elementwise(functions.exp, x, columns=1), expected)


def test_every_thread_keeps_subnormals_and_xla_still_flushes_them():
    tiny = np.full(2**18, 2.0**-126, np.float32)
    assert (elementwise(lambda x: x * 0.25, tiny) == 2.0**-128).all()

    @jax.jit
    def then_in_xla(x):
        return launch(each_element, (x,), (shaped("f4", *x.shape),), fn=same)[0] * 0.25

    assert not np.asarray(then_in_xla(tiny[None, :16])).any()


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x + x.view(np.int32), "cannot mix float32 and int32"),
        (lambda x: x + x[range(2)], "cannot mix vectors"),
        (lambda x: x.view(np.int32) * 0.5, "0.5 is no int32"),
        (lambda x: x << 1, "float32 has none of the operations"),
        (lambda x: x if x > 0 else -x, "not known until it runs"),
    ],
)
def test_a_mistake_in_a_kernel_is_a_type_error(fn, message):
    with pytest.raises(TypeError, match=message):
        elementwise(fn, np.zeros(16, np.float32))


@jax.jit
def product(x, weight):
    return matmul(x, weight, dtype=np.float32, backend=Backend.NATIVE)


def test_vmap_and_scan_keep_the_bits():
    x, weight = normal(0, 3, 5, 72), normal(1, 100, 72)
    expected = np.asarray(product(x.reshape(15, 72), weight)).reshape(3, 5, 100)
    assert_same_bits(jax.vmap(product, (0, None))(x, weight), expected)
    assert_same_bits(jax.lax.map(lambda rows: product(rows, weight), x), expected)


def test_callers_on_several_devices_at_once_get_their_own_results():
    weight, rows = normal(1, 500, 256), [normal(i, 9, 256) for i in range(4)]

    def results(x, device):
        args = jax.device_put((x, weight), device)
        return {np.asarray(product(*args)).tobytes() for _ in range(200)}

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        found = list(threads.map(results, rows, jax.devices("cpu")))
    assert found == [{np.asarray(product(x, weight)).tobytes()} for x in rows]


def test_debug_nans_sees_no_unspecified_row():
    x, weight = normal(0, 64, 8), normal(1, 64, 8)
    for _ in range(20):
        jnp.full((64, 64), np.nan).block_until_ready()  # Freed memory, for the product to be given.
        with jax.debug_nans():
            out = matmul(x, weight, dtype=np.float32, live=np.int32(1), backend=Backend.NATIVE)
        assert not np.asarray(out)[1:].any()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU as the device")
@pytest.mark.parametrize(
    ("name", "value"),
    [("FNLLM_CPU_TARGET", "pentium"), ("FNLLM_CPU_THREADS", "0"), ("FNLLM_CPU_THREADS", "many")],
)
def test_a_bad_setting_is_refused_by_name(tiny, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(fnllm.InputError, match=f"{name} must be"):
        fnllm.Engine(tiny)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU as the device")
def test_a_target_that_comes_too_late_is_refused(tiny, monkeypatch):
    was_named = target.current().features == ""
    if target.current().is_arm:
        pytest.skip("needs x86-64")
    monkeypatch.setenv("FNLLM_CPU_TARGET", "" if was_named else "haswell")
    with pytest.raises(fnllm.InputError, match="FNLLM_CPU_TARGET must be set before"):
        fnllm.Engine(tiny)


def test_this_jaxlib_has_the_same_major_version_of_the_ffi():
    header = (Path(jaxlib.__file__).parent / "include/xla/ffi/api/c_api.h").read_text()
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M..OR (\d+)", header))
    assert major == ffi.VERSION[0]
    assert minor >= ffi.VERSION[1]
