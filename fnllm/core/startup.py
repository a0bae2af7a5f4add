"""From a model, options and memory readings to a configuration and a `EngineCore`."""

import collections
import contextlib
import dataclasses
import logging
import socket
from typing import Any, NamedTuple

import jax

from fnllm import identity
from fnllm.config import static
from fnllm.config.options import EngineOptions
from fnllm.config.static import Config, StepOptions
from fnllm.core import model_source
from fnllm.core.engine_core import EngineCore
from fnllm.core.multihost_checks import require_same_files, require_same_weights
from fnllm.errors import error_context
from fnllm.inputs.lora_registry import LoraRegistry
from fnllm.memory import estimate, planner, probe
from fnllm.memory.memory_plan import MemoryPlan
from fnllm.models import shapes
from fnllm.models.spec import Model, Weights
from fnllm.runtime import compile_cache, overrides
from fnllm.runtime.model_runner import ModelRunner
from fnllm.runtime.multihost import SingleHost, joined
from fnllm.runtime.scheduler_runner import SchedulerRunner
from fnllm.scheduler import transfer_gate
from fnllm.scheduler.config import Gates
from fnllm.tracing import header, recorder
from fnllm_kernels import Backend

log = logging.getLogger("fnllm")

BURST_BYTES = 2**35  # What a Hopper GPU reads in about 10 ms.


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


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
    tokenizer: Any = None,
) -> Started:
    """Loads, plans and allocates. `resources` will close the trace."""
    compile_cache.enable()
    options = dataclasses.replace(options, tensor_parallel_size=source.model.devices)
    hosts = resources.enter_context(joined(source.model.mesh, options.peer_timeout))
    if shared := source.model.mesh and source.model.mesh.is_multi_process:
        paths = {"trace": None, "draft_model": bool(options.draft_model)}
        given = {"weights=": source.weights is not None}
        versions = header.versions() | identity.of_libraries()
        hosts.require_equal(versions | header.plain(options) | paths | given)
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
    if config.device.backend is Backend.PORTABLE and not on_cpu():
        log.warning("the portable kernels are slow on an accelerator, and exact only on a CPU")
    overlap = not on_cpu() if options.overlap is None else options.overlap
    arm = overrides.shadow_config(config.scheduler, vars(options))
    scheduler = SchedulerRunner(config.scheduler, arm, quick=on_cpu())
    buffers = sizing.transfer_buffer_bytes, sizing.pinned_bytes
    runner = hosts.watched(
        lambda: ModelRunner(config, weights, eos_ids, *buffers, scheduler.programs)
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
    loaded = shapes.nbytes(jax.block_until_ready(weights)) // model.devices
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
    shared = {x.name: getattr(options, x.name) for x in dataclasses.fields(StepOptions)}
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


def gates(options: EngineOptions, page_size: int) -> Gates:
    multiplier, timeout = options.transfer_budget_multiplier or 1, options.transfer_timeout
    return Gates(
        charge_in_transfer=options.charge_in_transfer is not False,
        budget=transfer_gate.budget(options.max_tokens_in_buffer, multiplier, page_size),
        timeout=round(1000 * timeout) if timeout else Gates().timeout,
    )


def default_burst(model: Model, weight_bytes: int, on_cpu: bool) -> int:
    """Enough steps to outlast a dispatch. More would only delay arrivals and streamed text."""
    idle = shapes.idle_parameters(model) / shapes.count(shapes.weight_shapes(model, "float32"))
    return 1 if on_cpu else min(max(int(BURST_BYTES / (weight_bytes * (1 - idle))), 1), 8)
