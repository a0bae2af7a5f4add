"""`schedule` plus `commit` with 256 running requests and a full, evicting cache."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fnllm
from experiments.benchmark.tables import Rows
from fnllm.cache.layout import Layout
from fnllm.scheduler import state as scheduler_state
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.events import Arrival, Events, encode_arrivals, receive
from fnllm.scheduler.plan import NO_TOKEN, Batch, Finish, RunProgress
from fnllm.scheduler.schedule import commit, schedule
from fnllm.scheduler.state import SchedulerState

RUNNING = 256
PAGE_SIZE = 16


def table() -> Rows:
    def figures(device: Any, **more: int) -> tuple[float, ...]:
        ms = step_times(device, pages=100_000, max_model_len=4096, steps=1024, **more)
        return ms.mean(), np.median(ms), ms.max()

    yield "schedule + commit", "mean, ms", "median, ms", "slowest, ms"
    host = jax.devices("cpu")[0]
    for device in dict.fromkeys([host, jax.devices()[0]]):
        for name, per_call in {"a call per step": 1, "16 steps under scan": 16}.items():
            yield f"{device.device_kind}, {name}", *figures(device, per_call=per_call)
    tiered = figures(host, per_call=1, host_pages=100_000)
    yield "cpu, two calls a step, with a host tier as large", *tiered


def step_times(
    device: Any, *, pages: int, max_model_len: int, steps: int, per_call: int, host_pages: int = 0
) -> np.ndarray:
    """Milliseconds a step in each call of a `lax.scan` over `per_call` steps, with no model."""
    config = SchedulerConfig(
        pages=(pages,),
        layout=Layout((1,), 1, 1, PAGE_SIZE),
        host_pages=(host_pages,) * bool(host_pages),
        max_model_len=max_model_len,
        rows=RUNNING + RUNNING // 4,
        max_num_seqs=RUNNING,
        token_budget=2048,
    )
    rng = np.random.default_rng(0)
    add_requests = jax.jit(functools.partial(receive, config), donate_argnums=0)

    def one(state: SchedulerState, _: None) -> tuple[SchedulerState, Any]:
        state, plan, decisions = schedule(config, state, Events())
        state = commit(config, state, plan.batch, _stand_in(state, plan.batch))
        return state, (plan, decisions)

    scanned = jax.jit(lambda state: lax.scan(one, state, length=per_call), donate_argnums=0)
    step = _in_two_calls(config) if host_pages else scanned

    def start(state: SchedulerState, lengths: np.ndarray, new_tokens: int) -> SchedulerState:
        """Runs prompts of these lengths until all are computed."""
        greedy = fnllm.SamplingParams(temperature=0)
        new = [
            Arrival(row, rng.integers(0, 50_000, n), greedy, n + new_tokens)
            for row, n in enumerate(lengths)
        ]
        state = add_requests(
            state, Events(arrivals=encode_arrivals(new, (), RUNNING, RUNNING * 1024))
        )
        for _ in range(lengths.sum() // (config.token_budget - RUNNING) // per_call + 1):
            state, _ = step(state)
        return state

    with jax.default_device(device):
        state = scheduler_state.init(config)
        while state.pools[0].num_free > config.evicted_ahead:
            state = start(state, np.full(RUNNING, 1024), 1)
        state = start(state, rng.integers(16, 64, RUNNING), steps + 64 + per_call)
        times, evicted = [], 0
        for _ in range(steps // per_call):
            began = time.perf_counter()
            state, (_, decisions) = step(state)
            state.serial.block_until_ready()
            times.append(time.perf_counter() - began)
            evicted += np.sum(np.asarray(decisions.evicted) < pages)
    needed = (steps // PAGE_SIZE) * RUNNING - config.evicted_ahead
    if np.sum(np.atleast_2d(decisions.tokens)[-1]) != RUNNING or evicted < needed:
        raise RuntimeError("the measured steps were not all decoding and evicting")
    return 1e3 * np.array(times) / per_call


def _in_two_calls(
    config: SchedulerConfig,
) -> Callable[[SchedulerState], tuple[SchedulerState, Any]]:
    """One step as the Engine takes it, since only the Engine has a host tier."""
    plan_step = jax.jit(lambda state: schedule(config, state, Events()), donate_argnums=0)

    @functools.partial(jax.jit, donate_argnums=0)
    def commit_step(state: SchedulerState, batch: Batch) -> SchedulerState:
        return commit(config, state, batch, _stand_in(state, batch))

    def step(state: SchedulerState) -> tuple[SchedulerState, Any]:
        state, plan, decisions = plan_step(state)
        return commit_step(state, plan.batch), (plan, decisions)

    return step


def _stand_in(state: SchedulerState, batch: Batch) -> RunProgress:
    rows = state.rows
    end = rows.planned[batch.row]
    token = jnp.where(end == rows.length[batch.row], (end * 7919 + batch.row) % 50_000, NO_TOKEN)
    finish = jnp.where(end + 1 == rows.limit[batch.row], int(Finish.LENGTH), 0)
    return RunProgress(*jnp.stack([batch.size, token, finish, 0 * token, 0 * token])[:, None])
