"""Matrices of 8 and 4 bits: what they hold, what quantising loses, and the bits of products."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from fnllm_kernels import (
    FP8,
    Backend,
    Encoding,
    ExpertChoice,
    Quantized,
    dequantize,
    embed,
    gated_matmul,
    matmul,
    mix_experts,
    pack,
    quantize,
    unpack,
)
from fnllm_kernels.derivatives import differentiable
from tests.kernels.arrays import assert_same_bits, normal
from tests.kernels.test_experts import Mixture
from tests.marks import slow

quantized = jax.jit(quantize, static_argnums=(1, 2))
widened = jax.jit(dequantize, static_argnums=1)


def random_matrix(encoding, *shape, group=32, dtype=jnp.bfloat16, zeros=False):
    """Codes of every value, and the weights that they stand for, which float64 holds exactly."""
    rng, top = np.random.default_rng(0), 2 ** (encoding.bits - 1)
    codes = rng.integers(-top, top, shape, np.int8)
    numbers = codes
    if encoding is Encoding.E2M1:
        codes = codes & 15
        numbers = codes.view(ml_dtypes.float4_e2m1fn)
    elif encoding is Encoding.E4M3:
        numbers = codes = np.where(codes & 127 == 127, 0, codes).view(FP8)  # Those are NaN.
    groups = *shape[:-1], shape[-1] // group
    scale = normal(1, *groups, dtype=dtype, scale=0.1 / top)
    zero = rng.integers(-top, top, groups, np.int8) if zeros else None
    shifted = numbers.astype(np.float64) - (zero.repeat(group, -1) if zeros else 0)
    return pack(encoding, codes, scale, zero), shifted * scale.astype(np.float64).repeat(group, -1)


FORMATS = {  # As checkpoints have them.
    "AWQ": functools.partial(random_matrix, Encoding.INT4, group=64, dtype=np.float16, zeros=True),
    "W4A16": functools.partial(random_matrix, Encoding.INT4, dtype=np.float32),
    "GPTQ": functools.partial(random_matrix, Encoding.INT8, group=64, zeros=True),
    "MXFP4": functools.partial(random_matrix, Encoding.E2M1),
    "block FP8": functools.partial(random_matrix, Encoding.E4M3, group=64, dtype=np.float32),
}


@pytest.mark.parametrize("name", FORMATS)
def test_packing_changes_no_weight(name):
    weight, exact = FORMATS[name](2, 8, 128)
    assert weight.shape == exact.shape and isinstance(weight.values, np.ndarray)
    assert weight.values.nbytes == exact.size * weight.encoding.bits // 8
    np.testing.assert_array_equal(widened(weight, np.float32), np.float32(exact))
    jax.tree.map(assert_same_bits, pack(weight.encoding, *unpack(weight)), weight)


def test_an_embeddings_rows_are_taken_with_their_scales_and_zero_points():
    weight, exact = FORMATS["AWQ"](8, 128)
    look_up = jax.jit(functools.partial(embed, dtype=np.float32, backend=Backend.PORTABLE))
    np.testing.assert_array_equal(look_up(weight, np.int32([5, 0, 99])), exact[[5, 0, 7]])


def test_arrays_that_do_not_fit_each_other_are_refused():
    codes, scale = np.zeros((8, 96), np.int8), np.ones((8, 3), np.float32)
    with pytest.raises(ValueError, match="multiple of 32 inputs, not of 48"):
        pack(Encoding.INT8, codes, scale[:, :2])
    with pytest.raises(ValueError, match=r"`zero` has shape \(1, 8\), not \(3, 8\)"):
        pack(Encoding.INT4, codes, scale, codes[:, :1])
    with pytest.raises(ValueError, match="held as int8, not as uint8"):
        pack(Encoding.INT8, codes.view(np.uint8), scale)
    with pytest.raises(ValueError, match="not uint8"):  # MXFP4's exponents, as a file has them.
        pack(Encoding.E2M1, codes, np.uint8(scale))
    short = Quantized(codes, scale.T[:, :4], encoding=Encoding.INT8)
    with pytest.raises(ValueError, match="`scale` has shape"):
        matmul(np.zeros((1, 96), np.float32), short, dtype=np.float32, backend=Backend.NATIVE)


# Without its search for a scale, int4 would lose 0.091.
@pytest.mark.parametrize(("encoding", "loss"), [(Encoding.INT8, 0.006), slow(Encoding.INT4, 0.088)])
def test_quantising_loses_little_and_treats_each_group_alone(encoding, loss):
    weight = normal(0, 64, 256, dtype=np.float32)
    weight[0, :64], weight[1, 64], weight[2, 128] = 0, np.nan, np.inf
    weight[3] = np.abs(weight[3]) + 1
    found = np.asarray(widened(quantized(weight, encoding), np.float32))
    assert np.linalg.norm(found[4:] - weight[4:]) < loss * np.linalg.norm(weight[4:])
    assert np.abs(found[3] - weight[3]).max() < weight[3].max() * 2.0 ** (1 - encoding.bits)
    assert not found[0, :64].any()
    assert np.argwhere(np.isnan(found).reshape(64, 4, 64).any(-1)).tolist() == [[1, 1], [2, 2]]
    shard = widened(quantized(weight[5:8, 64:128], encoding), np.float32)
    assert_same_bits(shard, found[5:8, 64:128])


def as_multiplied(weight, backend):
    return widened(weight, np.float32 if backend is Backend.NATIVE else jnp.bfloat16)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("AWQ", Backend.NATIVE),
        *(slow(name, Backend.NATIVE) for name in list(FORMATS)[1:]),
        slow("AWQ", Backend.PORTABLE),
        slow("MXFP4", Backend.XLA),
    ],
    indirect=["backend"],
)
def test_a_product_has_the_bits_of_the_dequantised_matrix(name, backend):
    weight, _ = FORMATS[name](2 * 32, 576)  # Past a task's outputs, and a panel's inputs.
    run = jax.jit(functools.partial(gated_matmul, live=None, backend=backend))
    x = normal(2, 75, 576, dtype=np.float32 if backend is Backend.NATIVE else jnp.bfloat16)
    expected = run(x, as_multiplied(weight, backend))
    assert_same_bits(run(x, weight), expected)
    for tokens in (1, 4) if backend is Backend.NATIVE else ():  # These take no panel.
        assert_same_bits(run(x[:tokens], weight), expected[:tokens])


@pytest.mark.slow
@pytest.mark.parametrize("backend", [Backend.NATIVE], indirect=True)
def test_experts_and_their_inputs_gradient_follow_the_dequantised_matrices(backend):
    mixture, options = Mixture(20, experts=4), {"live": np.int32(20), "backend": backend}
    narrow = [FORMATS["MXFP4"](*x.shape)[0] for x in (mixture.gate_up, mixture.down)]
    dense, _ = FORMATS["AWQ"](2 * 128, 128)

    @jax.jit
    def run(x, dense, *matrices):
        def total(x):
            choice = ExpertChoice(mixture.expert, mixture.weight)
            x = differentiable(gated_matmul)(x, dense, **options)
            out = differentiable(mix_experts)(mixture.routing, x, choice, *matrices, **options)
            return out.sum(), out

        return jax.grad(total, has_aux=True)(x)

    x = np.float32(mixture.x)
    gradient, out = run(x, dense, *narrow)
    expected = run(x, *(widened(y, np.float32) for y in (dense, *narrow)))
    assert np.linalg.norm(gradient - expected[0]) < 1e-5 * np.linalg.norm(expected[0])
    assert_same_bits(out, expected[1])
