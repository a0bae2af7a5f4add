"""Has Ray place an Engine's replicas, starts them, and checks that they agree."""

import atexit
import concurrent.futures
import contextlib
import os
import queue
import secrets
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import loky
import ray
from jax.sharding import Mesh

from fnllm import identity
from fnllm.config import options
from fnllm.core import model_source, startup
from fnllm.engine.calls import CallPreparer
from fnllm.errors import InputError, error_context
from fnllm.inputs import checkpoint_settings
from fnllm.inputs.chat_template import DATE
from fnllm.memory import probe
from fnllm.models import registry
from fnllm.models.checkpoint import hub
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.replicas import ray_cluster, routing_log
from fnllm.replicas.actor import CONCURRENT_CALLS, ReplicaActor
from fnllm.replicas.client import CLOSE_SECONDS, ReplicaClient, mismatch
from fnllm.replicas.messages import StartArguments
from fnllm.replicas.options import ReplicaOptions
from fnllm.replicas.supervisor import Event, GivenUp, Lost, Session, Started, Supervisor

JOIN_SECONDS = 5
POLL_SECONDS = 0.5
GPU_SHARE = 0.9  # Of a GPU's memory, for the replicas that share it.
_ONE_DEVICE = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1}
_CACHE_FLAGS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"


class _Resources(NamedTuple):
    """Of one replica."""

    devices: int
    cpus: int
    gpus: float


def start(
    model: hub.ModelName | Model,
    replicas: ReplicaOptions,
    keywords: Mapping[str, Any],
    weights: Weights | None,
    weight_version: int,
    mesh: Mesh | None,
) -> tuple[ReplicaClient, CallPreparer]:
    settings = options.parse(keywords)
    if mesh is not None or (isinstance(model, Model) and model.mesh):
        raise InputError("replicas cannot share this process's mesh; give tensor_parallel_size")
    # Without the sizes, this looks at no device.
    source = model_source.find(model, settings.model_copy(update=_ONE_DEVICE), weights)
    startup.claim_trace_folder(settings.trace)
    with contextlib.ExitStack() as on_failure:
        resources = on_failure.enter_context(contextlib.ExitStack())
        atexit.register(resources.close)  # Before Ray's own exit, if the Engine is left open.
        resources.callback(atexit.unregister, resources.close)
        is_private = resources.enter_context(ray_cluster.connected(replicas.ray_address))
        needs = _resources(replicas, settings, is_private)
        actors = _create_actors(replicas.data_parallel_size, needs, is_private, resources)
        nodes = _await_placement(actors, needs, replicas.ray_timeout)
        arguments = StartArguments(
            model if isinstance(model, Model) else hub.absolute_name(source.name),
            _with_absolute_paths(keywords, settings),
            source.weights and ray.put(jax.device_get(source.weights)),
            weight_version,
            registry.user_families(),
            *_process_settings(needs, is_private),
            hides_torch=sys.modules.get("torch") is None,
        )
        events, supervisors = queue.SimpleQueue[Event](), list[Supervisor]()
        resources.callback(_stop, supervisors, CLOSE_SECONDS if settings.trace else 0)
        for i, (actor, node) in enumerate(zip(actors, nodes, strict=True)):
            ranks = {probe.RANK_COUNTS[0]: str(nodes.count(node))}  # They share its memory.
            own = arguments._replace(environment=arguments.environment | ranks)
            supervisors.append(Supervisor(i, actor, own, events))
        checkpoint = checkpoint_settings.read(source.name, source.model, settings)
        sessions = _await_sessions(supervisors, events, replicas.ray_timeout)
        trace = None
        if settings.trace:
            path = Path(settings.trace, routing_log.FILE)
            trace = resources.enter_context(path.open("w", buffering=1))
        rest = events, settings, replicas.ray_timeout, trace, resources
        client = ReplicaClient(supervisors, sessions, *rest)
        preparer = CallPreparer(client, checkpoint, settings, secrets.randbits(256))
        _require_agreement(sessions, preparer)
        for x in supervisors:  # With less memory free, it must not settle for a shorter context.
            fixed = {"max_model_len": client.info.sizing.max_model_len}
            x.arguments = x.arguments._replace(keywords=x.arguments.keywords | fixed)
        on_failure.pop_all()
    return client, preparer


def _resources(
    replicas: ReplicaOptions, settings: options.EngineOptions, is_private: bool
) -> _Resources:
    devices = settings.tensor_parallel_size * settings.pipeline_parallel_size
    count, has = replicas.data_parallel_size, ray.cluster_resources().get("GPU", 0)
    gpus = replicas.ray_num_gpus
    if gpus is None:
        gpus = int(has > 0 and not (is_private and jax.config.values["jax_platforms"] == "cpu"))
    if devices > 1 and 0 < gpus < 1:
        raise InputError("ray_num_gpus must be 0 or 1 for replicas of several devices")
    if is_private and count * devices * gpus > has:
        need = f"{count} replicas need {count * devices * gpus:g} GPUs"
        raise InputError(f"{need}, but Ray finds {has:g}; ray_num_gpus=0.5 puts two on each")
    share = max(loky.cpu_count() // (count * devices), 1) if is_private else 1
    return _Resources(devices, devices * (replicas.ray_num_cpus or share), devices * gpus)


def _create_actors(
    count: int, needs: _Resources, is_private: bool, resources: contextlib.ExitStack
) -> list[Any]:
    kind: Any = ray.remote(
        num_cpus=0 if is_private else needs.cpus,  # One machine may run more replicas than cores.
        num_gpus=needs.gpus,
        max_restarts=-1,
        scheduling_strategy="SPREAD",  # So that a lost node takes few replicas with it.
    )(ReplicaActor)
    actors = [kind.options(max_concurrency=CONCURRENT_CALLS).remote() for _ in range(count)]
    resources.callback(lambda: [ray.kill(x) for x in actors if ray.is_initialized()])
    return actors


def _await_placement(actors: list[Any], needs: _Resources, timeout: float) -> list[str]:
    """Returns their nodes."""
    asked = [x.locate.remote() for x in actors]
    placed, _ = ray.wait(asked, num_returns=len(asked), timeout=timeout)
    if len(placed) < len(asked):
        free = ray.available_resources()
        raise InputError(
            f"Ray has placed {len(placed)} of {len(asked)} replicas in {timeout:g} s "
            f"(ray_timeout); each needs {needs.cpus} CPUs and {needs.gpus:g} GPUs on one node, "
            f"and the cluster has {free.get('CPU', 0):g} and {free.get('GPU', 0):g} free"
        )
    with error_context("a replica did not start"):
        return ray.get(asked)


def _process_settings(needs: _Resources, is_private: bool) -> tuple[dict[str, str], dict[str, Any]]:
    """Environment variables, and JAX's flags."""
    variables = {"FNLLM_CPU_THREADS": str(needs.cpus)}
    if 0 < needs.gpus < 1 and not probe.has_memory_fraction():
        variables[probe.MEMORY_FRACTIONS[0]] = f"{GPU_SHARE * needs.gpus:.3f}"
    flags = {x: jax.config.values[x] for x in _CACHE_FLAGS if is_private}
    if not needs.gpus:
        devices = max(needs.devices, jax.config.values["jax_num_cpu_devices"])
        flags |= {"jax_platforms": "cpu", "jax_num_cpu_devices": devices}
    return variables, flags


def _with_absolute_paths(
    keywords: Mapping[str, Any], settings: options.EngineOptions
) -> dict[str, Any]:
    """A replica has another working directory."""
    paths = {x: getattr(settings, x) for x in ("tokenizer", "draft_model", "chat_template")}
    found = {name: os.path.abspath(x) for name, x in paths.items() if os.path.exists(x)}
    found |= {"trace": os.path.abspath(settings.trace)} if settings.trace else {}
    return {**keywords, **found, "revision": None}  # The model's name has it.


def _await_sessions(
    supervisors: list[Supervisor], events: queue.SimpleQueue[Event], timeout: float
) -> list[Session]:
    sessions: dict[int, Session] = {}
    while len(sessions) < len(supervisors):
        try:
            event = events.get(timeout=POLL_SECONDS)
        except queue.Empty:
            if any(x.is_unplaced_for(timeout) for x in supervisors):
                waited = f"Ray has not placed it again in {timeout:g} s (ray_timeout)"
                raise ConnectionError(f"a replica was lost as it started, and {waited}") from None
            continue
        match event:
            case Started(session):
                sessions[session.replica] = session
            case Lost(session):
                del sessions[session.replica]
            case GivenUp(replica, why):
                raise InputError(f"replica {replica} did not start: {why}")
    return [sessions[x.replica] for x in supervisors]


def _require_agreement(sessions: list[Session], preparer: CallPreparer) -> None:
    first, today = sessions[0].description, {DATE: None}  # Only this process renders a template.
    if difference := identity.mismatch(
        preparer.identity(None) | today, first.input_identity | today
    ):
        raise InputError(f"replica 0 does not match this process: {difference}")
    for session in sessions[1:]:
        if difference := mismatch(first, session.description):
            raise InputError(f"replica {session.replica} does not match replica 0: {difference}")


def _stop(supervisors: list[Supervisor], seconds_to_close: float) -> None:
    concurrent.futures.wait([y for x in supervisors for y in x.close_engine()], seconds_to_close)
    for x in supervisors:
        x.stop()
    for x in supervisors:
        x.join(JOIN_SECONDS)
