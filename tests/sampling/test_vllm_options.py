"""`bad_words`, `allowed_token_ids` and `truncate_prompt_tokens`."""

import pytest

import fnllm
from tests.engines import LONGEST, completions, drain, greedy, prompt
from tests.server import servers


def test_only_allowed_tokens_are_sampled_and_logprobs_stay_raw(engine):
    [out] = engine.generate([[5]], greedy(20, temperature=5, allowed_token_ids=[7, 8, 299]))
    assert set(out.token_ids) == {7, 8, 299}
    assert engine.score([[5, *out.token_ids]]) == [out.logprobs]
    [out] = engine.generate([[5]], greedy(allowed_token_ids=[7], bad_words_ids=[[7, 7]]))
    assert out.stop_reason == "bad_words_ids with allowed_token_ids allows no token"


def test_a_bad_word_is_never_completed(engine):
    letters = engine.tokenize("yz")[-2:]
    free, barred = (
        engine.generate("x", greedy(40, temperature=5, allowed_token_ids=letters, bad_words=x))[0]
        for x in (None, [" yzy"])
    )
    assert "yzy" in free.text and "yzy" not in barred.text and "yz" in barred.text


def test_a_prompt_keeps_its_last_tokens(engine):
    ids, params = prompt(LONGEST + 9), greedy(truncate_prompt_tokens=5)
    engine.submit(ids, params, request_id=0)
    outs = [completions(drain(engine))[0, 0], *engine.generate([ids, ids[:3]], params)]
    assert [x.prompt_token_ids for x in outs] == [ids[-5:], ids[-5:], ids[:3]]
    [text], [chat] = engine.generate("z" * 10**5, params), engine.chat(servers.HI, params)
    assert text.prompt_token_ids == engine.tokenize("zzzz")  # With its BOS.
    assert chat.prompt_token_ids == engine.tokenize(servers.HI)[-5:]
    fitted = engine.tokenize(ids, params=greedy(100, truncate_prompt_tokens=-1))
    assert fitted == ids[-(LONGEST - 100) :]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed_token_ids": []}, "is empty"),
        ({"allowed_token_ids": [300]}, "from 0 to 299"),
        ({"bad_words": "cat"}, "must be a list"),
        ({"bad_words": [" "]}, "not blank"),
        ({"bad_words": ["\ud800"]}, "not valid text"),
        ({"truncate_prompt_tokens": 0}, "at least 1"),
        ({"truncate_prompt_tokens": -1, "max_tokens": LONGEST}, "no room"),
    ],
)
def test_refusals(engine, options, message):
    with pytest.raises(fnllm.InputError, match=message):
        engine.generate("a", greedy(**options))
