"""A simulated worker on the host: the queue beyond its table, and the calls to its program."""

import collections
import dataclasses
import itertools
import threading
from typing import NamedTuple

import jax
import numpy as np

from fnllm.analysis.simulation.blueprints import Blueprint
from fnllm.analysis.simulation.program import TOLD, Kept, Mail, Programs, blank_mail, programs_for
from fnllm.analysis.simulation.state import UNKNOWN, State, Static
from fnllm.analysis.simulation.timeline import FEMTOSECONDS, SECOND
from fnllm.analysis.workloads.workload import Workload
from fnllm.engine.host_programs import ARRIVALS_AT_ONCE, canonical
from fnllm.engine.shadowing import Shadow
from fnllm.scheduler.control import Route

# Lowering holds the GIL. If threads take turns, XLA starts on the first one's program sooner.
_LOWERING = threading.Lock()


@dataclasses.dataclass(eq=False)
class Job:
    """A request on one worker."""

    request: int
    route: Route
    worker: "Worker"
    row: int | None = None
    received: bool = False
    ended: bool = False


class Heard(NamedTuple):
    """The last turn's times and reasons, and the columns of the `Log`."""

    began: int
    landed: int
    wake: int
    reason: np.ndarray
    first_token: np.ndarray
    finished: np.ndarray
    cached: np.ndarray
    preemptions: np.ndarray
    fetched: np.ndarray


def compile_for(plan: Blueprint, quick: bool) -> Programs:
    other = plan.arm and canonical(plan.arm.config)
    static = Static(canonical(plan.config), other, plan.stages, plan.overlap)
    with jax.enable_x64():
        with _LOWERING:
            made = programs_for(static, quick)
            made.advance.traced.lower()  # JAX keeps the result.
        made.init.compile()
        made.advance.compile()
    return made


class Worker:
    """What it is told takes effect at its next turn."""

    def __init__(self, plan: Blueprint, programs: Programs, workload: Workload, jump: bool) -> None:
        self.plan, self._workload, config = plan, workload, plan.config
        self._run, self.shadow = programs, plan.arm and Shadow(plan.arm)
        with jax.enable_x64():
            gates = jax.tree.map(np.int32, config.gates)
            self._kept = self._run.init(gates, self.shadow and self.shadow.tally)
        self._words, self._prompts = blank_mail(config.rows), np.zeros(config.max_model_len, "i4")
        self._mail = Mail.of(self._words)
        costs = [round(x * SECOND * FEMTOSECONDS) for x in plan.costs]
        self._mail.given[:], self._mail.token[:] = [*costs, plan.anatomy.sparsity, jump], UNKNOWN
        self._tokens = itertools.count(plan.anatomy.model.vocab_size)
        self._queue, self._untold = collections.deque[Job](), collections.deque[Job]()
        self._vacant = list(reversed(range(config.rows)))
        self.seated: dict[int, Job] = {}

    @property
    def state(self) -> State:
        return Kept(jax.tree.map(np.array, self._kept.small), self._kept.large).whole()[1]

    def add(self, request: int, route: Route) -> Job:
        self._queue.append(job := Job(request, route, self))
        self._seat()
        return job

    def tell(self, event: str, job: Job) -> None:
        if job.row is not None:
            self._mail.told[TOLD.index(event), job.row] = True

    def end(self, job: Job) -> bool:
        """Gives the job's row to the next in the queue, and says whether there was one."""
        row, job.row, job.ended = job.row, None, True
        if row is not None:
            del self.seated[row]
            self._vacant.append(row)
        return self._seat()

    def advance(self, start: int, end: int, *, eager: bool) -> Heard:
        """Takes the turns that begin in that span. An `eager` caller hears of a finish at once."""
        while self._post():
            self._call(start, start, eager)
        words = self._call(start, end, eager or bool(self._queue))
        if self.shadow:
            self.shadow.tally = self.state.tally
        return Heard(*words[:3].tolist(), *words[3:].reshape(-1, self.plan.config.rows))

    def _seat(self) -> bool:
        before = len(self._untold)
        while self._queue and self._vacant:
            if not (job := self._queue.popleft()).ended:
                job.row = row = self._vacant.pop()
                self.seated[row], self._mail.token[row] = job, next(self._tokens)
                self._untold.append(job)
                if self.shadow:
                    self.shadow.name({row: job.request})
        return len(self._untold) > before

    def _post(self) -> bool:
        """Puts the new jobs in the mail, and says whether some did not fit."""
        entry = used = 0
        while self._untold:
            job, workload = self._untold[0], self._workload
            # A prefill worker computes all of a prompt but its last token, and samples once.
            length = workload.input_length[job.request] - (sends := job.route == Route.SEND)
            if entry == ARRIVALS_AT_ONCE or used + length > len(self._prompts):
                return True
            if not self._untold.popleft().ended:
                limit = length + (1 if sends else workload.output_length[job.request])
                self._mail.arrivals[:, entry] = job.row, length, limit, job.route
                prompt = workload.prompt(job.request, self.plan.anatomy.model.vocab_size)
                self._prompts[used : used + length] = prompt[:length]
                entry, used = entry + 1, used + length
        return False

    def _call(self, start: int, end: int, eager: bool) -> np.ndarray:
        self._mail.span[:] = start, end, eager
        with jax.enable_x64():
            self._kept, words = self._run.advance(self._kept, self._words, self._prompts)
        heard = np.asarray(words)  # Which waits, so the mail has been read.
        self._mail.arrivals[:], self._mail.told[:] = 0, 0
        return heard
