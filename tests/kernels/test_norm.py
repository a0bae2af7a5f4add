import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import Backend, add_rms_norm, derivatives, gpu_target, matmul, scan_layers
from fnllm_kernels.norm import rms_norm
from tests.kernels.arrays import (
    among_nans,
    assert_one_kernel,
    assert_rounds_from,
    assert_same_bits,
    lower_for_cuda,
    normal,
    spec,
)

EPS = 1e-5


@functools.partial(jax.jit, static_argnums=0, static_argnames=("offset", "gain", "subtract_mean"))
def run(backend, residual, update, scale, update_scale=None, offset=0.0, gain=1.0, **options):
    live = jnp.int32(len(residual))
    return add_rms_norm(
        residual,
        update,
        scale,
        update_scale,
        eps=EPS,
        scale_offset=offset,
        update_gain=gain,
        live=live,
        backend=backend,
        **options,
    )


@functools.partial(jax.jit, static_argnums=0, static_argnames="scale_offset")
def run_plain(backend, x, scale, **options):
    return rms_norm(x, scale, eps=EPS, live=jnp.int32(len(x)), backend=backend, **options)


def inputs(tokens, width, size=1.0):
    residual = normal(0, tokens, width, dtype=np.float32, scale=size)
    return residual, normal(1, tokens, width, scale=size), normal(2, width)


@pytest.mark.parametrize(("width", "size"), [(64, 1), (576, 1), (896, 1e-3), (4096, 100)])
def test_matches_float64(backend, width, size):
    residual, update, scale = inputs(3, width, size)
    total, normed = run(backend, residual, update, scale)
    assert_same_bits(total, residual + update.astype(np.float32))
    exact = residual.astype(np.float64) + update.astype(np.float64)
    exact *= scale.astype(np.float64) / np.sqrt(np.mean(exact**2, axis=1, keepdims=True) + EPS)
    assert normed.dtype == jnp.bfloat16
    assert_rounds_from(normed, exact)


def norm_around_one(x, scale):
    x, gain = x.astype(np.float64), 1 + scale.astype(np.float64)
    return x * gain / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + EPS)


@pytest.mark.parametrize("width", [64, 1152, 2560])
def test_a_normed_update_and_scales_around_one(backend, width):
    residual, update, scale = inputs(3, width)
    update[0], update[1] = 0, update[1] * 64
    update_scale = normal(3, width, scale=2**-10)  # Lost if 1 were added to it in bfloat16.
    total, normed = run(backend, residual, update, scale, update_scale, offset=1.0)
    exact = residual + norm_around_one(update, update_scale)
    assert_same_bits(total[0], residual[0])
    assert_rounds_from(total, exact)
    assert_rounds_from(normed, norm_around_one(exact, scale))


@pytest.mark.parametrize(("width", "dtype"), [(24, jnp.bfloat16), (2888, jnp.float16)])
def test_takes_any_multiple_of_8_and_float16(backend, width, dtype):
    if not backend.is_pallas:
        pytest.skip("only the Pallas version has layouts")
    residual, update, scale = inputs(1, width)
    update, scale = update.astype(dtype), scale.astype(dtype)
    rows = (among_nans(x, 1, 3) for x in (residual, update))
    total, normed = run(backend, *rows, scale, scale, offset=1.0)
    exact = residual + norm_around_one(update, scale)
    assert normed.dtype == dtype
    assert_rounds_from(total[1:2], exact)
    assert_rounds_from(normed[1:2], norm_around_one(exact, scale))
    assert np.isnan(total[::2]).all() and np.isnan(normed[::2]).all()


def test_a_gain_on_the_update(backend):
    residual, update, scale = inputs(3, 576)
    total, _ = run(backend, residual, update, scale, gain=0.22)
    assert_rounds_from(total, residual + 0.22 * update.astype(np.float64))
    alone, _ = run(backend, residual[2:], update[2:], scale, gain=0.22)
    assert_same_bits(alone[0], total[2])


@pytest.mark.parametrize("width", [200, pytest.param(1600, marks=pytest.mark.slow)])
def test_layer_norm_of_a_sum_with_a_gain(backend, width):
    """Rows of 200 are padded in Pallas. The second row's mean would swamp a sum of raw squares."""
    residual, update, scale = inputs(2, width)
    residual += np.float32([[3], [300]])
    options = {"bias": normal(3, width), "total_gain": np.float32([0.3]), "subtract_mean": True}
    total, normed = run(backend, residual, update, scale, offset=1.0, **options)
    assert_rounds_from(total, 0.3 * (residual + update.astype(np.float64)))
    centred = np.float64(total) - np.float64(total).mean(axis=1, keepdims=True)
    exact = norm_around_one(centred, scale) + np.float64(options["bias"])
    assert_rounds_from(normed[0], exact[0])
    np.testing.assert_allclose(np.float64(normed[1]), exact[1], rtol=2**-8, atol=3e-4)
    rows = (among_nans(x, 9, 11) for x in (residual, update))
    among = run(backend, *rows, scale, offset=1.0, **options)
    for actual, expected in zip(among, (total, normed), strict=True):
        assert_same_bits(actual[9:], expected)


def test_with_no_scale_the_sum_is_only_rounded(backend):
    residual, update, update_scale = inputs(2, 128)
    total, rounded = run(backend, residual, update, None, update_scale, offset=1.0)
    assert_rounds_from(total, residual + norm_around_one(update, update_scale))
    assert_same_bits(rounded, np.asarray(total).astype(jnp.bfloat16))


def test_a_norm_with_no_residual(backend):
    _, x, scale = inputs(2, 200)
    normed = run_plain(backend, x, scale, scale_offset=1.0)
    assert normed.dtype == x.dtype
    assert_rounds_from(normed, norm_around_one(x, scale))
    assert_rounds_from(run_plain(backend, x, None), norm_around_one(x, 0 * scale))
    assert_same_bits(run_plain(backend, among_nans(x, 9, 11), scale, scale_offset=1.0)[9:], normed)


def test_the_persistent_kernel_takes_every_option(backend):
    if not backend.is_pallas or not gpu_target.current().is_hopper:
        pytest.skip("only Pallas on Hopper has a persistent kernel")
    residual, update, _ = inputs(8, 128)
    identity = np.eye(128, dtype=jnp.bfloat16)  # The kernel needs a product.
    layers = [(*normal(i, 2, 128), np.float32([0.3 + i]), identity) for i in range(2)]
    live, arena = jnp.int32(8), np.zeros((1, 2, 1, 64, 64), jnp.bfloat16)

    def layer(backend, carry, weights):
        add = functools.partial(add_rms_norm, eps=EPS, live=live, backend=backend)
        scale, bias, gain, matrix = weights
        total, x = add(*carry, None, scale, total_gain=gain)
        total, x = add(total, x, scale, bias=bias, subtract_mean=True)
        return total, matmul(x, matrix, dtype=x.dtype, live=live, backend=backend)

    @jax.jit
    def both(carry, layers):
        recorded = functools.partial(layer, Backend.PERSISTENT)
        together, _ = scan_layers(
            recorded, carry, layers, arena, live=live, blocks=2, backend=backend
        )
        return together, functools.reduce(functools.partial(layer, backend), layers, carry)

    for together, apart in zip(*both((residual, update), layers), strict=True):
        if backend is Backend.PALLAS:
            assert_same_bits(together, apart)
        np.testing.assert_allclose(np.float32(together), np.float32(apart), rtol=2**-7, atol=1e-5)


def test_gradients_are_those_of_the_formulas():
    def ours(residual, update, scales, bias, gain):
        options = {"eps": EPS, "live": jnp.int32(2), "backend": Backend.PORTABLE}
        add, norm = map(derivatives.differentiable, (add_rms_norm, rms_norm))
        total, x = add(residual, update, None, scales[0], total_gain=gain, **options)
        x = norm(x, scales[1], **options)
        return add(total, x, scales[2], bias=bias, subtract_mean=True, **options)[1]

    def formulas(residual, update, scales, bias, gain):
        def norm(x):
            return x / jnp.sqrt((x**2).mean(axis=1, keepdims=True) + EPS)

        total = (residual + norm(update) * scales[0]) * gain
        return jax.nn.standardize(total + norm(total) * scales[1], epsilon=EPS) * scales[2] + bias

    shapes = (2, 16), (2, 16), (2, 16), (3, 16), (16,), (1,)
    cotangent, *args = (normal(i, *x, dtype=np.float32) for i, x in enumerate(shapes))
    found, expected = (
        jax.jit(lambda *args, fn=fn: jax.vjp(fn, *args)[1](cotangent))(*args)
        for fn in (ours, formulas)
    )
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)


def test_options_that_would_do_nothing_are_refused():
    residual, update, scale = inputs(2, 128)
    for option in {"bias": scale}, {"subtract_mean": True}:
        with pytest.raises(ValueError, match="parts of a norm, but `scale` is None"):
            run(Backend.PORTABLE, residual, update, None, **option)
    with pytest.raises(ValueError, match="`total_gain` has shape"):
        run(Backend.NATIVE, residual, update, scale, total_gain=residual[0])
    with pytest.raises(ValueError, match="but `scale` is None"):
        run_plain(Backend.PORTABLE, update, None, scale_offset=1.0)


@pytest.mark.parametrize(("width", "gemma"), [(576, False), (4096, False), (1152, True)])
def test_a_row_ignores_the_batch_and_its_place_in_it(backend, width, gemma):
    *rows, scale = inputs(1, width)
    options = {"update_scale": normal(3, width), "offset": 1.0} if gemma else {}
    alone = run(backend, *rows, scale, **options)
    for place, tokens in (5, 8), (18, 19):
        among = run(backend, *[among_nans(row, place, tokens) for row in rows], scale, **options)
        for actual, expected in zip(among, alone, strict=True):
            assert_same_bits(actual[place], expected[0])


@pytest.mark.parametrize(("tokens", "width"), [(1, 576), (8, 1000), (256, 1024), (8192, 4096)])
def test_lowers_to_one_kernel(tokens, width):
    rows = spec(jnp.float32, tokens, width), spec(jnp.bfloat16, tokens, width)
    pallas = functools.partial(run, Backend.PALLAS)
    assert_one_kernel(lower_for_cuda(pallas, *rows, spec(jnp.bfloat16, width)))


def test_two_norms_and_a_gain_lower_to_one_kernel():
    rows = spec(jnp.float32, 8, 1152), spec(jnp.bfloat16, 8, 1152)
    pallas = functools.partial(run, Backend.PALLAS, offset=1.0, gain=0.22)
    assert_one_kernel(lower_for_cuda(pallas, *rows, *[spec(jnp.bfloat16, 1152)] * 2))


def test_layer_norm_and_the_plain_norm_lower_to_one_kernel():
    def layer_norm(residual, update, scale, gain):
        options = {"bias": scale, "total_gain": gain, "subtract_mean": True}
        return run(Backend.PALLAS, residual, update, scale, **options)

    residual, update, scale = inputs(2, 200)
    assert_one_kernel(lower_for_cuda(layer_norm, residual, update, scale, spec(jnp.float32, 1)))
    assert_one_kernel(lower_for_cuda(functools.partial(run_plain, Backend.PALLAS), update, scale))


def test_pallas_refuses_what_it_cannot_run():
    residual, update, scale = inputs(2, 128)
    with pytest.raises(ValueError, match="`update` in bfloat16"):
        run(Backend.PALLAS, residual, residual, scale)
    with pytest.raises(ValueError, match="`residual` in float32"):
        run(Backend.PALLAS, update, update, scale)
    with pytest.raises(ValueError, match="one width"):
        run(Backend.PALLAS, residual, update, scale[:64])
    with pytest.raises(ValueError, match="one width"):
        run(Backend.PALLAS, residual, update, scale, scale[:64])
    with pytest.raises(ValueError, match=r"multiple of 8, .*\(2, 100\)"):
        run(Backend.PALLAS, *inputs(2, 100))
