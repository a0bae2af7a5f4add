"""From options and memory readings to weights and a step's configuration."""

import dataclasses
import logging
import os
from pathlib import Path

import jax
import psutil

from fnllm import step
from fnllm.arrays import ceil_div
from fnllm.cache import sizing
from fnllm.engine.options import Options
from fnllm.errors import InputError, blame
from fnllm.fields import integer
from fnllm.models import checkpoint, hub, spec
from fnllm.models.spec import Model, Weights
from fnllm_kernels import Backend

log = logging.getLogger("fnllm")

MODEST_CPU_BYTES = 2**29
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


def load(name: hub.ModelName, model: Model, options: Options) -> tuple[Model, Weights]:
    """The weights of `model`, once the options that need none have been checked against it."""
    dtype = checkpoint.resolve_dtype(options.dtype)
    step.choose_backend(options.kernels, dtype)
    if options.max_model_len is not None:
        integer(2, model.context_length)("max_model_len for this model", options.max_model_len)
    if options.load_format == "dummy":
        return model, spec.random_weights(model, dtype)
    return checkpoint.load(name, dtype)


def configure(
    model: Model, weights: Weights, options: Options
) -> tuple[step.Config, sizing.Sizing]:
    slots = options.max_num_seqs or (32 if on_cpu() else 256)
    budget = options.max_num_batched_tokens or (256 if on_cpu() else 2048)
    rows = slots + max(4, slots // 4)  # The spare rows let a policy choose among those waiting.
    page_size = options.page_size or step.default_page_size()
    page_bytes = step.layout_of(model, page_size).page_bytes(weights["embedding"].dtype)
    longest = options.max_model_len or model.context_length
    plan = sizing.plan(
        _limits(
            options.kv_cache_memory_bytes,
            slots,
            request_bytes=ceil_div(longest, page_size) * page_bytes,
            working_bytes=_working_bytes(model, rows, min(slots, budget), budget, longest),
        ),
        page_bytes=page_bytes,
        page_size=page_size,
        context_length=model.context_length,
        max_model_len=options.max_model_len,
    )
    if plan.max_model_len < longest:
        log.warning("max_model_len is %d, since the KV cache holds no more", plan.max_model_len)
    config = step.configure(
        model,
        weights,
        pages=plan.pages,
        max_model_len=plan.max_model_len,
        max_num_seqs=slots,
        max_num_batched_tokens=budget,
        rows=rows,
        page_size=page_size,
        enable_prefix_caching=options.enable_prefix_caching,
        policy=options.policy,
        eviction=options.eviction,
        kernels=options.kernels,
    )
    if config.device.backend is Backend.PORTABLE and not on_cpu():
        log.warning("the portable kernels are slow on an accelerator, and exact only on a CPU")
    burst = options.num_scheduler_steps or _default_burst(weights)
    return step.Config(dataclasses.replace(config.scheduler, burst=burst), config.device), plan


def _default_burst(weights: Weights) -> int:
    """Enough steps to outlast a dispatch. More would only delay arrivals and streamed text."""
    weight_bytes = sum(x.nbytes for x in jax.tree.leaves(weights))
    return 1 if on_cpu() else min(max(BURST_BYTES // weight_bytes, 1), 8)


def _limits(
    given: int | None, slots: int, request_bytes: int, working_bytes: int
) -> dict[str, int]:
    stats = None if on_cpu() else jax.devices()[0].memory_stats()
    if stats:
        left = stats["bytes_limit"] - stats["bytes_in_use"] - working_bytes
    else:
        left = psutil.virtual_memory().available - working_bytes
    if given is not None:
        if given > left:
            raise InputError(f"kv_cache_memory_bytes is {given}, but only {left} bytes are free")
        return {"kv_cache_memory_bytes": given}
    if stats:
        return {"device_memory": int(0.9 * left)}
    return {
        "max_num_seqs": slots * request_bytes,
        "host_memory": left // 4,
        "cpu_default": max(MODEST_CPU_BYTES, request_bytes),
    }


def _working_bytes(model: Model, rows: int, runs: int, budget: int, longest: int) -> int:
    """An upper estimate of the per-row state and of the largest step's scratch."""
    widest = max(2 * layer.feed_forward.width for layer in model.layers) + 8 * model.width
    state = rows * (model.padded_vocab + 2 * longest) + longest * model.layers[0].mixer.head_dim
    return 4 * (state + 6 * runs * model.padded_vocab + 2 * budget * widest)
