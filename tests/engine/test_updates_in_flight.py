"""Requests that go on through a weight update, and the version of each token."""

import concurrent.futures

import jax
import numpy as np
import pytest

import fnllm
from fnllm.memory import probe
from fnllm.tools.report import data, html_page
from fnllm.tracing.reader import Trace
from tests import checkpoints, engines, meshes, traces
from tests.engine import versions
from tests.engine.versions import assert_on_policy, changes, trainer_logprobs
from tests.engines import COMBINED, SMALL, TWO_TOKENS, completions, drain, greedy, prompt
from tests.training.batches import trained

STEM = prompt(70)
ADAPTERS = SMALL | {"max_loras": 2, "max_lora_rank": 8, "host_cache_bytes": "4MiB"}
# Those of test_pools.py. Full attention's pool is as small as can be.
WINDOWS = SMALL | {"max_num_batched_tokens": 16, "num_scheduler_steps": 1, "kv_pool_ratio": (1, 0)}
WINDOWS |= {"host_cache_bytes": "4MiB", "enable_rebalancing": False}


@pytest.fixture(scope="module")
def loaded(tiny):
    return versions.load(tiny, 1, 2)


@pytest.fixture
def weights(loaded):
    return loaded[1]


@pytest.fixture
def trainer(loaded):
    model, weights = loaded
    return lambda version, sequences: trainer_logprobs(model, weights[version], sequences)


def sampled(max_tokens, seed=0, **more):
    return greedy(max_tokens, **{"temperature": 1, "seed": seed} | more)


def step_until(engine, condition):
    updates = []
    while not condition(updates):
        assert engine.busy
        updates += engine.step()
    return updates


def tokens_out(engine, n):
    return step_until(engine, lambda updates: sum(len(x.token_ids) for x in updates) >= n)


def go_on(engine, params, **more):
    version = engine.update_params(params, running="continue", **more)
    engines.assert_conserved(engine)
    return version


def scores_by_version(engine, weights):
    """`score` has the bits of `logprobs`, and needs no program of its own for each family."""

    def scores(version, sequences):
        engine.update_params(weights[version])
        if not engine.is_encoder_decoder:
            return engine.score(sequences)
        return engine.score([x[len(STEM) :] for x in sequences], sources=[STEM] * len(sequences))

    return scores


@pytest.mark.parametrize("overlap", [False, True])
def test_the_ratio_is_exactly_1_across_updates_in_mid_request(tiny, weights, trainer, overlap):
    """Four choices run in bursts, four wait in the scheduler's table, and two are queued."""
    with engines.make(tiny, overlap=overlap) as engine:
        engine.submit(STEM, sampled(30, n=4), request_id="group")
        for i in range(6):  # At the same priority, they would get half of the group's slots.
            engine.submit(STEM[: 60 + i], sampled(4, i), priority=1, coalesce=True)
        updates = tokens_out(engine, 20)
        steps = engine._client.history.step
        assert go_on(engine, weights[1]) == 1
        assert (engine._client.history.step, engine.kv_cache_usage) == (steps, (0,))
        updates += tokens_out(engine, 40)
        assert go_on(engine, weights[2]) == 2
        updates += drain(engine)
        engines.assert_clean(engine)
        assert any(x.steps > 1 for x in engine.decisions)
        assert any(x.in_flight for x in engine.decisions) == overlap
        restarts = [
            x for x in engine.decisions if x.reason == "started" and x.request_id == "group"
        ]
    outs = completions(updates)
    assert_on_policy(list(outs.values()), weights, trainer)
    assert list(map(changes, outs.values())) == [[0, 1, 2]] * 4 + [[2]] * 6
    assert {x.weight_version for x in outs.values()} == {2}
    # The choices share their prompt again after each update.
    assert [x.reused >= 64 for x in restarts] == [False, True, True, True] * 3
    for key, out in outs.items():
        own = [x for x in updates if (x.request_id, x.index) == key]
        for name in "token_ids", "logprobs", "weight_versions":
            assert [x for update in own for x in getattr(update, name)] == getattr(out, name)
        assert "".join(x.text for x in own) == out.text


@pytest.mark.parametrize("overlap", [False, True])
def test_an_update_after_every_step_still_lets_a_request_end(tiny, weights, trainer, overlap):
    with engines.make(tiny, overlap=overlap) as engine:
        engine.submit(STEM, sampled(6))
        updates = []
        for i in range(1, 20):
            updates += engine.step()
            go_on(engine, weights[i // 4 % 3], version=i // 4 % 3)
    [out] = completions(updates).values()
    assert changes(out) == [0, 1, 2]
    assert_on_policy([out], weights, trainer)


@pytest.mark.parametrize("overlap", [False, True])
def test_grammars_and_penalties_go_on_as_in_a_request_that_is_carried_on(tiny, weights, overlap):
    rules = {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.5}
    rules |= {"structured_outputs": {"regex": "([a-f]{3}[0-9]){9}"}, "bad_words_ids": [[67, 68]]}
    params = sampled(20, **rules, ignore_eos=False, logprobs=2, logprobs_mode="processed_logprobs")
    with engines.make(tiny, overlap=overlap) as engine:
        [old] = engine.generate([STEM], params)
        engine.submit(STEM, params)
        updates = tokens_out(engine, 6)
        go_on(engine, weights[1])
        [out] = completions(updates + drain(engine)).values()
        cut = out.weight_versions.index(1)
        engine.submit(STEM, params, output_token_ids=old.token_ids[:cut])
        [new] = completions(drain(engine)).values()
    assert cut == 6 + overlap
    assert (out.token_ids, out.text) == (new.token_ids, new.text) != (old.token_ids, old.text)
    assert out.logprobs == old.logprobs[:cut] + new.logprobs[cut:]
    assert out.top_logprobs == old.top_logprobs[:cut] + new.top_logprobs[cut:]


@pytest.mark.slow
def test_scores_are_of_one_version_and_given_tokens_keep_theirs(tiny, weights, trainer):
    with engines.make(tiny, **SMALL) as engine:
        engine.submit(STEM[:9], sampled(40), output_token_ids=STEM[9:20], request_id="scored")
        updates = tokens_out(engine, 2)
        engine.submit(STEM[:3], sampled(60), output_token_ids=STEM[:55], request_id="unscored")
        updates += engine.step() + engine.step()
        go_on(engine, weights[1])
        outs = completions(updates + drain(engine))
        engine.submit_scoring(STEM, logprobs=2, request_id="score")
        assert engine.step() == engine.step() == []
        go_on(engine, weights[2])
        [score] = drain(engine)
        assert all(engine.explain(x).lost_to_updates for x in ("scored", "unscored", "score"))
    assert_on_policy(list(outs.values()), weights, trainer)
    assert (outs["scored", 0].weight_versions[:13], changes(outs["scored", 0])) == (
        [0] * 13,
        [0, 1],
    )
    assert changes(outs["unscored", 0]) == [1]
    assert score.logprobs == trainer(2, [STEM])[0][1:].tolist()
    assert (score.weight_versions, len(score.top_logprobs)) == ([2] * 69, 69)


def test_other_threads_calls_go_on(tiny, weights, trainer, monkeypatch):
    with (
        engines.make(tiny, overlap=True) as engine,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        step, updated = engine._core.step, []

        def step_and_let_an_update_in(timeout):
            outputs = step(timeout)
            if not updated and any(x.token_ids for x in engine._core.table.requests):
                updated.append(threads.submit(go_on, engine, weights[1]))
                while not engine._client.lock._next_in_line.locked():  # It waits for this step.
                    pass
            return outputs

        monkeypatch.setattr(engine._core, "step", step_and_let_an_update_in)
        monkeypatch.setattr(engines, "assert_conserved", lambda engine: None)  # It takes no lock.
        # The step in flight ends the short request, so it is the update that hands it over.
        outs = engine.generate([STEM, STEM[:9]], [sampled(30), sampled(4)])
        assert updated[0].result() == 1
    assert list(map(changes, outs)) == [[0, 1], [0]]
    assert_on_policy(outs, weights, trainer)


def test_cancelling_and_sleeping_after_an_update(engine, weights, trainer):
    for name in "kept", "cancelled":
        engine.submit(STEM, sampled(12), request_id=name)
    updates = tokens_out(engine, 6)
    go_on(engine, weights[1])
    engine.cancel("cancelled")
    engine.sleep()
    assert go_on(engine, weights[2]) == 2
    engine.wake_up()
    outs = [*completions(updates + drain(engine)).values(), *engine.generate([STEM], sampled(3))]
    assert list(map(changes, outs)) == [[0, 1], [2]]
    assert_on_policy(outs, weights, trainer)


def test_the_caller_numbers_the_versions(tiny, weights):
    def versions_now():
        [out] = engine.generate([STEM], sampled(2))
        return {engine.weight_version, out.weight_version, *out.weight_versions}

    with engines.make(tiny, weight_version=2**40) as engine:
        assert versions_now() == {2**40}
        assert engine.update_params(weights[1]) == 2**40 + 1
        assert engine.update_params(weights[1], version=np.int32(7)) == 7  # A trainer may go back.
        assert versions_now() == {7}
        for bad in {"version": -1}, {"version": 1.0}, {"version": "8"}, {"running": "abort"}:
            with pytest.raises(fnllm.InputError, match=f"{next(iter(bad))} must be"):
                engine.update_params(weights[2], **bad)
        assert go_on(engine, weights[2]) == 8
    with pytest.raises(fnllm.InputError, match="weight_version must be"):
        engines.make(tiny, weight_version=-1)


def test_bad_weights_leave_the_requests_running(engine, weights, reference):
    engine.submit(STEM, sampled(12))
    updates = tokens_out(engine, 2)
    with pytest.raises(fnllm.InputError, match="has no place"):
        go_on(engine, weights[1] | {"value": np.ones(3)})
    reference.check(*completions(updates + drain(engine)).values())
    assert "outdated" not in engines.reasons(engine)


def test_the_update_is_explained_recorded_and_replayed(tiny, weights, tmp_path):
    with engines.make(tiny, overlap=True, trace=tmp_path, weight_version=5) as engine:
        for i in range(9):
            engine.submit(prompt(20, i), sampled(12, i), request_id=i)
        updates = tokens_out(engine, 4)
        go_on(engine, weights[1])
        outs = completions(updates + drain(engine))
        go_on(engine, weights[2], version=5)  # These are not the first weights, despite the number.
        engine.generate([STEM], sampled(4))
        records = [x.request_id for x in engine.decisions if x.reason == "outdated"]
    before = outs[0, 0].weight_versions.count(5)
    told = engine.explain(0)
    assert records == [0, 1, 2, 3]
    assert (told.lost_to_updates, told.recomputed, told.preemptions) == (20 + before - 1, 0, 0)
    assert [x.reason for x in told.spans] == ["running", "outdated", "running"]
    assert "computed tokens to new weights" in str(told)

    found = traces.check(engine, tmp_path, with_model=True)
    assert found.tokens == 4 * before and found.notes[0].endswith("computed again: 10.")
    first, second = (x for x in traces.read(tmp_path, "events") if x["event"] == "updated")
    assert (first["weight_version"], first["requests"], len(first["rows"])) == (6, [*range(9)], 8)
    assert (second["weight_version"], second["requests"]) == (5, [])
    assert {x["weight_version"] for x in traces.read(tmp_path, "requests")} == {5}
    assert "tokens lost to new weights" in html_page.render(data.read(Trace(tmp_path)))


def test_weights_are_read_from_a_folder_onto_the_host(engine, loaded, tmp_path, monkeypatch):
    model, weights = loaded
    fnllm.save(tmp_path, model, weights[1])
    read = engine.read_weights(tmp_path)
    assert all(isinstance(x, np.ndarray) for x in jax.tree.leaves(read))
    engine.update_params(read)
    with engines.make(tmp_path) as fresh:
        assert engine.identity()["weights"] == fresh.identity()["weights"]
    monkeypatch.setattr(probe, "cgroup_available", lambda: 1000)
    with pytest.raises(fnllm.InputError, match=r"needs .*, but the host has .* free"):
        engine.read_weights(tmp_path)


@pytest.mark.slow
def test_requests_go_on_under_a_new_adapter(tiny, loaded, tmp_path):
    model, weights = loaded
    adapters = [trained(model, seed) for seed in range(4)]
    # By version. The adapters' numbers are higher than the model's last.
    states = {
        0: (weights[0], None),
        10: (weights[0], adapters[0]),
        11: (weights[0], adapters[1]),
        12: (weights[0], adapters[2]),
        3: (weights[1], adapters[2]),
    }

    def trainer(version, sequences):
        base, adapter = states[version]
        return trainer_logprobs(model, base, sequences, adapter=adapter)

    with engines.make(tiny, **ADAPTERS, overlap=True, trace=tmp_path) as engine:
        engine.update_params(adapters[0], adapter="policy", version=10)
        engine.submit(STEM[:20], sampled(24), request_id="plain")
        engine.submit(STEM[:20], sampled(40, n=9), adapter="policy", request_id="group")
        updates = tokens_out(engine, 30)
        assert go_on(engine, adapters[1], adapter="policy") == 11
        updates += step_until(engine, lambda updates: ("plain", 0) in completions(updates))
        updates += step_until(engine, lambda xs: any(11 in x.weight_versions for x in xs))
        # The requests keep the adapter that they have, until the model's update takes them along.
        assert engine.update_params(adapters[2], adapter="policy") == 12
        updates += tokens_out(engine, 9)
        go_on(engine, weights[1], version=3)
        outs = completions(updates + drain(engine))
        assert engine.weight_version_for("policy") == engine.weight_version_for() == 3
        engines.assert_clean(engine)
        assert not engine.explain("plain").lost_to_updates
    assert_on_policy(list(outs.values()), states, trainer)
    assert (changes(outs["plain", 0]), changes(outs["group", 0])) == ([0], [10, 11, 3])
    assert changes(outs["group", 8]) == [3]
    traces.check(engine, tmp_path)


@pytest.mark.slow
def test_an_adapter_that_was_read_stays_and_one_that_was_named_follows(tiny, loaded):
    model, _ = loaded
    with engines.make(tiny, **ADAPTERS) as engine:
        engine.update_params(trained(model, 1), adapter="policy")
        read, render = engine.read_adapter("policy"), engine._preparer.render
        [before] = engine.generate([STEM[:20]], sampled(9), adapter="policy")
        engine.submit(STEM[:20], sampled(9), adapter=read, request_id="read")

        def update_meanwhile(*args, **keywords):  # As another thread could, during tokenising.
            go_on(engine, trained(model, 2), adapter="policy")
            return render(*args, **keywords)

        engine._preparer.render = update_meanwhile
        engine.submit(STEM[:20], sampled(9), adapter="policy", request_id="named")
        outs = completions(drain(engine))
    assert (outs["read", 0].adapter, outs["read", 0].logprobs) == ("policy@1", before.logprobs)
    assert outs["named", 0].weight_versions == [2] * 9
    assert outs["named", 0].logprobs != before.logprobs


@pytest.mark.slow
def test_a_new_adapter_shares_kv_with_its_own_requests_alone(tiny, loaded):
    """A request that has changed its adapter must publish its pages under the new one."""
    model, weights = loaded
    adapters = {1: trained(model, 1), 3: trained(model, 3)}
    with engines.make(tiny, **ADAPTERS) as engine:
        engine.update_params(adapters[1], adapter="policy")
        engine.update_params(adapters[1], adapter="old", version=1)
        engine.submit(STEM[:20], sampled(40), adapter="policy")
        updates = tokens_out(engine, 5)
        go_on(engine, adapters[3], adapter="policy", version=3)
        [out] = completions(updates + drain(engine)).values()
        whole = out.prompt_token_ids + out.token_ids
        new, old = engine.generate([whole] * 2, sampled(3), adapter=["policy", "old"])
    assert (new.cached_tokens, old.cached_tokens) == (59, 16)
    assert_on_policy(
        [out, new, old],
        adapters,
        lambda version, xs: trainer_logprobs(model, weights[0], xs, adapter=adapters[version]),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [pytest.param("qwen3_5", COMBINED, marks=pytest.mark.optimized), ("gemma", WINDOWS)],
)
def test_with_states_drafts_windows_and_a_request_in_the_host_tier(request, family, sizes):
    folder = request.getfixturevalue(family)
    _, weights = versions.load(folder, 1, 2)
    with engines.make(folder, **sizes, overlap=True) as engine:
        for i in range(3):
            engine.submit(prompt(60, i), greedy(100, **TWO_TOKENS), request_id=i)
        updates = step_until(engine, lambda _: "suspended" in engines.reasons(engine))
        go_on(engine, weights[1])
        updates += tokens_out(engine, 15)
        go_on(engine, weights[2])
        outs = completions(updates + drain(engine))
        engines.assert_clean(engine)
        assert any(x.accepted for x in engine.decisions) == (family == "qwen3_5")
        suspended = next(x.request_id for x in engine.decisions if x.reason == "suspended")
        waits = [x.reason for x in engine.explain(suspended).waits]
        assert waits[waits.index("suspended") + 1] == "outdated"
        assert_on_policy(list(outs.values()), weights, scores_by_version(engine, weights))
    assert changes(outs[0, 0]) == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "t5"])
def test_with_a_draft_model_or_an_encoder(tiny, tmp_path, family):
    folder = checkpoints.write(tmp_path, model_type=family)
    more = {"draft_model": tiny, "speculative_tokens": 3} if family == "qwen3" else {}
    _, weights = versions.load(folder, 1)
    with engines.make(folder, **SMALL | more, overlap=True) as engine:
        engine.submit(STEM, greedy(30, **TWO_TOKENS))
        updates = tokens_out(engine, 9)
        go_on(engine, weights[1])
        [out] = completions(updates + drain(engine)).values()
        assert any(x.accepted for x in engine.decisions) == bool(more)
        assert_on_policy([out], weights, scores_by_version(engine, weights))
    assert changes(out) == [0, 1]


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the devices are a CPU's")
def test_on_a_mesh(checkpoint_of):
    folder = checkpoint_of(meshes.MODEL_TYPE)
    _, weights = versions.load(folder, 1)
    with meshes.start(folder, tensor_parallel_size=2, overlap=True) as engine:
        engine.submit(STEM[:9], sampled(20))
        updates = tokens_out(engine, 3)
        go_on(engine, weights[1])
        [out] = completions(updates + drain(engine)).values()
        weights[0] = engine.read_weights(folder)
        assert_on_policy([out], weights, scores_by_version(engine, weights))
    assert changes(out) == [0, 1]
