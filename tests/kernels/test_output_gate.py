import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import Backend, OutputGate, gate_output
from tests.kernels.arrays import (
    among_nans,
    assert_one_kernel,
    assert_rounds_from,
    assert_same_bits,
    lower_for_cuda,
    normal,
    spec,
)

EPS = 1e-2
# A gate, its groups and their size, and the length of the scale.
CASES = [
    (OutputGate.SIGMOID, 3, 64, None),
    (OutputGate.SILU_THEN_NORM, 1, 1536, 1536),
    (OutputGate.SILU_THEN_NORM, 2, 192, 384),
    (OutputGate.SILU_THEN_NORM, 2, 64, 128),
    (OutputGate.NORM_THEN_SILU, 4, 32, 32),
    (OutputGate.NORM_THEN_SILU, 2, 256, 256),
    (OutputGate.NORM_THEN_SIGMOID, 6, 128, 128),
]


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(backend, gate, x, projected, scale=None):
    live = jnp.int32(len(x))
    return gate_output(x, projected, scale, gate=gate, eps=EPS, live=live, backend=backend)


def inputs(tokens, groups, size, scales):
    projected = normal(1, tokens, 128 + groups * size, scale=3)
    projected[:, :128] = np.nan
    return normal(0, tokens, groups, size), projected, scales and normal(2, scales, dtype="f")


def reference(gate, x, projected, scale):
    def norm(x):
        gain = scale.reshape(-1, x.shape[2])
        return x * gain / np.sqrt(np.mean(x**2, axis=2, keepdims=True) + EPS)

    exact, raw = (np.float64(y).reshape(x.shape) for y in (x, projected[:, -x[0].size :]))
    sigmoid = 1 / (1 + np.exp(-raw))
    return {
        OutputGate.SIGMOID: lambda: exact * sigmoid,
        OutputGate.SILU_THEN_NORM: lambda: norm(exact * raw * sigmoid),
        OutputGate.NORM_THEN_SILU: lambda: norm(exact) * raw * sigmoid,
        OutputGate.NORM_THEN_SIGMOID: lambda: norm(exact) * sigmoid,
    }[gate]()


@pytest.mark.parametrize(("gate", "groups", "size", "scales"), CASES)
def test_matches_float64(backend, gate, groups, size, scales):
    x, projected, scale = inputs(3, groups, size, scales)
    projected[0, -2:] = -200, 200  # Their exponentials are beyond float32.
    gated = run(backend, gate, x, projected, scale)
    assert gated.dtype == jnp.bfloat16
    assert_rounds_from(gated, reference(gate, x, projected, scale))


@pytest.mark.parametrize(
    ("gate", "groups", "size", "scales", "skipped", "dtype"),
    [
        (OutputGate.SIGMOID, 3, 80, None, 8, jnp.float16),
        (OutputGate.NORM_THEN_SILU, 6, 96, 96, 96, jnp.bfloat16),
        (OutputGate.SILU_THEN_NORM, 2, 272, 544, 8, jnp.float16),
    ],
)
def test_takes_any_head_size_and_float16(backend, gate, groups, size, scales, skipped, dtype):
    if not backend.is_pallas:
        pytest.skip("only the Pallas version has layouts")
    x, projected, scale = inputs(2, groups, size, scales)
    x, projected = x.astype(dtype), projected[:, 128 - skipped :].astype(dtype)
    gated = run(backend, gate, among_nans(x, 1, 4), among_nans(projected, 1, 4), scale)
    assert gated.dtype == dtype
    assert_rounds_from(gated[1:3], reference(gate, x, projected, scale))


@pytest.mark.parametrize(("gate", "groups", "size", "scales"), [CASES[0], CASES[1], CASES[-1]])
def test_a_row_ignores_the_batch_and_its_place_in_it(backend, gate, groups, size, scales):
    *rows, scale = inputs(1, groups, size, scales)
    # Rounding to bfloat16 would hide most differences.
    if backend in (Backend.PORTABLE, Backend.NATIVE):
        rows = [row.astype(np.float32) for row in rows]
    among = run(backend, gate, *[among_nans(row, 9, 11) for row in rows], scale)
    assert_same_bits(among[9], run(backend, gate, *rows, scale)[0])


@pytest.mark.parametrize(
    ("gate", "groups", "size", "scales"),
    [*CASES, (OutputGate.SIGMOID, 16, 256, None), (OutputGate.NORM_THEN_SILU, 32, 128, 128)],
)
def test_lowers_to_one_kernel(gate, groups, size, scales):
    rows = spec(jnp.bfloat16, 8, groups, size), spec(jnp.bfloat16, 8, 128 + groups * size)
    pallas = functools.partial(run, Backend.PALLAS, gate)
    assert_one_kernel(lower_for_cuda(pallas, *rows, scales and spec(jnp.float32, scales)))


def test_what_cannot_run_is_refused():
    x, projected, scale = inputs(2, 2, 44, 44)
    with pytest.raises(ValueError, match="hold no gates"):
        run(Backend.PORTABLE, OutputGate.SIGMOID, x, projected[:, :64])
    with pytest.raises(ValueError, match="cannot take a scale"):
        run(Backend.PORTABLE, OutputGate.SIGMOID, x, projected, scale)
    with pytest.raises(ValueError, match="cannot take a scale"):
        run(Backend.PORTABLE, OutputGate.NORM_THEN_SILU, x, projected)
    with pytest.raises(ValueError, match="`x` in bfloat16"):
        run(Backend.PALLAS, OutputGate.SIGMOID, x.astype(np.float32), projected)
    with pytest.raises(ValueError, match="multiples of 8, not 44"):
        run(Backend.PALLAS, OutputGate.NORM_THEN_SILU, x, projected, scale)
