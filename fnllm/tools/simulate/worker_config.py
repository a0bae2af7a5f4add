"""From a model and options to what each simulated worker is made from."""

import dataclasses
from typing import NamedTuple

import numpy as np

from fnllm import platforms
from fnllm.arrays import ceil_div
from fnllm.config.options import EngineOptions
from fnllm.core import startup
from fnllm.errors import InputError
from fnllm.memory import estimate, planner
from fnllm.memory.memory_plan import FORMATS, IN_FORCE, MemoryPlan, readable
from fnllm.memory.probe import MemoryInfo
from fnllm.models.weights import weight_shapes
from fnllm.runtime import scheduler_overrides
from fnllm.runtime.shadow_runner import ShadowConfig
from fnllm.scheduler.config import SchedulerConfig
from fnllm.tools.simulate import cost_model
from fnllm.tools.simulate.cost_model import Costs, ModelProfile, StepWork
from fnllm.tools.simulate.options import OF_MODEL, OF_WORKER, Hardware
from fnllm.tools.workloads.workload import Workload
from fnllm.tracing.header import CUSTOM
from fnllm.tracing.reader import Trace
from fnllm.validation import JsonObject

ALLOCATOR_SHARE = 0.75  # Of a GPU's memory, by JAX's default.
FEW_PAGES = 2**16  # A cache of no more is kept whole, so that runs share their programs.
LONGEST_STEP = 9000  # Seconds. Their femtoseconds must fit in 63 bits.


class WorkerConfig(NamedTuple):
    """What the workers of one role have in common."""

    options: EngineOptions
    config: SchedulerConfig
    shadow: ShadowConfig | None
    stages: int
    overlap: bool
    costs: Costs
    profile: ModelProfile
    sizing: MemoryPlan
    host_bytes: int  # What one worker takes on the machine that simulates it.

    def describe(self) -> JsonObject:
        layout = self.config.layout
        page = layout.bytes_of((1,) * layout.paged, self.sizing.dtype)
        return {name: getattr(self.sizing, name) for name in IN_FORCE} | {
            "num_scheduler_steps": self.config.burst,
            "pipeline_stages": self.stages,
            "overlap": self.overlap,
            "kv_bytes_per_token": page // layout.page_size,
            "pages": list(self.sizing.pages),
            "host_pages": list(self.sizing.host_pages),
            "costs": self.costs._asdict(),
        }


def build(
    profile: ModelProfile,
    workload: Workload,
    options: EngineOptions,
    hardware: Hardware,
    fitted: Costs | None,
) -> WorkerConfig:
    """Sizes a worker as an Engine on that hardware would size itself."""
    profile, given = profile.with_option(options.quantization), options
    model, device = profile.model, hardware.device
    # Tables cost time in proportion to their length, so they are no longer than the workload needs.
    longest = int(np.max(workload.input_length + workload.output_length))
    length = options.max_model_len or min(model.context_length, 1 << (longest - 1).bit_length())
    model = dataclasses.replace(model, context_length=length)
    options = options.replace(
        host_cache_bytes=options.host_cache_bytes or 0,
        pipeline_parallel_size=hardware.pipeline_stages,
        overlap=options.overlaps(platforms.GPU),
    )
    startup.check_pipeline(options)
    shape = planner.shape_of(model, options, machine := MemoryInfo(device="gpu"))
    weights = profile.held_bytes(shape.dtype, shape.weight_format)
    weights = weights * estimate.weights(shape) // estimate.weights_of(shape, model)  # A stage's.
    if options.kv_cache_memory_bytes is None:
        memory = int(ALLOCATOR_SHARE * device.memory)
        if weights >= memory:
            raise InputError(
                f"the weights need {readable(weights)}, but a device has {readable(memory)}; give "
                "more pipeline_stages, a larger device, or kv_cache_memory_bytes"
            )
        # The plan takes an Engine's weights out of this again.
        machine = MemoryInfo(device="gpu", device_memory=memory - weights + estimate.weights(shape))
    sizing = planner.plan(model, options, [machine])
    if hardware.pipeline_stages == 1 and not options.num_scheduler_steps:
        steps = startup.default_burst(model, weights, platforms.GPU)
        options = options.replace(num_scheduler_steps=steps)
    shapes = weight_shapes(model, sizing.dtype)
    config = _trimmed(startup.configure(model, None, shapes, options, sizing).scheduler, workload)
    format = shape.weight_format
    costs = fitted or cost_model.roofline(profile, config.layout, sizing.dtype, device, format)
    costs = costs._replace(**hardware.costs or {})
    _check_step_time(config, costs, profile.sparsity)
    pages = config.units * sum(config.layout.pages_per_unit) + sum(config.host_pages)
    return WorkerConfig(
        given,
        config,
        scheduler_overrides.shadow_config(config, options),
        hardware.pipeline_stages,
        options.overlaps(platforms.GPU),
        costs,
        profile,
        sizing,
        estimate.scheduler(shape._replace(length=sizing.max_model_len), pages),
    )


def options_from_trace(trace: Trace, keywords: JsonObject, stages: int) -> JsonObject:
    """The options that make a worker like the engine that a trace is of, unless they are given."""
    header, names = trace.header, (*OF_MODEL, *OF_WORKER)
    with trace.blaming():
        known = {**header.options, **header.sizing}
        recorded = {name: known[name] for name in names if known.get(name) is not None} | {
            "kv_cache_memory_bytes": known["device_quota_bytes"],
            "host_cache_bytes": known["host_quota_bytes"] * bool(trace.config.host_pages),
            "num_scheduler_steps": trace.config.burst if stages == 1 else 1,
            "overlap": header.overlap,
        }
    for name, value in recorded.items():
        if value == CUSTOM and name not in keywords:
            raise InputError(f"the run had a custom {name}; give {name} again, or a built-in one")
    for name in FORMATS:
        if (was := recorded.get(name)) != keywords.get(name, was):
            raise InputError(f"the run's {name} was {was}, so its costs hold for no other {name}")
    return recorded | keywords


def _trimmed(config: SchedulerConfig, workload: Workload) -> SchedulerConfig:
    """Without the pages that the whole workload could not fill, which would only take memory."""
    lengths = workload.input_length + workload.output_length
    fillable = int(np.sum(ceil_div(lengths[lengths <= config.max_model_len], config.page_size)))
    if len(config.pages) > 1:  # Then a pool's share of the arena matters too.
        return config
    most = max(fillable + config.max_pages, FEW_PAGES)
    return dataclasses.replace(config, pages=(min(config.pages[0], most),))


def _check_step_time(config: SchedulerConfig, costs: Costs, sparsity: int) -> None:
    rows, tokens = config.runs, config.token_budget
    context = sum(config.layout.depths) * config.max_model_len
    copied = len(config.pages) * (config.most_stored + config.most_loaded)
    per_step = rows, tokens, sparsity, rows * context, tokens * context
    most = StepWork._make(np.array([config.rows, copied, config.burst, *per_step], float))
    seconds = cost_model.on_host(costs, most) + cost_model.on_device(costs, most)
    if seconds > LONGEST_STEP:
        raise InputError(
            f"at these costs a step could take {seconds:.0f} s; the limit is {LONGEST_STEP}"
        )
