"""The scheduler's executables, which run on the CPU device."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnllm.runtime.aot import Executable, ExecutableFactory
from fnllm.runtime.executable_cache import ExecutableCache
from fnllm.runtime.flat_buffer import FlatBuffer, pack
from fnllm.runtime.request_table import blank_columns
from fnllm.scheduler import arrivals, events, plan, queue_order, schedule, shadow, transfers
from fnllm.scheduler import control as control_state
from fnllm.scheduler.config import Gates, SchedulerConfig
from fnllm.scheduler.control import Control
from fnllm.scheduler.events import Arrivals, Events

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
        def plan_step(control: Control, clock: jax.Array) -> tuple[Any, ...]:
            control, new, decisions = schedule.schedule(config, control, Events(clock))
            copies = pack((new.stores, new.snapshots, new.loads, new.compaction))
            return control, new.moves, pack(new.batch), copies, pack((decisions, new.moves.total))

        def commit(control: Control, packed: FlatBuffer, progress: Any) -> Any:
            batch = packed.unpack()
            new = schedule.commit(config, control, batch, plan.Progress(*progress))
            return new, schedule.is_current(control, batch)

        def order(control: Control, columns: jax.Array) -> queue_order.Order:
            return queue_order.order(config.policy, control, queue_order.Queued(*columns))

        # It must not hold `self`: in a cycle, a dropped set keeps its memory mappings for long.
        def beside(other: SchedulerConfig) -> ShadowExecutables:
            def compare(control: Control, report: FlatBuffer, *rest: Any) -> shadow.ShadowTally:
                return shadow.compare(other, control, report.unpack()[0], *rest)

            tally = jax.eval_shape(lambda: shadow.init(other, shadow.When.ALWAYS, False))
            ask = program(functools.partial(shadow.ask, other), control, tally, scalar)
            report, answer = planning.traced.out_info[-1], ask.traced.out_info
            return ShadowExecutables(ask, program(compare, control, report, tally, answer))

        options = QUICK_TO_COMPILE if quick else QUICK_TO_RUN
        self.factory = program = ExecutableFactory(jax.local_devices(backend="cpu")[0], options)
        self.shadow = functools.lru_cache(SHADOWS_KEPT)(beside)
        gates = jax.tree.map(np.int32, config.gates)
        self.init = program(functools.partial(control_state.init, config), gates)
        control, scalar = self.init.traced.out_info, jax.ShapeDtypeStruct((), jnp.int32)
        nobody: Any = np.zeros(config.rows, bool)
        ratio: Any = np.zeros(len(config.pages), np.float32)
        self.no_news = Events(None, nobody, encode(config, [], ()), ratio, nobody)
        if config.gates:
            self.no_news = self.no_news._replace(received=nobody, failed=nobody)
        self.order = program(order, control, blank_columns())
        self.holdings = program(transfers.holdings, control, scalar)
        receive = functools.partial(events.receive, config)
        self.receive = program(receive, control, self.no_news, donate=0)
        self.flush = program(receive, control, Events(flushed=nobody[0]), donate=0)
        self.schedule = planning = program(plan_step, control, scalar, donate=0)
        zero: Any = np.zeros((config.results, config.runs), np.int32)
        self.no_progress = np.stack(plan.Progress(zero, zero + plan.NO_TOKEN, zero, zero, zero))
        self.commit = program(commit, control, packed_batch(config), self.no_progress, donate=0)


def scheduler_executables_for(config: SchedulerConfig, quick: bool) -> SchedulerExecutables:
    return shared(canonical(config), quick)


def canonical(config: SchedulerConfig) -> SchedulerConfig:
    """Without what no program depends on: a sheet's shape, and the gates, which are state."""
    layout = dataclasses.replace(config.layout, kv_heads=1, head_dim=1, parts=1)
    return dataclasses.replace(config, layout=layout, gates=config.gates and Gates())


shared = ExecutableCache(SchedulerExecutables)


def encode(config: SchedulerConfig, new: list[arrivals.Arrival], eos: tuple[int, ...]) -> Arrivals:
    return arrivals.encode(new, eos, ARRIVALS_AT_ONCE, config.max_model_len)


def packed_batch(config: SchedulerConfig) -> FlatBuffer:
    """The shape of a batch on its way to the accelerator."""
    return jax.eval_shape(lambda: pack(plan.no_batch(config)))
