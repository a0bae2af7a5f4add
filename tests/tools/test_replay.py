"""Replays of a single engine's traces, and a user's own policy in one or beside it."""

import dataclasses
import json
import shutil
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import fnllm
from fnllm import cli
from fnllm.tracing import recorder, trace_format
from tests import checkpoints, engines, traces
from tests.engines import bits, completions, drain, greedy, prompt

DEADLINES = """
import fnllm
policy = fnllm.max_utilization()._replace(order=lambda state, requests: requests.time_left)
"""
EVEN_STEPS = fnllm.max_utilization()._replace(
    init=lambda rows: jnp.int32(0),
    admit=lambda steps, requests: requests.waiting & (steps % 2 == 0),
    update=lambda steps, requests, decisions: steps + 1,
)


@pytest.fixture(scope="module")
def recorded(tiny, tmp_path_factory):
    """Overlap, bursts, choices, a stop string, a cancellation and scoring, all in part 1."""
    folder, letter = tmp_path_factory.mktemp("trace"), checkpoints.byte_tokenizer().token_to_id("A")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "PART_SECONDS", (600, 600))
        with engines.make(tiny, trace=folder, overlap=True) as engine:
            engine.submit(prompt(5), greedy(9), request_id="plain")
            engine.submit(prompt(20, 1), greedy(8, temperature=1, seed=None, n=2), request_id="two")
            engine.submit([7], greedy(99, min_tokens=50), request_id="cancelled")
            engine.submit([8], greedy(20, logit_bias={letter: 100}, stop="AAA"), request_id="stop")
            for _ in range(3):
                engine.step()
            engine.cancel("cancelled")
            drain(engine)
            engine.score([prompt(12, 2)])
    return folder


@pytest.fixture
def copy(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "trace")


@pytest.fixture
def run(capsys):
    def run(*arguments):
        return cli.main(["replay", *map(str, arguments)]), *capsys.readouterr()

    return run


@pytest.fixture
def module(tmp_path, monkeypatch):
    """The name of a user's module that is not imported yet."""
    (tmp_path / "deadlines.py").write_text(DEADLINES)
    monkeypatch.syspath_prepend(tmp_path)
    yield "deadlines"
    sys.modules.pop("deadlines", None)


def tamper(folder, table, nth, change, **where):
    def alter(rows):
        row = [x for x in rows if x.items() >= where.items()][nth]
        row.update(change(row))

    traces.rewrite(trace_format.path(folder, table, 1), alter)


def next_float(x):
    return float(np.nextafter(np.float32(x), np.float32(-np.inf)))


def test_every_decision_token_and_score_is_checked(recorded, run):
    assert max(x["steps"] for x in traces.read(recorded, "steps")) == 3
    assert {"cancelled", "stopped"} <= {x["event"] for x in traces.read(recorded, "events")}
    steps, decisions = (len(traces.read(recorded, x)) for x in ("steps", "decisions"))
    tokens = sum(x["token"] is not None for x in traces.read(recorded, "tokens")) + 11
    assert run(recorded)[:2] == (0, f"No difference in {steps} steps, {decisions} decisions.\n")
    status, out, _ = run(recorded, "--with_model", "--json")
    expected = {"ok": True, "steps": steps, "decisions": decisions, "tokens": tokens}
    assert (status, json.loads(out).items() >= expected.items()) == (0, True)


def test_a_tampered_decision_is_named(copy, run):
    tamper(copy, "decisions", 0, lambda x: {"need": 7}, request=4, reason="short")
    difference = fnllm.replay(copy).difference
    assert (difference.step, difference.request_id) == (0, "stop")
    assert difference.recorded == {"reason": "short", "need": 7}
    assert difference.replayed == {"reason": "short", "need": 1}
    status, out, _ = run(copy)
    assert (status, out.splitlines()[0]) == (1, "First difference at step 0, request 'stop':")
    with pytest.raises(AssertionError, match="recorded: reason short, need 7"):
        fnllm.assert_replays(copy)


def test_so_is_one_about_a_whole_step(copy):
    tamper(copy, "steps", 0, lambda x: {"evicted": [[3]]}, step=2)
    found = fnllm.replay(copy)
    assert (found.steps, found.difference.step, found.difference.request_id) == (2, 2, None)
    assert found.difference.replayed == {"evicted": [[]]}


@pytest.mark.parametrize(
    "change", [lambda x: {"token": x["token"] ^ 1}, lambda x: {"logprob": next_float(x["logprob"])}]
)
def test_the_model_catches_a_changed_token_or_bit(copy, run, change):
    tamper(copy, "tokens", -1, change, request=2, size=1)
    assert fnllm.replay(copy).ok
    status, out, _ = run(copy, "--with_model")
    assert status == 1
    assert out.startswith("First difference at request 'two', choice 1, position 7:")


def test_and_a_changed_bit_of_a_score(copy):
    change = lambda x: {"scores": [*x["scores"][:-1], next_float(x["scores"][-1])]}  # noqa: E731
    tamper(copy, "outcomes", -1, change)
    assert fnllm.replay(copy, with_model=True).difference.position == 10


def test_and_changed_weights(recorded, tmp_path):
    weights = checkpoints.tensors()
    weights["model.layers.1.mlp.up_proj.weight"][77] *= 1.01
    other = checkpoints.write(tmp_path, weights=weights)
    assert fnllm.replay(recorded, with_model=True, model=other).difference.position == 0


def test_a_trace_with_no_steps_passes_no_test(tiny, tmp_path):
    engines.make(tiny, trace=tmp_path).close()
    with pytest.raises(AssertionError, match="no steps"):
        fnllm.assert_replays(tmp_path)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model=M", "model has no effect without with_model"),
        ("--index=1", "--index has no effect without --explain"),
        ("--explain=two --with_model", "--with_model has no effect with --explain"),
        ("--explain=two --policy=static_batch", "--policy has no effect with --explain"),
        ("--policy=fastest", "policy of replay must be"),
        ("--page_size=8", "Unknown command line flag"),
        ("--max_num_seqs=9", "cannot go past the run's table of 8 rows"),
        ("--max_tokens_in_buffer=64", "no effect with no prefill_workers"),
        ("--shadow_stop", "shadow_stop has no effect with no shadow"),
        ("--shadow=page_size=8", "shadow cannot change 'page_size'"),
        ("--shadow=max_num_seqs=2,max_num_seqs=3", "sets an option twice"),
        ("--shadow=static_batch --shadow_when=transferring", "never holds"),
    ],
)
def test_bad_flags_exit_2(recorded, run, flags, cause):
    status, out, err = run(recorded, *flags.split())
    assert (status, out, cause in err) == (2, "", True)


@pytest.mark.slow
def test_a_custom_policy_is_imported_only_if_the_user_gives_it(tiny, tmp_path, module, run):
    folder, name = tmp_path / "trace", f"{module}:policy"
    with engines.make(tiny, policy=name, trace=folder) as engine:
        for i in range(5):
            engine.submit([5 + i], greedy(1), request_id=i, deadline=900 - 100 * i)
        drain(engine)
    del sys.modules[module]
    status, _, err = run(folder)
    assert (status, "had a custom policy" in err, "--policy module:name" in err) == (2, True, True)
    assert run(folder, "--explain=0")[0] == 0
    difference = fnllm.replay(folder, policy="max_utilization").difference
    assert (difference.step, difference.request_id) == (0, "0")
    assert (difference.recorded["reason"], difference.replayed["reason"]) == ("short", "started")
    assert module not in sys.modules
    assert run(folder, "--policy", name)[0] == 0


@pytest.mark.parametrize(("column", "status"), [("options", 0), ("scheduler", 2)])
def test_a_name_that_is_written_into_a_trace_is_not_imported(copy, module, run, column, status):
    def name_it(rows):
        names = dict.fromkeys(["policy", "eviction", "shadow"], f"{module}:policy")
        rows[0][column] = json.dumps(json.loads(rows[0][column]) | names)

    traces.rewrite(copy / trace_format.RUN, name_it)
    assert run(copy, "--with_model")[0] == run(copy, "--explain=plain")[0] == status
    assert module not in sys.modules


def arrive_at_steps_1_2_and_3(tiny, **options):
    with engines.make(tiny, **options) as engine:
        updates = []
        for i in range(4):
            engine.submit(prompt(5, i), greedy(20, temperature=1), request_id=str(i))
            updates += engine.step()
        outs = completions(updates + drain(engine))
        return engine, [list(engine.decisions), {k: bits(x) for k, x in outs.items()}]


@pytest.mark.slow
def test_a_shadow_of_your_own_goes_on_after_a_difference_and_changes_nothing(tiny, tmp_path):
    engine, shadowed = arrive_at_steps_1_2_and_3(tiny, shadow=EVEN_STEPS, trace=tmp_path / "with")
    plain, expected = arrive_at_steps_1_2_and_3(tiny, trace=tmp_path / "without")
    assert shadowed == expected
    assert traces.read(tmp_path / "with", "decisions") == traces.read(
        tmp_path / "without", "decisions"
    )
    report, steps = engine.shadow_report, len(traces.read(tmp_path / "with", "steps"))
    [rank] = report.ranks
    assert (report.verdict, rank.examined, rank.differing) == ("exercised", steps, 2)
    assert dataclasses.astuple(rank.first_difference) == (1, ("0", "1"), ("0",))
    assert rank.ordered_subset
    assert rank.only_actual == {"transfer_init": 0, "ready": 0, "other": 2}
    assert not any(rank.only_shadow.values())
    assert fnllm.replay(tmp_path / "without", shadow=EVEN_STEPS).shadow == report
    with pytest.raises(fnllm.InputError, match="no shadow"):
        str(plain.shadow_report)


@pytest.mark.parametrize(
    ("options", "examined", "differing"),
    [({"shadow_stop": True}, 2, 1), ({"shadow_when": "waiting"}, 4, 2)],
)
def test_a_shadow_examines_the_steps_that_it_is_asked_to(tiny, options, examined, differing):
    engine, _ = arrive_at_steps_1_2_and_3(tiny, shadow=EVEN_STEPS, **options)
    [rank] = engine.shadow_report.ranks
    assert (rank.examined, rank.differing, rank.first_difference.step) == (examined, differing, 1)


def test_a_request_with_bad_words_replays_without_bursts(tiny, tmp_path):
    with engines.make(tiny, trace=tmp_path) as engine:
        engine.generate([engines.prompt(5)], engines.greedy(9, bad_words_ids=[[5, 6]]))
    assert fnllm.replay(tmp_path).ok
