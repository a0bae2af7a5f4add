"""The simulator, with ranks that compute their own prompts. One program serves every test."""

import collections
import json
import shutil

import numpy as np
import pytest
from pyarrow import csv

import fnllm
from experiments import shapes
from fnllm import cli
from fnllm.tools.simulate import api, cost_model
from fnllm.tools.simulate.options import OF_ENGINE
from fnllm.tools.workloads import formats
from fnllm.tracing import trace_format
from fnllm.tracing.reader import Trace
from tests import checkpoints, engines, simulations, traces
from tests.simulations import CROWDED, FREE

pytestmark = pytest.mark.slow

ONE = "synthetic:requests=1,input=10,output=7"


@pytest.fixture(scope="module")
def followed(tiny, tmp_path_factory):
    """A real run's trace, and the summary of a simulation that decided as it did."""
    folder = tmp_path_factory.mktemp("trace")
    return folder, simulations.assert_follows_the_engine(tiny, CROWDED, folder)


@pytest.fixture
def run(tiny, capsys):
    def run(*arguments):
        sizes = [f"--{k}={x}" for k, x in engines.options(tiny).items() if k in OF_ENGINE]
        status = cli.main(["simulate", f"--model={tiny}", "--dtype=float32", *sizes, *arguments])
        return status, *capsys.readouterr()

    return run


def test_it_takes_the_steps_that_the_engine_takes(followed):
    _, summary = followed
    assert summary["preemptions"] > 0
    assert summary["prefix_hit_rate"] > 0.1
    assert summary["jumped_steps"] > 0


@pytest.mark.parametrize(
    "load",
    [
        {},
        {"concurrency": 3},
        {"ranks": 3},
        {"ranks": 2, "routing": "least_loaded"},
        {"ranks": 2, "routing": "prefix"},
    ],
)
@pytest.mark.parametrize("rate", ["", ",rate=20,seed=1", ",rate=200,seed=2"])
def test_jumping_equals_stepping(tiny, rate, load):
    assert simulations.assert_jumps_equal_steps(tiny, CROWDED + rate, **load)["completed"] == 14


def test_times_follow_from_the_costs(tiny):
    """The host is hidden after the first launch. Six of the tokens come in two bursts."""
    costs = FREE | {"turn": 0.001, "plan": 1, "weights": 0.1}
    table = simulations.simulate(tiny, ONE, costs=costs).table
    assert table["first_token"].tolist() == [1.101]
    assert table["finished"].tolist() == [3.701]


def test_rate_scale_and_concurrency_set_when_requests_are_sent(tiny):
    workload = "synthetic:requests=6,input=10,output=7,rate=5"
    table = simulations.simulate(tiny, workload, rate_scale=2).table
    assert table["sent"] == pytest.approx(formats.read(workload).time / 2)
    table = simulations.simulate(tiny, workload, rate_scale=1e9, concurrency=1).table
    assert table["sent"][1:].tolist() == table["finished"][:-1].tolist()


@pytest.mark.parametrize(
    ("routing", "ranks"), [(None, [0, 1, 0, 1]), ("least_loaded", [0, 1, 1, 1])]
)
def test_routing(tiny, tmp_path, routing, ranks):
    rows = [{"timestamp": 100 * i, "input_length": 9, "output_length": 2} for i in range(4)]
    rows[0]["output_length"] = 2000
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = simulations.simulate(tiny, path, ranks=2, routing=routing)
    assert found.table["rank"].tolist() == ranks


def test_routing_by_prefix_keeps_the_hits_of_one_large_cache(tiny, tmp_path):
    """A rank's pool holds four prompts beside a running one, so one cache of all three holds 14."""
    rng, kept, hits = np.random.default_rng(0), collections.OrderedDict(), 0
    ids = rng.integers(0, 16, 120).tolist()
    for x in ids:
        hits += kept.pop(x, 0)
        kept[x] = 1
        if len(kept) > 14:
            kept.popitem(last=False)
    row = {"input_length": 512, "output_length": 1}
    rows = [row | {"timestamp": 10 * i, "hash_ids": [x]} for i, x in enumerate(ids)]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    routed, in_turn = (
        simulations.simulate(tiny, path, ranks=3, routing=x) for x in ("prefix", "round_robin")
    )
    shares = [x.summary()["prefix_hit_rate"] * len(ids) / hits for x in (routed, in_turn)]
    assert shares[0] >= 0.9 and shares[1] < 0.6
    assert {"prefix", "load"} <= set(routed.table["routing_reason"])
    assert np.bincount(routed.table["rank"]).max() < len(ids) / 2


def test_one_request_at_a_time_hits_what_a_plain_lru_would(tiny, tmp_path):
    """The pool has 2,560 tokens. That is four prompts, beside the one that is running."""
    ids = np.random.default_rng(0).integers(0, 8, 60).tolist()
    rows = [{"timestamp": 0, "input_length": 512, "output_length": 1, "hash_ids": [x]} for x in ids]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cache, hits = collections.OrderedDict(), []
    for x in ids:
        hits.append(cache.pop(x, False))
        cache[x] = True
        if len(cache) > 5:
            cache.popitem(last=False)
    cached = simulations.simulate(tiny, path, concurrency=1).table["cached_tokens"]
    assert (cached > 400).tolist() == hits
    assert 20 < sum(hits) < 50


def test_a_fit_recovers_the_times_of_a_trace(tiny, followed, tmp_path):
    folder, now, before = shutil.copytree(followed[0], tmp_path / "trace"), 0.0, 0.0
    rows, tokens, times = collections.Counter(), collections.Counter(), []
    for x in traces.read(folder, "decisions"):
        rows[x["step"]] += x["tokens"] > 0
        tokens[x["step"]] += x["tokens"]
    for x in traces.read(folder, "steps"):  # With overlap, a turn waits for the plan before.
        times.append(now)
        each = 0.02 + 0.004 * rows[x["step"]] + 2e-4 * tokens[x["step"]]
        now, before = now + before, x["steps"] * each * (rows[x["step"]] > 0)

    def retime(steps):
        for x in steps:
            x["time"] = times[x["step"]]

    for part in Trace(folder).parts:
        traces.rewrite(trace_format.path(folder, "steps", part), retime)
    summary = fnllm.simulate(tiny, CROWDED, fit=folder, overlap=True).summary()
    assert summary["rank"]["pages"] == [engines.PAGES]
    assert summary["fit_error"] < 0.03
    assert summary["duration_seconds"] == pytest.approx(now, rel=0.03)


def test_a_run_with_bursts_can_be_fitted_for_a_pipeline(tiny, followed):
    rank = api.prepare(tiny, formats.read(ONE), fit=followed[0], pipeline_stages=2).rank
    assert (Trace(followed[0]).config.burst, rank.config.burst, rank.stages) == (3, 1, 2)
    with pytest.raises(fnllm.InputError, match="is called pipeline_stages"):
        fnllm.simulate(tiny, ONE, pipeline_parallel_size=2)


def test_a_fit_needs_a_trace_of_that_model_with_enough_steps(gemma, tiny, followed, tmp_path):
    with pytest.raises(fnllm.InputError, match="another model"):
        fnllm.simulate(gemma, ONE, fit=followed[0])
    (tmp_path / "config.json").write_text(json.dumps(checkpoints.CONFIG | {"hidden_size": 128}))
    with pytest.raises(fnllm.InputError, match="another model"):  # Though its cache is the same.
        fnllm.simulate(tmp_path, ONE, fit=followed[0])
    with pytest.raises(fnllm.InputError, match="no other dtype"):
        fnllm.simulate(tiny, ONE, fit=followed[0], dtype="bfloat16")
    with engines.make(tiny, trace=tmp_path / "short") as engine:
        fnllm.run_workload(engine, ONE)
    with pytest.raises(fnllm.InputError, match="a fit needs 16"):
        fnllm.simulate(tiny, ONE, fit=tmp_path / "short")
    engines.make(tiny, trace=tmp_path / "mesh", tensor_parallel_size=2).close()
    with pytest.raises(fnllm.InputError, match="tensor_parallel_size above 1"):
        fnllm.simulate(tiny, ONE, fit=tmp_path / "mesh")


def test_deepseek_r1_has_its_published_sizes(tmp_path):
    folder, workload = shapes.write_config("DeepSeek-R1", tmp_path), formats.read(ONE)
    parts = cost_model.read_profile(folder)
    assert round(parts.stored / 1e9) == 671
    assert round((parts.dense + parts.routed + parts.head) / 1e9) == 37
    rank = api.prepare(folder, workload, device="h200", pipeline_stages=8).rank
    assert rank.describe()["kv_bytes_per_token"] == 61 * (512 + 64) * 2
    with pytest.raises(fnllm.InputError, match=r"the weights need 62\d"):
        api.prepare(folder, workload)


def test_the_command_labels_its_figures_and_writes_a_row_for_each_request(run, tmp_path):
    lines = [f"2024-01-01 00:00:0{i},{n},5" for i, n in enumerate([20, engines.LONGEST, 30])]
    (path := tmp_path / "a.csv").write_text(
        "\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *lines])
    )
    output = tmp_path / "rows.csv"
    flags = f"--workload={path}", "--sweep=rate_scale=1,10", "--sweep=ttft_target=0,9"
    status, out, _ = run(*flags, f"--output={output}", "--json")
    found = [json.loads(x) for x in out.splitlines()]
    assert status == 0
    assert [tuple(x["sweep"].values()) for x in found] == [(1, 0), (1, 9), (10, 0), (10, 9)]
    assert [round(x["duration_seconds"], 1) for x in found] == [2, 2, 0.2, 0.2]
    assert [x["goodput"]["share"] for x in found] == [0, 2 / 3] * 2
    counts = {"simulated": True, "requests": 3, "completed": 2, "refused": 1, "output_tokens": 10}
    assert found[0].items() >= counts.items()
    table = csv.read_csv(output).to_pydict()
    assert table["line"] == [2, 3, 4] * 4
    assert table["status"] == ["completed", "refused", "completed"] * 4
    assert run(f"--workload={path}")[1].startswith("Simulated figures")
    assert "the same file" in run(f"--workload={path}", f"--output={path}")[2]


def test_an_option_need_not_matter_in_every_run_of_a_sweep(run):
    _, out, _ = run(f"--workload={ONE}", "--sweep=ranks=1,2", "--routing=least_loaded", "--json")
    assert [json.loads(x)["routing"] for x in out.splitlines()] == ["round_robin", "least_loaded"]


def test_the_command_runs_a_real_engine_too(run, monkeypatch):
    monkeypatch.setattr(fnllm.Engine, "warm_up", lambda self: None)
    status, out, _ = run(f"--workload={ONE}", "--real", "--json")
    assert status == 0
    assert json.loads(out).items() >= {"simulated": False, "output_tokens": 7}.items()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--sweep=max_num_seqs=1,2", "also given another way"),
        ("--sweep=ranks=1,0", "ranks must be"),
        ("--sweep=rank=1,2", "unknown option 'rank'"),
        ("--sweep=model=a,b", "cannot be swept"),
        ("--prefill_workers=1 --link_bandwidth=400Gb", "may mean bits"),
        ("--sweep=ranks", "must be like"),
        ("--sweep=speculative_tokens=1,2", "cannot be simulated"),
        ("--kernels=native", "cannot be simulated"),
        ("--routing=least_loaded", "no effect with one rank"),
        ("--link_bandwidth=1GB", "no effect with no prefill_workers"),
        ("--prefill_workers=1 --prefill_options=page_size=8", "has no 'page_size'"),
        ("--device=a100", "h100"),
        ("--device=flops=1e15", "bandwidth of device"),
        ("--device=h200 --fit=somewhere", "no effect with fit"),
        ("--costs=turn=-1", "turn of costs"),
        ("--costs=pair=1", "a step could take"),
        ("--real --ranks=2", "no effect with --real"),
        ("--output=rows.txt", "ends in .csv or .parquet"),
    ],
)
def test_bad_flags_exit_2_before_anything_runs(run, flags, cause):
    status, out, err = run(f"--workload={ONE}", *flags.split())
    assert (status, out) == (2, "")
    assert cause in err
