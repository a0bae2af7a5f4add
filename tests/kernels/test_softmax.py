import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnllm_kernels
from fnllm_kernels import Backend
from tests.kernels.arrays import (
    among_nans,
    assert_one_kernel,
    assert_rounds_from,
    assert_same_bits,
    lower_for_cuda,
    normal,
    spec,
)

log_sum_exp = jax.jit(fnllm_kernels.log_sum_exp, static_argnames="backend")
cutoff = jax.jit(fnllm_kernels.cutoff, static_argnames="backend")

RAGGED = 2 * 8192 + 2048 + 512 + 64  # Two of the Pallas version's chunks, and every remainder.


def shifted_logits(rows, vocab):
    logits = normal(0, rows, vocab, dtype=np.float32, scale=3)
    return logits - logits.max(axis=1, keepdims=True)


def kept(backend, logits, settings):
    top_k, top_p = zip(*settings, strict=True)
    floor = cutoff(logits, np.int32(top_k), np.float32(top_p), backend=backend)
    return logits >= np.asarray(floor)[:, None]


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


def test_a_row_ignores_the_batch_and_its_place_in_it(backend):
    def both(logits, truncates):
        top_k, top_p = np.int32(truncates * 900), np.float32(1 - truncates * 0.1)
        floor = cutoff(logits, top_k, top_p, backend=backend)
        return np.stack([log_sum_exp(logits, backend=backend), floor], axis=1)

    row = shifted_logits(1, RAGGED)
    alone = both(row, np.array([True]))
    for place, rows in (1, 2), (5, 8):
        truncates = np.isin(np.arange(rows), [0, place])
        assert_same_bits(both(among_nans(row, place, rows), truncates)[place], alone[0])


@pytest.mark.parametrize(("rows", "vocab"), [(1, 49152), (8, 128256), (256, 151936), (8, 262144)])
def test_lowers_to_one_kernel(rows, vocab):
    logits = spec(jnp.float32, rows, vocab)
    settings = spec(jnp.int32, rows), spec(jnp.float32, rows)
    for fn, specs in (log_sum_exp, [logits]), (cutoff, [logits, *settings]):
        assert_one_kernel(lower_for_cuda(functools.partial(fn, backend=Backend.PALLAS), *specs))


def test_pallas_refuses_what_it_cannot_run():
    logits = shifted_logits(2, 128)
    with pytest.raises(ValueError, match="`logits` in float32"):
        log_sum_exp(logits.astype(jnp.bfloat16), backend=Backend.PALLAS)
    with pytest.raises(ValueError, match="multiple of 64"):
        log_sum_exp(logits[:, :100], backend=Backend.PALLAS)
    with pytest.raises(ValueError, match="each of 2 rows"):
        cutoff(logits, np.int32([1]), np.float32([1]), backend=Backend.PALLAS)
