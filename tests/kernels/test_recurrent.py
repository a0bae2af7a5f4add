import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import (
    Backend,
    Recurrence,
    RecurrentRuns,
    Rule,
    chunked_recurrence,
    gpu_target,
    plan_recurrence,
    recur,
    state_sheets,
    storage_dtype,
)
from tests.kernels.arrays import assert_rounds_from, assert_same_bits, lower_for_cuda, normal, spec
from tests.marks import needs_hopper, slow

pytestmark = pytest.mark.slow_if_portable

PLACE = 1
RUNS = 20  # Steps of more tokens than this are laid out for prompts, and the rest for decodes.
SHEET = 2, 3, 16, 64  # Three strips of the state, so that a tile spans sheets.
SMALL = {
    Rule.MAMBA2: Recurrence(Rule.MAMBA2, 4, 2, 128, 32, 4),
    Rule.DELTA: Recurrence(Rule.DELTA, 4, 2, 128, 32, 4),
    Rule.CHANNEL_DELTA: Recurrence(Rule.CHANNEL_DELTA, 4, 2, 128, 32, 4),
}
# With float16, these have each other size of key, and gates that begin at any column.
ODD = {
    Rule.DELTA: Recurrence(Rule.DELTA, 3, 1, 64, 32, 4),
    Rule.MAMBA2: Recurrence(Rule.MAMBA2, 6, 1, 32, 32, 4),
    Rule.CHANNEL_DELTA: Recurrence(Rule.CHANNEL_DELTA, 2, 1, 256, 32, 4),
}
REAL = {
    "Qwen3.5-0.8B": Recurrence(Rule.DELTA, 16, 16, 128, 128, 4),
    "Qwen3.5-9B": Recurrence(Rule.DELTA, 32, 16, 128, 128, 4),  # And Qwen3-Next.
    "Qwen3.5-27B": Recurrence(Rule.DELTA, 48, 16, 128, 128, 4),
    "Granite-4.0-H-350M": Recurrence(Rule.MAMBA2, 48, 1, 128, 32, 4),
    "Granite-4.0-H-Micro": Recurrence(Rule.MAMBA2, 64, 1, 128, 64, 4),
    "Granite-4.0-H-Tiny": Recurrence(Rule.MAMBA2, 48, 1, 128, 64, 4),
    "Nemotron-3-Nano": Recurrence(Rule.MAMBA2, 64, 8, 128, 64, 4),
    "Kimi-Linear": Recurrence(Rule.CHANNEL_DELTA, 32, 32, 128, 128, 4),
}


class Run(NamedTuple):
    page: int
    x: np.ndarray
    fresh: bool = False
    replay: int = 0
    drafts: int = 0  # The inputs that are not kept.


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnames="arena")
def step(backend, layer, max_drafts, x, weights, arena, turns):
    plan = plan_recurrence(turns, tokens=len(x), backend=backend)
    return recur(
        layer, x, weights, arena, jnp.int32(PLACE), plan, max_drafts=max_drafts, backend=backend
    )


def make_weights(layer, dtype):
    weights = {
        "conv": normal(1, layer.conv_width, layer.conv_channels, dtype=dtype, scale=0.5),
        "log_rate": normal(2, layer.heads, dtype=np.float32) - 1,
        "step_bias": normal(3, layer.decay_channels, dtype=dtype),
    }
    if layer.rule is Rule.MAMBA2:
        weights["conv_bias"] = normal(4, layer.conv_channels, dtype=dtype)
        weights["skip"] = normal(5, layer.heads, dtype=dtype)
    return weights


class Pool:
    """State pages that start as NaN, each with a spare sheet on either side of the layer's."""

    def __init__(
        self, backend, layer, max_drafts=0, tokens=24, pages=3, sheet=SHEET, dtype=jnp.bfloat16
    ):
        self.step = functools.partial(step, backend, layer, max_drafts)
        self.weights = make_weights(layer, dtype)
        self.blank = np.full((tokens, layer.inputs // 64 * 64 + 64), np.nan, dtype)
        self.stride = state_sheets(layer, max_drafts, sheet, dtype) + 2
        arena = np.full((pages * self.stride, *sheet), np.nan, dtype)
        self.arena = jnp.array(arena.view(storage_dtype(dtype, backend)))

    def run(self, *runs):
        """Returns each run's outputs. Empty runs that name page 0 fill up the batch."""
        x, packed = self.blank.copy(), np.concatenate([run.x for run in runs])
        x[: len(packed), : packed.shape[1]] = packed
        table = np.zeros((RUNS, len(RecurrentRuns._fields)), np.int32)
        for i, (page, own, fresh, replay, drafts) in enumerate(runs):
            table[i] = page * self.stride, fresh, replay, len(own), replay + len(own) - drafts
        turns = RecurrentRuns(*table.T)._replace(fresh=table[:, 1] > 0)
        y, self.arena = self.step(x, self.weights, self.arena, turns)
        return np.split(np.asarray(y), np.cumsum(turns.size))[: len(runs)]

    def pages(self):
        return np.array(self.arena).reshape(-1, self.stride, *self.arena.shape[1:])


def reference(layer, weights, x):
    w = {name: value.astype(np.float64) for name, value in weights.items()}
    x, raw_step, raw_beta = np.split(
        x.astype(np.float64), np.cumsum([layer.conv_channels, layer.decay_channels]), axis=1
    )
    padded = np.pad(x, ((layer.conv_width - 1, 0), (0, 0)))
    x = sum(tap * padded[i : i + len(x)] for i, tap in enumerate(w["conv"])) + w.get("conv_bias", 0)
    q, k, v = np.split(x / (1 + np.exp(-x)), layer.groups * layer.key_dim * np.arange(1, 3), axis=1)
    q, k = (a.reshape(len(x), layer.groups, -1) for a in (q, k))
    v = v.reshape(len(x), layer.heads, -1)
    steps = np.log1p(np.exp(raw_step + w["step_bias"])).reshape(len(x), layer.heads, -1)
    y = np.zeros_like(v)
    for h in range(layer.heads):
        state, g = np.zeros((layer.key_dim, layer.value_dim)), h * layer.groups // layer.heads
        for t in range(len(x)):
            state *= np.exp(-np.exp(w["log_rate"][h]) * steps[t, h])[:, None]
            if layer.rule is Rule.MAMBA2:
                state += np.outer(k[t, g], steps[t, h] * v[t, h])
                y[t, h] = q[t, g] @ state + w["skip"][h] * v[t, h]
            else:
                query, key = (a[t, g] / np.sqrt(a[t, g] @ a[t, g] + 1e-6) for a in (q, k))
                state += np.outer(key, v[t, h] - key @ state) / (1 + np.exp(-raw_beta[t, h]))
                y[t, h] = query @ state / np.sqrt(layer.key_dim)
    return y.reshape(len(x), -1)


@functools.cache
def alone(backend, rule):
    """A sequence's inputs, and its outputs as one run with no neighbours and no tape."""
    x = normal(0, 24, SMALL[rule].inputs)
    return x, *Pool(backend, SMALL[rule]).run(Run(1, x, fresh=True))


@pytest.mark.parametrize("rule", Rule)
def test_matches_float64(backend, rule):
    x, y = alone(backend, rule)
    assert_rounds_from(y, reference(SMALL[rule], make_weights(SMALL[rule], x.dtype), x))


@pytest.mark.parametrize("rule", Rule)
def test_cuts_neighbours_drafts_and_folds_change_no_bit(backend, rule):
    x, expected = alone(backend, rule)
    wrong = np.full_like(x[:2], np.nan)
    pool = Pool(backend, SMALL[rule], max_drafts=3, tokens=RUNS)
    _, a = pool.run(Run(0, wrong, fresh=True), Run(2, x[:2], fresh=True))
    [b] = pool.run(Run(2, np.concatenate([x[2:5], wrong[:1]]), drafts=3))
    _, _, c = pool.run(Run(2, x[:0]), Run(0, wrong[:1]), Run(2, x[5:8], replay=2, drafts=2))
    pool.run(Run(2, x[:0], replay=1))
    [d] = pool.run(Run(2, x[7:]))
    assert_same_bits(np.concatenate([a, b[:3], c[:2], d]), expected)


def test_the_unrolled_loop_leaves_the_state_that_the_plain_one_does(backend):
    """The state is float32, so it shows what the outputs' rounding would hide."""
    x = normal(0, 9, SMALL[Rule.DELTA].inputs)
    pool = Pool(backend, SMALL[Rule.DELTA])
    pool.run(Run(1, x, fresh=True), Run(2, x[:5], fresh=True))
    pool.run(Run(2, x[5:]))
    assert_same_bits(*pool.pages()[1:])


def test_a_draft_model_may_keep_nothing_or_only_what_it_replays(backend):
    x, expected = alone(backend, Rule.MAMBA2)
    pool = Pool(backend, SMALL[Rule.MAMBA2], max_drafts=3, tokens=RUNS)
    outputs = [
        pool.run(Run(1, x[:1], fresh=True, drafts=1)),
        pool.run(Run(1, x[1:2], replay=1, drafts=2)),
        pool.run(Run(1, x[2:3], replay=2, drafts=1)),
        pool.run(Run(1, x[3:4], replay=1)),
    ]
    assert_same_bits(np.concatenate(outputs, axis=1)[0], expected[:4])


def test_a_folded_page_holds_only_what_was_accepted_and_no_other_sheet_changes(backend):
    x, _ = alone(backend, Rule.DELTA)
    pool = Pool(backend, SMALL[Rule.DELTA], max_drafts=3, tokens=RUNS)
    expected = pool.pages()
    pool.run(Run(1, x[:2], fresh=True), Run(2, x[:4], fresh=True, drafts=3))
    pool.run(Run(0, x[:0], fresh=True), Run(2, x[:0], replay=1))
    expected[1:, PLACE:-1] = pool.pages()[1, PLACE:-1]
    assert_same_bits(pool.pages(), expected)


def test_the_scalar_case_of_replay(backend):
    """S += (v - S) / 2 in every column: q and k are one unit vector, and nothing decays."""
    layer, big = SMALL[Rule.DELTA], 64  # SiLU leaves a number this big alone.
    pool = Pool(backend, layer, max_drafts=3, tokens=RUNS)
    pool.weights["conv"][:] = np.array([0, 0, 0, big])[:, None]
    pool.weights["log_rate"][:] = -np.inf

    def states(*values, **turn):
        x = np.zeros((len(values), layer.inputs), jnp.bfloat16)
        x[:, : 4 * 128 : 128], x[:, 4 * 128 : layer.conv_channels] = 1, np.array(values)[:, None]
        [y] = pool.run(Run(0, x, **turn))
        return y[:, 0].astype(np.float64) * 128**0.5 / big

    assert states(2, 4, 8, fresh=True, drafts=2) == pytest.approx([1, 2.5, 5.25], rel=2**-8)
    assert states(0.5, replay=1) == pytest.approx([1.5], rel=2**-8)


@pytest.mark.parametrize(
    ("rule", "dtype", "conv_width"),
    [
        (Rule.MAMBA2, np.float32, 1),
        slow(Rule.DELTA, np.float32, 4),
        slow(Rule.CHANNEL_DELTA, jnp.bfloat16, 3),
    ],
)
def test_portable_takes_any_shape(rule, dtype, conv_width):
    layer = Recurrence(rule, heads=6, groups=2, key_dim=12, value_dim=5, conv_width=conv_width)
    x = normal(0, 9, layer.inputs, dtype=dtype)
    plain = Pool(Backend.PORTABLE, layer, sheet=(2, 1, 3, 7), dtype=dtype)
    [whole] = plain.run(Run(1, x, fresh=True))
    assert_rounds_from(whole, reference(layer, plain.weights, x))

    taped = Pool(Backend.PORTABLE, layer, max_drafts=3, tokens=11, sheet=(2, 3, 5, 1), dtype=dtype)
    _, first = taped.run(Run(0, x[5:], fresh=True), Run(2, x[:5], fresh=True, drafts=3))
    [second] = taped.run(Run(2, x[4:], replay=2))
    assert_same_bits(np.concatenate([first[:4], second]), whole)


@pytest.mark.parametrize("rule", Rule)
def test_takes_any_heads_and_keeps_every_bit_of_the_state_in_float16(backend, rule):
    if not backend.is_pallas or (backend is Backend.INTERPRET and rule is not Rule.DELTA):
        pytest.skip("only the Pallas version has layouts, and the interpreter is slow")
    x = normal(0, 9, ODD[rule].inputs, dtype=jnp.float16)
    pool = Pool(backend, ODD[rule], dtype=jnp.float16)
    pool.arena = jnp.zeros_like(pool.arena)
    whole, start = pool.run(Run(1, x, fresh=True), Run(2, x[:5], fresh=True))
    assert_rounds_from(whole, reference(ODD[rule], pool.weights, x))
    stored = pool.pages()[2].view(np.uint16)
    assert ((stored & 0x7E00 == 0x7C00) & (stored & 0x1FF > 0)).any()  # Signalling NaNs.
    [rest] = pool.run(Run(2, x[5:]))
    assert_same_bits(np.concatenate([start, rest]), whole)
    assert_same_bits(*pool.pages()[1:])


@needs_hopper
@pytest.mark.skipif(bool(gpu_target.requested()), reason="needs Hopper's own instructions")
@pytest.mark.parametrize(
    ("rule", "tokens"), [(Rule.MAMBA2, 128), (Rule.DELTA, RUNS), (Rule.CHANNEL_DELTA, 128)]
)
def test_amperes_instructions_give_hoppers_bits(rule, tokens):
    x = normal(0, tokens - 2, SMALL[rule].inputs)

    def outputs_and_pages():
        pool = Pool(Backend.PALLAS, SMALL[rule], max_drafts=3, tokens=tokens)
        first = pool.run(Run(1, x, fresh=True, drafts=3), Run(2, x[:2], fresh=True))
        second = pool.run(Run(2, x[2:]), Run(1, x[:1], replay=2))
        return np.concatenate([*first, *second]), pool.pages()

    with gpu_target.tracing_for(gpu_target.GPUS["sm_86"]):
        found = outputs_and_pages()
    for actual, expected in zip(found, outputs_and_pages(), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("backend", [Backend.PALLAS], indirect=True)
@pytest.mark.parametrize("name", REAL)
def test_real_shapes_match_float64_in_a_crowd_in_decode_and_under_speculation(backend, name):
    layer, rng = REAL[name], np.random.default_rng(0)
    x = normal(0, 300, layer.inputs)
    crowd = Pool(backend, layer, tokens=512, pages=RUNS)
    *starts, whole = crowd.run(
        *(Run(size, x[:size], fresh=True) for size in range(1, RUNS)), Run(0, x, fresh=True)
    )
    assert_rounds_from(whole, reference(layer, crowd.weights, x))
    assert_same_bits(np.concatenate([y[-1:] for y in starts]), whole[: RUNS - 1])

    decodes = Pool(backend, layer, tokens=RUNS, pages=RUNS)
    decodes.arena = crowd.arena
    outputs = decodes.run(*(Run(size, x[size : size + 1]) for size in range(1, RUNS)))
    assert_same_bits(np.concatenate(outputs), whole[1:RUNS])

    pool, done, replay = Pool(backend, layer, max_drafts=16, tokens=128), 0, 0
    while done < 240:
        certain, drafts, other = rng.choice([1, 1, 7, 40]), rng.integers(17), rng.integers(1, 50)
        own = np.s_[done : done + certain + drafts]
        run = Run(2, x[own], done == 0, replay, drafts)
        _, y = pool.run(Run(0, x[:other], fresh=True), run)
        assert_same_bits(y, whole[own])
        replay = rng.integers(drafts + 1)
        done += certain + replay


@pytest.mark.parametrize("backend", [Backend.PALLAS], indirect=True)
def test_a_page_may_lie_past_four_billion_elements(backend):
    x, expected = alone(backend, Rule.DELTA)
    pool = Pool(backend, SMALL[Rule.DELTA])
    far = 2**32 // math.prod(SHEET) // pool.stride + 1
    pool.arena = jnp.zeros(((far + 1) * pool.stride, *SHEET), jnp.bfloat16)
    outputs = *pool.run(Run(far, x[:9], fresh=True)), *pool.run(Run(far, x[9:]))
    assert_same_bits(np.concatenate(outputs), expected)
    assert not jax.jit(lambda arena: arena[: far * pool.stride].any())(pool.arena)


def specs(layer, dtype=jnp.bfloat16, sheet=(2, 4, 64, 256), storage=None):
    weights = jax.tree.map(lambda w: spec(w.dtype, *w.shape), make_weights(layer, dtype))
    counts = spec(jnp.int32, 256)
    turns = RecurrentRuns(counts, spec(bool, 256), counts, counts, counts)
    return spec(dtype, 64, layer.inputs), weights, spec(storage or dtype, 400_000, *sheet), turns


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Granite-4.0-H-350M", "Kimi-Linear"])
def test_lowers_to_two_kernels_that_alias_the_arena(name):
    program = lower_for_cuda(
        functools.partial(step, Backend.PALLAS, REAL[name], 2), *specs(REAL[name])
    )
    assert program.count("stablehlo.custom_call @mosaic_gpu") == 2
    assert program.count("#stablehlo.output_operand_alias<") == 2


@pytest.mark.parametrize("rule", [Rule.MAMBA2, Rule.DELTA, slow(Rule.CHANNEL_DELTA)])
def test_the_chunks_of_the_gradient_path_match_float64(rule):
    layer = Recurrence(rule, heads=6, groups=2, key_dim=12, value_dim=5, conv_width=4)
    weights = make_weights(layer, np.float32)
    # From states that outlast a chunk to ones whose decay over a chunk is below float32's range.
    weights["log_rate"] = np.linspace(-6, 3, 6, dtype=np.float32)
    # Each group's prefix, and its sequences' lengths. Prefixes end within chunks and between them.
    groups = [(64, [150, 66, 104]), (0, [2]), (1, [9, 3]), (20, [20, 23, 61]), (70, [75, 71, 140])]
    position, sequences = [], []
    for prefix, lengths in groups:
        start = len(position)
        for i, length in enumerate(lengths):
            first = prefix * (i > 0)
            own = range(len(position), len(position) + length - first)
            sequences.append([*range(start, start + first), *own])
            position += range(first, length)
    x, position = normal(0, len(position), layer.inputs, dtype=np.float32), np.array(position)

    @jax.jit
    def both(x, weights):
        chunked = functools.partial(chunked_recurrence, layer, position=position)
        y, pull_back = jax.vjp(chunked, x, weights)
        return y, pull_back(y)

    y, grads = both(x, weights)
    for rows in map(np.array, sequences):
        expected = reference(layer, weights, x[rows])
        np.testing.assert_allclose(np.asarray(y)[rows], expected, rtol=1e-3, atol=1e-3)
    assert all(np.isfinite(grad).all() for grad in jax.tree.leaves(grads))


def test_portable_needs_no_copy_of_the_arena():
    layer = SMALL[Rule.DELTA]
    with jax.default_device(jax.devices("cpu")[0]):
        program = step.lower(Backend.PORTABLE, layer, 2, *specs(layer, storage=np.uint16)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**24


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"dtype": jnp.float32}, "`x` in bfloat16"),
        ({}, {"sheet": (2, 1, 8, 64)}, "sheets of a multiple"),
        ({"key_dim": 96}, {}, "keys of a size in .*, not 96"),
        ({"value_dim": 48}, {}, "multiple of 32"),
        ({"heads": 3, "groups": 1}, {}, "multiple of 4 input columns, not 358"),
        ({"conv_width": 18}, {}, "at most 17 taps"),
        ({"groups": 3}, {}, "do not divide"),
    ],
)
def test_pallas_refuses_what_it_cannot_run(changes, options, message):
    layer = dataclasses.replace(SMALL[Rule.DELTA], **changes)
    with pytest.raises(ValueError, match=message):
        step.trace(Backend.PALLAS, layer, 0, *specs(layer, **options))


def test_refuses_arrays_that_do_not_fit_the_layer():
    layer = SMALL[Rule.MAMBA2]
    x, weights, *rest = specs(layer)
    with pytest.raises(ValueError, match="columns"):
        step.trace(Backend.PORTABLE, layer, 0, spec(x.dtype, 64, layer.inputs - 1), weights, *rest)
    del weights["skip"]
    with pytest.raises(ValueError, match="weights of shapes"):
        step.trace(Backend.PORTABLE, layer, 0, x, weights, *rest)
