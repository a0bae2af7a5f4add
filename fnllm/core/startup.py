"""From a model, options and memory readings to a configuration and an `EngineCore`."""

import collections
import contextlib
import dataclasses
import logging
import os
import socket

import jax

from fnllm import identity, platforms
from fnllm.config import static
from fnllm.config.options import EngineOptions
from fnllm.config.static import Config, StepOptions
from fnllm.core import model_source
from fnllm.core.engine_core import EngineCore
from fnllm.device.user_functions import trace_functions
from fnllm.errors import InputError, error_context
from fnllm.inputs.chat_template import HfTokenizer
from fnllm.memory import estimate, planner, probe
from fnllm.memory.memory_plan import MemoryPlan
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights, model_dtype
from fnllm.models.weights import active_parameters, nbytes, num_parameters, weight_shapes
from fnllm.option_models import declared
from fnllm.runtime import compile_cache, scheduler_overrides, weight_update
from fnllm.runtime.layerwise import is_layerwise
from fnllm.runtime.model_runner import ModelRunner
from fnllm.runtime.multihost import SingleHost, joined
from fnllm.runtime.scheduler_runner import SchedulerRunner
from fnllm.scheduler import transfers
from fnllm.scheduler.config import TransferLimits
from fnllm.tracing.history import RequestHistory

log = logging.getLogger("fnllm")


def check_devices() -> None:
    remedy = "list it in JAX_PLATFORMS, as in cuda,cpu"
    with error_context(f"the scheduler needs JAX's CPU backend; {remedy}"):
        jax.devices("cpu")


def claim_trace_folder(folder: str | os.PathLike[str]) -> None:
    """Makes the folder, or refuses it, before any weights are loaded. "" is no trace."""
    if not folder:
        return
    with error_context(f"cannot write a trace to {folder}"):
        os.makedirs(folder, exist_ok=True)
        if os.listdir(folder):
            raise InputError("the folder is not empty; name a new one")
        if not os.access(folder, os.W_OK):
            raise InputError("permission denied")


def start(
    source: model_source.ModelSource,
    options: EngineOptions,
    resources: contextlib.ExitStack,
    eos_ids: tuple[int, ...] = (),
    tokenizer: HfTokenizer = None,
) -> tuple[EngineCore, MemoryPlan]:
    """Loads, plans and allocates. `resources` will close the trace."""
    compile_cache.enable()
    options = options.replace(tensor_parallel_size=source.model.devices)
    hosts = resources.enter_context(joined(source.model.mesh, options))
    model, draft, weights = _load(source, options, hosts)
    sizing = size(model, weights, options, hosts)
    config = configure(model, draft, weights, options, sizing)
    platform, kernels, trace = platforms.current(), str(config.device.backend), None
    log.info("%s kernels\n%s", kernels, sizing)
    if warning := static.kernel_warning(options.kernels, config.device.dtype, model):
        log.warning("%s", warning)
    overlap = platform.overlap if options.overlap is None else options.overlap
    shadow = scheduler_overrides.shadow_config(config.scheduler, options)
    scheduler = SchedulerRunner(config.scheduler, shadow, quick=not platform.optimize_scheduler)
    buffers = sizing.transfer_buffer_bytes, sizing.pinned_bytes
    runner = hosts.watched(
        lambda: ModelRunner(config, weights, eos_ids, *buffers, scheduler.needed_at_start)
    )
    resources.callback(runner.mask_runner.close)
    scheduler.start()
    if options.trace:
        from fnllm.tracing import header, recorder  # pyarrow is slow to import.

        more = {"weights": source.weights is not None, "weight_version": source.weight_version}
        about = header.describe(
            source.name, options, sizing, config.scheduler, kernels, overlap, more
        )
        decode = None if tokenizer is None else tokenizer.backend_tokenizer.decode
        trace = recorder.Recorder(options.trace, about, decode)
        resources.callback(trace.close)
    history = RequestHistory(config.scheduler.rows, trace)
    return EngineCore(scheduler, runner, overlap, history, hosts, source.weight_version), sizing


def _load(
    source: model_source.ModelSource, options: EngineOptions, hosts: SingleHost
) -> tuple[Model, Model | None, Weights]:
    """Checks that the processes of a mesh have the same versions, options and models."""
    if not (source.model.mesh and source.model.mesh.is_multi_process):
        return model_source.load(source, options)
    from fnllm.tracing import header

    # Paths may differ. The identity has what is in them.
    paths = {
        "trace": None,
        "tokenizer": None,
        "chat_template": None,
        "draft_model": bool(options.draft_model),
    }
    facts = header.versions() | identity.of_libraries() | header.to_json(vars(options)) | paths
    given = {"weights=": source.weights is not None, "weight_version": source.weight_version}
    hosts.require_equal(facts | given)
    model, draft, weights = hosts.watched(lambda: model_source.load(source, options))
    is_real = options.load_format != "dummy"
    digest = model_source.files_digest(source.name, model, is_real and source.weights is None)
    hosts.require_equal({"the model's files": digest})
    if draft and options.draft_model:
        digest = model_source.files_digest(options.draft_model, draft, is_real)
        hosts.require_equal({"the draft model's files": digest})
    if source.weights is not None:
        weight_update.require_same(hosts, model, source.weights)
    return model, draft, weights


def size(model: Model, weights: Weights, options: EngineOptions, hosts: SingleHost) -> MemoryPlan:
    """The plan, from every device's readings now that the weights are there and the arena not."""
    loaded = nbytes(jax.block_until_ready(weights)) // model.devices
    devices = model.mesh.local_devices if model.mesh else [None]
    local = [vars(probe.read(loaded=loaded, which=x).among(len(devices))) for x in devices]
    processes, on_host = hosts.gather([socket.gethostname(), local]), collections.Counter[str]()
    for host, readings in processes:
        on_host[host] += len(readings)
    machines = [
        probe.MemoryInfo(**x | {"local_ranks": max(x["local_ranks"], on_host[host])})
        for host, readings in processes
        for x in readings
    ]
    backend = static.choose_backend(options.kernels, model_dtype(weights), model)
    sizing = planner.plan(model, options, machines, backend=backend)
    for warning in sizing.warnings:
        log.warning("%s", warning)
    return sizing


def configure(
    model: Model, draft: Model | None, weights: Weights, options: EngineOptions, sizing: MemoryPlan
) -> Config:
    shared = {name: x for name, x in options.given().items() if name in declared(StepOptions)}
    shared["speculative_budget"] = sizing.speculative_budget or None
    config = static.configure(
        model,
        weights,
        pages=sizing.pages,
        max_model_len=sizing.max_model_len,
        max_num_seqs=sizing.max_num_seqs,
        max_num_batched_tokens=sizing.max_num_batched_tokens,
        rows=estimate.rows_for(sizing.max_num_seqs),
        page_size=sizing.page_size,
        enable_prefix_caching=options.enable_prefix_caching,
        policy=options.policy,
        eviction=options.eviction,
        kernels=str(static.choose_backend(options.kernels, model_dtype(weights), model)),
        draft_model=draft,
        **shared,
    )
    after = options.rebalance_min_samples, round(1000 * options.rebalance_cooldown)
    # A reading leaves out what others hold of the device, but all the processes agree on it.
    is_multi_process = model.mesh and model.mesh.is_multi_process
    platform = sizing.readings.platform if is_multi_process else platforms.current()
    burst = default_burst(model, nbytes(weights) // model.devices, platform)
    if is_layerwise(config.device.backend):
        burst = 1  # A burst is one program, which would take minutes to compile.
    scheduler = dataclasses.replace(
        config.scheduler.with_burst(options.num_scheduler_steps or burst),
        host_pages=sizing.host_pages,
        rebalance_after=after if options.enable_rebalancing and len(sizing.pages) > 1 else None,
        adapter_slots=options.max_loras,
        gates=_gates(options, sizing.page_size) if options.transfers_kv else None,
    )
    device = dataclasses.replace(
        config.device, adapter_slots=options.max_loras, adapter_rank=options.adapter_rank
    )
    user = trace_functions(model, sizing.max_model_len, options.hooks, options.logits_processor)
    return Config(scheduler, device).with_user(user)


def _gates(options: EngineOptions, page_size: int) -> TransferLimits:
    buffer = options.max_tokens_in_buffer, options.transfer_budget_multiplier
    budget = transfers.budget(*buffer, page_size)
    return TransferLimits(
        options.charge_in_transfer, budget, round(1000 * options.transfer_timeout)
    )


def default_burst(model: Model, weight_bytes: int, platform: platforms.Platform) -> int:
    """Enough steps to outlast a dispatch. More would only delay arrivals and streamed text."""
    active = active_parameters(model) / num_parameters(weight_shapes(model, "float32"))
    steps = int(platform.burst_bytes / (weight_bytes * active))
    return min(max(steps, 1), platform.max_scheduler_steps)
