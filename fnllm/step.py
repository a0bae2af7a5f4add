"""The whole engine as one pure function, to run under `jax.jit` and `lax.scan`.

config = configure(model, weights, pages=256, max_model_len=512, max_num_seqs=8)
events = arrive(config, prompts, params, eos_token_ids=[2])
state, out = step(config, weights, init(config), events)
state, outs = lax.scan(lambda state, _: step(config, weights, state), state, length=63)
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from fnllm.arrays import NOWHERE, ceil_div
from fnllm.cache import balance
from fnllm.cache.eviction import EVICTIONS, Eviction
from fnllm.cache.layout import Layout
from fnllm.device import state as device_state
from fnllm.device.compute import forward, sample
from fnllm.device.state import Device, DeviceConfig, compact, enrol, move
from fnllm.errors import InputError
from fnllm.fields import boolean, integer, one_of
from fnllm.models.placement import arrange
from fnllm.models.spec import Model, Weights
from fnllm.sampling import request
from fnllm.sampling.params import SamplingParams
from fnllm.scheduler import arrivals
from fnllm.scheduler import control as control_state
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.control import Control
from fnllm.scheduler.decisions import Decisions, Ledger, Reason
from fnllm.scheduler.events import Events
from fnllm.scheduler.plan import NO_TOKEN
from fnllm.scheduler.policies import POLICIES, Policy
from fnllm.scheduler.schedule import commit, schedule
from fnllm_kernels import Backend

__all__ = ["Events", "Ledger", "Output", "Reason", "arrive", "configure", "init", "step"]


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything that is static in a step."""

    scheduler: SchedulerConfig
    device: DeviceConfig


class State(NamedTuple):
    control: Control
    device: Device


class Output(NamedTuple):
    """A step's results by row. The logprobs count only where there is a token."""

    token: Int32[Array, " rows"]  # -1 where none was sampled.
    finish: Int32[Array, " rows"]  # 0, or in the step that ends a row: 1 stop, 2 length, 3 error.
    logprob: Float32[Array, " rows"]
    top_ids: Int32[Array, "rows 20"]
    top_logprobs: Float32[Array, "rows 20"]
    decisions: Decisions


def step(
    config: Config, weights: Weights, state: State, events: Events | None = None
) -> tuple[State, Output]:
    events = Events() if events is None else jax.tree.map(jnp.asarray, events)
    control, plan, decisions = schedule(config.scheduler, state.control, events)
    device = state.device if events.arrivals is None else enrol(state.device, events.arrivals)
    device = move(config.device, device, plan.moves)
    device, hidden, _ = forward(config.device, weights, device, plan.batch, config.scheduler.budget)
    device, sampled = sample(config.device, weights, device, hidden)
    if control.balance:
        device = compact(config.device, device, plan.compaction)
    control = commit(config.scheduler, control, plan.batch, sampled.progress)

    def by_row(column: Array, fill: int = 0) -> Array:
        empty = jnp.full((config.scheduler.rows, *column.shape[1:]), fill, column.dtype)
        return empty.at[plan.batch.row].set(column, mode="drop")

    return State(control, device), Output(
        token=by_row(sampled.progress.token, NO_TOKEN),
        finish=by_row(sampled.progress.finish),
        logprob=by_row(sampled.logprob),
        top_ids=by_row(sampled.top_ids),
        top_logprobs=by_row(sampled.top_logprobs),
        decisions=decisions,
    )


def init(config: Config) -> State:
    sizes = config.scheduler
    device = device_state.init(config.device, sizes, device_state.rope_tables(config.device, sizes))
    return State(control_state.init(sizes), device)


def configure(
    model: Model,
    weights: Weights,
    *,
    pages: int | Sequence[int],
    max_model_len: int,
    max_num_seqs: int,
    max_num_batched_tokens: int | None = None,
    rows: int | None = None,
    page_size: int | None = None,
    enable_prefix_caching: bool = False,
    policy: Policy = POLICIES["max_utilization"],
    eviction: Eviction = EVICTIONS["lru"],
    kernels: str = "auto",
) -> Config:
    """The options are the Engine's. Of `weights`, only the dtype is read.

    `pages` sizes the arena: in pages that have every layer, or a number for each pool. `rows` is
    how many requests the table holds, running or waiting. It and `max_num_batched_tokens`, which
    every step is padded to, default to `max_num_seqs`. Prefix caching is off unless asked for,
    because `step` cannot tell when the weights have changed.
    """
    if not isinstance(policy, Policy) or not isinstance(eviction, Eviction):
        raise InputError("policy and eviction must be objects, such as fnllm.static_batch()")
    dtype, positive = np.dtype(weights["embedding"].dtype), integer(1, NOWHERE // 2)
    page_size = default_page_size() if page_size is None else positive("page_size", page_size)
    layout, placements = arrange([model], page_size, dtype)
    slots = positive("max_num_seqs", max_num_seqs)
    budget = slots if max_num_batched_tokens is None else max_num_batched_tokens
    budget = positive("max_num_batched_tokens", budget)
    longest = integer(2, model.context_length)("max_model_len", max_model_len)
    scheduler = SchedulerConfig(
        layout=layout,
        pages=_pages_by_pool(layout, pages, longest, budget),
        max_model_len=longest,
        rows=slots if rows is None else positive("rows", rows),
        slots=slots,
        budget=budget,
        prefix_caching=boolean("enable_prefix_caching", enable_prefix_caching),
        policy=policy,
        eviction=eviction,
    )
    return Config(
        scheduler, DeviceConfig(layout, placements, dtype, choose_backend(kernels, dtype))
    )


def _pages_by_pool(layout: Layout, pages: Any, longest: int, budget: int) -> tuple[int, ...]:
    """Whole units, of which each pool has enough for one request."""
    positive, depth = integer(1, NOWHERE // 2), sum(layout.depths)
    least = layout.least_units(longest, budget)
    if not isinstance(pages, Sequence):
        need = ceil_div(sum(least) * layout.unit_sheets, depth)
        if positive("pages", pages) < need:
            raise InputError(f"max_model_len needs {need} pages, but there are {pages}")
        units = pages * depth // layout.unit_sheets
        return balance.first_pages(layout, units, longest, budget, ratio=None)
    if len(pages) != len(layout.depths):
        raise InputError(f"pages must be a number, or one for each of {len(layout.depths)} pools")
    for given, need in zip(pages, layout.most_pages(longest, budget), strict=True):
        if positive("pages", given) < need:
            raise InputError(f"max_model_len needs {need} pages, but there are {given}")
    return tuple(ceil_div(int(x), n) * n for x, n in zip(pages, layout.pages_per_unit, strict=True))


def arrive(
    config: Config,
    prompts: Sequence[Sequence[int]],
    params: SamplingParams | Sequence[SamplingParams],
    *,
    eos_token_ids: Sequence[int],
    rows: Sequence[int] | None = None,
    cache_salt: str = "",
) -> Events:
    """The event that puts prompts into `rows`, by default 0, 1, 2... Call it outside `jit`."""
    sizes, vocab = config.scheduler, config.device.model.vocab_size
    each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
    rows = range(len(prompts)) if rows is None else rows
    if not 0 < len(prompts) == len(each) == len(rows) == len(set(rows)):
        raise InputError("give at least one prompt, and for each a SamplingParams and its own row")
    eos = request.eos_ids("eos_token_ids", eos_token_ids, vocab)
    longest, new = sizes.max_model_len, []
    for row, prompt, given in zip(rows, prompts, each, strict=True):
        ids = request.token_ids("prompt", prompt, vocab, longest - 1)
        p: Any = request.resolve(given, {}, vocab, longest - len(ids))
        if p.stop or p.n > 1:
            raise InputError(
                "`step` has no text and one sequence per row: stop and n need an Engine"
            )
        row = integer(0, sizes.rows - 1)("each row", row)
        new.append(arrivals.Arrival(row, ids, p, len(ids) + p.max_tokens, cache_salt=cache_salt))
    return Events(arrivals=arrivals.encode(new, eos, len(new), sum(len(x.prompt) for x in new)))


def default_page_size() -> int:
    return 16 if jax.default_backend() == "cpu" else 64


def choose_backend(kernels: str, dtype: np.dtype) -> Backend:
    """Pallas where it can run, unless `kernels` says which."""
    one_of("auto", "pallas", "portable")("kernels", kernels)
    device = jax.devices()[0]
    can_run = getattr(device, "compute_capability", None) == "9.0" and dtype == jnp.bfloat16
    if kernels == "pallas" and not can_run:
        here = f"{dtype} on {device.device_kind}"
        raise InputError(f"the Pallas kernels need bfloat16 on a Hopper GPU, not {here}")
    return Backend.PALLAS if can_run and kernels != "portable" else Backend.PORTABLE
