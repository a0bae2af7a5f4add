"""Replicas on the private Ray: their bits, their calls, and what their loss does to requests."""

import asyncio
import collections
import dataclasses
import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import psutil
import pytest

ray = pytest.importorskip("ray")

import fnllm
from fnllm import SamplingParams
from fnllm.replicas import ray_cluster
from tests import adapters, checkpoints, engines
from tests.engines import HYBRID, SMALL, TWO_TOKENS, bits, completions, greedy, prompt
from tests.hooks import functions
from tests.replicas import clusters
from tests.replicas.clusters import advance, await_replicas, drain, held, kill
from tests.requests import thinking_forms

pytestmark = pytest.mark.slow

KINDS = "qwen3", "gemma3_text", "granitemoehybrid", "qwen3_moe"
# Starts are costly, so one model has windows and experts. Other tests compare the other two kinds.
CASES = [("qwen3_moe", {"use_sliding_window": True, "sliding_window": 40}, 3)]
CASES += [(x, {}, n) for x in KINDS for n in (2, 3) if clusters.FULL_SIZE]
LETTERS = checkpoints.byte_tokenizer().encode("xyz", add_special_tokens=False).ids
UNREAD = {"hook_inputs": {"probe": None}}  # A request that a hook reads reuses no prefix.
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    """One for all the Engines, which would each start their own."""
    with ray_cluster.connected(""):
        yield


@pytest.fixture(scope="module")
def thinking(tmp_path_factory):
    return thinking_forms.write(tmp_path_factory.mktemp("thinking"), "qwen")


@pytest.fixture(scope="module")
def pair(thinking):
    with engines.make(thinking, data_parallel_size=2, hooks=functions.HOOKS) as engine:
        yield engine


@pytest.fixture(scope="module")
def single(thinking):
    with engines.make(thinking, hooks=functions.HOOKS) as engine:
        yield engine


def shown(updates):
    """All that a stream has shown, by choice."""
    streams = collections.defaultdict(lambda: collections.defaultdict(list))
    for x in updates:
        for field in "token_ids", "logprobs", "top_logprobs", "text", "reasoning", "content":
            streams[x.request_id, x.index][field] += getattr(x, field)
    return streams


def results(updates):
    return {
        key: (bits(x) | {"hidden_states": 0, "hook_outputs": 0}, functions.readings(x))
        for key, x in completions(updates).items()
    }


@pytest.mark.parametrize(("kind", "config", "replicas"), CASES)
def test_replicas_give_one_devices_bits(tmp_path, kind, config, replicas):
    folder, sizes = checkpoints.write(tmp_path, config, model_type=kind), SMALL | {"states": 5}
    prompts = [prompt(60)[: 10 * i] + prompt(7 * i + 1, i) for i in range(6)]
    params = [greedy(30, temperature=i % 2, seed=None, logprobs=2) for i in range(6)]
    with engines.make(folder, **sizes, data_parallel_size=replicas) as engine:
        outs = engine.generate(prompts, params)
        used = {x.replica for x in engine.decisions if x.reason == "started"}
    assert used == set(range(replicas))
    engines.Reference(folder, **SMALL).check(*outs)


def test_ray_listens_on_loopback_and_wants_a_token(pair):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [y for x in processes if x.status() != "zombie" for y in x.net_connections()]
    addresses = {x.laddr.ip for x in sockets} | {x.raddr.ip for x in sockets if x.raddr}
    assert sum(x.status == psutil.CONN_LISTEN for x in sockets) >= 5
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any("dashboard.py" in " ".join(x.cmdline()) for x in processes[1:] if x.is_running())
    code = (
        "import ray, sys; ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info(timeout=5)"
    )
    variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64}
    variables["RAY_py_gcs_connect_timeout_s"] = "1"
    command = [sys.executable, "-c", code, ray.get_runtime_context().gcs_address]
    stranger = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert stranger.returncode
    assert "authenticat" in stranger.stderr.lower()


def test_every_call_gives_what_one_engine_gives(pair, single):
    texts = ["Once upon a time, there was", "Once upon a time, there lived", "x"]
    for call in (
        lambda x: [bits(y) for y in x.chat(HI, greedy(9, n=2, temperature=1, **UNREAD))],
        lambda x: x.score(texts, top_logprobs=2, **UNREAD),
        lambda x: x.score([" a king"], contexts=texts[0], **UNREAD),
        lambda x: x.embed(texts, pooling="mean").tolist(),
        lambda x: (x.identity(), x.kernels, x.max_model_len, x.kv_pool_ratio, x.rebalance([1])),
        lambda x: (x.tokenize(HI), x.weight_version_for(), x.is_sleeping, x.kv_cache_usage),
    ):
        assert call(pair) == call(single)
    assert pair.steps_by_kernel["separate"]
    for call, cause in (
        (lambda: pair.classify("x"), "no labels"),
        (lambda: pair.shadow_report, "no shadow option"),
        (lambda: pair.explain("unknown"), "no request 'unknown'"),
        (lambda: pair.read_weights(__file__), "test_replicas.py"),
        (lambda: pair.update_params({}), "is missing"),
        (lambda: pair.generate("x", greedy(hook_inputs={"steer": [1, 2]})), "must have shape"),
        (lambda: fnllm.Engine(pair.tokenizer.name_or_path, ray_address="127.0.0.1:1"), "another"),
    ):
        with pytest.raises(fnllm.InputError, match=cause):
            call()


def test_a_request_goes_to_its_prefix_and_that_is_explained(pair):
    stem, name = prompt(400, 7), object()  # A copy of that id would not equal it.
    [first] = pair.generate([stem], greedy(**UNREAD))
    [home] = pair.explain(first.request_id).routes
    for _ in range(2):  # Round robin would alternate.
        pair.submit(stem + prompt(5), greedy(**UNREAD), request_id=name)
        assert completions(drain(pair))[name, 0].cached_tokens >= 400
        told = pair.explain(name)
        assert [(x.decision.replica, x.decision.reason) for x in told.routes] == [
            (home.decision.replica, "prefix")
        ]
    assert "That replica held" in str(told)
    assert (told.request_id, told.outcome, told.output_tokens) == (name, "length", 4)
    own = {(x.reason, x.replica) for x in pair.decisions if x.request_id is name}
    assert own == {(x, home.decision.replica) for x in ("routed", "started", "continued")}


def test_a_cancelled_request_frees_its_replica(pair):
    with held(pair):
        pair.submit(prompt(40), greedy(900), request_id="long", deadline=5, priority=1)
        assert advance(pair, 2)
        assert pair.explain("long").outcome == "unfinished"
        clusters.until(lambda: pair.step() is None or any(pair.kv_cache_usage))
        pair.cancel("long")
        assert pair.kv_cache_usage == (0,)
    assert (pair.explain("long").outcome, pair.busy, pair.step()) == ("cancelled", False, [])
    assert [x.ask("kv_cache_usage").result() for x in pair._client.sessions] == [(0,), (0,)]


def test_an_async_engine_pauses_its_replicas(pair, single):
    async def run():
        engine = fnllm.AsyncEngine.from_engine(pair)
        stream = engine.stream(prompt(5), greedy(2000))
        tokens = (await anext(stream)).token_ids
        await engine.pause_generation()
        before = await engine.call(lambda x: x.steps_by_kernel)
        await asyncio.sleep(0.3)
        assert await engine.call(lambda x: x.steps_by_kernel) == before
        await engine.resume_generation()
        while await engine.call(lambda x: x.steps_by_kernel) == before or len(tokens) < 200:
            tokens += (await anext(stream)).token_ids
        await stream.aclose()
        await engine.close()
        return tokens

    tokens = asyncio.run(run())
    assert tokens == single.generate([prompt(5)], greedy(len(tokens)))[0].token_ids


def test_requests_of_every_kind_carry_on_when_all_replicas_are_killed(pair, single, thinking):
    closing = pair.tokenizer.encode("</think>", add_special_tokens=False)
    stops = {"stop": "xyzzy", "logit_bias": dict.fromkeys(LETTERS, 100), "top_k": 3}
    thought = {"thinking_token_budget": 15, "structured_outputs": {"regex": "[a-z]{30}"}}
    requests = {
        "unseeded": (prompt(21), SamplingParams(max_tokens=40, n=2, ignore_eos=True, logprobs=2)),
        "stop": (prompt(9), greedy(900, temperature=50, min_tokens=20, **stops)),
        "thinking": (
            HI,
            SamplingParams(max_tokens=99, seed=1, logit_bias={closing[0]: -100}, **thought),
        ),
        "processed": (prompt(5), greedy(40, temperature=0.7, logprobs_mode="processed_logprobs")),
        "penalties": (
            prompt(5),
            greedy(40, presence_penalty=2, bad_words_ids=[[5, 5]], **TWO_TOKENS),
        ),
        "states": (prompt(9), greedy(40, hidden_states=[0], hook_inputs={"steer": 2})),
    }

    def submit_all(engine):
        for name, (given, params) in requests.items():
            engine.submit(given, params, request_id=name, coalesce=name == "processed")
        engine.submit(prompt(5), greedy(40), output_token_ids=[5, 6], request_id="given")

    def submit_late(engine):
        engine.submit_scoring(prompt(600), request_id="scored", **UNREAD)
        engine.submit_pooling(prompt(600, 1), "embed", pooling="mean", request_id="pooled")

    with held(pair):
        submit_all(pair)
        updates = advance(pair, 4)
        submit_late(pair)
        updates += advance(pair, 1)
        assert not completions(updates)
        for replica in 0, 1:
            kill(pair, replica)
    updates += drain(pair)
    seed = completions(updates)["unseeded", 0].seed
    requests["unseeded"] = prompt(21), dataclasses.replace(requests["unseeded"][1], seed=seed)
    submit_all(single)
    submit_late(single)
    expected = engines.drain(single)
    assert results(updates) == results(expected)
    assert shown(updates) == shown(expected)
    done = completions(updates)
    assert (done["stop", 0].stop_reason, done["thinking", 0].finish_reason) == ("xyzzy", "stop")
    assert done["thinking", 0].reasoning
    vectors = [[x.vector for x in some if x.vector is not None] for some in (updates, expected)]
    assert np.array_equal(*vectors) and vectors[0]
    for name in *requests, "given":
        first, *_, last = pair.explain(name).routes
        assert (first.left, last.left) == ("replica_lost", None)
        assert 2 < last.output_tokens < len(done[name, 0].token_ids)
    await_replicas(pair, 2)


def test_updates_reach_every_replica_and_one_that_restarts(qwen3_5, tmp_path):
    folder, trace = shutil.copytree(qwen3_5, tmp_path / "model"), tmp_path / "trace"
    model, weights = fnllm.load(folder)
    new = jax.tree.map(lambda x: x * 1.01, weights)
    loras = [
        fnllm.load_adapter(adapters.write(tmp_path / f"{i}", folder, i), model) for i in (0, 1)
    ]

    def everywhere(engine):
        """Four requests, of which each replica gets two."""
        names = [None, None, "lora", "lora"]
        return engine.generate([prompt(9, i) for i in range(4)], greedy(6), adapter=names)

    def script(engine, step, disturb):
        engine.update_params(loras[0], adapter="lora")
        for name in "old", "other":
            engine.submit(prompt(5), greedy(60), adapter="lora", request_id=name)
        updates = step(engine)
        engine.update_params(loras[1], adapter="lora")  # Those two keep the first.
        disturb(engine)
        updates += step(engine)
        engine.update_params(new, running="continue", version=7)
        return updates

    with engines.make(folder, **HYBRID, data_parallel_size=2, trace=trace) as engine:
        with held(engine):
            updates = script(engine, lambda x: advance(x, 3), lambda x: kill(x, 0))
        done = completions(updates + drain(engine))
        await_replicas(engine, 2)
        engine.sleep()
        kill(engine, 1)
        await_replicas(engine, 2)
        assert [x.ask("is_sleeping").result() for x in engine._client.sessions] == [True, True]
        with pytest.raises(fnllm.InputError, match="asleep"):
            everywhere(engine)
        engine.wake_up()
        outs, fingerprint = everywhere(engine), engine.fingerprint("lora")
        homes = [engine.explain(x.request_id).routes[0].trace for x in outs]
        assert sorted(homes[:2]) == sorted(homes[2:]) == ["replica-0.1", "replica-1.1"]

        # A replica that comes back with another config is refused.
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
        kill(engine, 0)
        clusters.until(lambda: engine._client.step() or engine._client._why_given_up)
        assert "replica 0 was given up: it differs in" in engine._client._why_given_up
        assert list(map(bits, everywhere(engine))) == list(map(bits, outs))

    with engines.make(qwen3_5, **HYBRID) as alone:
        alone.update_params(loras[0], adapter="lora")
        [before] = alone.generate([prompt(5)], greedy(60), adapter="lora")
        alone.update_params(loras[1], adapter="lora")
        alone.update_params(new, version=7)
        assert list(map(bits, outs)) == list(map(bits, everywhere(alone)))
        assert fingerprint == alone.fingerprint("lora")
        for out in done.values():
            cut = out.weight_versions.index(7)
            assert cut > 4 and out.weight_versions == [1] * cut + [7] * (60 - cut)
            alone.submit(
                prompt(5), greedy(60), adapter="lora", output_token_ids=out.token_ids[:cut]
            )
            after = engines.drain(alone)[-1].completion
            assert out.logprobs == before.logprobs[:cut] + after.logprobs[cut:]

    assert fnllm.assert_replays(trace / "replica-1.1").closed
    lines = [json.loads(x) for x in (trace / "routing.jsonl").read_text().splitlines()]
    moved = [(x["event"], x["trace"]) for x in lines if x["request_id"] == "old"]
    assert moved[:2] == [("routed", "replica-0"), ("replica_lost", "replica-0")]
    assert [event for event, _ in moved[2:]] == ["routed", "withdrawn", "routed"]  # By the update.
    assert engine.explain("old").routes[0].left == "replica_lost"  # After `close` too.


def test_a_replica_that_cannot_start_says_why(tiny):
    with pytest.raises(
        fnllm.InputError, match=r"replica \d did not start: .*kv_cache_memory_bytes"
    ):
        engines.make(tiny, data_parallel_size=2, kv_cache_memory_bytes=1)
    with pytest.raises(fnllm.InputError, match="2 replicas need 2 GPUs, but Ray finds"):
        engines.make(tiny, data_parallel_size=2, ray_num_gpus=1)
