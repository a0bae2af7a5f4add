"""Hybrid models through the forward pass, with no engine."""

import numpy as np
import pytest

import fnllm
from fnllm.models.weights import dummy_weights
from tests import checkpoints, engines
from tests.kernels.arrays import assert_same_bits
from tests.models.passes import Sequence

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

IDS = engines.prompt(320)
STEP, MAX_DRAFTS = 8, 4


@pytest.fixture(scope="module", params=["granitemoehybrid", "qwen3_5_text"])
def folder(request, tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("hybrid"), model_type=request.param)


def feed(sequence, ids):
    return np.concatenate([sequence.feed(x) for x in np.reshape(ids, (-1, STEP))])


def test_chunks_replay_and_folding_change_no_bit(folder):
    model, weights = fnllm.load(folder, "float32")
    expected = Sequence(model, weights, MAX_DRAFTS).feed(IDS[:24])
    cut = Sequence(model, weights, MAX_DRAFTS)
    first = cut.feed(IDS[:8], keep=5)
    second = cut.feed(IDS[8:16], replay=3, keep=7)
    cut.commit_drafts(4)
    assert_same_bits(np.concatenate([first, second, cut.feed(IDS[16:24])]), expected)


def test_a_wrong_state_shows_hundreds_of_tokens_later(folder):
    model, weights = fnllm.load(folder, "float32")
    right, wrong = (Sequence(model, weights, MAX_DRAFTS) for _ in range(2))
    right.feed(IDS[:STEP])
    wrong.feed(IDS[:STEP], keep=STEP - 1)
    assert np.abs(feed(right, IDS[STEP:]) - feed(wrong, IDS[STEP:]))[-STEP:].max() > 0.01


def test_random_weights_give_moderate_logits_and_decays(folder):
    model, _ = fnllm.load(folder)
    weights = dummy_weights(model, "bfloat16")
    assert 0.5 < feed(Sequence(model, weights), IDS[:64]).std() < 2
    own = weights["layers"][0]["recurrence"]
    lifetimes = 1 / (np.exp(own["log_rate"]) * np.logaddexp(0, own["step_bias"]))
    assert 2 < lifetimes.min() < lifetimes.max() < 3000
