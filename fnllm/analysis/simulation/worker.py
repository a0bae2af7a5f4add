"""A simulated worker on the host: the queue beyond its table, and the calls to its program."""

import collections
import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnllm.analysis.simulation import state, turns
from fnllm.analysis.simulation.blueprints import Blueprint
from fnllm.analysis.simulation.costs import Costs
from fnllm.analysis.simulation.state import UNKNOWN, Static
from fnllm.analysis.simulation.timeline import FEMTOSECONDS, SECOND
from fnllm.analysis.workloads.workload import Workload
from fnllm.arrays import NOWHERE
from fnllm.engine import host_programs
from fnllm.engine.program import SETS_KEPT, Program, compile_all
from fnllm.engine.scheduling import Scheduler
from fnllm.sampling.params import SamplingParams
from fnllm.scheduler import shadow
from fnllm.scheduler.arrivals import Arrival
from fnllm.scheduler.control import Route

_UNREAD = SamplingParams(temperature=0)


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
    """The last turn's times, and columns by row."""

    began: int
    landed: int
    wake: int
    reason: np.ndarray
    finished: np.ndarray
    first_token: np.ndarray
    cached: np.ndarray
    preemptions: np.ndarray


class _Wide(Program):
    """A program with 64-bit integers, in a process that has not switched them on."""

    def compile(self) -> Any:
        with jax.enable_x64():
            return super().compile()

    def __call__(self, *args: Any) -> Any:
        with jax.enable_x64():
            return super().compile()(*args)


class _Programs:
    def __init__(self, static: Static, quick: bool) -> None:
        def advance(both: Any, given: Any, token: Any, span: Any) -> Any:
            *costs, sparsity, jumps = given
            fixed = turns.Given(Costs(*costs), sparsity, jumps > 0)
            control, new, news = turns.advance(static, both[0], both[1], fixed, token, span)
            times = jnp.stack([news.began, new.timeline.now, news.wake])
            return (control, new), jnp.concatenate([times, *news[2:], *new.log[1:]])

        host = host_programs.host_programs_for(static.config, quick)
        control, other = host.init.traced.out_info, static.shadow
        tally = other and jax.eval_shape(lambda: shadow.init(other, shadow.When.ALWAYS, False))
        program = functools.partial(_Wide, jax.devices("cpu")[0], host.options)
        self.init = program(functools.partial(state.init, static), tally)
        with jax.enable_x64():
            both = control, self.init.traced.out_info
        given, span = np.zeros(len(Costs._fields) + 2, np.int64), np.zeros(2, np.int64)
        token = np.zeros(static.config.rows, np.int32)
        self.advance = program(advance, both, given, token, span, donate=0)


_programs_for = functools.lru_cache(SETS_KEPT)(_Programs)


class Worker:
    def __init__(self, plan: Blueprint, workload: Workload, *, jump: bool, quick: bool) -> None:
        self.plan, self._workload = plan, workload
        self._scheduler = scheduler = Scheduler(plan.config, plan.arm, quick=quick)
        other = plan.arm and host_programs.canonical(plan.arm.config)
        static = Static(host_programs.canonical(plan.config), other, plan.stages, plan.overlap)
        self._run = _programs_for(static, quick)
        compile_all([self._run.advance, scheduler.host.receive, scheduler.host.init])
        scheduler.start()
        self.shadow = scheduler.shadow
        self.state = self._run.init(self.shadow and self.shadow.tally)
        costs = [round(x * SECOND * FEMTOSECONDS) for x in plan.costs]
        self._given = np.array([*costs, plan.anatomy.sparsity, jump], np.int64)
        self._queue = collections.deque[Job]()
        self._vacant = list(reversed(range(plan.config.rows)))
        self.seated: dict[int, Job] = {}
        self._token = np.full(plan.config.rows, UNKNOWN, np.int32)
        self._tokens = itertools.count(plan.anatomy.model.vocab_size)

    def add(self, request: int, route: Route) -> Job:
        self._queue.append(job := Job(request, route, self))
        self._seat()
        return job

    def tell(self, event: str, job: Job) -> None:
        if job.row is not None:
            self._scheduler.tell(event, [job.row])

    def end(self, job: Job) -> None:
        """Gives the job's row, which the scheduler has freed, to the next in the queue."""
        job.ended = True
        if job.row is not None:
            del self.seated[job.row]
            self._vacant.append(job.row)
            job.row = None
            self._seat()

    def lacking_bytes(self, job: Job) -> int:
        assert job.row is not None
        pages = (self._scheduler.holdings(job.row)[1] != NOWHERE).sum(axis=1)
        return self.plan.config.layout.bytes_of(tuple(pages.tolist()), self.plan.sizing.dtype)

    def advance(self, start: int, end: int) -> Heard:
        both, span = (self._scheduler.control, self.state), np.array([start, end], np.int64)
        both, words = self._run.advance(both, self._given, self._token.copy(), span)
        self._scheduler.control, self.state = both
        if self.shadow:
            self.shadow.tally = self.state.tally
        words = np.asarray(words)
        return Heard(*words[:3].tolist(), *words[3:].reshape(-1, len(self._token)))

    def _seat(self) -> None:
        while self._queue and self._vacant:
            if (job := self._queue.popleft()).ended:
                continue
            job.row = row = self._vacant.pop()
            self.seated[row], self._token[row] = job, next(self._tokens)
            prompt: Any = self._workload.prompt(job.request, self.plan.anatomy.model.vocab_size)
            limit = len(prompt) + self._workload.output_length[job.request]
            if job.route == Route.SEND:
                prompt, limit = prompt[:-1], len(prompt)
            arrival = Arrival(row, prompt, _UNREAD, limit, route=job.route)
            self._scheduler.enrol([arrival], [job.request])
