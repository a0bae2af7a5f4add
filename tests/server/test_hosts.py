"""`fnllm serve` and `fnllm generate` in two real processes, with a CPU device each."""

import concurrent.futures
import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import types

import jax
import numpy as np
import psutil
import pytest

import fnllm
from fnllm import cli
from fnllm.engine import call_format
from fnllm.requests.core_request import EngineCoreRequest
from fnllm.runtime import broadcast, multihost
from tests import adapters, engines
from tests.engine import versions
from tests.engines import prompt
from tests.server import servers
from tests.server.servers import ENDLESS, HI, NAME, PATIENCE, events, until

SIZES = {"tensor_parallel_size": 2, "max_num_batched_tokens": 8, "num_scheduler_steps": 1}
SIZES |= {"max_loras": 1, "max_lora_rank": 8}
SAMPLED = {"max_tokens": 12, "seed": 3, "logprobs": 2, "return_token_ids": True}
SCHEMA = {"type": "object", "properties": {"é": {"type": "boolean"}}, "required": ["é"]}
REQUESTS = [
    ("/v1/completions", SAMPLED | {"prompt": [prompt(40), prompt(9, 1)], "n": 2}),
    ("/v1/completions", SAMPLED | {"prompt": prompt(20), "echo": True, "logit_bias": {"7": 2}}),
    ("/v1/completions", SAMPLED | {"prompt": "Hi", "structured_outputs": {"json": SCHEMA}}),
    ("/v1/completions", SAMPLED | {"prompt": "Hi", "structured_outputs": {"regex": "a+b"}}),
    ("/v1/completions", SAMPLED | {"prompt": "Hi", "allowed_token_ids": [67, 68], "stop": "ab"}),
    ("/v1/completions", SAMPLED | {"prompt": prompt(20), "model": "a"}),
    ("/v1/completions", SAMPLED | {"prompt": prompt(20), "model": "loaded"}),
    ("/v1/chat/completions", {"messages": HI, "max_tokens": 5, "seed": 1, "logprobs": True}),
    ("/v1/embeddings", {"input": ["Hi", "there"]}),
]
REFUSED = [
    {"prompt": [-1]},
    {"prompt": prompt(engines.LONGEST)},
    {"prompt": "Hi", "structured_outputs": {"regex": "("}},
]

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the devices are a CPU's")


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("allowed")
    model, weights = versions.load(tiny, 7)
    fnllm.save(folder / "step-7", model, weights[7])
    for seed, name in enumerate("ab"):
        adapters.write(folder / name, tiny, seed=seed)
    return {"allowed_weights_dir": folder, "lora_modules": [f"a={folder / 'a'}"]}


@contextlib.contextmanager
def two_processes(name, folder, of_each, peer_timeout=60):
    """Of the command of that name. `of_each` has the flags in which they differ."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = engines.options(folder, **SIZES, peer_timeout=peer_timeout)
    del options["skip_tokenizer_init"]
    options |= {"model": folder, "coordinator_address": address, "num_processes": 2}
    env, children = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        for i, own in enumerate(of_each):
            flags = [f"--{k}={x}" for k, x in (options | own | {"process_id": i}).items()]
            command = [sys.executable, "-m", "fnllm", name, *flags]
            children.append(stack.enter_context(subprocess.Popen(command, env=env, **pipes)))
            stack.callback(children[-1].kill)
        yield children


@contextlib.contextmanager
def two_hosts(folder, files, peer_timeout):
    """Only the first is told of the adapters and the new weights."""
    serving = files | {"lora_modules": files["lora_modules"][0], "served_model_name": NAME}
    of_each = serving | {"port": 0}, {}
    with two_processes("serve", folder, of_each, peer_timeout) as (first, second):
        url = first.stdout.readline().strip()
        assert url, first.stderr.read()
        assert url.startswith("http://127.0.0.1:")
        with contextlib.closing(servers.Client(url)) as client:
            yield types.SimpleNamespace(client=client, first=first, second=second)


def log_of(process):
    return [x for x in process.stderr.read().splitlines() if not x.startswith("[Gloo]")]


def post(client, path, fields):
    response = client.http.post(path, json=fields)
    assert response.is_success, response.text
    return response.json()


def answers(client):
    """To all the requests at once, beside one that is cancelled and some that are refused."""

    def answer(request):
        reply = post(client, *request)
        return reply.get("choices") or reply["data"], reply["system_fingerprint"]

    post(client, "/load_lora_adapter", {"lora_name": "loaded", "lora_path": "b"})
    with (
        client.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as endless,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        next(lines := endless.iter_lines())
        replies = threads.map(answer, REQUESTS)
        for body in REFUSED:
            assert client.http.post("/v1/completions", json=body).status_code == 400
        body = SAMPLED | {"prompt": prompt(30, 2), "stream": True}
        chunks = [
            x["choices"][0] for x in events(client.http.post("/v1/completions", json=body).text)
        ]
        found = [*replies, [x for chunk in chunks for x in chunk["logprobs"]["token_logprobs"]]]
        lines.close()
    client.wait_until_idle()
    assert client.metric("choices_total", outcome="cancelled") == 1
    return found


def through_an_update(client):
    """The tokens of a stream before an update, and some tokens and logprobs after it."""
    before, after = [], []
    body = ENDLESS | {"stream": True, "seed": 1, "logprobs": 0, "return_token_ids": True}
    with client.http.stream("POST", "/v1/completions", json=body) as response:
        for line in filter(None, response.iter_lines()):
            if not before:
                post(client, "/pause", {})
                post(client, "/update_weights", {"weight_dir": "step-7"})
                post(client, "/resume", {})
            chunk = json.loads(line.removeprefix("data: "))
            [choice] = chunk["choices"]
            if chunk["system_fingerprint"]:
                before += choice["token_ids"]
                continue
            after += zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
            if len(after) >= 8:
                return before, after[:8]
    raise AssertionError("it ended before the update")


@on_cpu
@pytest.mark.slow
def test_two_processes_have_the_bits_of_the_same_mesh_in_one(tiny, files):
    with two_hosts(tiny, files, peer_timeout=60) as hosts:
        found = answers(hosts.client)
        before, after = through_an_update(hosts.client)
        hosts.client.wait_until_idle()

        follower = psutil.Process(hosts.second.pid)
        assert follower.cpu_percent(interval=1) < 20

        # Whichever process is told to stop, the requests that are running finish.
        body = ENDLESS | {"max_tokens": 300, "stream": True}
        with hosts.client.http.stream("POST", "/v1/completions", json=body) as response:
            hosts.second.terminate()
            assert events(response.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
        assert [x.wait(PATIENCE) for x in (hosts.first, hosts.second)] == [0, 0]
        assert log_of(hosts.first) == []
    with engines.make(tiny, **SIZES) as engine:
        with servers.threaded(engine, **files) as (client, _):
            assert found == answers(client)
        engine.update_params(engine.read_weights(files["allowed_weights_dir"] / "step-7"))
        params = fnllm.SamplingParams(max_tokens=len(before) + 8, seed=1, ignore_eos=True)
        engine.submit(ENDLESS["prompt"], params, output_token_ids=before)
        out = engines.drain(engine)[-1].completion
    assert after == list(zip(out.token_ids, out.logprobs, strict=True))[-8:]


@on_cpu
@pytest.mark.slow
def test_a_process_that_is_lost_while_all_are_idle_ends_the_server(tiny, files):
    with two_hosts(tiny, files, peer_timeout=4) as hosts:
        assert hosts.client.http.get("/health").is_success
        hosts.second.send_signal(signal.SIGKILL)
        until(lambda: hosts.client.http.get("/health").status_code == 503)
        assert hosts.first.wait(PATIENCE) == 1
        lost = "fnllm: process 1 is lost: it has been silent for 4 s (peer_timeout)"
        assert log_of(hosts.first) == [lost]


@on_cpu
@pytest.mark.slow
def test_only_the_first_process_of_generate_reads_and_writes(tiny, files, tmp_path):
    adapter, params = str(files["allowed_weights_dir"] / "a"), {"max_tokens": 4, "seed": 1}
    (tmp_path / "0.jsonl").write_text(json.dumps({"prompt": "Hi", "adapter": adapter} | params))
    of_each = [{"input": tmp_path / f"{i}.jsonl", "output": tmp_path / f"{i}.out"} for i in (0, 1)]
    with two_processes("generate", tiny, of_each) as both:
        assert [x.wait(PATIENCE) for x in both] == [0, 0]
    assert not (tmp_path / "1.out").exists()
    row = json.loads((tmp_path / "0.out").read_text())
    with engines.make(tiny, **SIZES) as engine:
        [out] = engine.generate("Hi", fnllm.SamplingParams(**params), adapter=adapter)
    assert (row["token_ids"], row["logprobs"]) == (out.token_ids, out.logprobs)


def test_a_follower_notes_the_same_call_though_its_strings_have_another_type():
    params = fnllm.SamplingParams(stop=np.array(["a"]), logit_bias={7: 1})
    request = EngineCoreRequest(request_id=0, prompt=[5], params=params, cache_salt=np.str_("s"))
    sent = call_format.decode_request(json.loads(json.dumps(call_format.encode_request(request))))
    assert multihost.as_noted(sent) == multihost.as_noted(request)
    assert multihost.as_noted(params) != multihost.as_noted(dataclasses.replace(params, stop="b"))


def test_weights_that_cannot_be_sent_name_the_address():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        host, port = not_listening.getsockname()
        gathered = [None, (host, port, "00")]
        hosts = types.SimpleNamespace(gather=lambda _: gathered, watched=lambda f: f(), timeout=5)
        with pytest.raises(ConnectionError, match=f"cannot send weights to {host}:{port}: "):
            broadcast.send(hosts, [np.zeros(1)])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--num_processes=2", "needs --coordinator_address and --process_id"),
        ("--coordinator_address=127.0.0.1", "must be HOST:PORT"),
        ("--coordinator_address=127.0.0.1:0", "the port of coordinator_address"),
        ("{} --num_processes=1 --process_id=0", "single process"),
        ("{} --num_processes=2 --process_id=2", "must be below"),
        ("{} --num_processes=2 --process_id=0", "the coordinator cannot listen on 127.0.0.1:"),
        (
            "{} --num_processes=2 --process_id=1 --prefill_workers=1",
            "cannot go with",
        ),
        ("{} --num_processes=2 --process_id=1 --data_parallel_size=2", "cannot go with"),
    ],
)
def test_bad_flags_are_refused_before_any_process_is_waited_for(tiny, capsys, flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as own:
        flags = flags.format(f"--coordinator_address=127.0.0.1:{own.getsockname()[1]}").split()
        assert cli.main(["serve", f"--model={tiny}", "--port=0", *flags]) == 2
    assert cause in capsys.readouterr().err
