"""The routes by which a trainer pauses a server and gives it new weights."""

import asyncio
import concurrent.futures
import contextlib
import json
import os
import shutil
import types

import numpy as np
import pytest

import fnllm
from fnllm import cli
from fnllm.server.protocol import SHUTTING_DOWN
from tests import engines
from tests.engine import versions
from tests.engine.versions import assert_on_policy, changes, trainer_logprobs
from tests.engines import SMALL, prompt
from tests.server import servers
from tests.server.servers import HI, KEY, NAME, events, until
from tests.training.batches import trained

ROLLOUT = {"prompt": prompt(20), "max_tokens": 30, "ignore_eos": True, "seed": 1, "logprobs": 0}
ROLLOUT |= {"return_token_ids": True, "return_weight_versions": True}
ROUTES = [
    *(("POST", x) for x in ("/pause", "/resume", "/update_weights", "/load_lora_adapter")),
    *(("POST", "/v1/load_lora_adapter"), ("GET", "/is_paused"), ("GET", "/weight_info")),
]


@pytest.fixture(scope="module")
def loaded(tiny):
    return versions.load(tiny, 7)


@pytest.fixture
def allowed(loaded, tmp_path):
    """Version 7 is in `step-7`, and also beside the allowed folder."""
    model, weights = loaded
    fnllm.save(tmp_path / "allowed-not", model, weights[7])
    return shutil.copytree(tmp_path / "allowed-not", tmp_path / "allowed" / "step-7").parent


@pytest.fixture
def serving(engine, allowed):
    with servers.threaded(engine, allowed_weights_dir=allowed, api_key=KEY) as (client, server):
        yield types.SimpleNamespace(engine=engine, client=client, server=server)


def post(client, path, status=200, **fields):
    response = client.http.post(path, json=fields) if fields else client.http.post(path)
    assert response.status_code == status, response.text
    return response.json()


@contextlib.contextmanager
def paused_in_mid_request(engine, client, server, body, query=""):
    """Yields the response to come. The request's third step lasts until the pause has begun."""
    step, steps = engine.step, []

    def step_and_await_the_pause(timeout):
        steps.append(engine.busy)
        if sum(steps) == 3 and steps[-1]:
            until(lambda: not server.engine._thread._accepting.is_set())
        return step(timeout)

    engine.step = step_and_await_the_pause
    with concurrent.futures.ThreadPoolExecutor() as threads:
        response = threads.submit(client.http.post, "/v1/completions", json=body)
        until(lambda: sum(steps) == 3)
        assert post(client, f"/pause{query}") == {"status": "paused"}
        try:
            yield response
        except BaseException:
            post(client, "/resume")
            raise


def as_output(chunks):
    """A choice, whole or in chunks, with what `assert_on_policy` reads of a `Completion`."""
    spans = chunks[-1]["weight_versions"]
    assert [x["start"] for x in spans] == [0, *(x["end"] for x in spans[:-1])]
    return types.SimpleNamespace(
        prompt_token_ids=chunks[0]["prompt_token_ids"],
        token_ids=[x for chunk in chunks for x in chunk["token_ids"]],
        logprobs=[x for chunk in chunks for x in chunk["logprobs"]["token_logprobs"]],
        weight_versions=[x["version"] for x in spans for _ in range(x["start"], x["end"])],
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_goes_on_through_an_update_with_a_ratio_of_1(serving, loaded, allowed, stream):
    client, (model, weights) = serving.client, loaded
    before = post(client, "/v1/completions", **ROLLOUT)
    body, query = ROLLOUT | {"stream": stream}, "?mode=keep&clear_cache=false"  # As prime-rl asks.
    with paused_in_mid_request(**vars(serving), body=body, query=query) as response:
        assert client.http.get("/is_paused").json() == {"is_paused": True}
        folder = str(allowed / "step-7") if stream else "step-7"
        reply = post(client, "/update_weights", weight_dir=folder, weight_version=7)
        assert reply == {"status": "ok", "weight_version": 7}
        assert client.http.get("/health").is_success and not response.done()
        assert post(client, "/resume") == {"status": "resumed"}
    replies = events(response.result().text) if stream else [response.result().json()]
    after = post(client, "/v1/completions", **ROLLOUT)
    outs = [as_output([x["choices"][0] for x in y]) for y in ([before], replies, [after])]
    assert list(map(changes, outs)) == [[0], [0, 7], [7]]
    assert_on_policy(outs, weights, lambda i, xs: trainer_logprobs(model, weights[i], xs))
    assert replies[-1]["system_fingerprint"] is None
    assert None is not before["system_fingerprint"] != after["system_fingerprint"] is not None
    assert client.http.get("/weight_info").json() == {"weight_version": 7, "models": {NAME: 7}}
    assert client.http.get("/is_paused").json() == {"is_paused": False}


def test_an_update_that_reuses_the_version_voids_the_fingerprint(serving):
    with paused_in_mid_request(**vars(serving), body=ROLLOUT | {"stream": True}) as response:
        post(serving.client, "/update_weights", weight_dir="step-7", weight_version=0)
        post(serving.client, "/resume")
    first, *_, last = events(response.result().text)
    assert last["choices"][0]["weight_versions"] == [{"version": 0, "start": 0, "end": 30}]
    assert first["system_fingerprint"] and last["system_fingerprint"] is None


def test_a_pause_can_wait_for_requests_and_holds_new_ones(serving):
    client = serving.client
    with (
        paused_in_mid_request(**vars(serving), body=ROLLOUT, query="?mode=wait") as running,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        assert changes(as_output(running.result().json()["choices"])) == [0]
        held = threads.submit(post, client, "/v1/completions", **ROLLOUT, echo=True)
        until(lambda: client.metric("pending_choices") == 1)
        assert post(client, "/update_weights", weight_dir="step-7")["weight_version"] == 1
        assert not (held.done() or serving.engine.busy)
        post(client, "/resume")
    [choice] = held.result()["choices"]
    assert choice["weight_versions"] == [{"version": 1, "start": 0, "end": 30}]
    assert choice["prompt_weight_version"] == 1 and held.result()["system_fingerprint"]


def test_a_chat_has_its_versions_only_if_it_asks(serving):
    asked, plain = (
        post(serving.client, "/v1/chat/completions", messages=HI, max_tokens=1, **x)["choices"][0]
        for x in ({"return_weight_versions": True}, {})
    )
    assert asked["weight_versions"] == [{"version": 0, "start": 0, "end": 1}]
    assert "weight_versions" not in plain


def test_a_paused_server_finishes_its_requests_when_it_is_shut_down(serving):
    with paused_in_mid_request(**vars(serving), body=ROLLOUT) as response:
        serving.server.should_exit = True
    assert response.result().json()["usage"]["completion_tokens"] == 30


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_pause_holds_nothing_back_once_no_resume_could_follow(serving, has_failed):
    engine, updates = serving.server.engine, serving.server.updates

    async def shut_down():
        engine.fail(SHUTTING_DOWN) if has_failed else await updates.end_pauses()

    asyncio.run_coroutine_threadsafe(shut_down(), engine._thread._loop).result()
    post(serving.client, "/pause", 503)
    post(serving.client, "/v1/completions", 503 if has_failed else 200, **ROLLOUT)


def test_a_full_queue_does_not_keep_a_server_paused(engine, allowed):
    with servers.threaded(engine, allowed_weights_dir=allowed, max_pending_choices=1) as both:
        with paused_in_mid_request(engine, *both, ROLLOUT) as response:
            post(both[0], "/v1/completions", 429, **ROLLOUT)
            post(both[0], "/resume")
        assert response.result().is_success


def test_the_routes_need_the_flag_and_the_key(serving, library):
    with servers.threaded(library) as (plain, _):
        for method, path in ROUTES:
            assert plain.http.request(method, path).status_code == 404
            wrong = {"Authorization": "Bearer another"}
            assert serving.client.http.request(method, path, headers=wrong).status_code == 401
    assert not serving.server.engine.is_paused


def test_nothing_outside_the_folder_is_read(serving, allowed, monkeypatch):
    outside = allowed.with_name("allowed-not")
    (allowed / "link").symlink_to(outside)
    (allowed / "loop").symlink_to("loop")
    (allowed / "latest").symlink_to("step-7")
    monkeypatch.chdir(outside.parent)
    names = "../allowed-not", "step-7/../../allowed-not", str(outside), "link", "link/.", "loop"
    names += "allowed-not", "some/hub-model", "../absent", "step-7/config.json", "\0", "x" * 5000

    def copy(name):
        return shutil.copytree(allowed / "step-7", allowed / name)

    for file in "model.safetensors", "config.json", "tokenizer.json", "adapter_config.json":
        (path := copy(f"linked-{file}") / file).unlink(missing_ok=True)
        path.symlink_to(outside / file)
    for i, shard in enumerate(["../../allowed-not/model.safetensors", str(outside / "absent")]):
        (copy(f"index-{i}") / "model.safetensors").unlink()
        index = json.dumps({"weight_map": {"lm_head.weight": shard}})
        (allowed / f"index-{i}" / "model.safetensors.index.json").write_text(index)
    (copy("interrupted") / ".fnllm-save").mkdir()
    (allowed / "interrupted" / ".fnllm-save" / "moved").symlink_to(outside)
    (moved := copy("moving-out") / ".fnllm-save" / "moved" / "sub").mkdir(parents=True)
    (moved / "new.txt").touch()
    (allowed / "moving-out" / "sub").symlink_to(outside)
    os.mkfifo(copy("pipe") / "vocab.json")
    leading_out = [x.name for x in allowed.iterdir() if not x.is_symlink() and x.name != "step-7"]
    assert len(leading_out) == 9

    for group, cause in (names, "is not a folder inside"), (leading_out, "has a file that is"):
        for name in group:
            for path, fields in [
                ("/update_weights", {"weight_dir": name}),
                ("/load_lora_adapter", {"lora_name": "a", "lora_path": name}),
            ]:
                assert cause in post(serving.client, path, 400, **fields)["error"]["message"]
    assert serving.engine.weight_version == 0
    assert not (outside / "new.txt").exists()
    post(serving.client, "/update_weights", weight_dir="latest")
    (allowed / "100").symlink_to("step-7")
    assert (
        post(serving.client, "/update_weights?weight_dir=100&weight_version=9")["weight_version"]
        == 9
    )


def test_a_bad_checkpoint_leaves_the_old_weights_serving(serving, loaded, allowed):
    client, (model, weights) = serving.client, loaded
    before = post(client, "/v1/completions", **ROLLOUT)
    (allowed / "empty").mkdir()
    fnllm.save(
        allowed / "nan", model, weights[7] | {"final_norm": weights[7]["final_norm"] * np.nan}
    )
    fnllm.save_adapter(allowed / "adapter", model, trained(model))
    os.truncate(shutil.copytree(allowed / "step-7", allowed / "cut") / "model.safetensors", 9999)
    config = shutil.copytree(allowed / "step-7", allowed / "rotated") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 500.0}))
    causes = {
        "empty": "config.json",
        "nan": "weights['final_norm'] is not finite",
        "adapter": "holds an adapter",
        "cut": "cannot read",
        "rotated": "is not the engine's model: they differ in layers",
    }
    with paused_in_mid_request(**vars(serving), body=ROLLOUT) as response:
        for name, cause in causes.items():
            assert (
                cause in post(client, "/update_weights", 400, weight_dir=name)["error"]["message"]
            )
        post(client, "/resume")
    after = response.result().json()
    assert after["choices"] == before["choices"]
    assert after["system_fingerprint"] == before["system_fingerprint"]


def test_bad_fields(serving):
    for path, fields, cause in [
        ("/pause?mode=abort", {}, "mode must be one of"),
        ("/pause?clear_cache=true", {}, "clear_cache can only be false"),
        ("/resume", {"force": True}, "force"),
        ("/update_weights", {}, "weight_dir"),
        ("/update_weights", {"weight_dir": "step-7", "weight_version": "v7"}, "must be an integer"),
        ("/load_lora_adapter", {"lora_name": NAME, "lora_path": "step-7"}, "names the model"),
        ("/load_lora_adapter", {"lora_name": "a\nb", "lora_path": "step-7"}, "lora_name must be"),
        ("/load_lora_adapter", {"lora_name": "a", "lora_path": "step-7"}, "set max_loras"),
    ]:
        assert cause in post(serving.client, path, 400, **fields)["error"]["message"]
    assert not (serving.server.engine.is_paused or serving.engine.weight_version)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--allowed_weights_dir=absent"], "must be a folder that exists"),
        (["--allowed_weights_dir=.", "--prefill_workers=1"], "take no updates"),
        (["--weight_version=-1"], "weight_version must be"),
    ],
)
def test_bad_flags(tiny, capsys, flags, cause):
    assert cli.main(["serve", f"--model={tiny}", "--port=0", *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_request_goes_on_under_an_adapter_that_is_loaded_again(tiny, loaded, allowed):
    model, weights = loaded
    adapters = {1: trained(model, 1), 2: trained(model, 2)}
    for version, adapter in adapters.items():
        fnllm.save_adapter(allowed / f"lora-{version}", model, adapter)
    sizes = SMALL | {"max_loras": 2, "max_lora_rank": 8, "host_cache_bytes": "4MiB"}
    options = {"allowed_weights_dir": allowed, "lora_modules": [f"fixed={allowed / 'lora-1'}"]}
    with engines.make(tiny, **sizes) as engine, servers.threaded(engine, **options) as both:
        client, body = both[0], ROLLOUT | {"model": "policy"}
        post(client, "/v1/completions", 404, **body)
        post(client, "/v1/load_lora_adapter", lora_name="policy", lora_path="lora-1")
        with paused_in_mid_request(engine, *both, body) as response:
            for name, path in ("policy", "step-7"), ("other", "step-7"), ("fixed", "lora-2"):
                post(client, "/load_lora_adapter", 400, lora_name=name, lora_path=path)
            post(client, "/load_lora_adapter", lora_name="policy", lora_path="lora-2")
            shutil.rmtree(allowed / "lora-2")  # Trainers clear their old steps away.
            post(client, "/resume")
        replies = response.result().json(), post(client, "/v1/completions", **body)
        assert client.http.get("/weight_info").json()["models"] == {
            NAME: 0,
            "fixed": 0,
            "policy": 2,
        }
        assert [x.id for x in client.openai.models.list()] == [NAME, "fixed", "policy"]
    outs = [as_output(x["choices"]) for x in replies]
    assert list(map(changes, outs)) == [[1, 2], [2]]
    assert_on_policy(
        outs, adapters, lambda i, xs: trainer_logprobs(model, weights[0], xs, adapter=adapters[i])
    )
