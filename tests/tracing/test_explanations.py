"""Why a request waited. The engine has 4 slots, a table of 8 rows, and 160 pages of 16 tokens."""

import dataclasses
import json

import pytest

import fnllm
from fnllm import cli
from fnllm.tracing import history
from tests import engines, traces
from tests.engines import drain, greedy, prompt

NO_ROW, RUNNING = ("no_row", "none"), ("running", "none")


@pytest.fixture
def traced(tiny, tmp_path):
    with engines.make(tiny, trace=tmp_path) as made:
        yield made


def causes(told):
    return [(x.reason, x.ledger) for x in told.spans]


def test_a_wait_names_its_ledger_and_the_shortfall(traced, tmp_path, capsys):
    for name, length in {"first": 1600, "second": 1200, "third": 5}.items():
        traced.submit(prompt(length, length), greedy(1), request_id=name)
    drain(traced)
    first, second, third = map(traced.explain, ["first", "second", "third"])
    [wait] = [x for x in second.waits if x.ledger == "kv"]
    assert (wait.reason, wait.need, wait.free) == ("short", 75, 60)
    assert (wait.step, wait.steps) == (0, first.spans[0].steps) == (0, 7)
    assert "steps 0 to 6" in str(second)
    assert "short of kv (pool 0): needed 75, 60 free" in str(second)
    assert (first.waits, causes(third)[0]) == ((), ("queued", "kv"))
    assert second.submitted < first.ended < second.first_token == second.ended

    traces.check(traced, tmp_path)
    assert fnllm.explain(tmp_path, "second") == second
    assert cli.main(["replay", str(tmp_path), "--explain", "second"]) == 0
    assert capsys.readouterr().out == f"{second}\n"
    assert cli.main(["replay", str(tmp_path), "--explain", "second", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["spans"][0] == dataclasses.asdict(wait)


def test_a_request_beyond_the_table_waits_for_a_row_and_then_for_a_slot(traced, tmp_path):
    for i in range(10):
        traced.submit([5 + i], greedy(4), request_id=i)  # A burst, and then a step.
    traced.step()
    waiting = traced.explain(8)
    assert (waiting.outcome, waiting.ended, causes(waiting)) == ("unfinished", None, [NO_ROW])
    assert "waiting for a row in the scheduler's table" in str(waiting)
    traced.cancel(9)
    drain(traced)
    assert causes(traced.explain(4)) == [("short", "slots"), RUNNING]
    assert causes(traced.explain(5)) == [("queued", "slots"), RUNNING]
    assert causes(traced.explain(8)) == [NO_ROW, ("short", "slots"), RUNNING]
    assert [(x.step, x.steps) for x in traced.explain(8).spans] == [(0, 2), (2, 2), (4, 2)]
    assert (causes(traced.explain(9)), traced.explain(9).outcome) == ([NO_ROW], "cancelled")
    traces.check(traced, tmp_path)
    assert fnllm.explain(tmp_path, 8) == traced.explain(8)


def test_reuse_is_told_for_each_choice(traced, tmp_path):
    first, second = traced.generate([prompt(40)], greedy(n=2))
    assert traced.explain(first.request_id).matched == 0
    told = traced.explain(second.request_id, 1)
    assert causes(told)[0][0] == "awaits_prefix"
    assert told.matched == told.reused == second.cached_tokens == 32
    assert "reused 32 of the 32 tokens" in str(told)
    traces.check(traced, tmp_path)


def test_a_preemption_is_told_with_the_tokens_that_it_cost(traced, tmp_path):
    _, out = traced.generate([prompt(1260, 1), prompt(1260, 2)], greedy(70))
    traces.check(traced, tmp_path)
    told = traced.explain(out.request_id)
    assert ("preempted", "kv") in causes(told)
    assert (told.preemptions, told.reused, told.output_tokens) == (1, 0, 70)
    tokens = traces.read(tmp_path, "tokens")
    computed = sum(x["size"] for x in tokens if x["request"] == 1)
    assert told.recomputed == computed - (1260 + 70 - 1) > 0


def test_an_unfinished_request_is_told_alike_after_a_close(traced, tmp_path):
    traced.submit([5], greedy(), request_id="it")
    drain(traced)
    traced.submit([5, 6], greedy(99), request_id="it")
    for _ in range(3):
        traced.step()
    traced.close()
    told = fnllm.explain(tmp_path, "it")
    assert (told.prompt_tokens, told.output_tokens, told.outcome) == (2, 3 * 3, "unfinished")
    assert traced.explain("it") == told


def test_an_unknown_request_is_refused(traced, tmp_path):
    traced.generate([[5]], greedy())
    traced.close()
    for asked, cause in (("x",), "no request 'x'"), (("request-0", 1), "with index 1"):
        with pytest.raises(fnllm.InputError, match=cause):
            traced.explain(*asked)
        with pytest.raises(fnllm.InputError, match=rf"{cause}; its ids are \['request-0'\]"):
            fnllm.explain(tmp_path, *asked)
    with pytest.raises(fnllm.InputError, match="request_id"):
        traced.explain([])


def test_an_engine_keeps_only_so_many_stories_and_spans(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "TIMELINES_KEPT", 3)
    monkeypatch.setattr(history, "MOST_SPANS", 3)
    with engines.make(tiny, trace=tmp_path) as engine:
        outs = engine.generate([[5 + i] for i in range(12)], [greedy(1 + i) for i in range(12)])
    assert (len(engine._client.history._ended), engine._client.history.unfinished) == (3, 0)
    with pytest.raises(fnllm.InputError, match="among the latest 3"):
        engine.explain(outs[0].request_id)
    kept, whole = engine.explain(outs[-1].request_id), fnllm.explain(tmp_path, outs[-1].request_id)
    assert causes(whole) == [NO_ROW, ("queued", "slots"), ("short", "slots"), RUNNING]
    assert causes(kept) == [NO_ROW, ("omitted", "none"), RUNNING]
    assert sum(x.steps for x in kept.spans) == sum(x.steps for x in whole.spans)
    assert "too many changes" in str(kept)
