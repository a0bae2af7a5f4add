"""The small fixed set of executables that the Engine runs. Each is compiled on first use."""

import concurrent.futures
import copy
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnllm.device import compute
from fnllm.device import state as device_state
from fnllm.engine.layered import LayeredForward
from fnllm.engine.packing import Packed, pack
from fnllm.engine.program import Program
from fnllm.models import rope
from fnllm.models.forward import ropes as ropes_of
from fnllm.models.spec import Weights, weight_shapes
from fnllm.scheduler import arrivals, events, plan, schedule
from fnllm.scheduler import control as control_state
from fnllm.scheduler.control import Control, SchedulerConfig
from fnllm.scheduler.events import Arrivals, Events
from fnllm.step import Config
from fnllm_kernels import Ragged

ARRIVALS_AT_ONCE = 32
# This pass counts the arena once for each kernel that updates it in place, and then recomputes
# small things in every layer to save the memory that it thinks is short. No bit depends on it.
_NO_REMATERIALIZATION = {"xla_disable_hlo_passes": "rematerialization"}
# Beside a model on the CPU the scheduler's speed does not show, but the time to compile it does.
_QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}


class HostPrograms:
    """The scheduler's functions, on the CPU device."""

    def __init__(self, config: SchedulerConfig) -> None:
        def plan_step(control: Control, clock: jax.Array) -> tuple[Any, ...]:
            control, (moves, batch), decisions = schedule.schedule(config, control, Events(clock))
            return control, moves, pack(batch), pack((decisions, moves.total))

        def commit_steps(control: Control, packed: Packed, progress: Any, steps: Any) -> Any:
            def commit(i: int, control: Control) -> Control:
                return schedule.commit(config, control, batch, plan.Progress(*progress[:, i]))

            batch = packed.unpack()
            return lax.fori_loop(0, steps, commit, control), schedule.is_current(control, batch)

        options = _QUICK_TO_COMPILE if jax.default_backend() == "cpu" else {}
        program = functools.partial(Program, jax.devices("cpu")[0], options)
        self.init = program(functools.partial(control_state.init, config))
        control, scalar = self.init.traced.out_info, jax.ShapeDtypeStruct((), jnp.int32)
        cancelled: Any = jax.ShapeDtypeStruct((config.rows,), bool)
        news = Events(None, cancelled, encode(config, [], ()))
        receive = functools.partial(events.receive, config)
        self.receive = program(receive, control, news, donate=0)
        self.schedule = program(plan_step, control, scalar, donate=0)
        _, self.moves, self.batch, _ = self.schedule.traced.out_info
        self.progress_shape = len(plan.Progress._fields), config.burst, config.runs
        progress = jax.ShapeDtypeStruct(self.progress_shape, jnp.int32)
        self.commit = program(commit_steps, control, self.batch, progress, scalar, donate=0)


class Programs:
    def __init__(self, config: Config) -> None:
        sizes, core = config.scheduler, config.device
        self.host = HostPrograms(sizes)
        program = functools.partial(Program, jax.devices()[0], _NO_REMATERIALIZATION)
        weights = weight_shapes(core.model, core.dtype)
        ropes = tuple(rope.table_shape(x, sizes.max_model_len) for x in ropes_of(core.model))
        self.init = program(functools.partial(device_state.init, core, sizes), ropes)
        state = self.init.traced.out_info

        @functools.cache
        def forward(tokens: int) -> Program | LayeredForward:
            if jax.default_backend() == "cpu":
                return LayeredForward(program, core, tokens, weights, state, self.host.batch)

            def forward(weights: Weights, state: Any, batch: Packed) -> Any:
                return compute.forward(core, weights, state, batch.unpack(), tokens)

            return program(forward, weights, state, self.host.batch, donate=1)

        def sample(runs: int, plain: bool) -> Program:
            def sample(weights: Weights, state: Any, hidden: compute.Hidden) -> Any:
                state, sampled = compute.sample(core, weights, state, hidden, plain)
                return state, pack(jax.tree.map(lambda x: x[None], sampled))

            return program(sample, weights, state, hidden(runs, runs), donate=1)

        def burst(runs: int, plain: bool) -> Program:
            def burst(weights: Weights, state: Any, batch: Packed) -> Any:
                state, sampled = compute.burst(
                    core, weights, state, batch.unpack(), runs=runs, steps=sizes.burst, plain=plain
                )
                return state, pack(sampled)

            return program(burst, weights, state, self.host.batch, donate=1)

        def hidden(runs: int, tokens: int) -> compute.Hidden:
            column: Any = jax.ShapeDtypeStruct((runs,), jnp.int32)
            states: Any = jax.ShapeDtypeStruct((tokens, core.model.width), core.dtype)
            return compute.Hidden(Ragged(column, column, column), states)

        self.sizes = step_sizes(sizes.budget)
        self.burst_sizes = sorted({min(8, sizes.runs), sizes.burst_runs}) if sizes.burst > 1 else []
        runs = {tokens: min(tokens, sizes.runs) for tokens in self.sizes}
        score = functools.partial(compute.score, core)
        self.enrol = program(device_state.enrol, state, encode(sizes, [], ()), donate=0)
        self.move = program(device_state.move, state, self.host.moves, donate=0)
        self.forward = forward
        self.sample = {(n, p): sample(n, p) for n in set(runs.values()) for p in (True, False)}
        self.burst = {(n, p): burst(n, p) for n in self.burst_sizes for p in (True, False)}
        self.score = {n: program(score, weights, state, hidden(runs[n], n)) for n in self.sizes}

    def compile(self, *, every_size: bool) -> None:
        """Compiles, side by side, what any request needs, and on request all the rest."""
        wanted: list[Any] = [
            self.host.schedule,
            self.host.commit,
            self.host.receive,
            self.enrol,
            self.move,
        ]
        if every_size:
            wanted += map(self.forward, self.sizes)
            tables: Any = self.burst, self.sample, self.score
            wanted += [program for table in tables for program in table.values()]
        with concurrent.futures.ThreadPoolExecutor() as threads:
            list(threads.map(lambda program: program.compile(), wanted))


@functools.lru_cache(maxsize=32)
def programs_for(config: Config) -> Programs:
    """Engines share their executables, which hold no arrays. Only the host's depend on policies."""
    plain = dataclasses.replace(
        config.scheduler, policy=SchedulerConfig.policy, eviction=SchedulerConfig.eviction
    )
    if plain == config.scheduler:
        return Programs(config)
    programs = copy.copy(programs_for(Config(plain, config.device)))
    programs.host = HostPrograms(config.scheduler)
    return programs


def step_sizes(budget: int) -> tuple[int, ...]:
    """The token counts that steps are padded to: powers of two from 8, and the budget itself."""
    return *(2**i for i in range(budget.bit_length()) if 8 <= 2**i < budget), budget


def encode(config: SchedulerConfig, new: list[arrivals.Arrival], eos: tuple[int, ...]) -> Arrivals:
    return arrivals.encode(new, eos, ARRIVALS_AT_ONCE, config.max_model_len)
