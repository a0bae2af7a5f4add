"""Drafts change no output. The draft model is the model itself, or that with noise added."""

import dataclasses
import itertools
from string import ascii_uppercase

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import fnllm
from tests import checkpoints, engines, traces
from tests.engines import PAGE, SMALL, TWO_TOKENS, completions, drain, greedy, prompt

pytestmark = pytest.mark.slow

SIZES = SMALL | {"speculative_tokens": 3, "host_cache_bytes": "4MiB"}
STEM = prompt(90)
REQUESTS = [
    (STEM, greedy(60, temperature=4, logprobs=2, **TWO_TOKENS)),
    (STEM[:50] + prompt(30, 1), greedy(70)),
    (STEM[:57], greedy(60, temperature=5, presence_penalty=1, frequency_penalty=0.4, **TWO_TOKENS)),
    (STEM[:9] * 5, greedy(50, temperature=0.7, top_k=5, repetition_penalty=1.2, seed=4)),
    (prompt(1, 3), greedy(50, min_tokens=10, ignore_eos=False, logit_bias={checkpoints.EOS: 100})),
]
LETTERS = {
    "logit_bias": {checkpoints.byte_tokenizer().token_to_id(x): 100 for x in ascii_uppercase}
}


@pytest.fixture(scope="module")
def reference(tiny):
    return engines.Reference(tiny, **SMALL)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    rng, weights = np.random.default_rng(0), checkpoints.tensors()
    weights = {k: x + np.float32(rng.normal(0, 0.02, x.shape)) for k, x in weights.items()}
    return checkpoints.write(tmp_path_factory.mktemp("noisy"), weights=weights)


def make(tiny, **changes):
    return engines.make(tiny, **SIZES | changes)


def verdicts(engine):
    return [(x.drafts, x.accepted) for x in engine.decisions if x.reason == "verified"]


@pytest.mark.parametrize("drafter", ["ngram", "model"])
@hypothesis.settings(max_examples=6)
@hypothesis.given(
    script=st.lists(st.tuples(st.sampled_from(REQUESTS), st.integers(0, 20)), max_size=4),
    overlap=st.booleans(),
)
def test_any_mix_of_requests_gives_reference_bits(tiny, noisy, reference, drafter, script, overlap):
    engine, updates = (
        make(tiny, draft_model=noisy if drafter == "model" else None, overlap=overlap),
        [],
    )
    for request, pause in [*script, *((x, 0) for x in REQUESTS)]:
        engine.submit(*request)
        for _ in range(pause):
            updates += engine.step()
            engines.assert_conserved(engine)
    updates += drain(engine)
    for (request_id, _), out in completions(updates).items():
        assert [
            t for x in updates if x.request_id == request_id for t in x.token_ids
        ] == out.token_ids
        reference.check(out)
    engines.assert_clean(engine)
    drafts, accepted = np.sum(verdicts(engine), axis=0)
    assert 0 < accepted < drafts
    assert "suspended" in engines.reasons(engine)
    assert any(x.in_flight for x in engine.decisions if x.reason == "verified") == overlap


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("ending", ["max_tokens", "eos", "stop_token_ids", "stop"])
def test_an_ending_at_each_offset_of_an_accepted_block(tiny, reference, tmp_path, ending, overlap):
    how = {"temperature": 3, "frequency_penalty": 2, "ignore_eos": False, **LETTERS}
    whole = next(
        out
        for seed in itertools.count()
        if len(set((out := reference(STEM, greedy(15, **how, seed=seed))).token_ids[:12])) == 12
    )
    # One token comes from the prompt, with overlap a burst before any offer, then four at a time.
    for offset in range(8, 12) if overlap else range(5, 9):
        token, model = whole.token_ids[offset], tiny
        if ending == "eos":
            model = checkpoints.write(tmp_path, generation={"eos_token_id": token})
        stop = {
            "max_tokens": {"max_tokens": offset + 1},
            "stop_token_ids": {"stop_token_ids": [token]},
            "stop": {"stop": whole.text[offset - 1 : offset + 1]},
        }
        params = greedy(**{"max_tokens": 15, "seed": whole.seed, **how} | stop.get(ending, {}))
        engine = make(model, draft_model=tiny, overlap=overlap)
        [out] = engine.generate([STEM], params)
        engines.Reference(model, **SMALL).check(out)
        assert len(out.token_ids) == offset + 1
        assert out.finish_reason == ("length" if ending == "max_tokens" else "stop")
        assert verdicts(engine)[0] == (3, 3)
        engines.assert_clean(engine)


def test_drafts_rejected_across_a_page_edge_do_not_reach_the_next_turn(tiny, reference, tmp_path):
    weights = checkpoints.tensors()
    weights["lm_head.weight"] *= -1
    engine = make(tiny, draft_model=checkpoints.write(tmp_path, weights=weights))
    how = {"frequency_penalty": 2}
    stop = {"stop_token_ids": reference(STEM[: PAGE - 3], greedy(9, **how)).token_ids[4:5]}
    [first] = engine.generate([STEM[: PAGE - 3]], greedy(9, **how, **stop))
    assert verdicts(engine) == [(3, 0)] * 4
    [second] = engine.generate([first.prompt_token_ids + first.token_ids + STEM], greedy())
    assert second.cached_tokens == PAGE + 1
    reference.check(first, second)


def test_scoring_beside_drafts_returns_the_bits_of_generation(tiny, reference, tmp_path):
    engine, out = make(tiny, draft_model=tiny, trace=tmp_path), reference(STEM[:2], greedy(1))
    engine.submit(*REQUESTS[1])
    while not verdicts(engine):
        engine.step()
    [scores] = engine.score([out.prompt_token_ids + out.token_ids])
    assert scores[1:] == out.logprobs
    assert len(verdicts(engine)) > 1
    drain(engine)
    traces.check(engine, tmp_path)


class TestSampleHistory:
    """A request repeats no n-gram of its own, so accepted drafts come from other samples."""

    PROMPT, HISTORY = STEM[:20], 6
    PARAMS = greedy(24, temperature=3, frequency_penalty=2, repetition_penalty=2, logprobs=2)

    @pytest.fixture
    def engine(self, tiny):
        with make(tiny, speculative_history=self.HISTORY) as engine:
            yield engine

    def drafts(self, engine, reference, prompt=PROMPT, **keywords):
        """Runs one request. Returns its drafts and the accepted ones, step by step."""
        engine.decisions.clear()
        engine.submit(prompt, self.PARAMS, **keywords)
        [out] = completions(drain(engine)).values()
        expected = reference(prompt, self.PARAMS)
        assert (out.token_ids, out.logprobs) == (expected.token_ids, expected.logprobs)
        return verdicts(engine)

    @pytest.mark.parametrize("overlap", [False, True])
    def test_a_sample_drafts_from_one_that_is_running(self, tiny, reference, overlap):
        engine = make(tiny, speculative_history=self.HISTORY, overlap=overlap)
        params, updates = dataclasses.replace(self.PARAMS, max_tokens=60), []
        engine.submit(self.PROMPT, params, request_id="first")
        while sum(len(x.token_ids) for x in updates) < 20:
            updates += engine.step()
        engine.submit(self.PROMPT, params, request_id="second")
        while not any(x.accepted and x.request_id == "second" for x in engine.decisions):
            updates += engine.step()
            assert not completions(updates)
        reference.check(*completions(updates + drain(engine)).values())
        engines.assert_clean(engine)

    def test_finished_samples_outlive_sleep_and_updates(self, tiny, engine, reference):
        assert sum(x for _, x in self.drafts(engine, reference)) == 0
        engine.sleep()
        engine.update_params(fnllm.load(tiny)[1])
        engine.wake_up()
        assert self.drafts(engine, reference)[:5] == [(3, 3)] * 5

    def test_given_output_is_part_of_a_sample_and_not_of_its_prompt(self, engine, reference):
        given = reference(self.PROMPT, self.PARAMS).token_ids[:17]
        self.drafts(engine, reference, output_token_ids=given)
        assert self.drafts(engine, reference)[:4] == [(3, 3)] * 4

    @pytest.mark.parametrize(
        ("first", "second"),
        [
            ({"cache_salt": "a"}, {"cache_salt": "b"}),
            ({"reuse_whole_pages": True}, {}),
            ({}, {"reuse_whole_pages": True}),
        ],
    )
    def test_a_stranger_leaves_no_mark_on_the_draft_counts(self, tiny, reference, first, second):
        fresh, used = (make(tiny, speculative_history=self.HISTORY) for _ in range(2))
        self.drafts(used, reference, **first)
        alone = self.drafts(fresh, reference, **second)
        assert self.drafts(used, reference, **second) == alone
        assert sum(x for _, x in alone) == 0

    def test_more_samples_than_the_history_holds_keep_their_bits(self, engine, reference):
        params = [greedy(40, temperature=4, seed=i, **TWO_TOKENS) for i in range(self.HISTORY + 3)]
        outs = engine.generate([STEM] * len(params), params)
        drafts, accepted = np.sum(verdicts(engine), axis=0)
        assert 0 < accepted < drafts
        reference.check(*outs)
        engines.assert_clean(engine)

    def test_the_plan_counts_it(self, tiny, engine):
        more = engine.sizing.device_bytes["state"] - make(tiny).sizing.device_bytes["state"]
        assert more == sum(x.nbytes for x in engines.runner(engine).device.history.samples)

    def test_it_is_refused_where_it_would_have_no_effect(self, tiny):
        with pytest.raises(
            fnllm.InputError, match="speculative_history has no effect with draft_m"
        ):
            make(tiny, speculative_history=4, draft_model=tiny)
        with pytest.raises(fnllm.InputError, match="speculative_history has no effect with specul"):
            make(tiny, speculative_history=4, speculative_tokens=0)


def test_after_a_warm_up_nothing_is_compiled(tiny):
    engine = make(tiny)
    engine.warm_up()
    with engines.Compilations() as compilations:
        engine.generate(*zip(*REQUESTS, strict=True))
        engine.generate([STEM], greedy(99))
    assert compilations.count == 0
    assert verdicts(engine)


def test_a_draft_model_of_another_vocabulary_is_refused(tiny, tmp_path):
    with pytest.raises(fnllm.InputError, match="vocabulary of draft_model has 301 tokens"):
        make(tiny, draft_model=checkpoints.write(tmp_path, {"vocab_size": 301}))
