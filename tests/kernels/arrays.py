"""Inputs and checks that the suites of the dense kernels share."""

import jax
import jax.numpy as jnp
import numpy as np

BFLOAT16_ROUNDING = 2.0**-8  # Half a unit in the last place, relative to the value.
ROUNDING = {"bfloat16": BFLOAT16_ROUNDING, "float16": 2.0**-11, "float32": 0}


def normal(seed, *shape, dtype=jnp.bfloat16, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * scale).astype(dtype)


def spec(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def assert_rounds_from(actual, exact):
    """`actual` is `exact`, but for float32 arithmetic and one rounding to its own type."""
    rtol = 1e-5 + ROUNDING[actual.dtype.name]
    assert actual.shape == exact.shape
    np.testing.assert_allclose(np.asarray(actual, np.float64), exact, rtol, 1e-5, equal_nan=False)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    unsigned = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(unsigned), expected.view(unsigned), strict=True)


def among_nans(rows, start, total):
    """A batch of `total` rows that holds `rows` from `start` on, and NaN everywhere else."""
    batch = np.full((total, *rows.shape[1:]), np.nan, rows.dtype)
    batch[start : start + len(rows)] = rows
    return batch


def lower_for_cuda(fn, *specs):
    """Lowers `fn` for a GPU, with or without one, and returns the program's text."""
    return jax.jit(fn).trace(*specs).lower(lowering_platforms=("cuda",)).as_text()


def assert_one_kernel(program):
    assert program.count("stablehlo.custom_call @mosaic_gpu") == 1
    for copying in "pad", "transpose", "slice", "concatenate":
        assert f"stablehlo.{copying}" not in program
