"""A simulated worker on the host: the queue beyond its table, and the calls to its program."""

import collections
import dataclasses
import itertools
import threading
from typing import NamedTuple

import jax
import numpy as np

from fnllm.runtime.request_table import Columns, RequestTable
from fnllm.runtime.scheduler_executables import ARRIVALS_AT_ONCE, canonical
from fnllm.runtime.shadow_runner import ShadowRunner
from fnllm.scheduler.queue_order import Order
from fnllm.scheduler.state import Route
from fnllm.tools.simulate.executables import (
    TOLD,
    PackedInputs,
    PackedState,
    SimExecutables,
    blank_inputs,
    sim_executables_for,
)
from fnllm.tools.simulate.state import UNKNOWN, SimConfig, SimState
from fnllm.tools.simulate.timeline import FEMTOSECONDS, SECOND
from fnllm.tools.simulate.worker_config import WorkerConfig
from fnllm.tools.workloads.workload import Workload

# Lowering holds the GIL. If threads take turns, XLA starts on the first one's program sooner.
_LOWERING = threading.Lock()


@dataclasses.dataclass(eq=False)
class SimRequest:
    """A request on one worker."""

    request: int
    route: Route
    worker: "Worker"
    number: int  # In the order of submission to that worker.
    length: int
    limit: int
    row: int | None = None
    received: bool = False


class WorkerOutputs(NamedTuple):
    """The last turn's times and reasons, and the columns of the `Log`."""

    began: int
    committed: int
    wake: int
    reason: np.ndarray
    first_token: np.ndarray
    finished: np.ndarray
    cached: np.ndarray
    preemptions: np.ndarray
    fetched: np.ndarray


def compile_for(plan: WorkerConfig, quick: bool) -> SimExecutables:
    other = plan.shadow and canonical(plan.shadow.config)
    static = SimConfig(canonical(plan.config), other, plan.stages, plan.overlap)
    with jax.enable_x64():
        with _LOWERING:
            made = sim_executables_for(static, quick)
            made.advance.traced.lower()  # JAX keeps the result.
        made.init.compile()
        made.advance.compile()
    return made


class Worker:
    """What it is told takes effect at its next turn."""

    def __init__(
        self, plan: WorkerConfig, programs: SimExecutables, workload: Workload, jump: bool
    ) -> None:
        self.plan, self._workload, config = plan, workload, plan.config
        self._run, self.shadow = programs, plan.shadow and ShadowRunner(plan.shadow)
        with jax.enable_x64():
            gates = jax.tree.map(np.int32, config.gates)
            self._kept = self._run.init(gates, self.shadow and self.shadow.tally)
        self._words, self._prompts = blank_inputs(config.rows), np.zeros(config.max_model_len, "i4")
        self._inputs = PackedInputs.of(self._words)
        costs = [round(x * SECOND * FEMTOSECONDS) for x in plan.costs]
        self._inputs.given[:], self._inputs.token[:] = (
            [*costs, plan.profile.sparsity, jump],
            UNKNOWN,
        )
        self._table, self._numbers = RequestTable[SimRequest](config), itertools.count()
        self._untold, self.by_row = collections.deque[SimRequest](), self._table.by_row

    @property
    def state(self) -> SimState:
        return PackedState(jax.tree.map(np.array, self._kept.small), self._kept.large).whole()[1]

    def add(self, request: int, route: Route) -> SimRequest:
        # A prefill worker computes all of a prompt but its last token, and samples once.
        length = self._workload.input_length[request] - (sends := route == Route.SEND)
        limit = length + (1 if sends else self._workload.output_length[request])
        job = SimRequest(request, route, self, next(self._numbers), length, limit)
        self._table.add(job, job.number, length, limit)
        return job

    def send_event(self, event: str, job: SimRequest) -> None:
        if job.row is not None:
            self._inputs.told[TOLD.index(event), job.row] = True

    def end(self, job: SimRequest) -> bool:
        """Frees the job's row, and says whether another waits for one."""
        row, job.row = job.row, None
        if row is not None:
            self._table.free(row)
        self._table.remove(job.number)
        return self._table.has_queue

    def advance(self, start: int, end: int, *, eager: bool) -> WorkerOutputs:
        """Takes the turns that begin in that span. An `eager` caller hears of a finish at once."""
        self._assign_rows()
        while self._pack_arrivals():
            self._call(start, start, eager)
        words = self._call(start, end, eager or self._table.has_queue)
        if self.shadow:
            self.shadow.tally = self.state.tally
        return WorkerOutputs(*words[:3].tolist(), *words[3:].reshape(-1, self.plan.config.rows))

    def _assign_rows(self) -> None:
        requeued, assigned = self._table.assign(self._order)
        for job in requeued.values():
            job.row = None
        for row, job in assigned.items():
            job.row, self._inputs.token[row] = row, self.plan.profile.model.vocab_size + job.number
            self._untold.append(job)
            if self.shadow:
                self.shadow.name({row: job.request})

    def _order(self, queued: Columns) -> Order:
        with jax.enable_x64():
            return self._run.order(self._kept, queued)

    def _pack_arrivals(self) -> bool:
        """Puts the new requests in the inputs, and says whether some did not fit."""
        entry = used = 0
        while self._untold:
            if entry == ARRIVALS_AT_ONCE or used + self._untold[0].length > len(self._prompts):
                return True
            job = self._untold.popleft()
            self._inputs.arrivals[:, entry] = job.row, job.number, job.length, job.limit, job.route
            prompt = self._workload.prompt(job.request, self.plan.profile.model.vocab_size)
            self._prompts[used : used + job.length] = prompt[: job.length]
            entry, used = entry + 1, used + job.length
        return False

    def _call(self, start: int, end: int, eager: bool) -> np.ndarray:
        self._inputs.span[:] = start, end, eager
        with jax.enable_x64():
            self._kept, words = self._run.advance(self._kept, self._words, self._prompts)
        outputs = np.asarray(words)  # Which waits, so the inputs have been read.
        self._inputs.arrivals[:], self._inputs.told[:] = 0, 0
        return outputs
