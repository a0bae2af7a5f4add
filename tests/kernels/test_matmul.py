import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import Activation, Backend, gated_matmul, gpu_target, matmul
from fnllm_kernels.derivatives import differentiable
from fnllm_kernels.matmul import kernel
from fnllm_kernels.matmul.gate_backward import gate_backward
from fnllm_kernels.matmul.tiles import MEASURED, Tiles, choose_tiles
from tests.kernels.arrays import (
    among_nans,
    assert_one_kernel,
    assert_rounds_from,
    assert_same_bits,
    lower_for_cuda,
    normal,
    spec,
)
from tests.marks import for_pallas, needs_hopper, slow

GATES = {"gated": Activation.SILU, "gelu": Activation.GELU_TANH}
KINDS = ["bfloat16", "float32", *GATES]


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(kind, backend, x, weight, bias=None):
    if kind in GATES:
        live = jnp.int32(len(x))
        return gated_matmul(x, weight, bias, activation=GATES[kind], live=live, backend=backend)
    return matmul(x, weight, bias, dtype=jnp.dtype(kind), backend=backend)


def reference(kind, x, weight, bias):
    product = x.astype(np.float64) @ weight.astype(np.float64).T
    if bias is not None:
        product += bias.astype(np.float64)
    return activate(kind, product) if kind in GATES else product


def activate(kind, product):
    gate, up = np.split(np.asarray(product, np.float64), 2, axis=1)
    if kind == "gelu":
        return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up
    return gate / (1 + np.exp(-gate)) * up


def weights(kind, outputs, inputs):
    rows = 2 * outputs if kind in GATES else outputs
    return normal(1, rows, inputs, scale=inputs**-0.5), normal(2, rows)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "biased"),
    [(1, 64, 64, False), (24, 192, 704, True), for_pallas(133, 128, 256, True)],
)
def test_matches_float64(backend, kind, tokens, outputs, inputs, biased):
    x, (weight, bias) = normal(0, tokens, inputs), weights(kind, outputs, inputs)
    bias = bias if biased else None
    out = run(kind, backend, x, weight, bias)
    assert out.dtype == (jnp.float32 if kind == "float32" else jnp.bfloat16)
    assert_rounds_from(out, reference(kind, x, weight, bias))


@pytest.mark.parametrize(
    ("kind", "dtype", "tokens", "outputs", "inputs"),
    [
        ("float32", jnp.bfloat16, 5, 40, 24),
        ("gated", jnp.bfloat16, 70, 200, 328),
        ("gated", jnp.float16, 24, 128, 128),
    ],
)
def test_takes_any_multiple_of_8_and_float16(backend, kind, dtype, tokens, outputs, inputs):
    if backend in (Backend.PORTABLE, Backend.NATIVE):
        pytest.skip("only the Pallas version has tiles")
    args = [x.astype(dtype) for x in (normal(0, tokens, inputs), *weights(kind, outputs, inputs))]
    assert_rounds_from(run(kind, backend, *args), reference(kind, *args))


@needs_hopper
@pytest.mark.parametrize("kind", ["float32", "gated"])
@pytest.mark.parametrize("tokens", [8, 200, 2048])
def test_amperes_instructions_give_hoppers_bits(kind, tokens):
    args = normal(0, tokens, 1024), *weights(kind, 2048, 1024)
    with gpu_target.tracing_for(gpu_target.GPUS["sm_86"]):
        assert "wgmma" not in str(run.trace(kind, Backend.PALLAS, *args).jaxpr)
        found = run(kind, Backend.PALLAS, *args)
    assert_same_bits(found, run(kind, Backend.PALLAS, *args))


@pytest.mark.parametrize("kind", ["float32", "gated"])
def test_a_row_ignores_its_neighbours(backend, kind):
    x, (weight, bias) = normal(0, 16, 256), weights(kind, 128, 256)
    out = run(kind, backend, among_nans(x[5:6], 5, 16), weight, bias)
    assert_same_bits(out[5], run(kind, backend, x, weight, bias)[5])


@pytest.mark.parametrize("kind", ["float32", "gated"])
def test_a_row_ignores_the_token_count_and_its_place(backend, kind):
    if backend is Backend.INTERPRET:
        pytest.skip("the interpreter's wgmma is NumPy's product, which is not invariant")
    x, (weight, bias) = normal(0, 2000, 576), weights(kind, 1024, 576)
    whole = np.asarray(run(kind, backend, x, weight, bias))
    for tokens in 1, 8, 37, 128, 300:
        assert_same_bits(run(kind, backend, x[-tokens:], weight, bias), whole[-tokens:])


@pytest.mark.parametrize(
    "tiles",
    [
        Tiles(tokens=8, warpgroups=1, depth=256, stages=2, blocks=5),
        Tiles(tokens=16, warpgroups=2, depth=64, stages=3, blocks=4),
        Tiles(tokens=64, warpgroups=1, depth=64, stages=5, blocks=3),
        Tiles(tokens=256, warpgroups=2, depth=32, stages=2, blocks=1),
        Tiles(tokens=64, warpgroups=2, depth=64, stages=2, blocks=2, height=128),
    ],
)
def test_any_tiles_give_the_same_product(backend, tiles):
    if backend in (Backend.PORTABLE, Backend.NATIVE):
        pytest.skip("only the Pallas version has tiles")
    x, (weight, bias) = normal(0, 72, 256), weights("float32", 256, 256)
    plain = {"parts": 1, "combine": lambda sums: sums, "dtype": jnp.float32}
    [out] = kernel.product(x, weight, bias, **plain, tiles=tiles, backend=backend)
    assert_rounds_from(out, reference("float32", x, weight, bias))
    if backend is Backend.PALLAS:
        assert_same_bits(out, run("float32", backend, x, weight, bias))


@pytest.mark.parametrize("live", [0, 17, 75, 1000])
def test_skipping_the_tiles_of_padding_changes_no_real_row(backend, live):
    """There are ten tiles of tokens, so the second band is short."""
    if backend in (Backend.PORTABLE, Backend.NATIVE):
        pytest.skip("only the Pallas version has tiles")
    x, (weight, _) = normal(0, 80, 64), weights("float32", 128, 64)
    tiles = Tiles(tokens=8, warpgroups=1, depth=64, stages=2, blocks=3)
    plain = {"parts": 1, "combine": lambda sums: sums, "dtype": jnp.float32, "backend": backend}
    [out] = kernel.product(x, weight, None, None, np.int32([live]), **plain, tiles=tiles)
    if backend is Backend.INTERPRET:  # Where memory that was never written is NaN.
        assert np.isnan(out[live + -live % 8 :]).all()
    else:
        assert_same_bits(out[:live], run("float32", backend, x, weight)[:live])
    if live:
        assert_rounds_from(out[:live], reference("float32", x, weight, None)[:live])


def test_a_large_product_computes_its_live_rows_alone(backend):
    if backend in (Backend.PORTABLE, Backend.NATIVE):
        pytest.skip("only the Pallas version has tiles")
    x, (weight, bias) = normal(0, 1024, 64), weights("gated", 64, 64)
    out = gated_matmul(x, weight, bias, live=jnp.int32(300), backend=backend)
    assert_rounds_from(out[:300], reference("gated", x[:300], weight, bias))
    if backend is Backend.INTERPRET:
        assert np.isnan(np.float32(out[512:])).all()
    else:
        assert_same_bits(out[:300], run("gated", backend, x[:300], weight, bias))


@pytest.mark.parametrize(
    ("kind", "tokens", "height"), [("bfloat16", 8, 16), ("float32", 8, 16), ("gated", 32, 32)]
)
def test_thin_tiles_give_the_same_product(backend, kind, tokens, height):
    if backend in (Backend.PORTABLE, Backend.NATIVE):
        pytest.skip("only the Pallas version has tiles")
    outputs, parts = 1024 if height == 32 else 128, 1 + (kind in GATES)
    tiles = choose_tiles(tokens, outputs, 256, parts).thinned()
    assert tiles.height == height
    x, (weight, bias) = normal(0, tokens, 256), weights(kind, outputs, 256)
    thin = run(kind, backend, x, weight)
    assert_rounds_from(thin, reference(kind, x, weight, None))
    if backend is Backend.PALLAS:  # A bias keeps the tiles whole.
        assert_same_bits(thin, run(kind, backend, x, weight, 0 * bias))


@pytest.mark.parametrize(("kind", "outputs"), [("gated", 192), slow("gelu", 200)])
def test_a_differentiable_gated_product_has_the_same_bits_and_a_gradient(backend, kind, outputs):
    args = normal(0, 21, 128), *weights(kind, outputs, 128)
    options = {"activation": GATES[kind], "live": jnp.int32(21), "backend": backend}

    def plain(x, weight, bias):
        gate, up = jnp.split(jnp.dot(x, weight.T, precision="highest") + bias, 2, axis=1)
        return (jax.nn.gelu if kind == "gelu" else jax.nn.silu)(gate) * up

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradient(fn, *args):
        out, pull_back = jax.vjp(fn, *args)
        return out, pull_back(normal(3, 21, outputs).astype(out.dtype))

    out, found = with_gradient(functools.partial(differentiable(gated_matmul), **options), *args)
    assert_same_bits(out, run(kind, backend, *args))
    _, expected = with_gradient(plain, *(x.astype(np.float32) for x in args))
    for x, y in zip(found, expected, strict=True):
        assert np.linalg.norm(np.asarray(x, np.float32) - y) < 0.01 * np.linalg.norm(y)


@pytest.mark.parametrize("activation", GATES.values())
def test_the_gates_backward_pass_lowers(activation):
    backward = functools.partial(gate_backward, activation, Backend.PALLAS)
    assert_one_kernel(lower_for_cuda(backward, *(spec(jnp.bfloat16, 24, x) for x in (384, 192))))


def test_gelu_at_gemmas_size(backend):
    if backend is not Backend.PALLAS:
        pytest.skip("takes too long on a CPU")
    x, (weight, _) = normal(0, 2048, 1152), weights("gelu", 6912, 1152)
    whole = np.asarray(run("gelu", backend, x, weight))
    assert_rounds_from(whole[-8:], activate("gelu", run("float32", backend, x[-8:], weight)))
    for tokens in 8, 256:
        assert_same_bits(run("gelu", backend, x[-tokens:], weight), whole[-tokens:])


@pytest.mark.parametrize("kind", GATES)
def test_extreme_gates_saturate(backend, kind):
    x = np.zeros((8, 64), jnp.bfloat16)
    x[:2, 0], x[:2, 1] = (-1024, 1024), 1
    weight = np.zeros((128, 64), jnp.bfloat16)
    weight[:64, 0] = weight[64:, 1] = 1
    out = np.asarray(run(kind, backend, x, weight), np.float32)
    np.testing.assert_array_equal(out[:2], np.repeat([[0], [1024]], 64, axis=1))


@pytest.mark.parametrize("tokens", [8, slow(64), slow(200), 8192])
@pytest.mark.parametrize(
    ("kind", "rows", "inputs"),
    [
        ("bfloat16", 960, 576),
        ("bfloat16", 1024, 3072),
        ("bfloat16", 4096, 14336),
        ("gated", 2 * 4864, 896),
        ("gated", 2 * 14336, 4096),
        ("float32", 151936, 1024),
    ],
)
def test_lowers_to_one_kernel(kind, rows, inputs, tokens):
    shapes = (tokens, inputs), (rows, inputs), (rows,)
    specs = [spec(jnp.bfloat16, *shape) for shape in shapes]
    assert_one_kernel(lower_for_cuda(functools.partial(run, kind, Backend.PALLAS), *specs))


@pytest.mark.parametrize(("tokens", "outputs", "inputs", "parts"), MEASURED)
def test_measured_tiles_lower(tokens, outputs, inputs, parts):
    specs = spec(jnp.bfloat16, tokens, inputs), spec(jnp.bfloat16, parts * outputs, inputs)
    kind = "gated" if parts == 2 else "bfloat16"
    assert_one_kernel(lower_for_cuda(functools.partial(run, kind, Backend.PALLAS), *specs))


@pytest.mark.parametrize(("tokens", "outputs", "inputs", "parts"), MEASURED)
def test_measured_tiles_change_no_bit(backend, tokens, outputs, inputs, parts):
    if backend is not Backend.PALLAS:
        pytest.skip("only Hopper takes them, at sizes too large for the interpreter")
    x, weight = normal(0, 200, inputs), normal(1, parts * outputs, inputs)
    product = functools.partial(run, "gated" if parts == 2 else "bfloat16", backend, weight=weight)
    assert_same_bits(product(x[:tokens]), np.asarray(product(x))[:tokens])


@pytest.mark.parametrize(
    ("kind", "rows", "tokens"), [("gelu", 2 * 6912, 2048), ("float32", 262144, 8)]
)
def test_lowers_at_gemmas_size(kind, rows, tokens):
    specs = spec(jnp.bfloat16, tokens, 1152), spec(jnp.bfloat16, rows, 1152)
    assert_one_kernel(lower_for_cuda(functools.partial(run, kind, Backend.PALLAS), *specs))


@pytest.mark.parametrize(
    ("kind", "dtype", "shapes", "message"),
    [
        ("float32", jnp.float32, [(8, 64), (64, 64)], "`x` in bfloat16"),
        ("int32", jnp.bfloat16, [(8, 64), (64, 64)], "not int32"),
        ("float32", jnp.bfloat16, [(8, 100), (64, 100)], "multiples of 8"),
        ("gated", jnp.bfloat16, [(8, 64), (200, 64)], "multiples of 8"),
        ("float32", jnp.bfloat16, [(8, 128), (64, 64)], "cannot take rows"),
        ("float32", jnp.bfloat16, [(8, 64), (64, 64), (32,)], "cannot take a bias"),
    ],
)
def test_pallas_refuses_what_it_cannot_run(kind, dtype, shapes, message):
    with pytest.raises(ValueError, match=message):
        run.trace(kind, Backend.PALLAS, *[spec(dtype, *shape) for shape in shapes])
