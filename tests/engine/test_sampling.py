"""Sampling options through the whole engine, against NumPy."""

import collections

import numpy as np
import pytest

from tests.checkpoints import EOS
from tests.engines import greedy, prompt


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-30}, {"temperature": 1e-5}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}],
)
def test_extreme_options_give_the_greedy_tokens(engine, options):
    plain, extreme = engine.generate(
        [prompt(5)] * 2, [greedy(), greedy(**{"temperature": 1} | options)]
    )
    assert (extreme.token_ids, extreme.logprobs) == (plain.token_ids, plain.logprobs)


def test_penalties_follow_the_tokens_generated(engine):
    allowed = [10, 11, 12, 13]
    bias = dict.fromkeys(allowed, 60)
    params = greedy(12, logit_bias=bias, presence_penalty=1.5, frequency_penalty=2)
    [out] = engine.generate([[10, 10, 11]], params)
    for n, token in enumerate(out.token_ids):
        history = out.prompt_token_ids + out.token_ids[:n]
        raw = [score[-1] for score in engine.score([[*history, x] for x in allowed])]
        counts = collections.Counter(out.token_ids[:n])
        penalty = [2 * counts[x] + 1.5 * (counts[x] > 0) for x in allowed]
        assert token == allowed[np.argmax(np.subtract(raw, penalty))]
    assert len(set(out.token_ids)) > 2


def test_min_tokens_holds_eos_back(engine):
    [out] = engine.generate([[5]], greedy(9, min_tokens=3, logit_bias={EOS: 100}, ignore_eos=False))
    assert (len(out.token_ids), out.token_ids.index(EOS), out.finish_reason) == (4, 3, "stop")


def test_top_logprobs_are_raw_unless_asked_otherwise(engine):
    options = {"temperature": 0.5, "top_k": 2, "logprobs": 5}
    params = [greedy(1, **options), greedy(1, **options, logprobs_mode="processed_logprobs")]
    raw, processed = (out.top_logprobs[0] for out in engine.generate([[5]] * 2, params))
    assert list(raw.values()) == [score[0] for score in engine.score([[5, x] for x in raw])]
    assert list(raw.values()) == sorted(raw.values(), reverse=True)
    assert (len(raw), list(processed)) == (5, list(raw)[:2])
    doubled = 2 * np.array(list(raw.values())[:2])
    np.testing.assert_allclose(
        list(processed.values()), doubled - np.logaddexp(*doubled), atol=1e-5
    )
