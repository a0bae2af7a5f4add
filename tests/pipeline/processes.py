"""Pipeline stages in processes of their own, joined by `jax.distributed`. They may share a GPU."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax

import fnllm
from fnllm.tools.verify import local
from tests import engines

ROOT = Path(__file__).parents[2]
SWITCHES = {"tier": True, "overlap": True, "speculation": True}


def check_against_one_device(folder, processes=2, **options):
    """Two stages, under all of `SWITCHES`. `options` are those of `fnllm verify`."""
    setup = local.set_up(folder, options)
    with fnllm.Engine(folder, **setup.alone) as engine:
        expected = results(engine, setup)
    reports = run(folder, processes, options)
    for report in reports:
        assert report["results"] == expected
        assert report["most in flight"] == 3
        assert report["drafts accepted"] > 0 < report["pages restored"]
    held = [x["layers"] for x in reports[:: processes // 2]]
    assert [x for [own] in held for x in own] == list(range(held[1][0][-1] + 1))
    return reports


def results(engine, setup):
    """Of each kind of request, as JSON has them. The second `generate` reads from the host tier."""
    prompts, params = setup.prompts, setup.params
    outs = engine.generate(prompts, params)
    evicting = [[i] * (engine.max_model_len - 1) for i in range(2)]
    engine.generate(evicting, engines.greedy(1))
    outs += engine.generate(prompts, params)
    outs += engine.generate(prompts[-2:], engines.greedy(6, allowed_token_ids=[7, 8, 9]))
    [read] = engine.generate(prompts[-2:-1], engines.greedy(2, hidden_states=[0, -1]))
    found = {
        "generated": [(x.token_ids, x.logprobs) for x in outs],
        "hidden states": [x.tolist() for x in read.hidden_states.values()],
        "scores": engine.score(prompts[:2]),
        "embeddings": engine.embed(prompts[1:], pooling="mean").tolist(),
        "fingerprint": engine.fingerprint(),
    }
    return json.loads(json.dumps(found))


def run(folder, processes, options):
    """Each process's report."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with contextlib.ExitStack() as stack:
        children = []
        for rank in range(processes):
            arguments = json.dumps([port, processes, rank, str(folder), options])
            command = [sys.executable, "-m", "tests.pipeline.processes", arguments]
            child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env, cwd=ROOT)
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        lines = [next((x for x in y.stdout if x.startswith("said ")), "") for y in children]
        assert [x.wait() for x in children] == [0] * processes
        return [json.loads(x.removeprefix("said ")) for x in lines]


def main(port, processes, rank, folder, options):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, processes, rank, local_device_ids=[0], coordinator_bind_address=address
    )
    setup = local.set_up(folder, options)
    with fnllm.Engine(folder, **setup.disturbed(**SWITCHES, stages=2)) as engine:
        found = results(engine, setup)
        models = [x.config.device.model for x in engines.runner(engine).runners.values()]
        report = {
            "results": found,
            "layers": [[x.first_layer + i for i in range(len(x.layers))] for x in models],
            "most in flight": 1 + max(engine._core.batches_by_lead),
            "drafts accepted": sum(x.accepted for x in engine.decisions),
            "pages restored": sum(x.restored for x in engine.decisions),
        }
    print("said", json.dumps(report), flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
