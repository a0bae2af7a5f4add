import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnllm_kernels
from fnllm import SamplingParams
from fnllm.arrays import OUT_OF_RANGE, pick
from fnllm.sampling import tensors
from fnllm_kernels import Backend, SamplePositions
from fnllm_kernels.native.control import parallel
from fnllm_kernels.native.launch import launch
from fnllm_kernels.sampler import native, pallas, portable
from tests.kernels.arrays import (
    among_nans,
    assert_rounds_from,
    assert_same_bits,
    lower_for_cuda,
    normal,
    spec,
)
from tests.marks import slow

TOP = 5

log_sum_exp = jax.jit(fnllm_kernels.log_sum_exp, static_argnames="backend")
rate = jax.jit(fnllm_kernels.token_logprobs, static_argnames=("top", "backend"))
sample = jax.jit(functools.partial(fnllm_kernels.sample, top=TOP), static_argnames="backend")
temper = jax.jit(fnllm_kernels.apply_temperature, static_argnames="backend")

RAGGED = 2 * 8192 + 2048 + 512 + 64  # The Pallas version's last tile overlaps its neighbour.
SHORT = 4096 + 3 * 64
PROCESSED = {"logprobs_mode": "processed_logprobs"}
PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": -0.25}
OPTIONS = [
    {"temperature": 0, "logprobs": 0},
    {"temperature": 0, "logit_bias": {SHORT - 1: 50}, **PROCESSED},
    {"temperature": 0.6, "logprobs": 2},
    {"temperature": 3, "min_p": 0.1, **PROCESSED},
    {"temperature": 2, "top_k": 50, "top_p": 0.9, **PENALTIES},
    {"top_k": 3, "logit_bias": {7: 1, 200: 2}, "min_tokens": 9, **PENALTIES, **PROCESSED},
]


def shifted_logits(rows, vocab):
    logits = normal(0, rows, vocab, dtype=np.float32, scale=3)
    return logits - logits.max(axis=1, keepdims=True)


def requests(options, vocab):
    """Rules, the tokens seen and a sample for each of `options`, whose rows lie in reverse."""
    n, columns = len(options), tensors.blank(len(options))
    for i, own in enumerate(options):
        params = SamplingParams(**{"seed": 2**40 + i, "logprobs": TOP} | own)
        tensors.encode(columns, n - 1 - i, params, prompt_length=1, eos_ids=[300, 2])
    seen = np.random.default_rng(0).integers(6, size=(n, vocab), dtype=np.int32)
    drafted = np.tile(np.int32([200, 200, OUT_OF_RANGE]), (n, 1))
    return (
        columns,
        seen,
        SamplePositions(np.arange(n, dtype=np.int32)[::-1], np.full(n, 5, "i4"), drafted),
    )


def mixed_logits():
    logits = normal(1, len(OPTIONS), SHORT, dtype=np.float32, scale=3)
    logits[:, [7, 200, 300]] = 20, 21, 22  # Those that the options name matter.
    logits[2:4] = normal(2, 2, SHORT, dtype=np.float32)
    return logits


@functools.partial(jax.jit, static_argnames="backend")
def cutoff(logits, columns, seen, samples, backend):
    if backend in (Backend.PORTABLE, Backend.XLA):
        return portable.cutoff(
            logits, columns.top_k[samples.row], columns.top_p[samples.row], backend
        )
    return pallas.prepare(logits, None, columns, seen, samples, backend)[-1].floor


def native_cutoff(logits, top_k, top_p, out):
    [i] = parallel(logits.length)
    out[i] = native.cutoff(logits.at(i), top_k[i], top_p[i])


def kept(backend, logits, settings):
    given = requests([{"top_k": k, "top_p": p} for k, p in settings], logits.shape[1])
    if backend is Backend.NATIVE:
        top_k, top_p = given[0].top_k[::-1], given[0].top_p[::-1]
        [floor] = launch(native_cutoff, (logits, top_k, top_p), (spec("f4", len(logits)),))
        return logits >= np.asarray(floor)[:, None]
    return logits >= np.asarray(cutoff(logits, *given, backend))[:, None]


def assert_agree(actual, expected):
    for name in "token", "finite":
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    listed = np.isfinite(expected.top_logprobs)
    np.testing.assert_array_equal(actual.top_ids * listed, expected.top_ids * listed)
    for name in "logprob", "top_logprobs":
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), 1e-5, 1e-5)


def kept_by_sorting(row, top_k, top_p):
    descending = np.sort(row.astype(np.float64))[::-1]
    if 0 < top_k < len(row):
        descending = descending[descending >= descending[top_k - 1]]
    if top_p == 1:
        return row >= descending[-1]
    mass = np.cumsum(np.exp(descending))
    return row >= descending[np.searchsorted(mass, top_p * mass[-1])]


@pytest.mark.parametrize("vocab", [64, 384, RAGGED])
def test_log_sum_exp_matches_float64(backend, vocab):
    logits = normal(0, 4, vocab, dtype=np.float32, scale=3)
    logits[1] += 500
    logits[2] -= 500
    logits[3, :-2] = -np.inf
    exact = np.logaddexp.reduce(logits.astype(np.float64), axis=1)
    assert_rounds_from(log_sum_exp(logits, backend=backend), exact)


def test_log_sum_exp_shows_broken_rows(backend):
    logits = shifted_logits(4, 384)
    logits[0, 7], logits[1, 300], logits[2] = np.nan, np.inf, -np.inf
    out = np.asarray(log_sum_exp(logits, backend=backend))
    assert np.isfinite(out).tolist() == [False, False, False, True]


@pytest.mark.parametrize("vocab", [64, RAGGED])
def test_cutoff_keeps_what_sorting_keeps(backend, vocab):
    settings = [(0, 1), (1, 1), (50, 1), (vocab, 1), (vocab + 1, 1), (0, 0.9), (0, 0), (40, 0.7)]
    logits = shifted_logits(len(settings), vocab)
    expected = [kept_by_sorting(row, *how) for row, how in zip(logits, settings, strict=True)]
    np.testing.assert_array_equal(kept(backend, logits, settings), expected)


def test_cutoff_finds_large_logits_that_crowd_together(backend):
    # Ids 2048 apart compete for the same three places on the Pallas version's shortlist.
    row = shifted_logits(1, RAGGED)[0] - 12
    row[5::2048] = np.linspace(-2, 0, 10)
    settings = [(4, 1), (5, 1), (10, 1), (5000, 1), (0, 0.3), (0, 0.8), (8, 0.3), (8, 0.9)]
    expected = [kept_by_sorting(row, *how) for how in settings]
    logits = np.tile(row, (len(settings), 1))
    np.testing.assert_array_equal(kept(backend, logits, settings), expected)


def test_cutoff_keeps_ties_and_tells_neighbouring_floats_apart(backend):
    below = np.nextafter(np.float32(-1), np.float32(-2))
    row = np.full(128, -np.inf, np.float32)
    row[[90, 3, 77, 41, 8]] = 0, -1, -1, below, -30
    settings = [(2, 1), (4, 1), (5, 1), (6, 1), (0, 0.5), (0, 0.9), (2, 0.9), (100, 0.4)]
    counts = kept(backend, np.tile(row, (len(settings), 1)), settings).sum(axis=1)
    assert counts.tolist() == [3, 4, 5, 128, 3, 4, 3, 1]


def test_cutoff_finds_a_wide_nucleus(backend):
    settings = [(0, 0.9), (9000, 0.7), (0, 0.6), (0, 0.01)] * 2
    logits = np.tile(shifted_logits(1, RAGGED) / 8, (len(settings), 1))
    logits[4:] = logits[4:].round(1)
    expected = [kept_by_sorting(row, *how) for row, how in zip(logits, settings, strict=True)]
    np.testing.assert_array_equal(kept(backend, logits, settings), expected)


def test_the_likeliest_tokens_are_those_of_a_stable_sort(backend):
    logits = normal(1, 3, SHORT, dtype=np.float32).round(1)
    logits[0, 110:140], logits[1, -3:] = 9, 9
    order = np.argsort(-logits, kind="stable")[:, :20]
    found, total = rate(logits, top=20, backend=backend), log_sum_exp(logits, backend=backend)
    np.testing.assert_array_equal(found.token, order[:, 0])
    np.testing.assert_array_equal(found.top_ids, order)
    assert_same_bits(found.top_logprobs, np.take_along_axis(logits, order, 1) - total[:, None])


def test_samples_agree_with_the_portable_version(backend):
    logits, given = mixed_logits(), requests(OPTIONS, SHORT)
    expected = sample(logits, *given, backend=Backend.PORTABLE)
    assert np.isfinite(expected.top_logprobs).sum(axis=1)[:5].tolist() == [0, 1, 2, 5, 5]
    assert_agree(sample(logits, *given, backend=backend), expected)


@pytest.mark.slow
def test_changed_logits_are_drawn_from_and_raw_ones_reported(backend):
    logits, given = mixed_logits(), requests(OPTIONS, SHORT)
    changed = np.where(np.arange(SHORT) % 3, -np.inf, logits)
    changed[3] = -np.inf
    drawn, raw = sample(logits, *given, changed=changed, backend=backend), np.array([0, 2, 4])
    assert drawn.finite.tolist() == [1, 1, 1, 0, 1, 1]
    expected = sample(changed, *given, backend=backend)
    assert_same_bits(drawn.token[drawn.finite], expected.token[drawn.finite])
    assert_same_bits(drawn.logprob[1::4], expected.logprob[1::4])
    assert_same_bits(drawn.logprob[raw], rate(logits, drawn.token, backend=backend).logprob[raw])


def test_rating_a_sample_gives_its_bits(backend):
    warm = [{"temperature": x, **PROCESSED} for x in (1, 0.7, 1e-5, 30)]
    options = [{"temperature": 0}, {"temperature": 2}, *warm]
    logits = normal(3, len(options), SHORT, dtype=np.float32)
    drawn = sample(logits, *requests(options, SHORT), backend=backend)
    tempered = temper(logits, np.float32([1, 1, 1, 0.7, 1e-5, 30]), backend=backend)
    jax.tree.map(assert_same_bits, rate(tempered, drawn.token, top=TOP, backend=backend), drawn)
    best = rate(logits, backend=backend)
    assert (best.token[0], best.logprob[0]) == (drawn.token[0], drawn.logprob[0])


def test_truncating_again_gives_the_bits_of_a_sample(backend):
    cuts = {"top_k": 3}, {"top_p": 0.8, "temperature": 0.7}, {"min_p": 0.1, "temperature": 3}
    options = [own | PROCESSED for own in (*cuts, {"top_k": 50, "top_p": 0.9, "temperature": 2})]
    logits, (rules, seen, samples) = mixed_logits()[:4], requests(options, SHORT)
    drawn, rules = sample(logits, rules, seen, samples, backend=backend), pick(rules, samples.row)
    truncate = jax.jit(fnllm_kernels.kept_by_truncation, static_argnames="backend")
    kept, scaled = (
        truncate(logits, rules, backend=backend),
        temper(logits, rules.temperature, backend=backend),
    )
    assert kept[0].sum() == 3 and not kept.all(axis=1).any()
    rated = rate(jnp.where(kept, scaled, -jnp.inf), drawn.token, backend=backend)
    assert_same_bits(rated.logprob, drawn.logprob)


def test_broken_rows_are_flagged_and_end(backend):
    logits = shifted_logits(len(OPTIONS), SHORT)
    logits[0, 7], logits[1, 300], logits[2] = np.nan, np.inf, -np.inf
    given = requests([{"top_k": 9, "top_p": 0.5}] * len(logits), SHORT)
    assert sample(logits, *given, backend=backend).finite.tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("rows", [len(OPTIONS), slow(1)])
def test_a_row_ignores_the_batch_and_its_place_in_it(backend, rows):
    logits, (columns, seen, samples) = mixed_logits(), requests(OPTIONS, SHORT)
    together = sample(logits, columns, seen, samples, backend=backend)
    for i in 2, 3, 5:
        own, others = (
            pick(samples, (i + np.arange(rows)) % len(logits)),
            among_nans(logits[[i]], 0, rows),
        )
        apart = sample(others, columns, seen, own, backend=backend)
        jax.tree.map(assert_same_bits, pick(apart, 0), pick(together, i))


@pytest.mark.parametrize(("rows", "vocab"), [(1, 49152), (8, 128256), (256, 151936), (8, 262144)])
def test_the_likeliest_token_takes_two_launches(rows, vocab):
    fn = functools.partial(rate, backend=Backend.PALLAS)
    assert lower_for_cuda(fn, spec(jnp.float32, rows, vocab)).count("@mosaic_gpu") == 2


def test_a_sample_takes_four_launches():
    fn = functools.partial(sample, backend=Backend.PALLAS)
    program = lower_for_cuda(fn, spec(jnp.float32, 8, 151936), *requests([{}] * 8, 151936))
    assert program.count("@mosaic_gpu") == 4
    assert "stablehlo.pad" not in program


def test_pallas_refuses_what_it_cannot_run():
    logits = shifted_logits(2, 128)
    with pytest.raises(ValueError, match="`logits` in float32"):
        log_sum_exp(logits.astype(jnp.bfloat16), backend=Backend.PALLAS)
    with pytest.raises(ValueError, match="multiple of 64"):
        log_sum_exp(logits[:, :100], backend=Backend.PALLAS)
    with pytest.raises(ValueError, match="each of 2 rows"):
        sample(logits, *requests([{}], 128), backend=Backend.PALLAS)
