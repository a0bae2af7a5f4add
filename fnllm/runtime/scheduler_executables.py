"""The scheduler's executables, which run on the CPU device."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from fnllm.runtime import queued_prefixes
from fnllm.runtime.aot import Executable, ExecutableFactory
from fnllm.runtime.executable_cache import ExecutableCache
from fnllm.runtime.flat_buffer import FlatBuffer, pack
from fnllm.runtime.request_table import Order, blank_columns, order_queue
from fnllm.scheduler import events, plan, schedule, shadow, transfers
from fnllm.scheduler import state as scheduler_state
from fnllm.scheduler.config import SchedulerConfig, TransferLimits
from fnllm.scheduler.events import Arrival, Arrivals, Events, encode_arrivals
from fnllm.scheduler.state import SchedulerState

ARRIVALS_AT_ONCE = 32
SHADOWS_KEPT = 4
# The older code generator takes half the time, and its code is no slower. JAX 0.11 removed it.
QUICK_TO_RUN = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# Beside a model on the CPU the scheduler's speed does not show, but the time to compile it does.
QUICK_TO_COMPILE = QUICK_TO_RUN | {"xla_backend_optimization_level": 0}


class ShadowExecutables(NamedTuple):
    ask: Executable
    compare: Executable


class SchedulerExecutables:
    def __init__(self, config: SchedulerConfig, quick: bool) -> None:
        def plan_step(state: SchedulerState, clock: jax.Array) -> tuple[PyTree, ...]:
            state, planned, decisions = schedule.schedule(config, state, Events(clock))
            copies = pack((planned.stores, planned.snapshots, planned.loads, planned.compaction))
            report = pack((decisions, planned.new_rows.total))
            return state, pack(planned.new_rows), pack(planned.batch), copies, report

        def commit(
            state: SchedulerState, batch: plan.Batch, progress: jax.Array
        ) -> tuple[SchedulerState, jax.Array]:
            new = schedule.commit(config, state, batch, plan.RunProgress(*progress))
            return new, schedule.is_current(state, batch)

        def order(state: SchedulerState, columns: jax.Array) -> Order:
            return order_queue(config, state, columns)

        # It must not hold `self`: in a cycle, a dropped set keeps its memory mappings for long.
        def for_shadow(other: SchedulerConfig) -> ShadowExecutables:
            def compare(state: SchedulerState, report: PyTree, *rest: PyTree) -> shadow.ShadowTally:
                return shadow.compare(other, state, report[0], *rest)

            tally = jax.eval_shape(lambda: shadow.init(other, shadow.ShadowWhen.ALWAYS, False))
            ask = factory(functools.partial(shadow.ask, other), state, tally, scalar)
            report, answer = planning.out_info[-1], ask.out_info
            return ShadowExecutables(ask, factory(compare, state, report, tally, answer))

        options = QUICK_TO_COMPILE if quick else QUICK_TO_RUN
        self.factory = factory = ExecutableFactory(jax.local_devices(backend="cpu")[0], options)
        self.shadow = functools.lru_cache(SHADOWS_KEPT)(for_shadow)
        gates = jax.tree.map(np.int32, config.gates)
        self.init = factory(functools.partial(scheduler_state.init, config), gates)
        state, scalar = self.init.out_info, jax.ShapeDtypeStruct((), jnp.int32)
        no_rows: PyTree = np.zeros(config.rows, bool)
        ratio: PyTree = np.zeros(len(config.pages), np.float32)
        no_arrivals = encode(config, [], ())
        self.no_events = Events(None, no_rows, no_arrivals, ratio, no_rows, outdated=no_rows)
        self.no_events = self.no_events._replace(**dict.fromkeys(events.MASK_EVENTS, no_rows))
        if config.gates:
            self.no_events = self.no_events._replace(received=no_rows, failed=no_rows)
        self.order = factory(order, state, blank_columns())
        self.prefixes = queued_prefixes.executables(config, factory, state)
        self.holdings = factory(transfers.holdings, state, scalar)
        receive = functools.partial(events.receive, config)
        self.receive = factory(receive, state, self.no_events, donate=0)
        self.flush = factory(receive, state, Events(flushed=no_rows[0]), donate=0)
        no_change = Events(adapter_change=events.encode_adapter_change([], config.rows))
        self.change_adapters = factory(receive, state, no_change, donate=0)
        self.schedule = planning = factory(plan_step, state, scalar, donate=0)
        zero: PyTree = np.zeros((config.results, config.runs), np.int32)
        self.no_progress = np.stack(plan.RunProgress(zero, zero + plan.NO_TOKEN, zero, zero, zero))
        self.commit = factory(commit, state, packed_batch(config), self.no_progress, donate=0)


def canonical(config: SchedulerConfig) -> SchedulerConfig:
    """Without what no executable depends on: a sheet's shape, and the gates, which are state."""
    layout = dataclasses.replace(config.layout, kv_heads=1, head_dim=1, parts=1)
    return dataclasses.replace(config, layout=layout, gates=config.gates and TransferLimits())


shared = ExecutableCache(SchedulerExecutables)


def encode(config: SchedulerConfig, new: list[Arrival], eos: tuple[int, ...]) -> Arrivals:
    return encode_arrivals(new, eos, ARRIVALS_AT_ONCE, config.max_model_len)


def packed_batch(config: SchedulerConfig) -> FlatBuffer:
    """The shape of a batch on its way to the accelerator."""
    return jax.eval_shape(lambda: pack(plan.no_batch(config)))
