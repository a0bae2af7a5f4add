"""Engines of several stages have the bits of one device."""

import dataclasses
import functools
import threading

import jax
import numpy as np
import pytest

import fnllm
from fnllm.tools.simulate import api
from fnllm.tools.workloads import formats
from tests import adapters, engines, traces, workers
from tests.engines import bits, greedy, prompt
from tests.hooks import functions
from tests.pipeline import models, processes, random_mix
from tests.pipeline.models import PARAMS, PROMPTS

pytestmark = pytest.mark.slow

OF_RESULTS = {"max_loras": 1, "max_lora_rank": 8, "hooks": functions.HOOKS}
OF_SPEED = {"speculative_tokens": 3, "host_cache_bytes": "4MiB", "overlap": True}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda kind: models.write(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def one_device(folder_of):
    """The bits of each request alone, and the engine's fingerprint."""

    @functools.cache
    def run(kind, **changes):
        with models.start(folder_of(kind), 1, **changes) as engine:
            return list(map(bits, models.alone(engine))), engine.fingerprint()

    return run


def crowd(engine):
    return list(map(bits, engine.generate(PROMPTS, PARAMS))), engine.fingerprint()


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("kind", models.KINDS)
def test_every_kind_of_model(folder_of, one_device, kind, stages):
    with models.start(folder_of(kind), stages) as engine:
        assert crowd(engine) == one_device(kind)
        assert models.most_in_flight(engine) == stages
        for _ in range(3):  # A hybrid model takes its snapshot at the second.
            [again] = engine.generate([PROMPTS[4]], PARAMS[4])
        assert again.cached_tokens and bits(again) == one_device(kind)[0][4]
        engines.assert_clean(engine)


def test_each_stage_holds_its_own_weights_and_kv_on_its_own_device(folder_of):
    with models.start(folder_of("experts"), 4) as engine:
        runners = engines.runner(engine).runners.values()
        for runner, planned, device in zip(
            runners, engine.sizing.pipeline_stages, jax.devices(), strict=False
        ):
            held = jax.tree.leaves((runner.weights, runner.device))
            assert set().union(*(x.devices() for x in held)) == {device}
            assert len(runner.weights["layers"]) == 1
            assert sum(x.nbytes for x in jax.tree.leaves(runner.weights)) == planned["weights"]
            assert runner.device.arena.nbytes == planned["arena"]
            assert len(runner.device.arena) == models.SIZES["pages"]  # A sheet for each.


def test_the_first_stage_goes_on_while_the_last_is_busy(folder_of, monkeypatch):
    """The last stage gets through its first batch only once the first has begun its fourth."""
    with models.start(folder_of("dense"), 4) as engine:
        first, *_, last = engines.runner(engine).runners.values()
        fourth = threading.Barrier(2, timeout=60)

        def meeting_at(step, dispatch, pending):
            if pending.step == step:
                fourth.wait()
            dispatch(pending)

        for runner, step in (first, 3), (last, 0):
            monkeypatch.setattr(
                runner, "dispatch", functools.partial(meeting_at, step, runner.dispatch)
            )
        engine.generate([[5], [6], [7], [8]], greedy(3))
        # Once the pipeline is full, four requests leave no stage without work.
        assert engine._core.batches_by_lead == {0: 1, 1: 1, 2: 1, 3: 9}


def test_an_error_in_a_stage_closes_the_engine(folder_of, monkeypatch):
    with models.start(folder_of("dense"), 4) as engine:
        monkeypatch.setattr(engines.runner(engine).runners[1], "dispatch", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.generate([[5]], greedy())
        with pytest.raises(fnllm.InputError, match="the engine is closed"):
            engine.generate([[5]], greedy())


def test_preemption_leaves_the_bits_and_its_trace_replays(folder_of, one_device, tmp_path):
    long = [dataclasses.replace(x, max_tokens=80) for x in PARAMS[:2]]
    with models.start(folder_of("dense"), 4, trace=tmp_path) as engine:
        outs = engine.generate(PROMPTS[:2], long)
        assert "preempted" in engines.reasons(engine)
    with models.start(folder_of("dense"), 1) as engine:
        assert list(map(bits, outs)) == list(map(bits, models.alone(engine, PROMPTS[:2], long)))
    replayed = fnllm.replay(tmp_path, with_model=True)
    assert replayed.ok and replayed.tokens == 160


def test_the_simulator_makes_the_same_decisions(folder_of, tmp_path):
    folder, workload = folder_of("dense"), "synthetic:requests=7,input=20-90,output=30-90,prefix=18"
    given = models.options(folder, 4, overlap=False)
    with fnllm.Engine(folder, **given, trace=tmp_path / "real") as engine:
        fnllm.run_workload(engine, workload)
        assert "preempted" in engines.reasons(engine)
    del given["skip_tokenizer_init"]
    given |= {"pipeline_stages": given.pop("pipeline_parallel_size"), "dtype": "float32"}
    api.run(api.prepare(folder, formats.read(workload), **given, trace=tmp_path / "simulated"))
    columns = ["step", "request", "reason", "tokens", "position", "reused"]
    real, simulated = (traces.read(tmp_path / x, "decisions") for x in ("real", "simulated"))
    assert [[x[k] for k in columns] for x in simulated] == [[x[k] for k in columns] for x in real]


def test_with_tensor_parallelism(folder_of, one_device):
    with models.start(folder_of("dense"), 2, tensor_parallel_size=2) as engine:
        assert crowd(engine) == one_device("dense", tensor_parallel_size=2)


def test_a_prefill_worker_may_have_other_stages(folder_of, one_device):
    folder, strict = folder_of("hybrid"), {"kv_load_failure_policy": "fail"}
    with (
        models.start_worker(folder, 4, transfer_timeout=600) as worker,
        models.start(
            folder, 2, prefill_workers=[worker.address], transfer_timeout=600, **strict
        ) as engine,
    ):
        assert crowd(engine) == one_device("hybrid")
        assert sum(x.reason == "received" for x in engine.decisions) >= 4
        workers.assert_clean(engine)


def test_stages_in_two_processes(folder_of):
    sizes = {"max_model_len": 96, "max_num_batched_tokens": 8}
    processes.check_against_one_device(folder_of("dense"), **sizes)


def use_every_feature(engine, folder, adapter, run):
    """`run` generates, from prompts, their parameters and keywords."""
    steered = {"hook_inputs": {"steer": 0.5}, "hidden_states": [0, 2, -1]}
    digits = {"structured_outputs": {"regex": "[0-9]{2}(ab){9}"}, "ignore_eos": False}
    params = [greedy(24, hook_inputs=functions.OFF, **digits), greedy(12, **steered)]
    params += [dataclasses.replace(x, hook_inputs=functions.OFF, max_tokens=70) for x in PARAMS]
    prompts = [prompt(9, 7), prompt(30, 8), *PROMPTS]
    outs = run(prompts, params) + run(prompts[2:5], params[2:5], adapter=adapter)
    scores, vectors = engine.score(PROMPTS[:3], top_logprobs=2), engine.embed(PROMPTS)
    engine.sleep()
    engine.update_params(jax.tree.map(lambda x: x * 0.9, engine.read_weights(folder)))
    engine.wake_up()
    outs += run(prompts[:3], params[:3])
    return list(map(functions.bits, outs)), scores, vectors.tobytes(), engine.fingerprint()


def test_every_feature_at_once(folder_of, tmp_path):
    folder = folder_of("hybrid")
    adapter, rng = adapters.write(tmp_path, folder), np.random.default_rng(0)
    with models.start(folder, 1, **OF_RESULTS, enable_prefix_caching=False) as engine:
        alone = functools.partial(models.alone, engine)
        expected = use_every_feature(engine, folder, adapter, alone)

    def while_rebalancing(prompts, params, **keywords):
        ids = [engine.submit(*x, **keywords) for x in zip(prompts, params, strict=True)]
        updates = []
        while engine.busy:
            updates += engine.step()
            if rng.random() < 0.03:
                engine.rebalance(rng.dirichlet([1, 1]))
        return [engines.completions(updates)[x, 0] for x in ids]

    with models.start(folder, 3, **OF_RESULTS, **OF_SPEED) as engine:
        assert use_every_feature(engine, folder, adapter, while_rebalancing) == expected
        assert models.most_in_flight(engine) == 4
        for name in "reused", "restored", "moved", "accepted":
            assert any(getattr(x, name) for x in engine.decisions), name
        engines.assert_clean(engine)


def test_a_random_mix_of_disturbances_changes_nothing(folder_of, tmp_path, monkeypatch):
    """It has the programs of the test before it."""
    random_mix.check(folder_of("hybrid"), tmp_path, monkeypatch, OF_RESULTS, OF_SPEED)
