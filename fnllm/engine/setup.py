"""From options and memory readings to weights, a configuration and a `Runner`."""

import collections
import contextlib
import dataclasses
import logging
import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from fnllm import configuration
from fnllm.configuration import Config, StepOptions
from fnllm.engine import changes, footprint, planning, readings
from fnllm.engine import weights as in_memory
from fnllm.engine.adapters import Library
from fnllm.engine.loop import Loop
from fnllm.engine.options import Options
from fnllm.engine.peers import Peers, joined
from fnllm.engine.runner import Runner
from fnllm.engine.scheduling import Scheduler
from fnllm.engine.sizing import Sizing
from fnllm.engine.traces import header, recorder
from fnllm.engine.workers import identity
from fnllm.errors import InputError, blame
from fnllm.models import checkpoint, hub, shapes, shares, trees
from fnllm.models import mesh as meshes
from fnllm.models.spec import Model, Weights
from fnllm.scheduler import gate
from fnllm.scheduler.config import Gates
from fnllm_kernels import Backend

log = logging.getLogger("fnllm")

BURST_BYTES = 2**35  # What a Hopper GPU reads in about 10 ms.


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def check_devices() -> None:
    with blame("the scheduler needs JAX's CPU backend; list it in JAX_PLATFORMS, as in cuda,cpu"):
        jax.devices("cpu")


def use_compile_cache() -> None:
    """Gives JAX's persistent cache a folder, unless the user has."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "fnllm"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


class Parts(NamedTuple):
    loop: Loop
    sizing: Sizing
    library: Library


class Source(NamedTuple):
    name: hub.ModelName
    model: Model
    weights: Weights | None  # The user's, to take in place of the checkpoint's.


def choose_mesh(model: Any, mesh: Any, options: Options) -> Mesh | None:
    """The user's, or that of a model from `load`, or else as many devices as are asked for."""
    own, size = model.mesh if isinstance(model, Model) else None, options.tensor_parallel_size
    mesh = own if mesh is None else meshes.check("mesh", mesh)
    if own and own != mesh:
        raise InputError("mesh differs from the one that the model was loaded with")
    if mesh and size not in (None, mesh.size):
        raise InputError(f"tensor_parallel_size is {size}, but the mesh has {mesh.size} devices")
    mesh = mesh or (meshes.of_size(size) if size and size > 1 else None)
    if mesh and mesh.is_multi_process and options.is_worker:
        raise InputError("a mesh of several processes cannot be a prefill worker, or use any")
    return mesh


def find(
    model: hub.ModelName | Model, weights: Weights | None, options: Options, mesh: Mesh | None
) -> Source:
    if isinstance(model, Model):
        if weights is None:
            raise InputError("a model from fnllm.load needs its weights too: give weights=")
        source = Source(checkpoint.origin(model).name, model.whole, None)
    else:
        source = Source(model, checkpoint.read_model(hub.find(model)), None)
    if weights is None:
        return source._replace(model=shares.on_mesh(source.model, mesh))
    if options.load_format == "dummy":
        raise InputError("give weights or load_format dummy, but not both")
    if options.children:
        raise InputError("the prefill_workers that an Engine starts cannot take weights in memory")
    by_config = not isinstance(model, Model) and checkpoint.asks_for_tie(source.model)
    if by_config and isinstance(weights, Mapping):  # As in `load`, a head beats the config's tie.
        tied = "head" not in weights
        source = source._replace(model=dataclasses.replace(source.model, tied_head=tied))
    model = shares.on_mesh(source.model, mesh)
    return Source(source.name, model, in_memory.checked(model, weights))


def start(
    source: Source,
    options: Options,
    resources: contextlib.ExitStack,
    eos_ids: tuple[int, ...] = (),
    tokenizer: Any = None,
) -> Parts:
    """Loads, plans and allocates. `resources` will close the trace."""
    use_compile_cache()
    options = dataclasses.replace(options, tensor_parallel_size=source.model.devices)
    peers = resources.enter_context(joined(source.model.mesh, options.peer_timeout))
    if shared := source.model.mesh and source.model.mesh.is_multi_process:
        paths = {"trace": None, "draft_model": bool(options.draft_model)}
        given = {"weights=": source.weights is not None}
        peers.require_equal(header.versions() | header.plain(options) | paths | given)
    model, draft, weights = peers.watched(lambda: load(source, options))
    if shared:
        peers.require_equal(_files(source, options))
    sizing = size(model, weights, options, peers)
    config = configure(model, draft, weights, options, sizing)
    peers.require_equal(identity.copies(config, weights))
    kernels, trace = str(config.device.backend), None
    log.info("%s kernels\n%s", kernels, sizing)
    if config.device.backend is Backend.PORTABLE and not on_cpu():
        log.warning("the portable kernels are slow on an accelerator, and exact only on a CPU")
    overlap = not on_cpu() if options.overlap is None else options.overlap
    arm = changes.arm(config.scheduler, vars(options))
    scheduler = Scheduler(config.scheduler, arm, quick=on_cpu())
    runner = peers.watched(lambda: Runner(config, scheduler, weights, eos_ids, sizing))
    if options.trace:
        about = header.describe(
            source.name,
            options,
            sizing,
            config.scheduler,
            kernels,
            overlap,
            source.weights is not None,
        )
        decode = None if tokenizer is None else tokenizer.backend_tokenizer.decode
        trace = recorder.Recorder(options.trace, about, decode)
        resources.callback(trace.close)
    return Parts(Loop(runner, overlap, trace, peers), sizing, Library(config.device))


def load(source: Source, options: Options) -> tuple[Model, Model | None, Weights]:
    """Both models and their weights, once a plan from the configs has shown that they can fit.

    The models are those of the files, which can overrule a config.
    """
    (name, model, given), dtype = source, checkpoint.resolve_dtype(options.dtype)
    configuration.choose_backend(options.kernels, dtype, model)
    quantized = bool(options.quantization)
    devices = len(model.mesh.local_devices) if model.mesh else 1
    machine = readings.read(which=meshes.first_device(model.mesh)).among(devices)
    planning.plan(model, options, [planning.after_loading(model, options, machine, devices)])

    def read(name: hub.ModelName, model: Model) -> tuple[Model, Weights]:
        if options.load_format == "dummy":
            return model, trees.random_weights(model, dtype, quantized)
        return checkpoint.load(name, dtype, mesh=model.mesh, quantization=options.quantization)

    draft = planning.read_draft_model(options)
    model, weights = (
        read(name, model)
        if given is None
        else (model, in_memory.copy(model, given, dtype, quantized))
    )
    if draft:
        draft, own = read(options.draft_model, shares.on_mesh(draft, model.mesh))
        weights = weights | {"draft": own}
    return model, draft, weights


def _files(source: Source, options: Options) -> dict[str, str]:
    """Digests of what `load` has read. Of other files, a host may have any or none."""
    is_real = options.load_format != "dummy"
    names = {"the model's files": (source.name, is_real and source.weights is None)}
    if options.draft_model:
        names["the draft model's files"] = options.draft_model, is_real
    return {x: hub.fingerprint(hub.find(name), weights) for x, (name, weights) in names.items()}


def size(model: Model, weights: Weights, options: Options, peers: Peers) -> Sizing:
    """The plan, from every device's readings now that the weights are there and the arena not."""
    loaded = shapes.nbytes(jax.block_until_ready(weights)) // model.devices
    devices = model.mesh.local_devices if model.mesh else [None]
    own = [vars(readings.read(loaded=loaded, which=x).among(len(devices))) for x in devices]
    processes, on_host = peers.gather([socket.gethostname(), own]), collections.Counter[str]()
    for host, theirs in processes:
        on_host[host] += len(theirs)
    machines = [
        readings.Machine(**x | {"local_ranks": max(x["local_ranks"], on_host[host])})
        for host, theirs in processes
        for x in theirs
    ]
    sizing = planning.plan(model, options, machines)
    for warning in sizing.warnings:
        log.warning("%s", warning)
    return sizing


def configure(
    model: Model, draft: Model | None, weights: Weights, options: Options, sizing: Sizing
) -> Config:
    shared = {x.name: getattr(options, x.name) for x in dataclasses.fields(StepOptions)}
    config = configuration.configure(
        model,
        weights,
        pages=sizing.pages,
        max_model_len=sizing.max_model_len,
        max_num_seqs=sizing.max_num_seqs,
        max_num_batched_tokens=sizing.max_num_batched_tokens,
        rows=footprint.rows_for(sizing.max_num_seqs),
        page_size=sizing.page_size,
        enable_prefix_caching=options.enable_prefix_caching,
        policy=options.policy,
        eviction=options.eviction,
        kernels=options.kernels,
        draft_model=draft,
        **shared | {"speculative_budget": sizing.speculative_budget or None},
    )
    cooldown = 1 if options.rebalance_cooldown is None else options.rebalance_cooldown
    after = options.rebalance_min_samples or 16, round(1000 * cooldown)
    scheduler = dataclasses.replace(
        config.scheduler,
        burst=options.num_scheduler_steps
        or default_burst(model, shapes.nbytes(weights) // model.devices, on_cpu()),
        host_pages=sizing.host_pages,
        rebalance_after=after if options.enable_rebalancing and len(sizing.pages) > 1 else None,
        adapter_slots=options.max_loras,
        gates=gates(options, sizing.page_size) if options.is_worker else None,
    )
    adapters = {"adapter_slots": options.max_loras, "adapter_rank": options.adapter_rank}
    return Config(scheduler, dataclasses.replace(config.device, **adapters))  # type: ignore[arg-type]


def gates(options: Options, page_size: int) -> Gates:
    multiplier, timeout = options.transfer_budget_multiplier or 1, options.transfer_timeout
    return Gates(
        charge_in_transfer=options.charge_in_transfer is not False,
        budget=gate.budget(options.max_tokens_in_buffer, multiplier, page_size),
        timeout=round(1000 * timeout) if timeout else Gates().timeout,
    )


def default_burst(model: Model, weight_bytes: int, on_cpu: bool) -> int:
    """Enough steps to outlast a dispatch. More would only delay arrivals and streamed text."""
    idle = shapes.idle_parameters(model) / shapes.count(shapes.weight_shapes(model, "float32"))
    return 1 if on_cpu else min(max(int(BURST_BYTES / (weight_bytes * (1 - idle))), 1), 8)
