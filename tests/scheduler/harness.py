"""Drives the scheduler alone, with a stand-in for the device."""

import functools

import jax
import numpy as np

import fnllm
from fnllm.arrays import NOWHERE
from fnllm.scheduler import arrivals, control, events, schedule
from fnllm.scheduler.control import SchedulerConfig
from fnllm.scheduler.decisions import Ledger, Reason
from fnllm.scheduler.plan import NO_TOKEN, Finish, Progress
from fnllm.scheduler.policies import POLICIES
from tests import invariants

SIZES = {"pages": (7,), "page_size": 4, "max_model_len": 40, "rows": 6, "slots": 3, "budget": 24}
# The code is all integers, so skipping optimisation changes nothing but the time to compile it.
jit = functools.partial(
    jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0}
)
init, receive = jit(control.init), jit(events.receive)
plan_step, commit = jit(schedule.schedule), jit(schedule.commit)


class Scheduler:
    def __init__(self, policy="max_utilization", **changes):
        self.config = SchedulerConfig(policy=POLICIES.get(policy, policy), **SIZES | changes)
        self.control = init(self.config)

    def receive(self, new=(), cancelled=()):
        mask = np.isin(np.arange(self.config.rows), cancelled)
        news = events.Events(None, mask, arrivals.encode(new, (), 1, self.config.max_model_len))
        self.control = receive(self.config, self.control, news)

    def add(self, row, prompt, max_tokens=1, **more):
        prompt, params = list(prompt), fnllm.SamplingParams(temperature=0)
        self.receive([arrivals.Arrival(row, prompt, params, len(prompt) + max_tokens, **more)])

    def plan(self):
        """Schedules a step, and works out what the device will report for it."""
        self.control, plan, decisions = plan_step(self.config, self.control, events.Events())
        invariants.assert_conserved(self.control)
        self.moves, self.decisions = jax.device_get((plan.moves, decisions))
        rows, batch = jax.device_get((self.control.rows, plan.batch))
        row = np.where(batch.row == NOWHERE, 0, batch.row)
        end = rows.planned[row]
        token = np.where(end >= rows.length[row], 1000 + end, NO_TOKEN)
        finish = np.where(end + 1 == rows.limit[row], Finish.LENGTH, 0)
        return batch, Progress(batch.size, np.int32(token), np.int32(finish))

    def commit(self, flight):
        self.control = commit(self.config, self.control, *flight)
        invariants.assert_conserved(self.control)

    def step(self):
        """Returns the tokens that each row computed."""
        self.commit(self.plan())
        return {row: n for row, n in enumerate(self.decisions.tokens.tolist()) if n}

    def finish(self, most_steps=200):
        for steps in range(most_steps):
            if not np.array(self.control.rows.status).any():
                return steps
            self.step()
        raise AssertionError("no progress")

    def run(self, prompt, max_tokens=1, **more):
        """Runs a request alone, and returns the tokens that it reused."""
        self.add(0, prompt, max_tokens, **more)
        self.step()
        reused = int(self.decisions.reused[0])
        self.finish()
        return reused

    def why(self, row):
        d = self.decisions
        names = Reason(d.reason[row]).name.lower(), Ledger(d.ledger[row]).name.lower()
        return *names, int(d.need[row]), int(d.free[row])

    def evicted(self):
        return [page for page in self.decisions.evicted[0].tolist() if page != NOWHERE]


def distinct(row, length):
    """A prompt that shares nothing with another row's."""
    return range(100 * row, 100 * row + length)
