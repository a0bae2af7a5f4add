"""A simulation's trace opens wherever an Engine's does."""

import numpy as np
import pytest

import fnllm
from fnllm import cli
from fnllm.tools.simulate.options import OF_ENGINE
from tests import engines, simulations, traces
from tests.simulations import CROWDED

pytestmark = pytest.mark.slow


def test_it_has_the_engines_decisions_and_the_simulations_times(tiny, tmp_path):
    real, simulated = tmp_path / "real", tmp_path / "simulated"
    with engines.make(tiny, trace=real, overlap=True) as engine:
        fnllm.run_workload(engine, CROWDED)
    found = simulations.simulate(tiny, CROWDED, trace=simulated)
    np.testing.assert_equal(found.table, simulations.simulate(tiny, CROWDED).table)
    assert traces.read(simulated, "decisions") == traces.read(real, "decisions")
    assert fnllm.assert_replays(simulated).steps == found.summary()["steps"]
    told = [fnllm.explain(simulated, x) for x in found.table["line"]]
    columns = {"sent": "submitted", "first_token": "first_token", "finished": "ended"}
    columns |= {"cached_tokens": "reused", "preemptions": "preemptions"}
    for column, field in (columns | {"output_tokens": "output_tokens"}).items():
        assert [getattr(x, field) for x in told] == found.table[column].tolist(), column
    with pytest.raises(fnllm.InputError, match="is of a simulation"):
        fnllm.replay(simulated, with_model=True)


def test_the_command_writes_what_report_and_pandas_open(tiny, tmp_path, capsys):
    sizes = [f"--{k}={x}" for k, x in engines.options(tiny).items() if k in OF_ENGINE]
    command = ["simulate", f"--model={tiny}", "--dtype=float32", *sizes, "--ranks=2"]
    command += [f"--workload={CROWDED},rate=50", f"--trace={tmp_path / 'run'}"]
    for more, cause in ("--jump", "needs every step"), ("--sweep=rate_scale=1,2", "one run"):
        assert (cli.main([*command, more]), cause in capsys.readouterr().err) == (2, True)
    assert cli.main(command) == 0
    assert (cli.main(command), "not empty" in capsys.readouterr().err) == (2, True)
    rank, page = tmp_path / "run" / "rank-1", tmp_path / "page.html"
    assert cli.main(["report", str(rank), f"--output={page}", f"--perfetto={page}.json"]) == 0
    assert "on a simulated device" in page.read_text()
    assert [x["request_id"] for x in traces.read(rank, "requests")] == [*map(str, range(2, 15, 2))]
    outcomes = pytest.importorskip("pandas").read_parquet(rank / "outcomes")
    assert outcomes["outcome"].tolist() == ["length"] * 7


@pytest.mark.parametrize("failure", ["recompute", "fail"])
def test_each_worker_of_a_cluster_has_a_trace_that_replays(tiny, tmp_path, failure):
    cluster = {"prefill_workers": 1, "link_bandwidth": "2MB", "transfer_timeout": 0.7}
    cluster |= {"kv_load_failure_policy": failure, "num_scheduler_steps": 1}  # One program.
    found = simulations.simulate(tiny, CROWDED, trace=tmp_path, **cluster).summary()
    assert min(found["transfers"].values()) > 0
    replayed = [fnllm.assert_replays(x) for x in (tmp_path, tmp_path / "prefill-0")]
    assert sum(x.steps for x in replayed) == found["steps"]
    outcomes = [x["outcome"] for x in traces.read(tmp_path, "outcomes")]
    assert (outcomes.count("length"), outcomes.count("error")) == (
        found["completed"],
        found["failed"],
    )
