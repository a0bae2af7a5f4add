"""The GPU's products with quantised weights, activations and experts' biases."""

import functools
import itertools
import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import (
    Activation,
    Backend,
    ClampedSwiglu,
    Encoding,
    ExpertChoice,
    Quantized,
    Routing,
    SoftCap,
    dequantize,
    gated_matmul,
    gpu_target,
    lora_shapes,
    matmul,
    mix_experts,
    mosaic,
    route,
)
from fnllm_kernels.derivatives import differentiable
from fnllm_kernels.matmul import widening
from fnllm_kernels.quantized import INT4_OFFSET
from tests.kernels.arrays import (
    assert_one_kernel,
    assert_rounds_from,
    assert_same_bits,
    lower_for_cuda,
    normal,
    spec,
)
from tests.kernels.test_activations import SWIGLU, UNGATED, assert_close
from tests.kernels.test_experts import Mixture
from tests.kernels.test_quantized import random_matrix, widened
from tests.marks import builds_mma, needs_gpu, slow

pytestmark = pytest.mark.usefixtures("faithful_interpreter")

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
FORMATS = {  # The encoding, the group, the scales' type, and whether there are zero points.
    "int4": (Encoding.INT4, 64, BF16, True),
    "W4A16": (Encoding.INT4, 128, BF16, False),
    "AWQ": (Encoding.INT4, 32, F16, True),
    "int8": (Encoding.INT8, 64, BF16, True),
    "MXFP4": (Encoding.E2M1, 32, BF16, False),
    "block FP8": (Encoding.E4M3, 128, F32, False),
}


def in_pallas(*interpreted):
    """Of the cases, a GPU runs all, and the interpreter only these."""

    def parametrize(name, cases):
        mark = pytest.mark.interpreter
        own = [pytest.param(x, Backend.INTERPRET, marks=mark) for x in interpreted]
        every = [*own, *((x, Backend.PALLAS) for x in cases)]
        return pytest.mark.parametrize((name, "backend"), every, indirect=["backend"], ids=str)

    return parametrize


def matrix(name, *shape, group=None):
    encoding, own_group, dtype, zeros = FORMATS[name]
    return random_matrix(encoding, *shape, group=group or own_group, dtype=dtype, zeros=zeros)[0]


def matrix_like(name, *matrices, outputs, inputs, group=None):
    encoding, own_group, dtype, zeros = FORMATS[name]
    groups = *matrices, inputs // (group or own_group), outputs
    values = spec(encoding.dtype, *matrices, outputs, inputs // (4 if encoding.bits == 4 else 1))
    return Quantized(
        values, spec(dtype, *groups), spec(np.int8, *groups) if zeros else None, encoding
    )


def assert_as_widened(run, backend, *weights):
    found, expected = (jax.jit(run)(*x) for x in (weights, [widened(x, BF16) for x in weights]))
    assert np.isfinite(np.float32(expected)).all()
    if backend is Backend.INTERPRET:  # Its sums follow the tiles.
        assert_close(found, np.float32(expected), 1e-3)
    else:
        assert_same_bits(found, expected)


def evaluate_ptx(code, register):
    """By the definitions in the PTX manual."""

    def permute(a, b, selector):
        pool = [x >> shift & 0xFF for x in (a, b) for shift in range(0, 32, 8)]
        nibbles = [selector >> shift & 0xF for shift in range(0, 16, 4)]
        chosen = [(pool[x & 7] >> 7) * 0xFF if x & 8 else pool[x] for x in nibbles]
        return sum(x << 8 * i for i, x in enumerate(chosen))

    def look_up(a, b, c, table):
        rows = (i for i in range(8) if table >> i & 1)
        return sum((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in rows)

    def fuse(dtype, *words):
        a, b, c = (np.full(register.shape, x).astype(np.uint32).view(dtype) for x in words)
        return (np.float64(a) * b + c).astype(dtype).view(np.uint32).astype(np.int64)

    instructions = {
        "mov.b32": operator.pos,
        "fma.rn.bf16x2": functools.partial(fuse, BF16),
        "fma.rn.f16x2": functools.partial(fuse, F16),
        "shl.b32": operator.lshift,
        "shr.u32": operator.rshift,
        "and.b32": operator.and_,
        "mul.lo.u32": operator.mul,
        "prmt.b32": permute,
        "lop3.b32": look_up,
    }
    registers = {"$1": register.astype(np.int64)}
    for name, target, sources in re.findall(r"^ +(\w\S+) (\S+), (.*);", code, re.MULTILINE):
        operands = (registers[x] if x in registers else int(x, 0) for x in sources.split(", "))
        registers[target] = instructions[name](*operands) & 0xFFFFFFFF
    return registers["$0"].astype(np.uint32)


@pytest.mark.parametrize(
    ("encoding", "dtype"),
    [
        *itertools.product((Encoding.INT4, Encoding.INT8), (BF16, F16)),
        (Encoding.E2M1, BF16),
        (Encoding.E4M3, BF16),
    ],
)
def test_the_ptx_unpacks_every_word_into_the_tensor_cores_order(encoding, dtype):
    """Of each 8 columns, lane `t` of a row's four has `2t` and `2t + 1`: before, and after."""
    words = np.arange(2**16, dtype=np.uint16)
    if encoding.bits == 4:  # Each word in either half of a register, beside another.
        values = np.column_stack([words, np.random.default_rng(0).permutation(words)])
    else:
        values = words.view(encoding.dtype)
    values = values.reshape(-1, 8)
    registers = values.view(f"u{2 * values.itemsize}")
    pairs = [evaluate_ptx(code, registers) for code in widening.unpacking_ptx(encoding, dtype)]
    found = np.hstack(pairs).view(dtype).astype(np.float64)
    if encoding is Encoding.INT4:
        found -= 2 ** jnp.finfo(dtype).nmant + INT4_OFFSET
    found *= widening.DEFICITS.get(encoding, 1)
    ones = np.ones((1, len(values)), F32)
    expected = np.asarray(widened(Quantized(values, ones, encoding=encoding), F32))
    is_number = ~np.isnan(expected)
    assert is_number.mean() > 0.99
    np.testing.assert_array_equal(found[is_number], expected[is_number])


def test_a_float16_scale_splits_into_exact_terms():
    """For every finite scale, and every difference of a code and a zero point."""
    scale = np.arange(0x7C00, dtype=np.uint16).view(F16).astype(np.float64)
    low = scale - scale.astype(BF16).astype(np.float64)
    for term in low, low * np.arange(-16, 17)[:, None]:
        np.testing.assert_array_equal(term.astype(BF16).astype(np.float64), term)


@in_pallas(("AWQ", "bfloat16"), ("int8", "float16"), ("block FP8", "bfloat16"))(
    "case", [(name, dtype) for name in FORMATS for dtype in ("bfloat16", "float16")]
)
def test_every_weight_is_that_of_dequantize(case, backend):
    weight, dtype = matrix(case[0], 64, 128), jnp.dtype(case[1])
    found = matmul(np.eye(128, dtype=dtype), weight, dtype=F32, backend=backend)
    np.testing.assert_array_equal(found.T, np.float32(dequantize(weight, dtype)))


# A format, its group, and the tokens, outputs and inputs.
@in_pallas(("int4", 64, 5, 64, 192))(
    "case",
    [
        ("int4", 64, 5, 64, 192),  # Its stages are not swizzled.
        ("int4", 96, 24, 80, 96),  # Parts of tiles, and a scale for each row.
        ("int8", 192, 70, 128, 768),
        ("W4A16", 2048, 8, 64, 2048),  # A group of several stages.
        ("block FP8", 208, 16, 72, 208),
        *((name, None, tokens, 14336, 4096) for name in FORMATS for tokens in (8, 1000)),
    ],
)
def test_a_product_with_adapters_has_the_bits_of_the_widened_matrix(case, backend):
    name, group, tokens, outputs, inputs = case
    x, bias = normal(0, tokens, inputs), normal(1, 2 * outputs)
    shapes = lora_shapes(2 * outputs, inputs, 4, 32, BF16)
    lora = jax.tree.map(lambda like: normal(2, *like.shape, scale=0.05), shapes)
    options = {"slot": np.arange(tokens, dtype=np.int32) % 5, "live": None, "backend": backend}
    weight = matrix(name, 2 * outputs, inputs, group=group)
    assert_as_widened(lambda w: gated_matmul(x, w, bias, lora, **options), backend, weight)


# A format, and the tokens and the two widths.
@in_pallas(("MXFP4", 3, 128, 64))(
    "case",
    [("AWQ", 20, 128, 96), *(("MXFP4", tokens, 2880, 2880) for tokens in (8, 64, 2048))],
)
def test_experts_have_the_bits_of_the_widened_matrices(case, backend):
    name, tokens, width, inner = case
    mixture = Mixture(tokens, 16 if backend is Backend.PALLAS else 4, 2, width, inner)
    choice = ExpertChoice(mixture.expert, mixture.weight)
    options = {
        "up_bias": normal(5, *mixture.gate_up.shape[:2]),
        "down_bias": normal(6, *mixture.down.shape[:2]),
        "activation": SWIGLU,
    }
    mix = functools.partial(mix_experts, mixture.routing, jnp.array(mixture.x), choice, **options)
    weights = [matrix(name, *x.shape) for x in (mixture.gate_up, mixture.down)]
    assert_as_widened(functools.partial(mix, live=tokens, backend=backend), backend, *weights)


@needs_gpu
@pytest.mark.parametrize("name", FORMATS)
def test_a_row_ignores_the_token_count_and_its_place(name):
    x, weight = normal(0, 2000, 2048), matrix(name, 4096, 2048)
    run = functools.partial(matmul, weight=weight, dtype=F32, backend=Backend.PALLAS)
    whole = np.asarray(run(x))
    for tokens in 1, 37, 128, 300:
        assert_same_bits(run(x[-tokens:]), whole[-tokens:])


@in_pallas(Activation.GELU)("activation", UNGATED)
def test_an_ungated_activation(activation, backend):
    x, weight = normal(0, 200, 64), normal(1, 128, 64, scale=0.2)
    bias = np.float32([-4096, -90, 90, 4096, *np.linspace(-8, 8, 124)])
    run = functools.partial(matmul, weight=weight, bias=bias, dtype=F32, backend=backend)
    found = run(x[-5:], activation=activation)
    assert_rounds_from(found, np.float64(UNGATED[activation](run(x[-5:]))))
    if backend is Backend.PALLAS:
        assert_same_bits(run(x, activation=activation)[-5:], found)


@in_pallas(SWIGLU)("activation", [SWIGLU, Activation.RELU2])
def test_a_layer_of_experts_with_biases_and_gains_and_its_gradient(activation, backend):
    mixture, routing = Mixture(5, 8), Routing(8, 2)
    up = mixture.gate_up[:, : 128 if activation is SWIGLU else 64]
    shapes = (64, 128), (64,), (64,), up.shape[:2], (8, 128)
    args = mixture.x, up, mixture.down, *(normal(7, *x, scale=0.1) for x in shapes)

    def layer(backend, x, up, down, router, logit_bias, gains, up_bias, down_bias):
        options = {"live": np.int32(len(x)), "backend": backend}
        vectors = {"logit_bias": logit_bias, "gains": gains}
        choice = differentiable(route)(routing, x, router, **vectors, **options)
        own = {"up_bias": up_bias, "down_bias": down_bias, "activation": activation}
        return differentiable(mix_experts)(routing, x, choice, up, down, **own, **options)

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradient(backend, *args):
        out, pull_back = jax.vjp(functools.partial(layer, backend), *args)
        return out, pull_back(mixture.shared.astype(out.dtype))

    expected = with_gradient(Backend.XLA, *map(np.float32, args))
    assert_close(with_gradient(backend, *args), expected, 0.02)


def product(x, weight, activation=None):
    return matmul(x, weight, dtype=x.dtype, activation=activation, backend=Backend.PALLAS)


@pytest.mark.parametrize(
    ("name", "tokens", "inputs", "activation"),
    [
        ("AWQ", 256, 4096, Activation.GELU),
        slow("int8", 64, 4096, SoftCap(30)),
        slow("block FP8", 128, 7168, None),
        slow("W4A16", 8, 14336, None),
    ],
    ids=str,
)
def test_a_product_lowers_to_one_kernel(name, tokens, inputs, activation):
    args = spec(BF16, tokens, inputs), matrix_like(name, outputs=4096, inputs=inputs)
    assert_one_kernel(lower_for_cuda(functools.partial(product, activation=activation), *args))


@builds_mma
def test_gpt_oss_experts_fit_99_kb():
    def mix(x, choice, up, down, up_bias, down_bias):
        own = {"up_bias": up_bias, "down_bias": down_bias, "activation": ClampedSwiglu(7, 1.702)}
        return mix_experts(
            Routing(32, 4), x, choice, up, down, **own, live=8, backend=Backend.PALLAS
        )

    choice = ExpertChoice(spec(np.int32, 8, 4), spec(F32, 8, 5))
    weights = [matrix_like("MXFP4", 32, outputs=x, inputs=2880) for x in (5760, 2880)]
    biases = [spec(BF16, *x.shape[:2]) for x in weights]
    with mosaic.lowering_for(gpu_target.GPUS["sm_86"]):
        program = lower_for_cuda(mix, spec(BF16, 8, 2880), choice, *weights, *biases)
    assert program.count("custom_call @mosaic_gpu") == 3


@pytest.mark.parametrize(
    ("outputs", "group", "message"),
    [(64, 96, "or of a whole row, not of 96"), (72, 64, "multiples of 16, not 72")],
)
def test_what_the_kernel_cannot_copy_is_refused(outputs, group, message):
    weight = matrix_like("int4", outputs=outputs, inputs=192, group=group)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(product, spec(BF16, 8, 192), weight)
