"""A batch and a server's streams on several nodes, which lose a replica and a node."""

import asyncio
import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

ray = pytest.importorskip("ray")

import fnllm
from fnllm import cli
from tests import engines
from tests.engines import ALONE, greedy, prompt
from tests.replicas import clusters
from tests.replicas.clusters import FULL_SIZE, NODE, until
from tests.server import servers

pytestmark = pytest.mark.slow

ROWS, STREAMS, REPLICAS = (10_000, 200, 3) if FULL_SIZE else (600, 40, 2)
STREAM_TOKENS = 150


@pytest.fixture(scope="module")
def cluster():
    with clusters.cluster(REPLICAS) as made:
        yield made


def replicas_by_node(cluster):
    found = {}
    for node in cluster.worker_nodes:
        for x in psutil.Process(node.all_processes["raylet"][0].process.pid).children():
            with contextlib.suppress(psutil.Error):
                if "ReplicaActor" in " ".join(x.cmdline()):
                    found[node] = x
    return found


def disturb(cluster, finished, total):
    """Kills a replica, and later another one's node, for which a new node joins."""
    until(lambda: finished() > total // 10)
    (_, first), (node, second), *_ = replicas_by_node(cluster).items()
    first.kill()
    until(lambda: finished() > total // 3)
    others = second.parent().children(recursive=True)
    cluster.remove_node(node, allow_graceful=False)
    for x in others:  # They would take a moment to notice that their node is gone.
        with contextlib.suppress(psutil.NoSuchProcess):
            x.kill()
    cluster.add_node(num_cpus=1, **NODE)


def rows_of(path):
    rows = map(json.loads, path.read_text().splitlines())
    return sorted(((x["id"], x["index"]), x | {"cached_tokens": 0}) for x in rows)


def test_a_batch_survives_a_replica_and_a_node(cluster, tiny, tmp_path):
    source, output, expected = (tmp_path / f"{x}.jsonl" for x in ("in", "out", "expected"))
    rows = (
        {"prompt_token_ids": prompt(32, i % 7) + prompt(1 + i % 20, i), "seed": i}
        | {"max_tokens": 4 + i % 13, "n": 1 + (i % 10 == 0), "logprobs": i % 2}
        for i in range(ROWS)
    )
    source.write_text("\n".join(map(json.dumps, rows)))

    def arguments(path, **changes):
        flags = {"model": tiny, "input": source, "output": path} | engines.options(tiny, **changes)
        return ["generate", "--json", *(f"--{name}={x}" for name, x in flags.items())]

    def finished():
        assert child.poll() is None
        return output.read_bytes().count(b"\n") if output.exists() else 0

    spread = {"data_parallel_size": REPLICAS, "ray_address": cluster.address}
    command = [
        sys.executable,
        "-m",
        "fnllm",
        *arguments(output, **spread, trace=tmp_path / "trace"),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            disturb(cluster, finished, ROWS)
            printed, _ = child.communicate(timeout=clusters.PATIENCE)
        finally:
            child.kill()
    assert (child.returncode, json.loads(printed)["completed"]) == (0, ROWS)
    events = list(map(json.loads, (tmp_path / "trace/routing.jsonl").read_text().splitlines()))
    assert len({x["replica"] for x in events if x["event"] == "replica_lost"}) == 2
    assert cli.main(arguments(expected, **ALONE)) == 0
    assert len(rows_of(output)) == ROWS + ROWS // 10
    assert rows_of(output) == rows_of(expected)


def test_streams_survive_a_replica_and_a_node(cluster, tiny):
    prompts = [prompt(5 + i % 30, i) for i in range(STREAMS)]
    fields = {"max_tokens": STREAM_TOKENS, "temperature": 1, "ignore_eos": True}

    async def read_all(url):
        async def read(given):
            body = {"prompt": given, "stream": True, "logprobs": 0} | fields | servers.IDS
            reply = await http.post("/v1/completions", json=body)
            return [x["choices"][0] | {"id": x["id"]} for x in servers.events(reply.text)]

        patient = {"timeout": clusters.PATIENCE, "limits": httpx.Limits()}
        async with httpx.AsyncClient(base_url=url, trust_env=False, **patient) as http:
            return await asyncio.gather(*map(read, prompts))

    with (
        engines.make(tiny, data_parallel_size=REPLICAS, ray_address=cluster.address) as engine,
        servers.threaded(engine) as (client, _),
        ThreadPoolExecutor() as threads,
    ):
        reading = threads.submit(asyncio.run, read_all(client.url))
        disturb(cluster, lambda: len(engine._client._log._ended), STREAMS)
        streams = reading.result()
        routes = [y for x in streams for y in engine.explain(x[0]["id"]).routes]
    assert len({x.decision.replica for x in routes if x.left == "replica_lost"}) == 2
    assert any(x.output_tokens for x in routes)
    params = [greedy(**fields, seed=x[-1]["seed"]) for x in streams]
    with engines.make(tiny, **ALONE) as alone:
        references = alone.generate(prompts, params)
    for chunks, x in zip(streams, references, strict=True):
        assert [y for chunk in chunks for y in chunk["token_ids"]] == x.token_ids
        assert [y for chunk in chunks for y in chunk["logprobs"]["token_logprobs"]] == x.logprobs
        assert "".join(chunk["text"] for chunk in chunks) == x.text
        assert chunks[-1]["finish_reason"] == x.finish_reason


def test_the_users_own_ray_is_used_and_replicas_with_no_room_are_refused(cluster, tiny):
    ray.init(cluster.address)
    spread = {"data_parallel_size": 2}
    with pytest.raises(fnllm.InputError, match=r"placed 0 of 2 replicas.* each needs 4 CPUs"):
        engines.make(tiny, **spread, ray_num_cpus=2, tensor_parallel_size=2, ray_timeout=0.5)
    assert ray.is_initialized()
    ray.shutdown()
