"""One of two processes that share a mesh. It prints a line of JSON for each of its acts."""

import asyncio
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import pytest

import fnllm
from fnllm.config import options
from fnllm.core import startup
from fnllm.engine import followers
from fnllm.memory import probe
from fnllm.runtime import multihost
from tests import engines, meshes

TIMEOUT = 4
ONE_SIZE = {"max_num_batched_tokens": 8}  # Each process compiles for itself.
AVAILABLE = 8 * 2**30, 2 * 2**30  # What each finds of its host's memory.


def life(folder):
    with start(folder) as engine:
        outs = engine.generate(meshes.PROMPTS, meshes.PARAMS)
        unseeded = engine.generate([[5, 6]] * 2, fnllm.SamplingParams(max_tokens=4))
        engine.update_params(fnllm.load(folder)[1])
        engine.submit([7], engines.greedy(9), deadline=1)
        engine.step()
        engine.update_params(engine.read_weights(folder), running="continue")
        continued = engines.drain(engine)[-1].completion
        weights = jax.tree.leaves(engines.runner(engine).weights)
        return {
            "outs": [(x.token_ids, x.logprobs) for x in outs],
            "unseeded": [(x.seed, x.token_ids) for x in unseeded],
            "versions": continued.weight_versions,
            "held": sum(y.data.nbytes for x in weights for y in x.addressable_shards),
            "all": sum(x.nbytes for x in weights),
            "fingerprint": engine.fingerprint(),
        }


def led(folder):
    """Only the first process makes calls, and from several tasks."""
    whole = jax.device_get(fnllm.load(folder)[1])
    _, sharded = fnllm.load(folder, mesh=jax.make_mesh((2,), ("model",)))
    engine = start(folder)
    if jax.process_index():
        followers.follow(engine)
        return {"explained": str(engine.explain("(1, None)"))}

    async def calls():
        async with fnllm.AsyncEngine.from_engine(engine) as shared:
            pairs = zip(meshes.PROMPTS, meshes.PARAMS, strict=True)
            outs = await asyncio.gather(*(shared.generate([x], params) for x, params in pairs))
            await shared.sleep()
            await shared.wake_up()
            with pytest.raises(fnllm.InputError, match="must hold the whole weights"):
                await shared.update_params(sharded)
            await shared.update_params(whole)
            own = {"deadline": 1, "request_id": (1, None), "cache_salt": "\ud83d\ude00"}
            updates = [x async for x in shared.stream(meshes.PROMPTS[0], meshes.PARAMS[0], **own)]
            return [*(x for [x] in outs), updates[-1].completion]

    with engine:
        followers.lead(engine)
        outs = asyncio.run(calls())
    return {"outs": [(x.token_ids, x.logprobs) for x in outs], "version": outs[-1].weight_version}


def quotas(folder):
    """What this process would take alone, and what it takes with the other."""
    model, weights = fnllm.load(folder, mesh=jax.make_mesh((2,), ("model",)))
    given = options.parse({"max_num_seqs": 1024, "tensor_parallel_size": 2})
    with (
        mock.patch.object(probe, "cgroup_available", lambda: AVAILABLE[jax.process_index()]),
        multihost.joined(model.mesh, given.replace(peer_timeout=TIMEOUT)) as both,
    ):
        plans = (startup.size(model, weights, given, x) for x in (multihost.SingleHost(), both))
        return [json.loads(x.to_json()) for x in plans]


def other_options(folder):
    start(folder, max_num_seqs=2 + jax.process_index())


def other_calls(folder):
    with start(folder) as engine:
        engine.generate([[5 + jax.process_index()]], engines.greedy(2))


def other_weights(folder):
    weights = fnllm.load(folder)[1]
    weights["final_norm"] += jax.process_index()
    with start(folder) as engine:
        engine.update_params(weights)


def leaving(folder, how):
    """The second process goes, where the first expects it to take part."""
    with start(folder) as engine:
        if jax.process_index() == 0:
            engine.fingerprint()
        elif how == "raising":
            engine.generate([[-1]])


def loss(folder, victim, how):
    """The victim stops between agreeing on a step and computing it."""
    engine = start(folder)
    engine.submit([5], engines.greedy(100))
    engine.step(), engine.step()
    if jax.process_index() == int(victim):
        engines.runner(engine).execute = lambda *_: (
            os.kill(os.getpid(), signal.Signals[how]) or time.sleep(600)
        )
    began = time.monotonic()
    try:
        engines.drain(engine)
    except ConnectionError as error:
        return {"lost": str(error), "seconds": time.monotonic() - began, "busy": engine.busy}
    return {}


def start(folder, **changes):
    return meshes.start(folder, tensor_parallel_size=2, peer_timeout=TIMEOUT, **ONE_SIZE | changes)


if __name__ == "__main__":
    port, rank, folder, *acts = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    for act in acts:
        name, *args = act.split(":")
        try:
            result = globals()[name](Path(folder), *args)
        except (fnllm.InputError, ConnectionError) as error:
            result = {"error": str(error)}
        print("said", json.dumps(result), flush=True)
    time.sleep(600)  # The test ends it.
