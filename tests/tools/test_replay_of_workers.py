"""Replays and shadow verdicts on a decode worker. They share a file, as they share programs."""

import json

import pytest

import fnllm
from fnllm import cli
from tests import traces, workers
from tests.engines import greedy, prompt
from tests.traces import PINNED

pytestmark = pytest.mark.slow

OLDER = {"charge_in_transfer": False}


@pytest.fixture(scope="module")
def eventful(gemma, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eventful")
    return traces.record_eventful(gemma, folder), folder


@pytest.fixture(params=["fresh", "trace-v3", PINNED.name])
def folder(request):
    is_fresh = request.param == "fresh"
    return request.getfixturevalue("eventful")[1] if is_fresh else PINNED.with_name(request.param)


def test_every_disturbance_happens_and_replays(folder):
    decisions, steps, events = (traces.read(folder, x) for x in ("decisions", "steps", "events"))
    assert {x["reason"] for x in decisions} >= {"in_transfer", "deferred", "received", "suspended"}
    assert {x["event"] for x in events} >= {"cancelled", "stopped", "received", "rebalanced"}
    assert any(x["in_flight"] for x in decisions)
    assert any(x["restored"] for x in decisions)
    assert any(x["step"] > x["plan"] + 1 for x in events if x["event"] == "committed")
    assert steps[0]["pages"] != steps[-1]["pages"]
    found = fnllm.assert_replays(folder)
    assert (found.steps, found.decisions) == (len(steps), len(decisions))


def test_its_explanations_are_the_live_ones(eventful):
    traces.check(*eventful)
    told = [eventful[0].explain(i) for i in range(4)]
    assert all(x.fetched for x in told)
    assert [x.preemptions > 0 for x in told] == [x.restored > 0 for x in told] != [False] * 4
    assert not any(x.recomputed for x in told)


def test_a_changed_policy_names_the_first_step_that_differs(folder):
    """It sets pages aside for all of a request's output, so that a second one has no room."""
    began = [x for x in traces.read(folder, "decisions") if x["reason"] == "in_transfer"]
    found = fnllm.replay(folder, policy="guaranteed_no_evict")
    difference = found.difference
    assert (difference.step, difference.request_id) == (began[1]["step"], "0")
    assert (difference.recorded["reason"], difference.replayed["reason"]) == (
        "in_transfer",
        "short",
    )
    assert found.steps == difference.step > 0


def test_so_does_a_changed_gate_unless_it_never_bound(folder):
    assert fnllm.replay(folder, max_tokens_in_buffer=32, transfer_budget_multiplier=2).ok
    difference = fnllm.replay(folder, max_tokens_in_buffer=0).difference
    assert difference.recorded["reason"] == "deferred"


@pytest.fixture(scope="module")
def prefill(gemma):
    made = workers.Prefill(gemma, **traces.SIZES)
    with made.worker:
        yield made


@pytest.fixture
def beside_four_transfers(gemma, prefill):
    """They take every slot and fill the gate. Each prompt waits behind them for one step."""

    def run(*prompts, finish=True, **options):
        with traces.decoder(gemma, prefill, shadow=OLDER, **options) as engine:
            prefill.pause()
            for i in range(4):
                engine.submit(prompt(9, i), greedy(2), request_id=str(i))
            engine.step()
            for x in prompts:
                engine.submit(x, greedy(2), request_id="late")
                engine.step()
                engine.cancel("late")
            prefill.running.set()
            if finish:
                workers.drain(engine)
        return engine.shadow_report

    return run


REMOTE, LOCAL = prompt(9, 4), [5]  # A prompt of one token needs no transfer.


def test_nonbinding(beside_four_transfers):
    report = beside_four_transfers(shadow_when="transferring")
    [rank] = report.ranks
    assert (report.verdict, rank.differing, rank.first_difference) == ("nonbinding", 0, None)
    assert rank.examined > 0


def test_masked(beside_four_transfers):
    report = beside_four_transfers(REMOTE)
    [rank] = report.ranks
    assert (report.verdict, rank.differing, rank.executed) == ("masked", 1, 0)
    assert (rank.first_difference.actual, rank.first_difference.shadow) == ((), ("late",))
    assert rank.only_shadow == {"transfer_init": 1, "ready": 0, "other": 0}


def test_exercised_after_a_masked_difference_unless_it_stops_there(beside_four_transfers):
    report = beside_four_transfers(REMOTE, LOCAL)
    [rank] = report.ranks
    assert (report.verdict, rank.differing, rank.executed) == ("exercised", 2, 1)
    assert rank.first_difference.step == 1
    assert beside_four_transfers(REMOTE, LOCAL, shadow_stop=True).verdict == "masked"


def test_censored_by_a_missing_request(beside_four_transfers):
    report = beside_four_transfers(LOCAL, finish=False)
    assert (report.verdict, report.ranks[0].missing, report.ranks[0].executed) == ("censored", 4, 1)


def test_censored_by_a_condition_that_never_held_or_a_failure(gemma, prefill):
    options = {"shadow": OLDER, "shadow_when": "transferring", "kv_load_failure_policy": "fail"}
    with traces.decoder(gemma, prefill, **options) as engine:
        engine.generate([LOCAL], greedy())
        never = engine.shadow_report
        prefill.pause()
        engine.submit(REMOTE, greedy())
        engine.step()
        workers.skip_ahead(engine._core, 600)
        workers.drain(engine)
        prefill.running.set()
    assert (never.verdict, never.ranks[0].examined) == ("censored", 0)
    [rank] = engine.shadow_report.ranks
    assert (rank.verdict, rank.failed, rank.missing, rank.examined) == ("censored", 1, 0, 1)


def test_partial_from_the_traces_of_two_ranks(beside_four_transfers, tmp_path, capsys):
    folders = tmp_path / "0", tmp_path / "1"
    live = [
        beside_four_transfers(x, trace=y) for x, y in zip((LOCAL, REMOTE), folders, strict=True)
    ]
    assert [fnllm.replay(x, shadow=OLDER).shadow for x in folders] == live
    report = fnllm.ShadowReport.join(live)
    assert report.verdict == "partial"
    assert [(x.rank, x.verdict) for x in report.ranks] == [(0, "exercised"), (1, "masked")]
    assert "rank 1: masked" in str(report)
    assert fnllm.ShadowReport.join(live[:1] * 2).verdict == "exercised"
    assert cli.main(["replay", str(folders[1]), "--shadow=charge_in_transfer=false", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["shadow"]["verdict"] == "masked"
