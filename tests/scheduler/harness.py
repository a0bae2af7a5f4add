"""Drives the scheduler alone, with a stand-in for the device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import fnllm
from fnllm.arrays import OUT_OF_RANGE, mask_index
from fnllm.cache.layout import Layout
from fnllm.runtime.scheduler_executables import QUICK_TO_COMPILE
from fnllm.scheduler import events, schedule, state, transfers
from fnllm.scheduler.config import SchedulerConfig, TransferLimits
from fnllm.scheduler.decisions import Ledger, Reason
from fnllm.scheduler.policies import POLICIES
from tests import invariants
from tests.scheduler.memory import Memory

FULL = Layout((1,), 1, 1, page_size=4)
# Two layers that see 6 tokens, and one that sees all. A unit is one page of theirs, or two of its.
MIXED = Layout((2, 1), 1, 1, page_size=4, windows=(6, None))
SIZES = {
    "layout": FULL,
    "pages": (7,),
    "max_model_len": 40,
    "rows": 6,
    "max_num_seqs": 3,
    "token_budget": 24,
}
jit = functools.partial(jax.jit, static_argnums=0, compiler_options=QUICK_TO_COMPILE)
init, receive = jit(state.init), jit(events.receive)
plan_step, commit = jit(schedule.schedule), jit(schedule.commit)
holdings = jax.jit(transfers.holdings)


def _chosen(name):
    functions = [getattr(policy, name) for policy in POLICIES.values()]
    return lambda which, requests: jnp.stack([f((), requests) for f in functions])[which]


# Whichever built-in policy its state names, so that they share one compilation.
BUILT_IN = fnllm.max_utilization()._replace(
    init=lambda rows: jnp.int32(0),
    **{x: _chosen(x) for x in ("order", "admit", "reserve", "victim")},
)


class Scheduler:
    def __init__(self, policy="max_utilization", gates=None, **changes):
        changes["gates"] = gates and TransferLimits()  # The real ones go into the state.
        own = isinstance(policy, fnllm.Policy)
        self.config = SchedulerConfig(policy=policy if own else BUILT_IN, **SIZES | changes)
        self.state, self.memory, self.clock = init(self.config), Memory(self.config), 0
        self.reasons = set()  # Of every decision so far.
        if gates:
            state = self.state.transfers._replace(gates=jax.tree.map(jnp.int32, gates))
            self.state = self.state._replace(transfers=state)
        if not own:
            self.state = self.state._replace(policy_state=jnp.int32(list(POLICIES).index(policy)))

    def receive(self, new=(), cancelled=(), ratio=0, received=(), failed=(), updated=False):
        mask, *ends = (
            np.isin(np.arange(self.config.rows), x) for x in (cancelled, received, failed)
        )
        encoded = events.encode_arrivals(new, (), 1, self.config.max_model_len)
        ratio = np.full(len(self.config.pages), ratio, np.float32)
        news = events.Events(None, mask, encoded, ratio, None, *ends if self.config.gates else ())
        news = news._replace(flushed=np.bool(updated), outdated=np.full(self.config.rows, updated))
        self.state = receive(self.config, self.state, news)

    def update_weights(self):
        self.memory.spoil()
        self.receive(updated=True)

    def add(self, row, prompt, max_tokens=1, **more):
        prompt, params = list(prompt), fnllm.SamplingParams(temperature=0)
        generated = range(1000 + len(prompt), 1000 + len(prompt) + max_tokens)
        self.memory.tokens[row] = (*prompt, *generated)
        new = events.Arrival(row, prompt, params, len(prompt) + max_tokens, **more)
        self.memory.requests[row] = new
        self.receive([new])

    def holdings(self, row):
        return jax.tree.map(np.array, holdings(self.state, row))

    def deliver(self, row):
        """Plays the prefill worker: fills the pages that a row lacks, and no other."""
        for pool, sheets in enumerate(self.holdings(row)[1]):
            for place in np.flatnonzero(sheets != OUT_OF_RANGE):
                self.memory.fill(row, pool, place)
        self.receive(received=[row])

    def rows_that_are(self, status):
        return np.flatnonzero(np.array(self.state.rows.status) == status).tolist()

    def plan(self):
        """Schedules a step, and works out what the device will report for it."""
        news = events.Events(events.wrap(self.clock))
        self.state, plan, decisions = plan_step(self.config, self.state, news)
        invariants.assert_conserved(self.config, self.state)
        plan, self.decisions = jax.tree.map(np.array, (plan, decisions))
        self.reasons.update(self.decisions.reason.tolist())
        self.new_rows = plan.new_rows
        return plan.batch, self.memory.run(plan, self.decisions)

    def commit(self, flight):
        self.state = commit(self.config, self.state, *flight)
        invariants.assert_conserved(self.config, self.state)

    def step(self):
        """Returns the tokens that each row computed."""
        self.commit(self.plan())
        return {row: n for row, n in enumerate(self.decisions.tokens.tolist()) if n}

    def finish(self, most_steps=200):
        for steps in range(most_steps):
            if not np.array(self.state.rows.status).any():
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

    def held(self, row, pool=0):
        """The places at which a row has a page."""
        return np.flatnonzero(np.array(self.state.pools[pool].table[row]) != OUT_OF_RANGE).tolist()

    def sizes(self):
        return tuple(int(pool.size) for pool in self.state.pools)

    def evicted(self, pool=0):
        return [page for page in self.decisions.evicted[pool].tolist() if page != OUT_OF_RANGE]


def mixed(policy="max_utilization", host_pages=10):
    """12 pages for the window and 16 for full attention, which can shrink to 8 and to 10."""
    sizes = {
        "layout": MIXED,
        "pages": (12, 16),
        "host_pages": (10, 10),
        "rebalance_after": (4, 1000),
    }
    scheduler = Scheduler(policy, **sizes)
    # A smaller tier is the same one with pages taken out, which needs no compilation.
    size, number = jnp.int32(host_pages), jnp.arange(10, dtype=jnp.int32)
    sheet, free = mask_index(number < size, number), size - 1 - number
    host = (
        x._replace(size=size, num_free=size, sheet=sheet, free=free) for x in scheduler.state.host
    )
    scheduler.state = scheduler.state._replace(host=tuple(host))
    return scheduler


def distinct(row, length):
    """A prompt that shares nothing with another row's."""
    return range(100 * row, 100 * row + length)


def at_random(scheduler, policy, seed, lag):
    rng, in_flight = np.random.default_rng(seed), []
    for _ in range(70):
        row, chance = rng.integers(6), rng.random()
        if chance < 0.1:
            scheduler.receive(ratio=rng.dirichlet([0.3] * len(scheduler.sizes())))
        elif chance < 0.15:
            scheduler.receive(cancelled=[row])
        elif chance > 0.97:
            scheduler.update_weights()
        elif chance < 0.2 or not np.array(scheduler.state.rows.status)[row]:
            stem, tail = (
                [rng.integers(3)] * rng.integers(2, 22),
                rng.integers(0, 2, rng.integers(4)),
            )
            scheduler.add(row, map(int, [*stem, *tail]), rng.integers(16))
        scheduler.clock += 100
        in_flight.append(scheduler.plan())
        if len(in_flight) > lag:
            scheduler.commit(in_flight.pop(0))
    for flight in in_flight:
        scheduler.commit(flight)
    scheduler.finish(most_steps=6 * 20)
    invariants.assert_idle(scheduler.config, scheduler.state)
    if policy != "max_utilization":
        assert not {Reason.PREEMPTED, Reason.SUSPENDED} & scheduler.reasons


SCRIPTS = {"seed": st.integers(0, 2**32), "lag": st.booleans()}
