"""A simulated worker's executables. A call costs time for each array, so most travel as one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, Int64, PyTree

from fnllm.arrays import zeros
from fnllm.cache import keys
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
from fnllm.tools.simulate.state import SimConfig, SimState

LARGE = 4096  # An array with more elements is updated in place.
TOLD = "cancelled", "received", "failed"
# A turn is hundreds of tiny operations, which take longer to share out than to run in order.
IN_ORDER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class PackedInputs(NamedTuple):
    """All that a call takes from outside, as views of one array."""

    span: Int64[Array, "3"]  # Its start and end, and whether to stop at a finish.
    given: Int64[Array, " costs+2"]  # The costs, the sparsity, and whether to jump.
    arrivals: Int64[Array, "5 n"]  # The row, number, length, limit and route of each. Then zeros.
    token: Int64[Array, " rows"]
    told: Int64[Array, "3 rows"]

    @classmethod
    def of(cls, words: PyTree) -> "PackedInputs":
        ends = np.cumsum([3, len(Costs._fields) + 2, 5 * ARRIVALS_AT_ONCE]).tolist()
        span, given, new, rest = (
            words[a:b] for a, b in zip([0, *ends], [*ends, None], strict=True)
        )
        by_row = rest.reshape(1 + len(TOLD), -1)
        return cls(span, given, new.reshape(5, -1), by_row[0], by_row[1:])


def blank_inputs(rows: int) -> np.ndarray:
    size = 5 + len(Costs._fields) + 5 * ARRIVALS_AT_ONCE + (1 + len(TOLD)) * rows
    return np.zeros(size, np.int64)


class PackedState(NamedTuple):
    """A pytree in two parts, each with None where the other has a leaf."""

    small: FlatBuffer
    large: PyTree

    @classmethod
    def of(cls, tree: PyTree) -> "PackedState":
        def part(small: bool) -> PyTree:
            def is_small(x: Array) -> bool:
                return x.size <= LARGE and x.dtype.itemsize >= 4

            return jax.tree.map(lambda x: x if is_small(x) == small else None, tree)

        return cls(pack(part(True)), part(False))

    def whole(self) -> tuple[SchedulerState, SimState]:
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
            kept: PackedState, words: Array, tokens: Int32[Array, " n"]
        ) -> tuple[PackedState, Array]:
            (scheduler, old), inputs = kept.whole(), PackedInputs.of(words)
            scheduler = receive(config, scheduler, _events(inputs, tokens, bool(config.gates)))
            given = worker_step.StepParams(
                Costs(*inputs.given[:-2]), inputs.given[-2], inputs.given[-1] > 0
            )
            token = inputs.token.astype(jnp.int32)
            scheduler, new, events = worker_step.advance(
                static, scheduler, old, given, token, inputs.span
            )
            times = jnp.stack([events.began, new.timeline.now, events.wake])
            return PackedState.of((scheduler, new)), jnp.concatenate(
                [times, events.reason, *new.log[1:]]
            )

        def order(kept: PackedState, columns: Array) -> queue_order.Order:
            return queue_order.order(config.policy, kept.whole()[0], queue_order.Queued(*columns))

        options = QUICK_TO_RUN | IN_ORDER | {"xla_backend_optimization_level": int(not quick)}
        self.factory = program = ExecutableFactory(jax.local_devices(backend="cpu")[0], options)
        with jax.enable_x64(False):
            tally = other and jax.eval_shape(lambda: shadow.init(other, shadow.When.ALWAYS, False))
        self.init = program(init, jax.tree.map(np.int32, config.gates), tally)
        inputs = blank_inputs(config.rows), np.zeros(config.max_model_len, np.int32)
        self.advance = program(advance, self.init.traced.out_info, *inputs, donate=0)
        self.order = program(order, self.init.traced.out_info, blank_columns())


sim_executables_for = ExecutableCache(SimExecutables)


def _events(inputs: PackedInputs, tokens: Int32[Array, " n"], is_worker: bool) -> Events:
    row, number, length, limit, route = inputs.arrivals.astype(jnp.int32)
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
        scope=jnp.tile(keys.scope("", ""), (ARRIVALS_AT_ONCE, 1)),
        tokens=tokens,
    )
    told = dict(zip(TOLD, inputs.told > 0, strict=True)) if is_worker else {}
    return Events(arrivals=new, **told)
