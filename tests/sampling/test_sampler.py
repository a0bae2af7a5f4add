import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm import SamplingParams
from fnllm.arrays import pick
from fnllm.sampling import tensors
from fnllm_kernels import Backend, SamplePositions, sample, token_logprobs

VOCAB, DRAWS = 64, 8192
LOGITS = np.random.default_rng(0).standard_normal(VOCAB).astype(np.float32)
choose = jax.jit(functools.partial(sample, top=20, backend=Backend.PORTABLE))


def draw(logits=LOGITS, seen=0, positions=None, **options):
    """Samples one row many times: with a seed each, or at a position each."""
    columns = tensors.blank(1)
    params = SamplingParams(seed=0, logprobs_mode="processed_logprobs", **options)
    tensors.encode(columns, 0, params, prompt_length=1, eos_ids=[2])
    many = pick(columns, np.zeros(DRAWS, int))
    if positions is None:
        many.seed[:, 1], positions = np.arange(DRAWS), np.ones(DRAWS, np.int32)
    tile = functools.partial(np.broadcast_to, shape=(DRAWS, VOCAB))
    samples = SamplePositions(np.arange(DRAWS), positions, np.zeros((DRAWS, 0), np.int32))
    return jax.device_get(choose(tile(logits), many, tile(np.int32(seen)), samples))


def softmax(x):
    weights = np.exp(np.float64(x) - np.max(x))
    return weights / weights.sum()


def assert_fits(choice, probabilities):
    """The draws pass a chi-squared test, and each reports its own probability."""
    counts, possible = np.bincount(choice.token, minlength=VOCAB), probabilities > 0
    assert not counts[~possible].any()
    expected, freedom = DRAWS * probabilities[possible], possible.sum() - 1
    assert (
        np.sum((counts[possible] - expected) ** 2 / expected) < freedom + 4 * (2 * freedom) ** 0.5
    )
    np.testing.assert_allclose(choice.logprob, np.log(probabilities[choice.token]), atol=1e-5)


@pytest.mark.parametrize("top_k", [None, 0, -1, VOCAB + 1])
def test_without_truncation_draws_fit_the_softmax(top_k):
    assert_fits(draw(top_k=top_k), softmax(LOGITS))


def test_draws_at_successive_positions_fit_the_softmax():
    assert_fits(
        draw(positions=1 + np.arange(DRAWS, dtype=np.int32), temperature=2), softmax(LOGITS / 2)
    )


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(5, 1, 0), (0, 0.6, 0), (0, 1, 0.2), (20, 0.7, 0), (30, 0.9, 0.3)]
)
def test_truncation_applies_top_k_then_top_p_then_min_p(top_k, top_p, min_p):
    order = np.argsort(-LOGITS)[: top_k or None]
    p = softmax(LOGITS[order] / 0.8)
    kept = order[(np.cumsum(p) - p < top_p) & (p >= min_p * p[0])]
    expected = np.zeros(VOCAB)
    expected[kept] = softmax(LOGITS[kept] / 0.8)
    assert_fits(draw(temperature=0.8, top_k=top_k, top_p=top_p, min_p=min_p), expected)


def test_bias_and_penalties_match_a_hand_computation():
    logits, seen = np.zeros(VOCAB, np.float32), np.zeros(VOCAB)
    logits[:6] = 2, -1, 3, 2, -1, 1
    seen[:6] = (
        1,
        1,
        0,
        2,
        7,
        0,
    )  # In the prompt; generated once; generated thrice and in the prompt.
    choice = draw(
        logits,
        seen,
        repetition_penalty=2,
        frequency_penalty=0.25,
        presence_penalty=0.5,
        logit_bias={5: 0.5, 0: 1},
        min_tokens=1,
    )
    logits[:6] = 3 / 2, -1 * 2, -np.inf, 2 / 2 - 0.25 - 0.5, -1 * 2 - 0.75 - 0.5, 1.5
    assert_fits(choice, softmax(logits))


def test_temperature_zero_takes_the_lowest_of_tied_ids():
    choice = draw(np.float32(np.arange(VOCAB) % 10 == 7), temperature=0)
    assert (set(choice.token), set(choice.logprob)) == ({7}, {0})


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_flagged(value):
    logits = np.where(np.arange(VOCAB) == 9, np.float32(value), LOGITS)
    assert draw().finite.all()
    assert not draw(logits).finite.any()
    assert not token_logprobs(jnp.array([logits]), backend=Backend.PORTABLE).finite.any()
