"""FP8 matrices in the products, and FP8 keys and values in the arena."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import (
    FP8,
    Backend,
    ExpertChoice,
    Quantized,
    lora_shapes,
    quantize,
    storage_dtype,
)
from fnllm_kernels.fp8 import LARGEST
from fnllm_kernels.quantized import dequantize
from tests.kernels import test_experts, test_lora, test_matmul, test_rotary
from tests.kernels.arrays import (
    assert_one_kernel,
    assert_rounds_from,
    assert_same_bits,
    lower_for_cuda,
    normal,
    spec,
)
from tests.kernels.attention import test_latent
from tests.marks import for_pallas, slow

pytestmark = pytest.mark.usefixtures("faithful_interpreter")

quantized = jax.jit(quantize)


def exact(weight):
    return np.asarray(weight.values).astype(np.float64) * np.asarray(weight.scale)[..., None]


def uneven(weight):
    """Quantised, with rows of many scales, so that a wrong one shows."""
    gains = np.random.default_rng(0).uniform(-5, 0, (*weight.shape[:-1], 1))
    return quantized((weight * 2**gains).astype(weight.dtype))


def test_a_row_gets_the_least_power_of_two_and_the_nearest_values():
    weight = normal(0, 64, 96, dtype=np.float32) * np.float32(1.7) ** np.arange(-50, 14)[:, None]
    weight = weight.astype(np.float32)
    weight[:2] = np.float32([[LARGEST], [LARGEST + 1]])
    found = jax.device_get(quantized(weight))
    peak = np.abs(np.float64(weight)).max(axis=1)
    np.testing.assert_array_equal(found.scale, 2 ** np.ceil(np.log2(peak / LARGEST)))
    assert_same_bits(found.values, (weight / found.scale[:, None]).astype(FP8))
    np.testing.assert_array_equal(np.float64(dequantize(found, jnp.bfloat16)), exact(found))


def test_zeros_stay_giants_saturate_and_what_is_not_finite_spoils_its_row():
    weight = np.float32([[0, 0], [-1e30, 128], [np.nan, 1], [1, np.inf]])
    expected = [[0, 0], [-57344, 128], [np.nan] * 2, [np.nan] * 2]
    np.testing.assert_array_equal(exact(quantized(weight)), expected)


def test_every_fp8_number_is_widened_exactly(backend):
    codes = np.resize(np.setdiff1d(np.arange(256), [127, 255]).astype(np.uint8), (64, 128))
    weight = Quantized(codes.view(FP8), np.resize(np.float32([2**-100, 1, 2**7]), 64))
    out = test_matmul.run("float32", backend, np.eye(128, dtype=jnp.bfloat16), weight)
    np.testing.assert_array_equal(np.asarray(out).T, exact(weight))


@pytest.mark.parametrize(
    ("kind", "tokens", "outputs", "inputs"),
    [
        ("bfloat16", 1, 64, 512),
        ("float32", 24, 192, 704),
        ("gated", 133, 128, 256),
        for_pallas("gated", 16, 72, 208),
        slow("gated", 8, 14336, 768),  # Two warpgroups, and a ring of two stages.
    ],
)
def test_a_product_matches_float64_and_has_the_widened_matrixs_bits(
    backend, kind, tokens, outputs, inputs
):
    x, (weight, bias) = normal(0, tokens, inputs), test_matmul.weights(kind, outputs, inputs)
    out = test_matmul.run(kind, backend, x, weight := uneven(weight), bias)
    assert_rounds_from(out, test_matmul.reference(kind, x, exact(weight), bias))
    if backend is not Backend.INTERPRET:  # Its sums follow the tiles.
        assert_same_bits(out, test_matmul.run(kind, backend, x, dequantize(weight, x.dtype), bias))


def test_a_row_ignores_the_token_count_and_its_place(backend):
    if backend is Backend.INTERPRET:
        pytest.skip("the interpreter's wgmma is NumPy's product, which is not invariant")
    tokens, outputs, inputs = (2000, 4096, 2048) if backend is Backend.PALLAS else (150, 256, 576)
    x, weight = normal(0, tokens, inputs), uneven(test_matmul.weights("gated", outputs, inputs)[0])
    whole = np.asarray(test_matmul.run("gated", backend, x, weight))
    for last in 1, 37, 128:
        assert_same_bits(test_matmul.run("gated", backend, x[-last:], weight), whole[-last:])


@pytest.mark.parametrize(("gated", "inputs"), [slow(False, 1216), (True, 256)])
def test_an_adapters_update_is_not_scaled(backend, gated, inputs):
    (weight, bias), x = test_lora.base(), normal(0, 21, inputs)
    lora = test_lora.hold({i: test_lora.update(i, 80) for i in range(3)}, 3, 80)
    slot, weight = np.resize(np.int32([2, test_lora.NONE, 0, 1]), 21), uneven(weight[:, :inputs])
    out, wide = (
        test_lora.run(gated, backend, x, own, bias, lora._replace(a=lora.a[..., :inputs]), slot)
        for own in (weight, dequantize(weight, x.dtype))
    )
    if backend is Backend.INTERPRET:
        np.testing.assert_allclose(np.float32(out), np.float32(wide), 2**-7, 1e-5)
    else:
        assert_same_bits(out, wide)


def test_experts_take_their_own_scales(backend):
    mixture = test_experts.Mixture(11, experts=4)
    narrow = uneven(mixture.gate_up), uneven(mixture.down)
    choice = ExpertChoice(mixture.expert, mixture.weight)
    out, wide = (
        test_experts.mixed(mixture.routing, mixture.x, choice, *x, live=11, backend=backend)
        for x in (narrow, [dequantize(x, jnp.bfloat16) for x in narrow])
    )
    if backend is Backend.INTERPRET:
        np.testing.assert_allclose(np.float32(out), np.float32(wide), 2**-6, 1e-4)
    else:
        assert_same_bits(out, wide)


@pytest.mark.parametrize(
    ("kind", "rows", "inputs", "tokens"),
    [
        ("bfloat16", 960, 576, 8),
        ("bfloat16", 64, 64 * 41, 8),  # More stages would fit than there can be barriers.
        ("gated", 2 * 14336, 4096, 64),
        ("float32", 128256, 4096, 2048),
    ],
)
def test_a_product_lowers_to_one_kernel(kind, rows, inputs, tokens):
    weight = jax.eval_shape(quantize, spec(jnp.bfloat16, rows, inputs))
    run = functools.partial(test_matmul.run, kind, Backend.PALLAS)
    assert_one_kernel(lower_for_cuda(run, spec(jnp.bfloat16, tokens, inputs), weight))


def test_a_loop_over_layers_holds_one_widened_matrix_at_a_time():
    def layers(weights, x):
        return functools.reduce(
            functools.partial(test_matmul.run, "float32", Backend.PORTABLE), weights, x
        )

    def steps(weights, x):
        return jax.lax.fori_loop(0, 4, lambda _, x: layers(weights, x), x)

    wide = spec(jnp.float32, 512, 512)
    weights = [jax.eval_shape(quantize, wide)] * 8
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(steps).lower(weights, spec(jnp.float32, 8, 512)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 4 * wide.size


def test_a_product_with_adapters_lowers():
    weight = jax.eval_shape(quantize, spec(jnp.bfloat16, 1024, 1024))
    lora, slot = lora_shapes(1024, 1024, 8, 48, jnp.bfloat16), spec(jnp.int32, 8)
    run = functools.partial(test_lora.run, False, Backend.PALLAS)
    program = lower_for_cuda(run, spec(jnp.bfloat16, 8, 1024), weight, None, lora, slot)
    assert program.count("custom_call @mosaic_gpu") == 2


def assert_stored(stored, expected):
    """To within a rounding to bfloat16 and one to FP8, whose least number is 2**-9."""
    expected = np.clip(expected, -LARGEST, LARGEST)
    np.testing.assert_allclose(stored.astype(np.float64), expected, 2**-4 + 2**-7, 2**-10 * 1.01)


@pytest.mark.parametrize(("kv_heads", "head_dim"), [(1, 64), (8, 128)])
def test_keys_and_values_are_rounded_and_saturate(backend, kv_heads, head_dim):
    qkv, _, angles, arena = test_rotary.inputs(3, 8, kv_heads, head_dim)
    qkv[1] *= 400
    arena = arena.astype(FP8)
    queries, new = test_rotary.run(backend, qkv, None, angles, arena, [0, 1, 2], 2)
    q, k, v = np.split(qkv[:2], [8, 8 + kv_heads], axis=1)
    written = np.s_[test_rotary.LAYER, :, :, :2]
    keys, values = new[written].swapaxes(1, 2)
    assert_stored(keys, test_rotary.reference(k, None, angles[:2]))
    assert_same_bits(values, np.clip(np.float32(v), -LARGEST, LARGEST).astype(FP8))
    assert_rounds_from(queries[0], test_rotary.reference(q, None, angles[:2])[0])
    arena[written] = new[written]
    assert_same_bits(new, arena)


def test_the_portable_version_stores_a_latent_in_fp8():
    backend = Backend.PORTABLE
    q, projected, scale = normal(0, 1, 2, 192), normal(1, 1, 192), normal(2, 128, scale=300)
    arena = np.zeros((1, 1, 1, 16, 192), storage_dtype(FP8, backend))
    where = np.int32(0), np.int32([0]), np.int32([3]), np.int32(1)
    store = jax.jit(test_latent.store, static_argnums=0)
    stored = np.asarray(store(backend, q, projected, scale, None, arena, *where)[1]).view(FP8)
    latent, key = np.split(np.float64(projected[0]), [128])
    latent *= np.float64(scale) / np.sqrt(np.mean(latent**2))
    assert_stored(stored[0, 0, 0, 3], np.r_[latent, key])


def test_the_store_lowers_in_place():
    args = test_rotary.specs(8, 32, 8, 128)
    args[3] = spec(FP8, *args[3].shape)
    program = lower_for_cuda(functools.partial(test_rotary.step, Backend.PALLAS), *args)
    assert program.count("#stablehlo.output_operand_alias<") == 1
