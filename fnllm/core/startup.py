"""From a model, options and memory readings to a configuration and an `EngineCore`."""

import collections
import contextlib
import dataclasses
import logging
import socket
from typing import NamedTuple

import jax

from fnllm import identity, platforms
from fnllm.config import static
from fnllm.config.options import EngineOptions
from fnllm.config.static import Config, StepOptions
from fnllm.core import model_source
from fnllm.core.engine_core import EngineCore
from fnllm.core.multihost_checks import require_same_files, require_same_weights
from fnllm.errors import error_context
from fnllm.inputs.chat_template import HfTokenizer
from fnllm.inputs.lora_registry import LoraRegistry
from fnllm.memory import estimate, planner, probe
from fnllm.memory.memory_plan import MemoryPlan
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.models.weights import nbytes, num_parameters, weight_shapes
from fnllm.runtime import compile_cache, scheduler_overrides
from fnllm.runtime.model_runner import ModelRunner
from fnllm.runtime.multihost import SingleHost, joined
from fnllm.runtime.scheduler_runner import SchedulerRunner
from fnllm.scheduler import transfer_gate
from fnllm.scheduler.config import Gates
from fnllm.tracing import header, recorder
from fnllm.validation import declared
from fnllm_kernels import Backend

log = logging.getLogger("fnllm")

BURST_BYTES = 2**35  # What a Hopper GPU reads in about 10 ms.


def check_devices() -> None:
    with error_context(
        "the scheduler needs JAX's CPU backend; list it in JAX_PLATFORMS, as in cuda,cpu"
    ):
        jax.devices("cpu")


class Started(NamedTuple):
    core: EngineCore
    sizing: MemoryPlan
    lora_registry: LoraRegistry


def start(
    source: model_source.ModelSource,
    options: EngineOptions,
    resources: contextlib.ExitStack,
    eos_ids: tuple[int, ...] = (),
    tokenizer: HfTokenizer = None,
) -> Started:
    """Loads, plans and allocates. `resources` will close the trace."""
    compile_cache.enable()
    options, platform = (
        options.replace(tensor_parallel_size=source.model.devices),
        platforms.current(),
    )
    hosts = resources.enter_context(joined(source.model.mesh, options))
    if shared := source.model.mesh and source.model.mesh.is_multi_process:
        paths = {"trace": None, "draft_model": bool(options.draft_model)}
        given = {"weights=": source.weights is not None}
        versions = header.versions() | identity.of_libraries()
        hosts.require_equal(versions | header.to_json(vars(options)) | paths | given)
    model, draft, weights = hosts.watched(lambda: model_source.load(source, options))
    if shared:
        is_real = options.load_format != "dummy"
        from_files = is_real and source.weights is None
        require_same_files(hosts, "the model", source.name, model, from_files)
        if draft:
            require_same_files(hosts, "the draft model", options.draft_model, draft, is_real)
        if source.weights is not None:
            require_same_weights(hosts, model, source.weights)
    sizing = size(model, weights, options, hosts)
    config = configure(model, draft, weights, options, sizing)
    kernels, trace = str(config.device.backend), None
    log.info("%s kernels\n%s", kernels, sizing)
    if config.device.backend is Backend.PORTABLE and not platform.is_cpu:
        log.warning("the portable kernels are slow on an accelerator, and exact only on a CPU")
    overlap = platform.overlap if options.overlap is None else options.overlap
    shadow = scheduler_overrides.shadow_config(config.scheduler, options)
    scheduler = SchedulerRunner(config.scheduler, shadow, quick=not platform.optimize_scheduler)
    buffers = sizing.transfer_buffer_bytes, sizing.pinned_bytes
    runner = hosts.watched(
        lambda: ModelRunner(config, weights, eos_ids, *buffers, scheduler.needed_at_start)
    )
    scheduler.start()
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
    return Started(
        EngineCore(scheduler, runner, overlap, trace, hosts), sizing, LoraRegistry(config.device)
    )


def size(model: Model, weights: Weights, options: EngineOptions, hosts: SingleHost) -> MemoryPlan:
    """The plan, from every device's readings now that the weights are there and the arena not."""
    loaded = nbytes(jax.block_until_ready(weights)) // model.devices
    devices = model.mesh.local_devices if model.mesh else [None]
    own = [vars(probe.read(loaded=loaded, which=x).among(len(devices))) for x in devices]
    processes, on_host = hosts.gather([socket.gethostname(), own]), collections.Counter[str]()
    for host, theirs in processes:
        on_host[host] += len(theirs)
    machines = [
        probe.MemoryInfo(**x | {"local_ranks": max(x["local_ranks"], on_host[host])})
        for host, theirs in processes
        for x in theirs
    ]
    sizing = planner.plan(model, options, machines)
    for warning in sizing.warnings:
        log.warning("%s", warning)
    return sizing


def configure(
    model: Model, draft: Model | None, weights: Weights, options: EngineOptions, sizing: MemoryPlan
) -> Config:
    shared = {name: x for name, x in options.given().items() if name in declared(StepOptions)}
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
        kernels=options.kernels,
        draft_model=draft,
        **shared | {"speculative_budget": sizing.speculative_budget or None},
    )
    after = options.rebalance_min_samples, round(1000 * options.rebalance_cooldown)
    weight_bytes = nbytes(weights) // model.devices
    scheduler = dataclasses.replace(
        config.scheduler,
        burst=options.num_scheduler_steps
        or default_burst(model, weight_bytes, platforms.current()),
        host_pages=sizing.host_pages,
        rebalance_after=after if options.enable_rebalancing and len(sizing.pages) > 1 else None,
        adapter_slots=options.max_loras,
        gates=gates(options, sizing.page_size) if options.is_worker else None,
    )
    device = dataclasses.replace(
        config.device, adapter_slots=options.max_loras, adapter_rank=options.adapter_rank
    )
    return Config(scheduler, device)


def gates(options: EngineOptions, page_size: int) -> Gates:
    buffer = options.max_tokens_in_buffer, options.transfer_budget_multiplier
    budget = transfer_gate.budget(*buffer, page_size)
    return Gates(options.charge_in_transfer, budget, round(1000 * options.transfer_timeout))


def default_burst(model: Model, weight_bytes: int, platform: platforms.Platform) -> int:
    """Enough steps to outlast a dispatch. More would only delay arrivals and streamed text."""
    idle = sum(x.idle_parameters for x in model.costs) / num_parameters(
        weight_shapes(model, "float32")
    )
    return min(max(int(BURST_BYTES / (weight_bytes * (1 - idle))), 1), platform.max_scheduler_steps)
