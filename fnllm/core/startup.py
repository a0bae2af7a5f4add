"""From a model, options and memory readings to a configuration and an `EngineCore`."""

import collections
import contextlib
import dataclasses
import logging
import os
import socket
from collections.abc import Iterable

import jax

from fnllm import identity, platforms
from fnllm.config import static
from fnllm.config.options import EngineOptions
from fnllm.config.static import Config, StepOptions
from fnllm.core import model_source
from fnllm.core.engine_core import EngineCore
from fnllm.core.model_source import LoadedModel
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
from fnllm.runtime.multihost import MultiHost, SingleHost, joined
from fnllm.runtime.pipeline.links import PipelineLinks
from fnllm.runtime.pipeline.runner import PipelineRunner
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
    check_pipeline(options)
    hosts = resources.enter_context(joined(source.mesh, options))
    model, draft, weights, slices = _load(source, options, hosts)
    sizing = size(model, weights, options, hosts, slices.values())
    config = configure(model, draft, weights, options, sizing)
    platform, kernels, trace = platforms.current(), str(config.device.backend), None
    log.info("%s kernels\n%s", kernels, sizing)
    if warning := static.kernel_warning(options.kernels, config.device.dtype, model):
        log.warning("%s", warning)
    if len(set(source.pipeline)) < len(source.pipeline):
        devices = f"JAX has too few devices for {len(source.pipeline)} pipeline stages"
        log.warning("%s, so stages share them and take turns", devices)
    shadow = scheduler_overrides.shadow_config(config.scheduler, options)
    scheduler = SchedulerRunner(config.scheduler, shadow, quick=not platform.optimize_scheduler)
    buffers = sizing.transfer_buffer_bytes, sizing.pinned_bytes
    is_alone = not isinstance(hosts, MultiHost)

    def runner_of(config: Config, weights: Weights) -> ModelRunner:
        return ModelRunner(config, weights, eos_ids, *buffers, is_alone, scheduler.needed_at_start)

    def pipeline() -> PipelineRunner:
        links = PipelineLinks(source.pipeline, hosts, options.transfer_host)
        runners = {rank: runner_of(config.of_slice(x), own) for rank, (x, own) in slices.items()}
        return PipelineRunner(config, runners, source.pipeline, links)

    runner = hosts.watched(lambda: pipeline() if slices else runner_of(config, weights))
    resources.callback(runner.close)
    scheduler.start()
    if options.trace:
        from fnllm.tracing import header, recorder  # pyarrow is slow to import.

        more = {"weights": source.weights is not None, "weight_version": source.weight_version}
        about = header.describe(
            source.name,
            options,
            sizing,
            config.scheduler,
            kernels,
            options.overlaps(platform),
            more,
        )
        decode = None if tokenizer is None else tokenizer.backend_tokenizer.decode
        trace = recorder.Recorder(options.trace, about, decode)
        resources.callback(trace.close)
    history = RequestHistory(config.scheduler.rows, trace)
    lag = options.commit_lag(platform)
    return EngineCore(scheduler, runner, lag, history, hosts, source.weight_version), sizing


def check_pipeline(options: EngineOptions) -> None:
    if options.pipeline_parallel_size > 1 and (options.num_scheduler_steps or 1) > 1:
        raise InputError(
            "num_scheduler_steps must be 1 with several pipeline stages, since each token returns "
            "from the last stage to the first"
        )


def _load(
    source: model_source.ModelSource, options: EngineOptions, hosts: SingleHost
) -> LoadedModel:
    """Checks that the processes of a mesh have the same versions, options and models."""
    if not (source.mesh and source.mesh.is_multi_process):
        return model_source.load(source, options)
    from fnllm.tracing import header

    # Paths and addresses may differ. The identity has what is in the files.
    paths = {
        "trace": None,
        "transfer_host": None,
        "tokenizer": None,
        "chat_template": None,
        "draft_model": bool(options.draft_model),
    }
    facts = header.versions() | identity.of_libraries() | header.to_json(vars(options)) | paths
    given = {"weights=": source.weights is not None, "weight_version": source.weight_version}
    hosts.require_equal(facts | given)
    model, draft, *_ = loaded = hosts.watched(lambda: model_source.load(source, options))
    is_real = options.load_format != "dummy"
    digest = model_source.files_digest(source.name, model, is_real and source.weights is None)
    hosts.require_equal({"the model's files": digest})
    if draft and options.draft_model:
        digest = model_source.files_digest(options.draft_model, draft, is_real)
        hosts.require_equal({"the draft model's files": digest})
    if source.weights is not None:
        weight_update.require_same(hosts, model, source.weights)
    return loaded


def size(
    model: Model,
    weights: Weights,
    options: EngineOptions,
    hosts: SingleHost,
    slices: Iterable[tuple[Model, Weights]] = (),
) -> MemoryPlan:
    """The plan, from every device's readings now that the weights are there and the arena not."""
    held = collections.defaultdict(list)  # By device, the bytes of each pipeline stage on it.
    for part, own in list(slices) or [(model, weights)]:
        for device in part.local_devices:
            held[device].append(nbytes(jax.block_until_ready(own)) // model.devices)
    ranks = sum(map(len, held.values()))
    local = [
        vars(probe.read(loaded=sum(sizes), which=device).among(ranks, len(sizes)))
        for device, sizes in held.items()
        for _ in sizes
    ]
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
    micro_batches = 1
    if options.pipeline_parallel_size > 1:
        burst, micro_batches = 1, 1 + options.commit_lag(platform)
    scheduler = dataclasses.replace(
        config.scheduler.with_burst(options.num_scheduler_steps or burst),
        micro_batches=micro_batches,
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
