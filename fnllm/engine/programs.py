"""The small fixed set of executables that the Engine runs. Each is compiled on first use."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import SingleDeviceSharding

from fnllm.device import compute
from fnllm.device import state as device_state
from fnllm.engine.packing import Packed, pack
from fnllm.models.spec import Weights, weight_shapes
from fnllm.scheduler import arrivals, events, plan, schedule
from fnllm.scheduler import control as control_state
from fnllm.scheduler.control import Control, SchedulerConfig
from fnllm.scheduler.events import Arrivals, Events
from fnllm.step import Config
from fnllm_kernels import Backend, Ragged

ARRIVALS_AT_ONCE = 32
# This pass counts the arena once for each kernel that updates it in place, and then recomputes
# small things in every layer to save the memory that it thinks is short. No bit depends on it.
_COMPILER_OPTIONS = {"xla_disable_hlo_passes": "rematerialization"}


class Program:
    """A function compiled ahead of time for one device, so that no call can recompile it."""

    def __init__(self, fn: Callable[..., Any], device: Any, *args: Any, donate: Any = ()) -> None:
        def describe(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=SingleDeviceSharding(device))

        self._jitted = jax.jit(
            fn, donate_argnums=donate, out_shardings=SingleDeviceSharding(device)
        )
        self._args = jax.tree.map(describe, args)
        self._compiled: Any = None

    @functools.cached_property
    def traced(self) -> Any:
        return self._jitted.trace(*self._args)

    def compile(self) -> Any:
        if self._compiled is None:
            self._compiled = self.traced.lower().compile(_COMPILER_OPTIONS)
        return self._compiled

    def __call__(self, *args: Any) -> Any:
        return self.compile()(*args)


class HostPrograms:
    """The scheduler's functions, on the CPU device."""

    def __init__(self, config: SchedulerConfig, device: Any) -> None:
        def plan_step(control: Control, clock: jax.Array) -> tuple[Any, ...]:
            control, (moves, batch), decisions = schedule.schedule(config, control, Events(clock))
            return control, moves, pack(batch), pack((decisions, moves.total))

        def commit_steps(control: Control, packed: Packed, progress: Any, steps: Any) -> Any:
            def commit(i: int, control: Control) -> Control:
                return schedule.commit(config, control, batch, plan.Progress(*progress[:, i]))

            batch = packed.unpack()
            return lax.fori_loop(0, steps, commit, control), schedule.is_current(control, batch)

        self.init = Program(functools.partial(control_state.init, config), device)
        control, scalar = self.init.traced.out_info, jax.ShapeDtypeStruct((), jnp.int32)
        cancelled: Any = jax.ShapeDtypeStruct((config.rows,), bool)
        news = Events(None, cancelled, encode(config, [], ()))
        receive = functools.partial(events.receive, config)
        self.receive = Program(receive, device, control, news, donate=0)
        self.schedule = Program(plan_step, device, control, scalar, donate=0)
        _, self.moves, self.batch, _ = self.schedule.traced.out_info
        self.progress_shape = len(plan.Progress._fields), config.burst, config.runs
        progress = jax.ShapeDtypeStruct(self.progress_shape, jnp.int32)
        self.commit = Program(commit_steps, device, control, self.batch, progress, scalar, donate=0)


class Programs:
    def __init__(self, config: Config) -> None:
        sizes, core = config.scheduler, config.device
        self.cpu, self.accelerator = jax.devices("cpu")[0], jax.devices()[0]
        self.host = HostPrograms(sizes, self.cpu)
        weights = weight_shapes(core.model, core.dtype)
        state = jax.eval_shape(functools.partial(device_state.init, core, sizes))

        def program(fn: Callable[..., Any], *args: Any, donate: Any = ()) -> Program:
            return Program(fn, self.accelerator, *args, donate=donate)

        def forward(tokens: int) -> Program:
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

        self.sizes = step_sizes(sizes.budget, core.backend)
        self.burst_sizes = sorted({min(8, sizes.runs), sizes.burst_runs}) if sizes.burst > 1 else []
        runs = {tokens: min(tokens, sizes.runs) for tokens in self.sizes}
        score = functools.partial(compute.score, core)
        self.enrol = program(device_state.enrol, state, encode(sizes, [], ()), donate=0)
        self.move = program(device_state.move, state, self.host.moves, donate=0)
        self.forward = {tokens: forward(tokens) for tokens in self.sizes}
        self.sample = {(n, p): sample(n, p) for n in set(runs.values()) for p in (True, False)}
        self.burst = {(n, p): burst(n, p) for n in self.burst_sizes for p in (True, False)}
        self.score = {n: program(score, weights, state, hidden(runs[n], n)) for n in self.sizes}

    def compile(self, *, every_size: bool) -> None:
        """Compiles, side by side, what any request needs, and on request all the rest."""
        wanted = [self.host.schedule, self.host.commit, self.host.receive, self.enrol, self.move]
        if every_size:
            tables: Any = self.burst, self.forward, self.sample, self.score
            wanted += [program for table in tables for program in table.values()]
        with concurrent.futures.ThreadPoolExecutor() as threads:
            list(threads.map(Program.compile, wanted))


@functools.lru_cache(maxsize=32)
def programs_for(config: Config) -> Programs:
    """Engines of one configuration share their executables, which hold no arrays."""
    return Programs(config)


def step_sizes(budget: int, backend: Backend) -> tuple[int, ...]:
    """The token counts that steps are padded to: powers of two, and the budget itself."""
    smallest = 2 if backend is Backend.PORTABLE else 8
    return *(2**i for i in range(budget.bit_length()) if smallest <= 2**i < budget), budget


def encode(config: SchedulerConfig, new: list[arrivals.Arrival], eos: tuple[int, ...]) -> Arrivals:
    return arrivals.encode(new, eos, ARRIVALS_AT_ONCE, config.max_model_len)
