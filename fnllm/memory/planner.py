"""From a model's structure, options and readings to the plan that an Engine allocates."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from fnllm import platforms
from fnllm.arrays import ceil_div
from fnllm.cache import pool_ratio, sizing_rules
from fnllm.cache.layout import Layout
from fnllm.cache.sizing_rules import PARTS, MemoryBudget, Needs, Quota
from fnllm.config.options import SizeOptions
from fnllm.config.static import models_of
from fnllm.config.validators import check_ratio
from fnllm.device.state import DeviceConfig
from fnllm.device.user_functions import trace_functions
from fnllm.errors import InputError, error_context
from fnllm.memory import estimate, probe
from fnllm.memory.estimate import WorkloadShape
from fnllm.memory.memory_plan import MemoryPlan, Quotas, readable
from fnllm.memory.probe import MemoryInfo, Reading
from fnllm.models import kernel_check, weight_formats
from fnllm.models.checkpoint import hub, loader
from fnllm.models.kv_layout import ModelLayout, arrange, of_slice
from fnllm.models.mtp import MtpHead, head_of
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.models.weights import active_parameters, global_shapes, nbytes
from fnllm.runtime import weight_update
from fnllm.runtime.model_executables import copies_at_once
from fnllm.validation import JsonObject, integer
from fnllm_kernels import Backend

TRANSFER_BYTES = 2**30  # Half for each direction.
FEW_REQUESTS = 8  # Whose recurrent states a default size leaves room for.
# The share of the memory left after the weights that a larger token budget may take as scratch.
EXTRA_SCRATCH_SHARE = 1 / 32
# On a small GPU, the share of that memory which the default sizes may take as state and scratch.
STEP_SHARE = 1 / 4
FEWEST_SEQS, FEWEST_TOKENS = 16, 512
SHORTER_LENGTHS = 16384, 4096, 1024, 256
_ABSENT = {why: code for code, why in sizing_rules.REASONS.items()}


def plan(
    model: Model,
    options: SizeOptions,
    machines: Sequence[MemoryInfo],
    request_length: int | None = None,
    backend: Backend | None = None,
) -> MemoryPlan:
    """The plan for ranks on `machines`, whose readings are of the time after the weights load.

    With no `backend`, it is for the kernels that the device is best served by.
    """
    shape = shape_of(model, options, machines[0])
    user = trace_functions(model, shape.length, options.hooks, options.logits_processor)
    shape = shape._replace(xla_kernels=backend is Backend.XLA, user=user.code)
    if small := [x.device_memory for x in machines if x.platform.is_small]:
        shape = _with_smaller_steps(shape, options, int(min(small)) - estimate.weights(shape))
    base = _plan(shape, options, machines, request_length)
    if options.max_num_batched_tokens:
        return base
    for budget in _larger_budgets(shape, base):
        with contextlib.suppress(InputError):  # The sizes that were given may leave no room.
            larger = _plan(shape._replace(token_budget=budget), options, machines, request_length)
            if larger.max_model_len == base.max_model_len:
                return larger
    return base


def _with_smaller_steps(shape: WorkloadShape, options: SizeOptions, room: int) -> WorkloadShape:
    """Halves the sizes that were not given, whichever frees more, until the arena has most room."""

    def cost(shape: WorkloadShape) -> int:
        return estimate.state(shape) + estimate.scratch(shape)

    while cost(shape) > STEP_SHARE * room:
        smaller, tokens = [], shape.token_budget // 2
        if not options.max_num_seqs and shape.max_num_seqs > FEWEST_SEQS:
            smaller.append(shape._replace(max_num_seqs=shape.max_num_seqs // 2))
        least_tokens = max(FEWEST_TOKENS, shape.max_num_seqs, shape.draft_budget)
        if not options.max_num_batched_tokens and tokens >= least_tokens:
            smaller.append(shape._replace(token_budget=tokens))
        if not smaller:
            break
        shape = min(smaller, key=cost)
    return shape


def _larger_budgets(shape: WorkloadShape, base: MemoryPlan) -> list[int]:
    """Token budgets to try, largest first. In small steps, a small model waits for the host."""
    if any(shape.layout.windows):  # A window holds its step's tokens too, so fewer requests fit.
        return []
    memory, flops = base.readings.device_memory, 2 * sum(map(active_parameters, shape.models))
    room = base.device_quota_bytes if isinstance(memory, str) else memory - estimate.weights(shape)

    def is_cheap(budget: int) -> bool:
        extra = estimate.scratch(shape._replace(token_budget=budget)) - estimate.scratch(shape)
        is_short = budget * flops <= base.readings.platform.step_flops
        return is_short and extra <= EXTRA_SCRATCH_SHARE * room

    return list(filter(is_cheap, [4 * shape.token_budget, 2 * shape.token_budget]))


def _plan(
    shape: WorkloadShape,
    options: SizeOptions,
    machines: Sequence[MemoryInfo],
    request_length: int | None,
) -> MemoryPlan:
    decided, transfer, link = _quotas_and_buffers(shape, options, machines)
    host_pages = _host_pages(shape, decided)
    if not host_pages:
        decided, transfer = _without_tier(decided), 0
    units = decided.device_quota_bytes // shape.unit_bytes
    is_full = decided.bound_by == "device_memory"
    remedy = _remedy(decided.readings, _quantization(shape, options)) if is_full else ""
    length = _length(shape, decided, units, options.max_model_len, remedy)
    if length < shape.length:
        notice = f"max_model_len is {length}, since the KV cache holds no more{remedy}"
        decided = dataclasses.replace(decided, warnings=(notice, *decided.warnings))
    shape = shape._replace(length=length)
    pages = pool_ratio.first_pages(
        shape.layout, shape.points, units, length, shape.token_budget, options.kv_pool_ratio
    )
    on_device, on_host = _uses(shape, decided, units, host_pages, transfer + link)
    return MemoryPlan(
        **vars(decided),
        tensor_parallel_size=shape.models[0].devices,
        pipeline_parallel_size=options.pipeline_parallel_size,
        pipeline_stages=_stage_sizes(shape, units),
        dtype=shape.dtype.name,
        quantization=_quantization(shape, options),
        kv_cache_dtype=options.kv_cache_dtype,
        page_size=shape.layout.page_size,
        max_model_len=length,
        max_num_seqs=shape.max_num_seqs,
        max_num_batched_tokens=shape.token_budget,
        speculative_budget=min(shape.draft_budget, shape.token_budget),
        units=units,
        pages=pages,
        host_pages=host_pages,
        transfer_buffer_bytes=transfer,
        link_buffer_bytes=link,
        requests=_requests(shape, units, request_length),
        device_bytes=on_device,
        host_bytes=on_host,
        peak_bytes=_peak(on_device, on_host, decided.readings.shared),
    )


def shape_of(model: Model, options: SizeOptions, machine: MemoryInfo) -> WorkloadShape:
    """Checks the options against the model, and fills in the defaults for the machine's device."""
    platform = platforms.named(machine.device)
    dtype = platform.dtype if options.dtype == "auto" else options.dtype
    page_size = options.page_size or platform.page_size
    draft = read_draft_model(model, options)
    if draft and options.draft_model and model.matrix_dtype:
        draft = loader.unwidened(draft, options.draft_model)
    devices, drafts = options.tensor_parallel_size, options.drafts(draft)
    target, *drafting = models_of(model, draft)
    target = target.for_devices(devices)
    with error_context("draft_model"):
        models = target, *(x.for_devices(devices) for x in drafting)
    layout, model_layouts = arrange(models, page_size, dtype, drafts, options.fp8_cache)
    if options.kv_pool_ratio is not None:
        check_ratio("kv_pool_ratio", options.kv_pool_ratio, len(layout.depths))
    if model.encoder and options.transfers_kv:
        raise InputError("an encoder-decoder model cannot be split between workers")
    length = options.max_model_len or model.context_length
    return WorkloadShape(
        models,
        layout,
        model_layouts,
        options.points(layout, options.enable_prefix_caching),
        np.dtype(dtype),
        integer(2, model.context_length)("max_model_len for this model", length),
        options.max_num_seqs or platform.max_num_seqs,
        options.max_num_batched_tokens or platform.max_num_batched_tokens,
        options.draft_budget(drafts, platform, options.max_num_batched_tokens),
        (options.max_loras, options.adapter_rank),
        weight_formats.named(options.quantization),
        machine.on_cpu,
        options.speculative_history,
        slices=_slices(options, layout, model_layouts, dtype),
    )


def _slices(
    options: SizeOptions, layout: Layout, models: Sequence[ModelLayout], dtype: str
) -> tuple[tuple[Model, Layout], ...]:
    if options.pipeline_parallel_size == 1:
        return ()
    for name in "draft_model", "drafter":
        if getattr(options, name):
            raise InputError(
                f"{name} cannot go with pipeline_parallel_size; speculative_tokens alone drafts "
                "from n-grams"
            )
    [whole] = models
    parts = whole.model.slices(options.pipeline_parallel_size)
    return tuple((x, of_slice(x, layout, whole, dtype)[0]) for x in parts)


def _stage_sizes(shape: WorkloadShape, units: int) -> tuple[dict[str, int], ...]:
    return tuple(
        {
            "first_layer": model.first_layer,
            "layers": len(model.layers),
            "weights": estimate.weights_of(shape, model),
            "arena": units * layout.unit_bytes(shape.dtype),
        }
        for model, layout in shape.slices
    )


def check_kernels(model: Model, options: SizeOptions, machine: MemoryInfo) -> None:
    """Refuses what the Pallas kernels cannot run, and names the other options that they can."""

    def refusal(devices: int) -> str | None:
        shape = shape_of(model, options.replace(tensor_parallel_size=devices), machine)
        where = f" as a share on each of {devices} devices" * (devices > 1)
        for name, layout in zip(["this model", "draft_model"], shape.model_layouts, strict=False):
            if isinstance(layout.model, MtpHead):  # Its layer is one of the model's.
                continue
            if cause := kernel_check.refusal(layout, options.fp8_cache, shape.weight_format):
                return f"{name}{where}: {cause}"
        return None

    remedy, devices = "", options.tensor_parallel_size
    if not (cause := refusal(devices)):
        return
    for fewer in (x for x in range(devices // 2, 0, -1) if devices % x == 0):
        with contextlib.suppress(InputError):
            if not refusal(fewer):
                remedy = f"tensor_parallel_size={fewer}, or "
                break
    raise InputError(
        f"the Pallas kernels cannot run {cause}; use {remedy}kernels=xla, which is not exact"
    )


def read_draft_model(model: Model, options: SizeOptions) -> Model | None:
    if options.uses_mtp and not options.draft_model:
        return head_of(model)
    with error_context("draft_model"):
        name = options.draft_model
        return loader.read_model(hub.find(name), options.quantization) if name else None


def after_loading(
    model: Model, options: SizeOptions, machine: MemoryInfo, ranks: int = 1
) -> MemoryInfo:
    """What `machine` will read once so many ranks have loaded the weights, if those fit."""
    shape = shape_of(model, options, machine)
    weights, available = estimate.weights(shape), machine.host_available
    is_split = shape.models[0].devices * options.pipeline_parallel_size > 1
    taken = machine.shared * ranks * max(weights - machine.device_reserved, 0)
    for need, free, place in (weights, machine.device_memory, "device"), (taken, available, "host"):
        if isinstance(free, int) and need > free:
            each = " on each device" * (place == "device" and is_split)
            dtype = options.quantization if shape.weight_format else shape.dtype
            held = "as they are stored" if model.stored_formats else f"in {dtype}"
            needs = f"the weights need {readable(need)}{each} {held}"
            only = f"only {readable(free)} of {place} memory is free"
            remedy = _remedy(machine, _quantization(shape, options)) if place == "device" else ""
            raise InputError(f"{needs}, but {only}{remedy}")
    return dataclasses.replace(
        machine,
        host_available=available - taken if isinstance(available, int) else available,
        device_reserved=max(machine.device_reserved - weights, 0),
    )


def check_update(config: DeviceConfig, new: Weights) -> None:
    """An update that widens the matrices takes memory that no plan has set aside."""
    if not (wide := weight_update.widened(config.model, new)):
        return
    need = nbytes(global_shapes(wide, config.dtype, config.weight_format))
    needs, free = (
        f"these weights need {readable(need)} in {config.dtype}",
        probe.read().host_available,
    )
    remedy = f"give the weights in {config.model.matrix_dtype}, as the Engine has them"
    if config.model.stored_formats != wide.stored_formats:
        remedy = f"start the Engine with quantization={weight_formats.WIDENED}, fp8, int8 or int4"
    if not platforms.current().is_cpu:
        raise InputError(f"{needs}, for which the KV cache has left no room; {remedy}")
    if isinstance(free, int) and need > free:
        raise InputError(f"{needs}, but only {readable(free)} is free; {remedy}")


def decide_quotas(machines: Sequence[MemoryInfo], needs: Needs, weights: int = 0) -> Quotas:
    """What ranks on these machines agree on, whether or not an explicit size fits."""
    plans = [_budget(machine, needs, weights) for machine in machines]
    stacked = jax.tree.map(lambda *ranks: np.stack(ranks), *plans)
    device, host = sizing_rules.agree(stacked)
    tightest = machines[stacked.host.size.argmin()]
    quotas = Quotas(
        readings=tightest,
        device_quota_bytes=int(device.size),
        host_quota_bytes=int(host.size),
        pinned_bytes=0 if tightest.on_cpu else int(host.allocated),
        warnings=(),
        **_quota_fields("", device),
        **_quota_fields("host_", host),
    )
    return quotas if host.size else _without_tier(quotas)


def check_tier(machines: Sequence[MemoryInfo], needs: Needs, weights: int = 0) -> None:
    for machine in machines:
        arena, tier = _budget(machine, needs, weights)
        if tier.fits:
            continue
        message, cause = _too_large(machine, tier), tier.limits._fields[tier.room_bound_by]
        if tier.allocated > tier.size:
            message += f"; it would pin {readable(int(tier.allocated))}, a power of two"
        if cause == "pinned_limit":
            message += "; XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB raises that limit"
        if cause == "host_room" and machine.shared:
            size = readable(int(arena.size))
            message += f"; the arena takes {size} of the same memory (kv_cache_memory_bytes)"
        raise InputError(message)


def _without_tier(quotas: Quotas) -> Quotas:
    """Warns, unless the user turned the tier off."""
    why = f"{readable(quotas.host_quota_bytes)}, bound by {quotas.host_bound_by}"
    warning = (
        f"there is no host tier, since its quota ({why}) holds no page, so preempted requests are "
        "recomputed; set host_cache_bytes to a size, or to 0 to accept this"
    )
    warnings = () if quotas.host_limits.get("host_cache_bytes") == 0 else (warning,)
    return dataclasses.replace(quotas, pinned_bytes=0, warnings=warnings)


def as_size(value: Reading | None) -> Any:
    """A reading or an option as the rules take it."""
    return np.int64(value if isinstance(value, int) else _ABSENT[value or "unused"])


def _budget(machine: MemoryInfo, needs: Needs, weights: int) -> MemoryBudget:
    memory = machine.device_memory
    readings = sizing_rules.Readings(
        host_available=as_size(machine.host_available),
        local_ranks=machine.local_ranks,
        on_cpu=machine.on_cpu,
        integrated=machine.integrated,
        device_free=as_size(max(memory - weights, 0) if isinstance(memory, int) else memory),
        device_reserved=machine.device_reserved,
        memlock=as_size(machine.memlock),
        pinned_limit=as_size(machine.pinned_limit),
    )
    return sizing_rules.plan(readings, needs, gib=2**30)


def _quota_fields(prefix: str, quota: Quota) -> JsonObject:
    limits = {name: int(size) for name, size in quota.limits._asdict().items()}
    return {
        f"{prefix}bound_by": quota.limits._fields[quota.bound_by],
        f"{prefix}limits": {name: x for name, x in limits.items() if x >= 0},
        f"{prefix}dropped": {name: sizing_rules.REASONS[x] for name, x in limits.items() if x < 0},
    }


def _too_large(machine: MemoryInfo, quota: Quota) -> str:
    name, cause = quota.limits._fields[0], quota.limits._fields[quota.room_bound_by]
    free = f"{quota.room} bytes are free for it ({readable(int(quota.room))}, bound by {cause})"
    shared = machine.local_ranks > 1 and cause.startswith("host")
    ranks = f"; {machine.local_ranks} ranks share this host" if shared else ""
    return f"{name} is {readable(int(quota.size))}, but only {free}{ranks}"


def _quotas_and_buffers(
    shape: WorkloadShape, options: SizeOptions, machines: Sequence[MemoryInfo]
) -> tuple[Quotas, int, int]:
    """The quotas and the two buffers, which depend on them, and so come from a first pass."""
    needs, weights = _needs(shape, options), estimate.weights(shape)
    transfer, link = _buffer_bytes(shape, decide_quotas(machines, needs, weights))
    link *= options.transfers_kv
    needs = needs._replace(on_device=needs.on_device + transfer + link)
    for machine in machines:
        if not (arena := _budget(machine, needs, weights).device).fits:
            raise InputError(_too_large(machine, arena))
    check_tier(machines, needs, weights)
    return decide_quotas(machines, needs, weights), transfer, link


def _needs(shape: WorkloadShape, options: SizeOptions) -> Needs:
    layout, unit_bytes = shape.layout, shape.unit_bytes
    one_request = layout.units_for(shape.length, shape.token_budget) * unit_bytes
    unit_upkeep = sum(layout.pages_per_unit) * estimate.page_upkeep(layout.page_size)
    snapshots = shape.points.per_request(shape.length, layout.page_size)
    return Needs(
        kv_cache_memory_bytes=as_size(options.kv_cache_memory_bytes),
        host_cache_bytes=as_size(options.host_cache_bytes),
        on_device=estimate.adapter_slots(shape) + estimate.state(shape) + estimate.scratch(shape),
        on_host=estimate.scheduler(shape, pages=0) + estimate.COMPILATION_BYTES,
        upkeep=ceil_div(PARTS * unit_upkeep, unit_bytes),
        one_request=one_request + _spare_states(shape) * unit_bytes,
        all_requests=shape.max_num_seqs * (one_request + snapshots * unit_bytes),
    )


def _spare_states(shape: WorkloadShape, requests: int = FEW_REQUESTS) -> int:
    """Those beyond the first that so many requests and their snapshots take. Each is a unit."""
    length = min(shape.length, pool_ratio.TYPICAL_LENGTH)
    each = 1 + shape.points.per_request(length, shape.layout.page_size)
    return (min(requests, shape.max_num_seqs) * each - 1) * shape.layout.recurrent


def _host_pages(shape: WorkloadShape, decided: Quotas) -> tuple[int, ...]:
    """As many in each pool of KV, and states to go with them. None if a pool would be empty."""
    size, region = decided.host_quota_bytes, decided.pinned_bytes
    # The slack is for copies in flight and fragments, so that XLA never pins a second region.
    usable = min(size, region - region // 16) if region else size
    layout, length = shape.layout, min(shape.length, pool_ratio.TYPICAL_LENGTH)
    pools = layout.paged + layout.cross
    sheets = usable // (shape.share * layout.sheet_bytes(shape.dtype))
    depth = sum(layout.depths[:pools])
    states: tuple[int, ...] = ()
    if layout.recurrent:
        share = pool_ratio.target(layout, shape.points, np.float64(length))[-1]
        states = (max(int(share * sheets) // layout.depths[-1], 1),)
        sheets -= states[0] * layout.depths[-1]
    return (sheets // depth,) * pools + states if sheets >= depth else ()


def _buffer_bytes(shape: WorkloadShape, decided: Quotas) -> tuple[int, int]:
    """For pages on their way to or from the host tier, and to or from another worker."""
    layout, host_pages = shape.layout, _host_pages(shape, decided)
    one_copy = shape.bytes_of(copies_at_once(layout))
    whole_copy = layout.bytes_of(copies_at_once(layout), shape.dtype)  # Workers send whole pages.
    link = max(min(TRANSFER_BYTES, decided.device_quota_bytes // 16), whole_copy)
    if not host_pages:
        return 0, link
    memory = decided.readings.device_memory
    memory = memory if isinstance(memory, int) else decided.device_quota_bytes
    wanted = min(TRANSFER_BYTES, shape.bytes_of(host_pages), memory // 32)
    if decided.readings.platform.is_small:
        wanted = min(wanted, (memory - estimate.weights(shape)) // 16)
    return max(0 if decided.readings.on_cpu else wanted, 2 * one_copy), link


def _quantization(shape: WorkloadShape, options: SizeOptions) -> str | None:
    """None if the option's default finds nothing quantised."""
    is_plain = options.quantization == weight_formats.AS_STORED and not any(
        x.stored_formats for x in shape.models
    )
    return None if is_plain else options.quantization


def _remedy(machine: MemoryInfo, quantization: str | None) -> str:
    """The end of a message that says that a device's memory is short."""
    remedies = []
    if machine.device == "gpu" and not probe.has_memory_fraction():
        variable = probe.MEMORY_FRACTIONS[0]
        remedies.append(f"{variable}=0.9 lets JAX take more of a GPU than its default 0.75")
    if quantization in (None, weight_formats.WIDENED):
        remedies.append("quantization=fp8, int8 or int4 shrinks the weights")
    return f"; {', and '.join(remedies)}" if remedies else ""


def _length(
    shape: WorkloadShape, decided: Quotas, units: int, asked: int | None, remedy: str
) -> int:
    if asked is None:  # Or the longest request would leave room for its own state alone.
        is_tight = decided.readings.platform.is_small and decided.bound_by == "device_memory"
        spare = _spare_states(shape, shape.max_num_seqs if is_tight else FEW_REQUESTS)
        units -= min(spare, max(units - 1, 0) // 2)
    fits = shape.layout.longest(units, shape.token_budget, shape.length)
    quota = f"the KV cache ({readable(decided.device_quota_bytes)}, bound by {decided.bound_by})"
    if fits < 2:
        least = shape.layout.units_for(2, shape.token_budget)
        needed = least * shape.unit_bytes
        raise InputError(f"{quota} is too small: it needs {needed} bytes{remedy}")
    if asked is not None and fits < asked:
        raise InputError(f"max_model_len is {asked}, but {quota} holds {fits} tokens{remedy}")
    return fits


def _requests(shape: WorkloadShape, units: int, request_length: int | None) -> dict[int, int]:
    shorter = [x for x in SHORTER_LENGTHS if x < shape.length]
    if request_length is not None:
        shorter = [integer(1, shape.length)("request_length", request_length)]
    return {x: estimate.requests_that_fit(shape, units, x) for x in (shape.length, *shorter)}


def _uses(
    shape: WorkloadShape, decided: Quotas, units: int, host_pages: tuple[int, ...], transfer: int
) -> tuple[dict[str, int], dict[str, int]]:
    layout = shape.layout
    # Any pool may come to own every unit, so the scheduler has room for that.
    pages = units * sum(layout.pages_per_unit) + sum(host_pages)
    on_device = {
        "weights": estimate.weights(shape),
        "adapter_slots": estimate.adapter_slots(shape),
        "state": estimate.state(shape),
        "scratch": estimate.scratch(shape),
        "transfer_buffer": transfer,
        "arena": units * shape.unit_bytes,
    }
    return on_device, {
        "process": decided.readings.process_bytes,
        "compilation": estimate.COMPILATION_BYTES,
        "scheduler": estimate.scheduler(shape, pages),
        "host_tier": decided.pinned_bytes or shape.bytes_of(host_pages),
    }


def _peak(on_device: dict[str, int], on_host: dict[str, int], shared: bool) -> int:
    starting = on_host["process"] + shared * on_device["weights"] + estimate.START_UP_BYTES
    return max(starting, sum(on_host.values()) + shared * sum(on_device.values()))
