"""A simulated worker on the host: the queue beyond its table, and the calls to its program."""

import collections
import dataclasses
import itertools
from typing import NamedTuple

import jax
import numpy as np

from fnllm.runtime.request_table import Columns, RequestTable
from fnllm.runtime.scheduler_executables import ARRIVALS_AT_ONCE, canonical
from fnllm.runtime.shadow_runner import ShadowRunner
from fnllm.scheduler.queue_order import Order
from fnllm.scheduler.state import Route
from fnllm.tools.simulate.cost_model import FEMTOSECONDS, SECOND, Costs
from fnllm.tools.simulate.executables import SimExecutables, pack_inputs, sim_executables_for
from fnllm.tools.simulate.state import ROW_EVENTS, RequestLog, SimConfig, SimState, WorkerInputs
from fnllm.tools.simulate.worker_config import WorkerConfig
from fnllm.tools.workloads.workload import Workload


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
    role: WorkerConfig, count: int, workload: Workload, *, jump: bool, quick: bool
) -> list["SimWorker"]:
    shadow = role.shadow and canonical(role.shadow.config)
    static = SimConfig(canonical(role.config), shadow, role.stages, role.overlap)
    with jax.enable_x64():
        executables = sim_executables_for(static, quick)
        executables.advance.compile()
        executables.init.compile()
    return [SimWorker(role, executables, workload, jump) for _ in range(count)]


class SimWorker:
    """New requests and events take effect at its next step."""

    def __init__(
        self, role: WorkerConfig, executables: SimExecutables, workload: Workload, jump: bool
    ) -> None:
        self.role, self._workload, config = role, workload, role.config
        self._run, self.shadow = executables, role.shadow and ShadowRunner(role.shadow)
        with jax.enable_x64():
            gates = jax.tree.map(np.int32, config.gates)
            self._packed = executables.init(gates, self.shadow and self.shadow.tally)
        costs = Costs._make(round(x * SECOND * FEMTOSECONDS) for x in role.costs)
        self._buffer = pack_inputs(config.rows, costs, role.profile.sparsity, jump)
        self._inputs: WorkerInputs = self._buffer.unpack()
        self._prompts = np.zeros(config.max_model_len, np.int32)
        self._table, self._numbers = RequestTable[SimRequest](config), itertools.count()
        self._arriving, self.by_row = collections.deque[SimRequest](), self._table.by_row

    @property
    def state(self) -> SimState:
        return self._packed._replace(small=jax.tree.map(np.array, self._packed.small)).unpack()[1]

    def add(self, index: int, route: Route) -> SimRequest:
        # A prefill worker computes all of a prompt but its last token, and samples once.
        length = self._workload.input_length[index] - (sends := route == Route.SEND)
        limit = length + (1 if sends else self._workload.output_length[index])
        request = SimRequest(index, route, self, next(self._numbers), length, limit)
        self._table.add(request, request.number, length, limit)
        return request

    def send_event(self, event: str, request: SimRequest) -> None:
        if request.row is not None:
            self._inputs.events[ROW_EVENTS.index(event), request.row] = True

    def end(self, request: SimRequest) -> bool:
        """Frees the request's row, and says whether another request waits for a row."""
        row, request.row = request.row, None
        if row is not None:
            self._table.free(row)
        self._table.remove(request.number)
        return self._table.has_queue

    def advance(self, start: int, end: int, *, eager: bool) -> WorkerOutputs:
        """Takes the steps that begin in that span. If `eager`, it stops at the first finish."""
        self._assign_rows()
        while self._pack_arrivals():
            self._call(start, start, eager)
        outputs = self._call(start, end, eager or self._table.has_queue)
        if self.shadow:
            self.shadow.tally = self.state.tally
        began, committed, wake = outputs[:3].tolist()
        reason, *log = outputs[3:].reshape(-1, self.role.config.rows)
        return WorkerOutputs(began, committed, wake, reason, RequestLog._make(log))

    def _assign_rows(self) -> None:
        requeued, assigned = self._table.assign(self._order)
        for request in requeued.values():
            request.row = None
        for row, request in assigned.items():
            request.row = row
            self._inputs.token[row] = self.role.profile.model.vocab_size + request.number
            self._arriving.append(request)
            if self.shadow:
                self.shadow.name({row: request.index})

    def _order(self, queued: Columns) -> Order:
        with jax.enable_x64():
            return self._run.order(self._packed, queued)

    def _pack_arrivals(self) -> bool:
        """Puts the new requests in the inputs, and says whether some did not fit."""
        entry = used = 0
        while self._arriving:
            if entry == ARRIVALS_AT_ONCE or used + self._arriving[0].length > len(self._prompts):
                return True
            new = self._arriving.popleft()
            self._inputs.arrivals[:, entry] = new.row, new.number, new.length, new.limit, new.route
            prompt = self._workload.prompt(new.index, self.role.profile.model.vocab_size)
            self._prompts[used : used + new.length] = prompt[: new.length]
            entry, used = entry + 1, used + new.length
        return False

    def _call(self, start: int, end: int, eager: bool) -> np.ndarray:
        self._inputs.span[:] = start, end, eager
        with jax.enable_x64():
            self._packed, outputs = self._run.advance(self._packed, self._buffer, self._prompts)
        on_host = np.asarray(outputs)  # Which waits, so the inputs have been read.
        self._inputs.arrivals[:], self._inputs.events[:] = 0, 0
        return on_host
