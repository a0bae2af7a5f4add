"""The disturbance of two replicas, one of which is killed while its requests run."""

import importlib.util
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import jax

from fnllm import platforms
from fnllm.engine.engine import Engine
from fnllm.outputs import Completion, Decision, Update
from fnllm.validation import JsonObject

REPLICAS = 2
EVIDENCE: dict[str, Callable[[Sequence[Decision]], int]] = {
    "requests moved": lambda xs: sum(x.reason == "replica_lost" for x in xs),
    "tokens that they carried on from": lambda xs: sum(
        x.position for x in xs if x.reason == "routed"
    ),
}


def obstacle(devices: int) -> str | None:
    """Why replicas of so many devices cannot run on this machine."""
    if not importlib.util.find_spec("ray"):
        return "it needs the ray extra"
    if devices > 1 and not _have_room(devices):
        return f"two replicas need {REPLICAS * devices} GPUs"
    return None


def options(devices: int) -> JsonObject:
    """They share a GPU if there is only one."""
    return {"data_parallel_size": REPLICAS} | ({} if _have_room(devices) else {"ray_num_gpus": 0.5})


def run(engine: Engine, requests: Sequence[Completion], salt: str) -> list[Completion]:
    """The replicas step only on command until the kill, or a quick model might finish before it."""
    import ray

    client: Any = engine._client
    victim, updates = client.sessions[0], list[Update]()
    client.set_paused(True)
    for x in requests:
        engine.submit(x.prompt_token_ids, x.params, request_id=x.prompt_index, cache_salt=salt)
    # Until one has a token. Requests of one token would all finish instead.
    while {x.output_tokens for x in victim.ask("explain_unfinished").result()} == {0}:
        victim.ask("step").result()
    while not updates:
        updates += engine.step()
    ray.kill(victim.actor, no_restart=False)
    while not victim.failure:
        updates += engine.step()
    client.set_paused(False)
    while engine.busy:
        updates += engine.step()
    return sorted((x.completion for x in updates if x.completion), key=attrgetter("request_id"))


def _have_room(devices: int) -> bool:
    return platforms.current().is_cpu or jax.local_device_count() >= REPLICAS * devices
