"""`submit(..., output_token_ids=)` carries an output on."""

import dataclasses
import json
import math

import pytest

import fnllm
from fnllm import SamplingParams
from tests import checkpoints, engines, traces
from tests.engines import bits, completions, drain, greedy, prompt

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 5}},
    "required": ["city"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
LETTERS = checkpoints.byte_tokenizer().encode("xyz", add_special_tokens=False).ids
REQUESTS = {
    "a schema": SamplingParams(max_tokens=60, seed=1, structured_outputs={"json": SCHEMA}),
    "penalties": greedy(
        12, presence_penalty=2, frequency_penalty=1, logprobs=2, **engines.TWO_TOKENS
    ),
    "min_tokens": greedy(12, ignore_eos=False, min_tokens=5, logit_bias={checkpoints.EOS: 100}),
    "a stop string": greedy(
        60, temperature=50, stop="xyz", logit_bias=dict.fromkeys(LETTERS, 100), top_k=3
    ),
    "bad words": greedy(8, bad_words_ids=[[5, 5], [6, 6]], **engines.TWO_TOKENS),
}


@pytest.mark.parametrize("kind", REQUESTS)
def test_it_gives_the_uninterrupted_run_from_any_point(engine, kind):
    engine.submit(prompt(21), REQUESTS[kind])
    whole = drain(engine)
    expected = whole[-1].completion
    assert len(expected.token_ids) > 4
    assert expected.finish_reason == ("length" if kind in ("penalties", "bad words") else "stop")
    for cut in range(len(expected.token_ids) + 1):
        engine.submit(prompt(21), REQUESTS[kind], output_token_ids=expected.token_ids[:cut])
        updates = drain(engine)
        assert bits(updates[-1].completion) == bits(expected)
        assert [y for x in updates for y in x.token_ids] == expected.token_ids[cut:]
        if cut < len(expected.token_ids):
            assert "".join(x.text for x in whole[:cut] + updates) == expected.text
    if kind == "a schema":
        assert json.loads(expected.text).keys() == {"city"}


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
def test_chunks_preemptions_and_hits_change_nothing(tiny, reference, tmp_path, overlap):
    params = [greedy(90, temperature=0.9, seed=i, presence_penalty=1, logprobs=1) for i in range(4)]
    expected = [reference(prompt(40), x) for x in params]
    with engines.make(tiny, **engines.SMALL, overlap=overlap, trace=tmp_path) as engine:
        engine.generate([prompt(40) + expected[0].token_ids[:30]], greedy(1))
        for i, x in enumerate(expected):
            engine.submit(prompt(40), x.params, output_token_ids=x.token_ids[:30], request_id=i)
        done = completions(drain(engine))
        assert "preempted" in engines.reasons(engine)
        told = engine.explain(0)
    assert [bits(done[i, 0]) for i in range(4)] == list(map(bits, expected))
    assert (done[0, 0].cached_tokens, told.prompt_tokens, told.output_tokens) == (39, 40, 90)
    assert traces.check(engine, tmp_path, with_model=True).tokens == 1 + 4 * 60


def test_processed_logprobs_of_given_tokens_are_not_known(engine):
    params = greedy(6, temperature=0.7, logprobs_mode="processed_logprobs")
    [whole] = engine.generate([prompt(5)], params)
    engine.submit(prompt(5), dataclasses.replace(params, n=2), output_token_ids=whole.token_ids[:2])
    first, second = (x for _, x in sorted(completions(drain(engine)).items()))
    assert all(map(math.isnan, first.logprobs[:2]))
    assert (first.token_ids, first.logprobs[2:]) == (whole.token_ids, whole.logprobs[2:])
    assert second.token_ids[:2] == whole.token_ids[:2]


@pytest.mark.parametrize(
    ("params", "given", "cause"),
    [
        (greedy(2), [5, 6, 7], "has 3 tokens, but max_tokens"),
        (greedy(), [300], "output_token_ids holds 300"),
        (greedy(), "text", "list of token ids"),
        (greedy(), 5, "list of token ids"),
        (greedy(stop_token_ids=[5]), [4, 5, 6], "after the stop token at index 1"),
        (greedy(stop="xy"), LETTERS, "after the stop at index 1"),
        (
            SamplingParams(structured_outputs={"regex": "x+"}),
            LETTERS,
            "structured_outputs at index 1",
        ),
    ],
)
def test_an_output_that_could_not_have_been_is_refused(engine, params, given, cause):
    with pytest.raises(fnllm.InputError, match=cause):
        engine.submit([5], params, output_token_ids=given)
