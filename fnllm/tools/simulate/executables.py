"""A simulated worker's executables. A call costs time for each array, so most travel as one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, PyTree

from fnllm.arrays import zeros
from fnllm.cache import prefix_hash
from fnllm.runtime.aot import ExecutableFactory
from fnllm.runtime.executable_cache import ExecutableCache
from fnllm.runtime.flat_buffer import FlatBuffer, pack
from fnllm.runtime.request_table import blank_columns
from fnllm.runtime.scheduler_executables import ARRIVALS_AT_ONCE, QUICK_TO_RUN
from fnllm.scheduler import queue_order, shadow
from fnllm.scheduler import state as scheduler_state
from fnllm.scheduler.events import Arrivals, Events, receive
from fnllm.scheduler.state import SchedulerState
from fnllm.tools.simulate import state, worker_step
from fnllm.tools.simulate.cost_model import Costs
from fnllm.tools.simulate.state import ROW_EVENTS, UNKNOWN, SimConfig, SimState, WorkerInputs

LARGE = 4096  # An array with more elements is updated in place.
# A step is hundreds of tiny operations, which take longer to share out than to run in order.
IN_ORDER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def pack_inputs(rows: int, costs: Costs, sparsity: int = 0, jump: bool = False) -> FlatBuffer:
    """`WorkerInputs` with no request yet. Its `unpack` gives views, for the host to write to."""
    constants = jax.tree.map(np.int64, (costs, sparsity, jump))
    arrivals, token = np.zeros((5, ARRIVALS_AT_ONCE), np.int32), np.full(rows, UNKNOWN, np.int32)
    events = np.zeros((len(ROW_EVENTS), rows), np.int32)
    span = np.zeros(3, np.int64)
    return pack(WorkerInputs._make([*constants, span, arrivals, token, events]), np)


class PackedState(NamedTuple):
    """A pytree in two parts, each with None where the other has a leaf."""

    small: FlatBuffer
    large: PyTree

    @classmethod
    def of(cls, tree: PyTree) -> "PackedState":
        def is_small(x: Array) -> bool:
            return x.size <= LARGE and x.dtype.itemsize >= 4

        small = jax.tree.map(lambda x: x if is_small(x) else None, tree)
        return cls(pack(small), jax.tree.map(lambda x: None if is_small(x) else x, tree))

    def unpack(self) -> tuple[SchedulerState, SimState]:
        parts = self.small.unpack(), self.large
        return jax.tree.map(lambda x, y: y if x is None else x, *parts, is_leaf=lambda x: x is None)


class SimExecutables:
    """They are traced and called with x64 on."""

    def __init__(self, static: SimConfig, quick: bool) -> None:
        config, other = static.config, static.shadow

        def init(gates: PyTree, tally: PyTree) -> PackedState:
            with jax.enable_x64(False):  # A user's policy gets the state that an Engine gives it.
                scheduler = scheduler_state.init(config, gates)
            return PackedState.of((scheduler, state.init(static, tally)))

        def advance(
            packed: PackedState, inputs: WorkerInputs, prompts: Int32[Array, " n"]
        ) -> tuple[PackedState, Array]:
            scheduler, old = packed.unpack()
            scheduler = receive(config, scheduler, _events(inputs, prompts, bool(config.gates)))
            end = worker_step.advance(static, scheduler, old, inputs)
            times = jnp.stack([end.began, end.state.timeline.now, end.wake])
            outputs = jnp.concatenate([times, end.reason, *end.state.log])
            return PackedState.of((end.scheduler, end.state)), outputs

        def order(packed: PackedState, columns: Array) -> queue_order.Order:
            scheduler, _ = packed.unpack()
            return queue_order.order(config.policy, scheduler, queue_order.Queued(*columns))

        options = QUICK_TO_RUN | IN_ORDER | {"xla_backend_optimization_level": int(not quick)}
        self.factory = program = ExecutableFactory(jax.local_devices(backend="cpu")[0], options)
        with jax.enable_x64(False):
            tally = other and jax.eval_shape(
                lambda: shadow.init(other, shadow.ShadowWhen.ALWAYS, False)
            )
        self.init = program(init, jax.tree.map(np.int32, config.gates), tally)
        blank = pack_inputs(config.rows, Costs._make(0 for _ in Costs._fields))
        inputs = blank, np.zeros(config.max_model_len, np.int32)
        self.advance = program(advance, self.init.traced.out_info, *inputs, donate=0)
        self.order = program(order, self.init.traced.out_info, blank_columns())


sim_executables_for = ExecutableCache(SimExecutables)


def _events(inputs: WorkerInputs, prompts: Int32[Array, " n"], has_transfers: bool) -> Events:
    row, number, length, limit, route = inputs.arrivals
    none = zeros(ARRIVALS_AT_ONCE)
    new = Arrivals._make(none for _ in Arrivals._fields)._replace(
        total=jnp.count_nonzero(length).astype(jnp.int32),
        row=row,
        number=number,
        length=length,
        limit=limit,
        route=route,
        has_deadline=none > 0,
        constrained=none > 0,
        scope=jnp.tile(prefix_hash.scope("", ""), (ARRIVALS_AT_ONCE, 1)),
        tokens=prompts,
    )
    by_row = dict(zip(ROW_EVENTS, inputs.events > 0, strict=True)) if has_transfers else {}
    return Events(arrivals=new, **by_row)
