import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest
from pyarrow import csv, parquet

from fnllm import InputError
from fnllm.sampling.params import NEUTRAL
from fnllm.tools.workloads import run_on_engine
from fnllm.tools.workloads.formats import read
from fnllm.tools.workloads.results import Results, blank_table, check_table_path, write_tables
from fnllm.tools.workloads.workload import TrafficOptions
from tests import engines

NAN = np.nan


def workload(more="", **columns):
    n = len(columns["input_length"])
    made = read(f"synthetic:requests={n},input=100,output=1,{more}")
    return dataclasses.replace(made, **{name: np.array(x) for name, x in columns.items()})


def results(target=(None, None), simulated=True, **more):
    table = blank_table(workload(input_length=[100, 200, 100, 900, 50]))
    table["status"][:] = "completed", "completed", "completed", "refused", "failed"
    table["sent"][:] = 1, 2, 3, 4, 5
    table["first_token"][:] = 2, 4, 6, NAN, 5.5
    table["finished"][:] = 4, 11, 6, NAN, 7
    table["output_tokens"][:] = 5, 8, 1, 0, 2
    table["cached_tokens"][:] = 0, 64, 36, 0, 48
    table["preemptions"][:] = 0, 2, 0, 0, 1
    return Results(simulated, table, target, **more)


def test_the_summary():
    summary = json.loads(json.dumps(results((2, None)).summary(), allow_nan=False))
    assert summary.pop("latency_seconds") == {
        "time_to_first_token": pytest.approx({"mean": 2, "p50": 2, "p90": 2.8, "p99": 2.98}),
        "time_per_output_token": pytest.approx(
            {"mean": 0.75, "p50": 0.75, "p90": 0.95, "p99": 0.995}
        ),
        "end_to_end": pytest.approx({"mean": 5, "p50": 3, "p90": 7.8, "p99": 8.88}),
    }
    assert summary == {
        "simulated": True,
        "requests": 5,
        "completed": 3,
        "refused": 1,
        "failed": 1,
        "missing": 0,
        "input_tokens": 400,
        "output_tokens": 14,
        "duration_seconds": 10,
        "throughput": {
            "requests_per_second": 0.3,
            "output_tokens_per_second": 1.4,
            "total_tokens_per_second": 41.4,
        },
        "goodput": {
            "ttft_target": 2,
            "tpot_target": None,
            "requests_per_second": 0.2,
            "share": 0.4,
        },
        "prefix_hit_rate": 0.25,
        "preemptions": 3,
    }


@pytest.mark.parametrize(
    ("target", "good"), [((None, None), 3), ((None, 0.5), 2), ((2, 0.5), 1), ((0, np.inf), 0)]
)
def test_goodput_needs_both_targets_and_a_single_token_meets_the_second(target, good):
    assert results(target).summary()["goodput"]["share"] == good / 5


@pytest.mark.filterwarnings("error")
def test_a_run_in_which_nothing_completed_has_no_figures():
    empty = Results(True, blank_table(workload(input_length=[1, 1])), (np.inf, None))
    summary = json.loads(json.dumps(empty.summary(), allow_nan=False))
    assert summary["duration_seconds"] is summary["prefix_hit_rate"] is None
    assert {
        *summary["throughput"].values(),
        *summary["latency_seconds"]["end_to_end"].values(),
    } == {None}
    assert "0 of 2 completed" in str(empty) and "nan" not in str(empty)


def test_the_text_starts_with_where_its_figures_come_from():
    assert str(results()).startswith("Simulated")
    assert str(results(simulated=False)).startswith("Measured")
    assert "40.0% of all, within 2 s to the first token" in str(results((2, None)))


def test_details_and_the_shadow_are_included():
    shadow = SimpleNamespace(to_dict=lambda: {"differing": 4})
    run = results(details={"steps": [7]}, shadow=shadow)
    assert run.summary() == results().summary() | {"steps": [7], "shadow": {"differing": 4}}
    assert str(run).endswith(str(shadow))


@pytest.mark.parametrize(
    ("name", "load"), [("a.CSV", csv.read_csv), ("a.parquet", parquet.read_table)]
)
def test_the_tables_of_a_sweep(tmp_path, name, load):
    runs = [results(), results(simulated=False)]
    write_tables(tmp_path / name, runs, [{"policy": "a,b"}, {"policy": "c", "ranks": "2"}])
    table = load(tmp_path / name).to_pydict()
    assert list(table) == ["policy", "ranks", "simulated", *runs[0].table, "ttft", "tpot"]
    assert table["policy"] == ["a,b"] * 5 + ["c"] * 5
    assert table["ranks"][:5] == [None] * 5
    assert table["simulated"] == [True] * 5 + [False] * 5
    assert table["status"] == runs[0].table["status"].tolist() * 2
    assert table["ttft"] == [1, 2, 3, None, 0.5] * 2
    assert table["tpot"] == [0.5, 1, None, None, 1.5] * 2


def test_a_label_may_not_hide_a_column(tmp_path):
    with pytest.raises(InputError, match="the label rank is also a column"):
        write_tables(tmp_path / "a.csv", [results()], [{"rank": "1"}])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.txt", "ends in .csv or .parquet"), ("no/a.csv", "no folder"), ("b.csv", "is a folder")],
)
def test_a_bad_path_for_a_table(tmp_path, name, cause):
    (tmp_path / "b.csv").mkdir()
    with pytest.raises(InputError, match=cause):
        check_table_path(tmp_path / name)


class Metronome:
    """An engine and its clock. A step takes a second and gives each request a token."""

    max_model_len, vocab_size = 100, 9

    def __init__(self, failing=()):
        self.now, self.steps, self.failing = 50.0, 0, failing
        self.params, self.busy = {}, {}

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def submit(self, prompt, params, *, request_id):
        self.params[request_id], self.busy[request_id] = params, []

    def step(self, timeout):
        self.now, self.steps = self.now + 1, self.steps + 1
        return [self.advance(i) for i in list(self.busy)]

    def explain(self, i):
        return SimpleNamespace(preemptions=0)

    def advance(self, i):
        tokens = [] if i in self.failing else [1]
        self.busy[i] += tokens
        completion = None
        if not tokens or len(self.busy[i]) == self.params[i].max_tokens:
            ending = {"finish_reason": "length" if tokens else "error", "cached_tokens": 0}
            completion = SimpleNamespace(token_ids=self.busy.pop(i), **ending)
        return SimpleNamespace(request_id=i, token_ids=tokens, completion=completion)


def replay(monkeypatch, engine, requests, rate_scale=1, concurrency=None):
    monkeypatch.setattr(run_on_engine, "time", engine)
    table = run_on_engine.measure(
        engine, requests, TrafficOptions(rate_scale=rate_scale, concurrency=concurrency)
    ).table
    return {name: column.tolist() for name, column in table.items()}


def test_a_request_is_sent_when_it_is_due_and_the_engine_rests_between(monkeypatch):
    engine = Metronome()
    requests = workload(time=[0, 1, 400], input_length=[5] * 3, output_length=[3, 1, 2])
    table = replay(monkeypatch, engine, requests, rate_scale=2)
    assert table["sent"] == [0, 0.5, 200]
    assert table["first_token"] == [1, 2, 201]
    assert table["finished"] == [3, 2, 202]
    assert engine.steps == 5
    assert all(getattr(engine.params[0], name) is not None for name in NEUTRAL)


def test_a_place_is_freed_by_a_failure_and_not_taken_by_a_refusal(monkeypatch):
    requests = workload(
        time=[0, 0, 0, 0, 0, 2.5],
        input_length=[96, 100, 5, 5, 5, 5],
        output_length=[4, 1, 9, 1, 3, 1],
    )
    table = replay(monkeypatch, Metronome(failing=[2]), requests, concurrency=2)
    assert table["status"] == ["completed", "refused", "failed"] + ["completed"] * 3
    assert table["sent"] == [0, 0, 0, 1, 2, 4]
    assert table["rank"] == [0, -1, 0, 0, 0, 0]
    assert np.isnan(table["first_token"][2])


def test_a_real_engine(tiny):
    requests = workload(
        "prefix=20", input_length=[24, engines.LONGEST - 2, 30], output_length=[4, 3, 1]
    )
    with engines.make(tiny) as engine:
        table = run_on_engine.measure(engine, requests, TrafficOptions(concurrency=1)).table
        engines.assert_clean(engine)
    assert table["status"].tolist() == ["completed", "refused", "completed"]
    assert table["output_tokens"].tolist() == [4, 0, 1]
    assert table["cached_tokens"].tolist() == [0, 0, 20]
    assert table["sent"][2] == table["finished"][0]
    assert table["first_token"][2] == table["finished"][2]
