"""A simulated worker on the host: the queue beyond its table, its executables, and their calls."""

import collections
import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, PyTree

from fnllm.arrays import zeros
from fnllm.cache import prefix_hash
from fnllm.runtime import queued_prefixes
from fnllm.runtime.aot import ExecutableFactory
from fnllm.runtime.executable_cache import ExecutableCache
from fnllm.runtime.flat_buffer import FlatBuffer, pack
from fnllm.runtime.request_table import Columns, Order, RequestTable, blank_columns, order_queue
from fnllm.runtime.scheduler_executables import ARRIVALS_AT_ONCE, QUICK_TO_RUN, canonical
from fnllm.runtime.shadow_runner import ShadowRunner
from fnllm.sampling.params import SamplingParams
from fnllm.scheduler import shadow
from fnllm.scheduler import state as scheduler_state
from fnllm.scheduler.events import Arrival, Arrivals, Events, receive
from fnllm.scheduler.state import Route, SchedulerState
from fnllm.tools.simulate import state, worker_step
from fnllm.tools.simulate.cost_model import FEMTOSECONDS, SECOND, Costs
from fnllm.tools.simulate.state import (
    ROW_EVENTS,
    UNKNOWN,
    RequestLog,
    SimConfig,
    SimState,
    WorkerInputs,
)
from fnllm.tools.simulate.worker_config import WorkerConfig
from fnllm.tools.simulate.worker_trace import WorkerTrace
from fnllm.tools.workloads.workload import Workload

LARGE = 4096  # An array with more elements is updated in place.
# A step is hundreds of tiny operations, which take longer to share out than to run in order.
IN_ORDER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def _pack_inputs(rows: int, costs: Costs, sparsity: int = 0, jump: bool = False) -> FlatBuffer:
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
    """Traced and called with x64 on. A call costs time for each array, so most travel as one."""

    def __init__(self, static: SimConfig, quick: bool) -> None:
        config, other = static.config, static.shadow

        def init(gates: PyTree, tally: PyTree) -> PackedState:
            with jax.enable_x64(False):  # A user's policy gets the state that an Engine gives it.
                scheduler = scheduler_state.init(config, gates)
            return PackedState.of((scheduler, state.init(static, tally)))

        def advance(
            packed: PackedState, inputs: WorkerInputs, prompts: Int32[Array, " n"]
        ) -> tuple[PackedState, Array, FlatBuffer | None]:
            scheduler, old = packed.unpack()
            scheduler = receive(config, scheduler, _events(inputs, prompts, bool(config.gates)))
            end = worker_step.advance(static, scheduler, old, inputs)
            steps = end.state.steps - old.steps
            times = jnp.stack([end.began, end.state.timeline.now, end.wake, steps])
            outputs = jnp.concatenate([times, end.reason, *end.state.log])
            return (
                PackedState.of((end.scheduler, end.state)),
                outputs,
                end.record and pack(end.record),
            )

        def order(packed: PackedState, columns: Array) -> Order:
            scheduler, _ = packed.unpack()
            return order_queue(config, scheduler, columns)

        options = QUICK_TO_RUN | IN_ORDER | {"xla_backend_optimization_level": int(not quick)}
        self.factory = program = ExecutableFactory(jax.local_devices(backend="cpu")[0], options)
        with jax.enable_x64(False):
            tally = other and jax.eval_shape(
                lambda: shadow.init(other, shadow.ShadowWhen.ALWAYS, False)
            )
        self.init = program(init, jax.tree.map(np.int32, config.gates), tally)
        blank = _pack_inputs(config.rows, Costs._make(0 for _ in Costs._fields))
        inputs = blank, np.zeros(config.max_model_len, np.int32)
        self.advance = program(advance, self.init.out_info, *inputs, donate=0)
        self.order = program(order, self.init.out_info, blank_columns())
        self.prefixes = queued_prefixes.executables(
            config, program, self.init.out_info, lambda packed: packed.unpack()[0]
        )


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


@dataclasses.dataclass(eq=False)
class SimRequest:
    """A request on one worker."""

    index: int  # In the workload.
    route: Route
    worker: "SimWorker"
    number: int  # In the order of submission to that worker.
    length: int
    limit: int
    row: int | None = None
    received: bool = False


class WorkerOutputs(NamedTuple):
    """The last step's times and reasons, and the log as that step left it."""

    began: int
    committed: int
    wake: int
    reason: np.ndarray
    log: RequestLog  # Of NumPy arrays.


def start_workers(
    role: WorkerConfig,
    traces: list[WorkerTrace | None],
    workload: Workload,
    *,
    jump: bool,
    quick: bool,
) -> list["SimWorker"]:
    """A worker for each of `traces`."""
    other = role.shadow and canonical(role.shadow.config)
    static = SimConfig(canonical(role.config), other, role.stages, role.overlap, any(traces))
    with jax.enable_x64():
        executables = sim_executables_for(static, quick)
        executables.advance.compile()
        executables.init.compile()
    return [SimWorker(role, executables, workload, jump, x) for x in traces]


class SimWorker:
    """New requests and events take effect at its next step."""

    def __init__(
        self,
        role: WorkerConfig,
        executables: SimExecutables,
        workload: Workload,
        jump: bool,
        trace: WorkerTrace | None,
    ) -> None:
        self.role, self._workload, config = role, workload, role.config
        self._trace = trace
        self._run, self.shadow = executables, role.shadow and ShadowRunner(role.shadow)
        with jax.enable_x64():
            gates = jax.tree.map(np.int32, config.gates)
            self._packed = executables.init(gates, self.shadow and self.shadow.tally)
        costs = Costs._make(round(x * SECOND * FEMTOSECONDS) for x in role.costs)
        self._buffer = _pack_inputs(config.rows, costs, role.profile.sparsity, jump)
        self._inputs: WorkerInputs = self._buffer.unpack()
        self._prompts = np.zeros(config.max_model_len, np.int32)
        self._table, self._numbers = RequestTable[SimRequest](config), itertools.count()
        self._prefixes = queued_prefixes.QueuedPrefixes(config, executables.prefixes)
        self._arriving, self.by_row = collections.deque[SimRequest](), self._table.by_row

    @property
    def state(self) -> SimState:
        return self._packed._replace(small=jax.tree.map(np.array, self._packed.small)).unpack()[1]

    def add(self, now: int, index: int, route: Route) -> SimRequest:
        # A prefill worker computes all of a prompt but its last token, and samples once.
        length = self._workload.input_length[index] - (sends := route == Route.SEND)
        limit = length + (1 if sends else self._workload.output_length[index])
        request = SimRequest(index, route, self, next(self._numbers), length, limit)
        self._table.add(request, request.number, length, limit)
        if self._trace:
            name, prompt = int(self._workload.line[index]), self._prompt(request).tolist()
            self._trace.submit(now, name, prompt, int(limit), route)
        return request

    def send_event(self, now: int, event: str, request: SimRequest) -> None:
        if request.row is not None:
            self._inputs.events[ROW_EVENTS.index(event), request.row] = True
            if self._trace:
                self._trace.event(now, event, [request.row])

    def end(self, now: int, request: SimRequest, error: str = "") -> bool:
        """Frees the request's row, and says whether another request waits for a row."""
        if self._trace:
            self._trace.end(now, request.number, error)
        row, request.row = request.row, None
        if row is not None:
            self._table.free(row)
        self._table.remove(request.number)
        return self._table.has_queue

    def advance(self, start: int, end: int, *, eager: bool) -> WorkerOutputs:
        """Takes the steps that begin in that span. If `eager`, it stops at the first finish."""
        self._assign_rows(start)
        while self._pack_arrivals():
            self._call(start, start, eager)
        outputs, record = self._call(start, end, eager or self._table.has_queue)
        if self.shadow:
            self.shadow.tally = self.state.tally
        began, committed, wake, steps = outputs[:4].tolist()
        if self._trace and record and steps:
            self._trace.step(began, committed, record.on_host().unpack())
        reason, *log = outputs[4:].reshape(-1, self.role.config.rows)
        return WorkerOutputs(began, committed, wake, reason, RequestLog._make(log))

    def _assign_rows(self, now: int) -> None:
        requeued, assigned = self._table.assign(self._order, self._cached)
        if self._trace and requeued:
            self._trace.event(now, "requeued", list(requeued))
        for request in requeued.values():
            request.row = None
        for row, request in assigned.items():
            request.row = row
            self._inputs.token[row] = self.role.profile.model.vocab_size + request.number
            self._arriving.append(request)
            if self._trace:
                self._trace.assign_row(now, request.number, row)
            if self.shadow:
                self.shadow.name({row: request.index})

    def _order(self, queued: Columns) -> Order:
        with jax.enable_x64():
            return self._run.order(self._packed, queued)

    def _cached(self, queued: list[SimRequest]) -> np.ndarray:
        def arrival(x: SimRequest) -> Arrival:
            return Arrival(0, self._prompt(x).tolist(), SamplingParams(), x.limit)

        with jax.enable_x64():
            return self._prefixes.cached(self._packed, queued, arrival)

    def _prompt(self, request: SimRequest) -> np.ndarray:
        vocab_size = self.role.profile.model.vocab_size
        return self._workload.prompt(request.index, vocab_size)[: request.length]

    def _pack_arrivals(self) -> bool:
        """Puts the new requests in the inputs, and says whether some did not fit."""
        entry = used = 0
        while self._arriving:
            if entry == ARRIVALS_AT_ONCE or used + self._arriving[0].length > len(self._prompts):
                return True
            new = self._arriving.popleft()
            self._inputs.arrivals[:, entry] = new.row, new.number, new.length, new.limit, new.route
            self._prompts[used : used + new.length] = self._prompt(new)
            entry, used = entry + 1, used + new.length
        return False

    def _call(self, start: int, end: int, eager: bool) -> tuple[np.ndarray, FlatBuffer | None]:
        self._inputs.span[:] = start, end, eager
        with jax.enable_x64():
            self._packed, outputs, record = self._run.advance(
                self._packed, self._buffer, self._prompts
            )
        on_host = np.asarray(outputs)  # Which waits, so the inputs have been read.
        self._inputs.arrivals[:], self._inputs.events[:] = 0, 0
        return on_host, record
