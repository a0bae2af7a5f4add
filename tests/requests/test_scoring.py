"""Scoring computes a shared context once, and has the bits of scoring each sequence whole."""

import weakref
from unittest import mock

import pytest

import fnllm
from fnllm.requests import score_cache
from tests import engines
from tests.engines import PAGE, drain, greedy, prompt
from tests.server import servers

CONTEXT = prompt(500)
OPTIONS = [prompt(1 + 2 * i, i + 1) for i in range(4)]
WHOLE = [CONTEXT + x for x in OPTIONS]


@pytest.fixture(scope="module")
def expected(tiny):
    """The logprobs and the two likeliest tokens of each of `WHOLE`, with nothing shared."""
    with engines.make(tiny) as engine:
        each = [engine.score([x], top_logprobs=2, cache_salt=str(len(x))) for x in WHOLE]
    return [(logprobs, tops) for [logprobs], [tops] in each]


@pytest.fixture
def counted(engine, monkeypatch):
    """Gives the tokens that the engine has computed since the last call."""
    runner, tokens = engines.runner(engine), []

    def execute(step, scheduled, sequences, original=runner.execute):
        tokens.append(int(scheduled.decisions.tokens.sum()))
        return original(step, scheduled, sequences)

    def take():
        total, tokens[:] = sum(tokens), []
        return total

    monkeypatch.setattr(runner, "execute", execute)
    return take


def submit(engine, indices=range(4), **keywords):
    for i in indices:
        engine.submit_scoring(WHOLE[i], logprobs=2, request_id=i, **keywords)


def results(updates):
    scored = sorted(
        (x for x in updates if isinstance(x.request_id, int)), key=lambda x: x.request_id
    )
    assert all(x.token_ids == WHOLE[x.request_id][1:] for x in scored)
    return [(x.logprobs, x.top_logprobs) for x in scored]


def test_four_options_cost_little_more_than_one(engine, counted, expected):
    engine.score(OPTIONS[:1], contexts=CONTEXT, cache_salt="one")
    one = counted()
    logprobs, tops = engine.score(OPTIONS, contexts=[CONTEXT] * 4, top_logprobs=2)
    assert one == 500 and counted() <= 1.3 * one
    assert list(zip(logprobs, tops, strict=True)) == [(x[499:], y[499:]) for x, y in expected]


@pytest.mark.slow
def test_a_hybrid_model_takes_a_snapshot_where_the_context_ends(granite):
    context, whole = CONTEXT[: 7 * PAGE + 2], []
    with engines.make(granite, **engines.HYBRID) as engine:
        scores = engine.score(OPTIONS, contexts=context)
        reused = [x.reused for x in engine.decisions if x.reason == "started"]
        for x in OPTIONS:
            whole += engine.score([context + x], cache_salt=str(x))
    assert reused == [0, *[7 * PAGE] * 3] and scores == [x[len(context) - 1 :] for x in whole]


@pytest.mark.slow
def test_and_near_the_end_of_a_sequence_that_is_scored_whole(granite):
    whole = [CONTEXT[: 10 * PAGE + 2] + x for x in OPTIONS]
    with engines.make(granite, **engines.HYBRID) as engine:
        scores = [engine.score([x]) for x in whole]
        reused = [x.reused for x in engine.decisions if x.reason == "started"]
        assert scores == [engine.score([x], cache_salt=str(len(x))) for x in whole]
    assert reused == [0, 8 * PAGE, 9 * PAGE, 9 * PAGE]


@pytest.mark.parametrize("together", [True, False])
def test_so_do_whole_prompts_as_a_server_echoes_them(engine, counted, expected, together):
    updates = []
    for some in [range(4)] if together else [[i] for i in range(4)]:
        submit(engine, some, reuse_whole_pages=True)
        for i in some:
            engine.submit(WHOLE[i], greedy(1), reuse_whole_pages=True)
        updates += drain(engine)
    assert counted() <= 1.3 * 500 and results(updates) == expected


def test_scores_are_borrowed_only_in_whole_pages_of_one_scope(engine, counted):
    engine.score([CONTEXT[:40]])
    counted()
    guess = CONTEXT[: 2 * PAGE - 1] + [0] * 9
    for ids, salt, cost in [(CONTEXT[:40], "other", 39), (guess, None, 39 - (PAGE - 1))]:
        engine.submit_scoring(ids, cache_salt=salt, reuse_whole_pages=True)
        drain(engine)
        assert counted() == cost


@pytest.mark.parametrize(("whole_pages", "borrowed"), [(False, 495), (True, 447)])
def test_a_long_page_is_shared_in_part_unless_that_is_forbidden(whole_pages, borrowed):
    cache = score_cache.ScoreCache(page_size=64)
    scorer = mock.Mock(priority=0, is_scoring=True, whole_pages=whole_pages)
    shares = [cache.share(scorer, b"", x) for x in WHOLE[1:]]
    assert [x.borrowed for x in shares] == [0, borrowed, borrowed]


def test_borrowers_outlive_a_lender_that_is_cancelled(tiny, expected, tmp_path):
    with engines.make(tiny, trace=tmp_path, overlap=True) as engine:
        submit(engine)
        engine.step()
        engine.cancel(0)
        assert results(drain(engine)) == expected[1:]
        engine.score(OPTIONS, contexts=CONTEXT)
        engine.score(WHOLE * 2)
        engines.assert_clean(engine)
    assert fnllm.replay(tmp_path, with_model=True).ok


def test_no_score_outlives_its_weights(engine, tiny, expected):
    weights = fnllm.load(tiny)[1]
    engine.update_params(weights | {"embedding": -weights["embedding"]})
    engine.score(WHOLE[:1])
    submit(engine)
    engine.update_params(weights, running="continue")
    assert results(drain(engine)) == expected
    submit(engine)
    assert results(drain(engine)) == expected


def test_the_cache_of_scores_is_bounded(engine, counted, expected, monkeypatch):
    monkeypatch.setattr(score_cache, "MAX_TOKENS", 4 * PAGE)
    engine.score([prompt(100, 9), WHOLE[0]])
    counted()
    assert engine.score(WHOLE[1:2]) == [expected[1][0]]
    assert counted() == len(WHOLE[1]) - 4 * PAGE
    assert len(engine._core._score_cache._blocks) == 4


def test_waiting_sequences_hold_no_block_that_the_cache_has_dropped(engine, monkeypatch):
    monkeypatch.setattr(score_cache, "MAX_TOKENS", 4 * PAGE)
    blocks, original = weakref.WeakSet(), score_cache.ScoredBlock
    monkeypatch.setattr(score_cache, "ScoredBlock", lambda *x: blocks.add(y := original(*x)) or y)
    for i in range(5):
        engine.submit_scoring(prompt(4 * PAGE, 20 + i))
    assert len(blocks) == 4
    assert [len(x.logprobs) for x in drain(engine)] == [4 * PAGE - 1] * 5


def test_text_ids_and_conversations(engine):
    [whole] = engine.score("user: Hi\nassistant: Yo\n")
    reply = [{"role": "assistant", "content": "Yo"}]
    ids = engine.tokenize(servers.HI)
    for context in "user: Hi\nassistant:", ids, servers.HI:
        assert engine.score([" Yo\n"], contexts=context) == [whole[-4:]]
    assert engine.score([engine.tokenize(" Yo\n")[-4:]], contexts=servers.HI) == [whole[-4:]]
    assert engine.score(reply, contexts=servers.HI) == [whole[-4:]]
    assert engine.score(servers.HI + reply) == [whole]
    engine.submit_scoring(" Yo\n", context=servers.HI)
    assert [x.logprobs for x in drain(engine)] == [whole[-4:]]


@pytest.mark.parametrize(
    ("sequences", "keywords", "message"),
    [
        (["a", ""], {"contexts": "b"}, "item 1: continuation is empty"),
        (["a"], {"contexts": ["b", "c"]}, "1 prompts, but 2 contexts"),
        ([servers.HI], {"contexts": "b"}, "messages only if its context is"),
        ([[5] * 2000], {"contexts": CONTEXT}, "2500 tokens"),
        (["a"], {"top_logprobs": 21}, "top_logprobs must be"),
    ],
)
def test_refusals(engine, sequences, keywords, message):
    with pytest.raises(fnllm.InputError, match=message):
        engine.score(sequences, **keywords)
