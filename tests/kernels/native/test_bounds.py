"""The native kernels on ragged sizes and on wild indices, between guard pages."""

import functools
import signal
import subprocess
import sys

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import fnllm_kernels as kernels
from fnllm.sampling import tensors
from fnllm_kernels import FP8, Backend, OutputGate, Ragged, Recurrence, RecurrentRuns, Rule
from fnllm_kernels.attention.portable import QueryBlocks
from fnllm_kernels.recurrent.portable import LiveRuns
from tests.kernels.arrays import normal, spec
from tests.kernels.native.guard_pages import run_guarded
from tests.kernels.test_matmul import activate
from tests.kernels.test_quantized import random_matrix

NATIVE = Backend.NATIVE
INT32 = np.iinfo(np.int32)
EDGES = INT32.min, -1, 0, 1, 2, 3, 17, 1000, INT32.max

floats = functools.partial(normal, dtype=np.float32)
sizes, dtypes = st.integers(1, 70), st.sampled_from([np.float32, jnp.bfloat16])


def examples(count, **strategies):
    return lambda test: hypothesis.settings(max_examples=count)(
        hypothesis.given(seed=st.integers(0, 999), **strategies)(test)
    )


def wild(rng, *shape):
    return rng.choice(np.int32(EDGES), shape)


def native(fn, *args):
    return run_guarded(functools.partial(fn, backend=NATIVE), *args)


def assert_agrees(fn, *args, rows=None):
    """With the portable kernel. Of the first result, only `rows` rows count."""
    expected = jax.tree.leaves(jax.jit(functools.partial(fn, backend=Backend.PORTABLE))(*args))
    found = jax.tree.leaves(native(fn, *args))
    found[0], expected[0] = found[0][:rows], expected[0][:rows]
    for x, y in zip(found, expected, strict=True):
        x, y = (z.view(jnp.bfloat16) if z.dtype == np.uint16 else z for z in (x, y))
        tolerance = 2**-6 if x.dtype == jnp.bfloat16 else 1e-4
        np.testing.assert_allclose(np.float32(x), np.float32(y), tolerance, tolerance)


@pytest.mark.slow
@examples(
    8,
    tokens=sizes,
    outputs=sizes,
    inputs=sizes,
    stored=st.sampled_from([np.float32, jnp.bfloat16, np.float16, FP8]),
    gated=st.booleans(),
)
def test_matmul(seed, tokens, outputs, inputs, stored, gated):
    rng, rows = np.random.default_rng(seed), (1 + gated) * outputs
    weight = floats(1, rows, inputs, scale=inputs**-0.5)
    weight = kernels.quantize(weight) if stored is FP8 else weight.astype(stored)
    shapes = kernels.lora_shapes(rows, inputs, 2, 3, np.float32)
    lora = kernels.Lora(*(floats(2, *x.shape, scale=0.1) for x in shapes))
    slot, live = np.abs(wild(rng, tokens) >> 1), int(rng.integers(tokens + 1))

    def run(x, weight, bias, lora, slot, live, backend):
        if backend is not NATIVE and stored is not FP8:
            weight = weight.astype(np.float32)
        fn = kernels.gated_matmul if gated else functools.partial(kernels.matmul, dtype=np.float32)
        return fn(x, weight, bias, lora, slot=slot, live=live, backend=backend)

    args = floats(0, tokens, inputs), weight, floats(3, rows), lora
    assert_agrees(run, *args, slot, np.int32(live), rows=live)
    native(run, *args, wild(rng, tokens), wild(rng))


@pytest.mark.slow
@examples(
    6,
    tokens=sizes,
    outputs=sizes,
    inputs=st.sampled_from([7, 40, 96, 576]),
    encoding=st.sampled_from([kernels.Encoding.INT8, kernels.Encoding.INT4]),
)
def test_quantised_matmul(seed, tokens, outputs, inputs, encoding):
    inputs += -inputs % 32 if encoding.bits == 4 else 0
    group = inputs if inputs % 32 else 32
    weight, exact = random_matrix(encoding, 2 * outputs, inputs, group=group, zeros=True)
    x, run = floats(seed, tokens, inputs), functools.partial(kernels.gated_matmul, live=None)
    for rows in x, x[:1]:
        np.testing.assert_allclose(
            native(run, rows, weight), activate("gated", rows @ exact.T), 1e-4, 1e-4
        )


@pytest.mark.slow
@examples(6, tokens=sizes, width=sizes, rows=sizes, transposed=st.booleans(), dtype=dtypes)
def test_head_matmul(seed, tokens, width, rows, transposed, dtype):
    x, weights = normal(0, tokens, 3, 70, dtype=dtype), normal(1, 3, rows + 2, width, dtype=dtype)
    run = functools.partial(kernels.head_matmul, rows=range(2, rows + 2), transposed=transposed)
    assert_agrees(functools.partial(run, live=np.int32(tokens)), x / 8, weights)
    native(functools.partial(run, live=np.int32(INT32.max)), x, weights)


@pytest.mark.slow
@examples(
    6, tokens=sizes, width=sizes, inner=sizes, groups=st.integers(1, 3), sigmoid=st.booleans()
)
def test_experts(seed, tokens, width, inner, groups, sigmoid):
    rng, count = np.random.default_rng(seed), 3 * groups
    routing = kernels.Routing(count, 2, sigmoid, groups=groups, gates_shared=True)
    x, router = floats(0, tokens, width), floats(seed, count + 1, width, scale=width**-0.5)
    weights = floats(2, 2, 2 * inner, width, scale=0.2), floats(3, 2, width, inner, scale=0.2)

    def run(x, router, gate_up, down, backend):
        options = {"live": np.int32(tokens), "backend": backend}
        choice = kernels.route(routing, x, router, **options)
        return kernels.mix_experts(routing, x, choice, gate_up, down, x, first=1, **options), choice

    assert_agrees(run, x, router, *weights)
    assert_agrees(run, x, router, *map(kernels.quantize, weights))
    native(run, x * np.nan, router, *weights)
    choice = kernels.ExpertChoice(wild(rng, tokens, 2), floats(0, tokens, 3))
    native(functools.partial(kernels.mix_experts, routing, live=wild(rng)), x, choice, *weights)


@pytest.mark.slow
@examples(4, tokens=sizes, width=sizes, dtype=dtypes, gate=st.sampled_from(OutputGate))
def test_the_kernels_of_single_rows(seed, tokens, width, dtype, gate):
    x, scale = normal(0, tokens, 2 * width, dtype=dtype), normal(1, 2 * width, dtype=dtype)

    def run(x, scale, ids, live, backend):
        options = {"eps": 1e-5, "live": live, "backend": backend}
        own = None if gate is OutputGate.SIGMOID else scale
        return (
            kernels.embed(x, ids, dtype=np.float32, backend=backend),
            kernels.add_rms_norm(x.astype(np.float32), x, scale, scale, **options),
            kernels.add_rms_norm(
                x.astype(np.float32),
                x,
                scale,
                bias=scale,
                total_gain=np.float32([0.5]),
                subtract_mean=True,
                **options,
            ),
            kernels.rms_norm(x, scale, **options),
            kernels.gate_output(x.reshape(tokens, 2, width), x, own, gate=gate, **options),
        )

    assert_agrees(run, x, scale, np.int32([tokens - 1, 0]), np.int32(tokens))
    native(run, x, scale, np.int32(EDGES), np.int32(INT32.max))


@pytest.mark.slow
@examples(6, tokens=sizes, pairs=st.integers(1, 20), rest=st.integers(0, 9), dtype=dtypes)
def test_rotary(seed, tokens, pairs, rest, dtype):
    rng, size, stored = (
        np.random.default_rng(seed),
        2 * pairs + rest,
        kernels.storage_dtype(dtype, NATIVE),
    )
    qkv, angles = normal(0, tokens, 7, size, dtype=dtype), floats(1, tokens, 2, pairs, scale=0.5)
    scale = normal(2, 2, size, dtype=dtype)
    arenas = np.zeros((24, 2, 2, 3, size), stored), np.zeros((24, 1, 1, 3, 2 * size), stored)

    def run(qkv, arena, latents, layer, sheet, offset, live, backend):
        place, options = (layer, sheet, offset), {"eps": 1e-5, "live": live, "backend": backend}
        latent = qkv, qkv.reshape(tokens, -1), scale[0], angles, latents
        return (
            kernels.rotate_and_store(qkv, scale, angles, arena, *place, **options),
            kernels.rotate_and_store_latent(*latent, *place, **options),
        )

    place = np.divmod(np.int32(rng.permutation(72)[:tokens]), 3)
    assert_agrees(run, qkv, *arenas, np.int32(0), *place, np.int32(tokens))
    native(run, qkv, *arenas, wild(rng), *wild(rng, 2, tokens), np.int32(INT32.max))


@pytest.mark.slow
@examples(
    4,
    head_dim=sizes,
    page_size=st.integers(1, 70),
    group=st.integers(1, 7),
    window=st.none() | sizes,
    dtype=dtypes,
)
def test_attention(seed, head_dim, page_size, group, window, dtype):
    rng, pages = np.random.default_rng(seed), -(-150 // page_size)
    size, first = np.int32(rng.integers(1, 70, 3)), np.int32(rng.integers(0, 80, 3))
    q, bias = normal(0, size.sum(), 2 * group, head_dim, dtype=dtype), floats(2, 9, 2 * group)
    arena = normal(1, 3 * pages, 2, 2, page_size, head_dim, dtype=dtype)
    arena = arena.view(kernels.storage_dtype(dtype, NATIVE))
    tables = np.int32(rng.permutation(3 * pages)).reshape(3, pages)
    attend = functools.partial(kernels.paged_attention, scale=head_dim**-0.5, bias=jnp.array(bias))

    def run(q, arena, tables, runs, backend):
        sizes = {"tokens": len(q), "heads": 2 * group, "arena": arena, "window": window}
        plan = kernels.plan_attention(runs, **sizes, backend=backend)
        return attend(q, arena, np.int32(0), tables, plan, backend=backend)

    assert_agrees(run, q, arena, tables, Ragged(np.arange(3, dtype=np.int32), first, size))
    runs = Ragged(*wild(rng, 3, 20))
    plan = kernels.AttentionPlan(QueryBlocks(1000, wild(rng, 20), runs, None), window, False)
    native(attend, q, arena, wild(rng), wild(rng, *tables.shape), plan)


@pytest.mark.slow
@examples(4, head_dim=sizes, page_size=sizes, is_latent=st.booleans())
def test_attention_to_fp8_latents_or_fixed_lengths(seed, head_dim, page_size, is_latent):
    rng, pages = np.random.default_rng(seed), -(-150 // page_size)
    size, first = np.int32(rng.integers(1, 70, 3)), np.int32(rng.integers(0, 80, 3))
    arena = normal(1, 3 * pages, 2 - is_latent, 1, page_size, head_dim, dtype=FP8).view(np.uint8)
    tables = np.int32(rng.permutation(3 * pages)).reshape(3, pages)
    lengths = None if is_latent else jnp.int32(rng.integers(1, 150, 3))
    options = {"scale": head_dim**-0.5, "value_dim": -(-head_dim // 2) if is_latent else None}

    def run(q, arena, tables, runs, backend):
        sizes = {"tokens": len(q), "heads": 3, "arena": arena, "lengths": lengths}
        plan = kernels.plan_attention(runs, **sizes, backend=backend)
        args = q, arena, np.int32(0), tables, plan
        return kernels.paged_attention(*args, **options, backend=backend)

    runs = Ragged(np.arange(3, dtype=np.int32), first, size)
    assert_agrees(run, floats(0, size.sum(), 3, head_dim), arena, tables, runs)


@pytest.mark.slow
@examples(
    6,
    rule=st.sampled_from(Rule),
    key_dim=sizes,
    value_dim=sizes,
    conv_width=st.integers(1, 4),
    dtype=dtypes,
)
def test_recurrence(seed, rule, key_dim, value_dim, conv_width, dtype):
    rng, layer = np.random.default_rng(seed), Recurrence(rule, 6, 2, key_dim, value_dim, conv_width)
    x, sheet = normal(0, 9, layer.inputs, dtype=dtype), (1, 1, 1, 2)
    weights = {
        "conv": normal(1, conv_width, layer.conv_channels, dtype=dtype, scale=0.3),
        "log_rate": floats(2, layer.heads),
        "step_bias": floats(3, layer.decay_channels),
        "skip": floats(4, layer.heads),
    }
    sheets = kernels.state_sheets(layer, 2, sheet, dtype)
    arena = np.zeros((2 * sheets, *sheet), kernels.storage_dtype(dtype, NATIVE))
    recur = functools.partial(kernels.recur, layer, max_drafts=2)

    def run(x, weights, arena, backend):
        outputs, place = [], np.int32([0, sheets])
        for fresh, replay, keep in (True, [0, 0], [2, 5]), (False, [2, 0], [6, 4]):
            runs = RecurrentRuns(place, np.full(2, fresh), *np.int32([replay, [4, 5], keep]))
            plan = kernels.plan_recurrence(
                jax.tree.map(jnp.array, runs), tokens=len(x), backend=backend
            )
            y, arena = recur(x, weights, arena, np.int32(0), plan, backend=backend)
            outputs.append(y)
        return outputs

    assert_agrees(run, x, weights, arena)
    runs = RecurrentRuns(wild(rng, 20), wild(rng, 20) > 0, *wild(rng, 3, 20))
    native(recur, x, weights, arena, wild(rng), LiveRuns(1000, wild(rng, 20), runs))


@examples(3, blocks=st.integers(1, 5), top=st.integers(0, 20))
def test_sampler(seed, blocks, top):
    rng, vocab = np.random.default_rng(seed), 64 * blocks
    logits = floats(seed, 12, vocab)
    logits[0], logits[1], logits[2, 5] = np.nan, -np.inf, np.inf
    odd = np.float32([0, 1, 0.5, -1, np.nan, np.inf])
    rules = jax.tree.map(
        lambda x: (rng.choice(odd, x.shape) if x.dtype == "f4" else wild(rng, *x.shape)).view(
            x.dtype
        ),
        tensors.blank(12),
    )
    samples = kernels.SamplePositions(wild(rng, 12), np.abs(wild(rng, 12)), wild(rng, 12, 3))
    drawn = native(
        functools.partial(kernels.sample, top=top), logits, rules, wild(rng, 12, vocab), samples
    )
    given = native(
        functools.partial(kernels.token_logprobs, top=top, live=99), logits, wild(rng, 12)
    )
    native(kernels.apply_temperature, logits, rules.temperature)
    for result in drawn, given:
        assert np.isin(np.c_[result.token, result.top_ids], range(vocab)).all()
        assert not result.finite[:3].any()


@pytest.mark.slow
@pytest.mark.parametrize("index", ["-1", "x.length"])
def test_the_guard_pages_catch_one_element(index):
    script = f"""
import numpy as np
from fnllm_kernels.native.control import parallel
from fnllm_kernels.native.launch import launch, shaped
from tests.kernels.native.guard_pages import run_guarded

def kernel(x, out):
    parallel(1)
    out[()] = x[{index}]

run_guarded(lambda x: launch(kernel, (x,), (shaped("f4"),)), np.zeros(5, "f4"))
"""
    status = subprocess.run([sys.executable, "-c", script]).returncode
    assert -status in (signal.SIGSEGV, signal.SIGBUS)


def f32(*shape):
    return spec(np.float32, *shape)


def i32(*shape):
    return spec(np.int32, *shape)


matmul = functools.partial(kernels.matmul, dtype=np.float32)
norm = functools.partial(kernels.add_rms_norm, eps=1, live=None)
store = functools.partial(kernels.rotate_and_store, eps=1, live=np.int32(1))
SLOTS = i32(), i32(3), i32(3)


def attention(q, arena, tables, backend):
    runs = Ragged(*jnp.ones((3, 1), np.int32))
    plan = kernels.plan_attention(
        runs, tokens=len(q), heads=q.shape[1], arena=arena, backend=backend
    )
    return kernels.paged_attention(q, arena, np.int32(0), tables, plan, scale=1, backend=backend)


@pytest.mark.parametrize(
    ("fn", "shapes", "message"),
    [
        (matmul, (f32(3, 8), f32(4, 9)), "cannot take rows"),
        (matmul, (f32(3, 8), f32(4, 8), f32(5)), "`bias` has shape"),
        (matmul, (f32(3, 8), spec(jnp.float8_e5m2, 4, 8)), "cannot read float8_e5m2"),
        (functools.partial(kernels.gated_matmul, live=None), (f32(3, 8), f32(5, 8)), "cannot take"),
        (norm, (f32(3, 8), f32(2, 8), f32(8)), "`update` has shape"),
        (norm, (f32(3, 8), f32(3, 8), f32(7)), "`scale` has shape"),
        (store, (f32(3, 4, 8), None, None, f32(1, 2, 1, 4, 9), *SLOTS), "cannot store"),
        (store, (f32(3, 4, 8), None, f32(3, 2, 5), f32(1, 2, 1, 4, 8), *SLOTS), "`cos_sin`"),
        (store, (f32(4, 4, 8), None, None, f32(1, 2, 1, 4, 8), *SLOTS), "`sheet` has shape"),
        (attention, (f32(1, 3, 8), f32(1, 2, 2, 4, 8), i32(1, 1)), "cannot serve"),
        (attention, (f32(1, 2, 8), f32(1, 2, 2, 4, 8), i32(1, 0)), "Page tables"),
        (kernels.token_logprobs, (f32(1, 100),), "multiple of 64"),
        (kernels.token_logprobs, (f32(2, 64), i32(1)), "`token` has shape"),
    ],
)
def test_a_shape_that_a_kernel_cannot_take_is_refused_as_it_is_traced(fn, shapes, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(functools.partial(fn, backend=NATIVE), *shapes)
