"""The four ledgers and the two gates. Pages are 32 tokens. There are 8 slots, 2 for adapters."""

import collections
import itertools

import jax
import numpy as np
import pytest

from fnllm.cache.layout import Layout
from fnllm.scheduler import transfers
from fnllm.scheduler.config import TransferLimits
from fnllm.scheduler.policies import POLICIES
from fnllm.scheduler.state import Route, Status
from tests import invariants
from tests.marks import slow
from tests.scheduler import rules
from tests.scheduler.harness import Scheduler, distinct
from tests.scheduler.memory import listed

T, PAGES, CROSS_PAGES, SLOTS, ROWS, PATIENCE = 32, 20, 14, 8, 14, 3
SIZES = {
    "layout": Layout((1, 1), 1, 1, page_size=T, cross=True),
    "pages": (PAGES, CROSS_PAGES),
    "max_model_len": 14 * T,
    "rows": ROWS,
    "max_num_seqs": SLOTS,
    "token_budget": 32 * T,
    "prefix_caching": False,
    "adapter_slots": 2,
    "adapter_patience": PATIENCE,
}
A, B, C, D = range(4)


class Worker(Scheduler):
    def __init__(self, policy="guaranteed_no_evict", **gates):
        super().__init__(policy, TransferLimits(**gates), **SIZES)

    def ask(self, row, prompt=2, new=9, source=1, remote=False, **more):
        route = Route.RECEIVE if remote else Route.LOCAL
        self.add(row, distinct(row, prompt), new, source=range(source), route=route, **more)

    def reason(self, row):
        return self.why(row)[0]


@pytest.mark.parametrize(
    ("slots", "charge", "computed"),
    [(8, True, "G C1"), (8, False, "G C1 C2"), (3, True, "G"), (3, False, "G C1")],
)
def test_the_worked_case(slots, charge, computed):
    worker, (g, x, i, c1, c2) = Worker(charge_in_transfer=charge), range(5)
    worker.ask(g, prompt=T - 8, new=T)
    worker.ask(x, prompt=T - 8, new=T, remote=True)
    # Others take the slots that the case does not have, and all but 10 pages.
    others = range(5, 5 + max(SLOTS - slots, 1))
    for row in others:
        worker.ask(row, prompt=2 + T * (PAGES - 12 - len(others)) * (row == 5))
    worker.step()
    assert (worker.state.pools[0].available, worker.rows_that_are(Status.IN_TRANSFER)) == (
        10,
        [x],
    )
    worker.ask(c1, prompt=T + 2)
    worker.ask(c2)
    worker.ask(i, prompt=5 * T + 2, remote=True)
    names = {g: "G", x: "X", i: "I", c1: "C1", c2: "C2"}
    assert [names[row] for row in worker.step() if row not in others] == computed.split()
    assert worker.reason(i) == "in_transfer"


@pytest.mark.parametrize(
    ("ledger", "first", "second", "need_and_free"),
    [
        ("kv", {"prompt": 12 * T}, {"prompt": 8 * T}, (9, 7)),
        ("cross_kv", {"source": 10 * T}, {"source": 5 * T}, (5, 4)),
    ],
)
def test_a_shortage_of_either_kv_stops_the_list(ledger, first, second, need_and_free):
    worker = Worker()
    for row, sizes in enumerate([first, second, {}]):
        worker.ask(row, **sizes)
    assert list(worker.step()) == [A]
    assert (worker.why(B), worker.reason(C)) == (("short", ledger, *need_and_free), "queued")
    worker.finish()


def test_a_source_that_can_never_fit_is_refused():
    worker = Worker()
    worker.ask(A, source=15 * T)
    worker.ask(B)
    assert (list(worker.step()), worker.why(A)) == ([B], ("refused", "cross_kv", 15, 14))


def test_an_adapter_is_charged_once_and_a_shortage_only_skips():
    worker = Worker()
    for row, adapter in enumerate([1, 2, 3, 1, 0]):
        worker.ask(row, adapter=adapter)
    assert list(worker.step()) == [0, 1, 3, 4]
    assert worker.why(2) == ("skipped", "adapters", 1, 0)
    assert np.flatnonzero(worker.decisions.loaded).tolist() == [0, 1]


def test_the_adapter_that_was_idle_longest_gives_way():
    worker, loads = Worker(), []
    for adapter in 1, 2, 1, 3, 1, 2:
        worker.ask(A, new=1, adapter=adapter)
        worker.step()
        loads.append(worker.decisions.loaded[A])
    assert loads == [1, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("flow_is_remote", [False, True])
def test_a_steady_flow_for_other_adapters_delays_a_request_for_a_bounded_time(flow_is_remote):
    worker, new, late = Worker(), 3, ROWS - 1
    for step in range(40):
        for row in worker.rows_that_are(Status.IN_TRANSFER):
            worker.deliver(row)
        free = worker.rows_that_are(Status.FREE)
        worker.ask(free[0], new=new, adapter=1 + step % 2, remote=flow_is_remote)
        if step == 5:
            worker.ask(late, adapter=3)
        worker.step()
        if worker.reason(late) == "started":
            break
    assert PATIENCE < step - 5 <= PATIENCE + new + flow_is_remote


@pytest.mark.parametrize(
    ("ledger", "sizes"),
    [
        ("slots", [{}] * (SLOTS + 1)),
        ("kv", [{"new": 12 * T}] * 2),
        ("adapters", [{"adapter": x} for x in (1, 2, 3)]),
    ],
)
def test_only_the_older_accounting_overcommits_and_then_a_request_stalls(ledger, sizes):
    for charge in True, False:
        worker, last = Worker(charge_in_transfer=charge), len(sizes) - 1
        for row, more in enumerate(sizes):
            worker.ask(row, remote=True, **more)
            worker.step()
        assert (worker.reason(last) == "in_transfer") != charge
    for row in range(len(sizes)):
        worker.deliver(row)
    assert list(worker.step()) == list(range(last))
    assert worker.why(last)[:2] == ("stalled", ledger)


def test_if_all_stall_the_latest_is_recomputed():
    worker = Worker(charge_in_transfer=False)
    for row, prompt, new in (A, 6, 6), (B, 9, 5):
        worker.ask(row, prompt * T, new * T, remote=True)
        worker.step()
    worker.receive(ratio=(PAGES - 1, CROSS_PAGES + 1))  # The page was promised to no one.
    worker.step()
    for row in A, B:
        worker.deliver(row)
    assert not worker.step()
    assert (worker.why(A), worker.reason(B)) == (("stalled", "kv", 6, 4), "preempted")
    assert worker.step() == {A: 1}
    worker.receive(cancelled=[A])
    assert worker.step() == {B: 9 * T}


@pytest.mark.parametrize(
    ("buffer", "active", "candidates", "passing", "blocked"),
    [
        (64, [32], [32, 32], 1, False),
        (32, [32], [32], 0, True),
        (32, [], [96, 32], 1, False),
        (96, [32], [96, 32], 0, True),
        (0, [96], [96, 96], 2, False),
    ],
)
def test_the_transfer_gate(buffer, active, candidates, passing, blocked):
    worker = Worker(budget=transfers.budget(buffer, 1, T))
    for rows, prompts in (range(4, 8), active), (range(4), candidates):
        for row, prompt in zip(rows, prompts, strict=False):
            worker.ask(row, prompt, remote=True)
        worker.step()
    deferred = range(passing, len(candidates))
    reasons = ["in_transfer"] * passing + ["deferred"] * len(deferred)
    assert [worker.reason(row) for row in range(len(candidates))] == reasons
    assert worker.decisions.blocked == blocked
    assert worker.rows_that_are(Status.WAITING) == list(deferred)


def test_a_deferred_requests_reservation_counts_in_its_step_and_is_then_reverted():
    worker = Worker(budget=1)
    worker.ask(A, remote=True)
    worker.ask(B, prompt=12 * T, remote=True)
    worker.ask(C, prompt=8 * T)
    assert not worker.step()
    assert (worker.why(B), worker.why(C)) == (
        ("deferred", "transfers", 12, 0),
        ("short", "kv", 9, 6),
    )
    assert np.flatnonzero(worker.state.charged).tolist() == [A]


@pytest.mark.parametrize(("multiplier", "pages", "at_once"), [(1, 2049, 1), (2, 4098, 2)])
def test_the_budget_for_long_prompts(multiplier, pages, at_once):
    assert transfers.budget(131_104, multiplier, 64) == pages
    assert jax.jit(transfers.gate)(pages, 0, np.full(4, 131_072 // 64)).passes.sum() == at_once


def test_a_prefill_worker_holds_the_pages_that_a_decode_worker_lacks():
    prefill, decode, prompt = Worker(), Worker(), distinct(A, 2 * T + 6)
    decode.add(B, prompt, 9, source=range(3), route=Route.RECEIVE)
    prefill.add(A, prompt[:-1], source=range(3), route=Route.SEND)
    assert [decode.step(), prefill.step(), prefill.step()] == [{}, {A: 2 * T + 5}, {}]
    assert prefill.rows_that_are(Status.SENDING) == [A]
    for pool, source, destination in listed((prefill.holdings(A)[0], decode.holdings(B)[1])):
        decode.memory.page(pool, destination)[:] = prefill.memory.page(pool, source)
    prefill.receive(cancelled=[A])
    decode.receive(received=[B])
    assert (decode.step(), decode.reason(B)) == ({B: 1}, "received")
    for x in prefill, decode:
        x.finish()
        invariants.assert_idle(x.config, x.state)


def test_a_transfer_times_out_after_a_minute_even_across_the_clocks_wrap():
    worker = Worker()
    worker.clock = 2**31 - 1000
    worker.ask(A, prompt=40, remote=True)
    worker.step()
    worker.clock += 59_999
    assert (worker.step(), worker.reason(A)) == ({}, "none")
    worker.clock += 1
    assert (worker.step(), worker.why(A)) == ({}, ("timed_out", "none", 60_000, 60_000))
    worker.receive(received=[A])  # Too late.
    assert worker.step() == {A: 40}


# Each policy and each accounting is among these.
QUICK = {("max_utilization", True), ("guaranteed_no_evict", False), ("static_batch", True)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "charge"),
    [x if x in QUICK else slow(*x) for x in itertools.product(POLICIES, [True, False])],
)
def test_the_policies_follow_the_rules(policy, charge):
    seen = collections.Counter()
    # The most pages in a prompt and in a source, and how many adapters there are.
    mixes = [(1, 1, 1), (1, 1, 14), (7, 1, 3), (2, 6, 3), (4, 3, 5)]
    for seed, mix in enumerate(mixes * 2):
        gates = TransferLimits(charge, budget=[0, 2, 6][seed % 3])
        seen += follow(policy, gates, np.random.default_rng(seed), *mix)
    rare = {"preempted": policy == "max_utilization", "stalled": not charge}
    assert seen.keys() >= {"skipped", "deferred", "slots", "adapters", "kv", "cross_kv"}
    assert all(bool(seen[x]) == expected for x, expected in rare.items() if charge or expected)


def follow(policy, gates, rng, longest, sources, adapters):
    worker, seen = Worker(policy, **gates._asdict()), collections.Counter()
    model = rules.Worker(worker.config, policy, gates)
    for step in range(400):
        for row in worker.rows_that_are(Status.FREE)[: rng.choice([0, 1, 9]) * (step < 30)]:
            prompt, new = rng.integers(1, longest + 1) * T - rng.integers(4), rng.integers(1, 9)
            sizes = rng.integers(1, sources * T), rng.integers(adapters), rng.random() < 0.5
            model.requests.append(x := rules.Request(row, prompt, prompt + new, *sizes))
            worker.ask(row, prompt, new, x.source, x.remote, adapter=x.adapter)
        failed = []
        for x in list(model.requests):
            chance = rng.random()
            if chance < 0.01:
                model.remove(x)
                worker.receive(cancelled=[x.row])
            elif x.state == "in_transfer" and chance < 0.06:
                failed.append(x)
                worker.receive(failed=[x.row])
            elif x.state == "in_transfer" and chance < 0.4:
                model.end_transfer(x, well=True)
                worker.deliver(x.row)
        computed, blocked, said = model.step(failed)
        assert (set(worker.step()), worker.decisions.blocked) == (computed, blocked)
        for row in range(ROWS):
            (reason, ledger, _, _), (expected, ledgers) = (
                worker.why(row),
                said.get(row, ("none", [])),
            )
            assert reason == expected
            assert ledger in ledgers or not ledgers
            seen.update([reason, *[ledger] * (reason == "short")])
        if step > 30 and not model.requests:
            break
    invariants.assert_idle(worker.config, worker.state)
    return seen
