"""Transfers beside windows, states, drafts, the host tier and rebalances. Pages are 4 tokens."""

import collections

import numpy as np
import pytest

from fnllm.arrays import OUT_OF_RANGE
from fnllm.cache.layout import Layout
from fnllm.cache.snapshots import SnapshotPoints
from fnllm.scheduler.config import TransferLimits
from fnllm.scheduler.decisions import Reason
from fnllm.scheduler.state import Route, Status
from tests import invariants
from tests.marks import slow
from tests.scheduler.harness import Scheduler, distinct
from tests.scheduler.memory import listed

# With every feature at once, the scheduler takes several times as long to compile.
pytestmark = pytest.mark.slow

SIZES = {
    "layout": Layout((2, 1, 2), 1, 1, page_size=4, windows=(6, None)),
    "pages": (12, 16, 6),
    "host_pages": (10, 10, 3),
    "points": SnapshotPoints(),
    "drafts": 2,
    "draft_budget": 8,
    "adapter_slots": 1,
}
A, B = range(2)


def worker(policy="max_utilization", **gates):
    return Scheduler(policy, TransferLimits(**gates), **SIZES)


def places(sheets):
    return [np.flatnonzero(x != OUT_OF_RANGE).tolist() for x in sheets]


def test_pages_go_from_one_worker_to_the_other():
    prefill, decode, prompt = worker(), worker(), list(range(19))
    decode.add(B, prompt, 9, route=Route.RECEIVE)
    assert (decode.step(), decode.decisions.fetched[B]) == ({}, 2 + 5 + 1)
    prefill.add(A, prompt[:-1], route=Route.SEND)
    assert [prefill.step(), prefill.step()] == [{A: 18}, {}]
    held, lacking = prefill.holdings(A)[0], decode.holdings(B)[1]
    assert places(held) == places(lacking) == [[3, 4], [0, 1, 2, 3, 4], [0]]
    for pool, source, destination in listed((held, lacking)):
        decode.memory.page(pool, destination)[:] = prefill.memory.page(pool, source)
    prefill.receive(cancelled=[A])
    decode.receive(received=[B])
    assert (decode.step(), decode.why(B)[0]) == ({B: 1}, "received")
    for x in prefill, decode:
        x.finish()
        invariants.assert_idle(x.config, x.state)


def test_only_what_the_cache_lacks_is_fetched():
    decode = worker()
    decode.run(range(13))
    decode.add(A, [*range(13), *distinct(1, 6)], route=Route.RECEIVE)
    decode.add(B, range(14), route=Route.RECEIVE)
    assert (decode.step(), decode.why(B)[0]) == ({B: 1}, "started")
    assert places(decode.holdings(A)[1]) == [[3, 4], [3, 4], [0]]


def test_a_prompt_of_one_token_does_not_wait_at_the_gate():
    decode = worker(budget=1)
    for row, length in enumerate([4, 2, 1]):
        decode.add(row, distinct(row, length), route=Route.RECEIVE)
    assert decode.step() == {2: 1}
    assert [decode.why(row)[0] for row in range(3)] == ["in_transfer", "deferred", "started"]


def test_no_request_waits_for_a_page_that_anothers_window_has_left():
    decode = worker()
    for row in A, B:
        decode.add(row, [*range(4), *distinct(1 + row, 11)], route=Route.RECEIVE)
    decode.step()
    assert decode.rows_that_are(Status.IN_TRANSFER) == [A, B]


def test_a_request_waits_for_pages_that_another_is_fetching():
    decode = worker()
    for row in A, B:
        decode.add(row, range(7), 9, route=Route.RECEIVE)
    decode.step()
    assert decode.why(B)[0] == "awaits_prefix"
    decode.deliver(A)
    decode.step()
    assert places(decode.holdings(B)[1]) == [[1], [1], [0]]


def test_a_failed_transfer_leaves_nothing_to_reuse():
    decode = worker()
    decode.add(A, range(14), route=Route.RECEIVE)
    decode.step()
    decode.receive(failed=[A])
    assert (decode.step(), decode.why(A)[0]) == ({}, "transfer_failed")
    assert decode.step() == {A: 14}


def test_pages_that_no_one_takes_are_given_up():
    prefill = worker(timeout=5)
    prefill.add(A, range(14), route=Route.SEND)
    prefill.step()
    prefill.clock += 5
    prefill.step()
    assert prefill.why(A)[0] == "timed_out"
    invariants.assert_idle(prefill.config, prefill.state)


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("charge", [True, slow(False)])
def test_pages_under_transfer_are_neither_moved_nor_reused(charge, lag):
    seen = collections.Counter()
    for seed in range(8):
        scheduler = worker(charge_in_transfer=charge, budget=8 * (seed % 2), timeout=900)
        seen += at_random(scheduler, np.random.default_rng(seed), lag)
    assert all(seen[x] for x in ("moved", Reason.RECEIVED, Reason.TIMED_OUT, Reason.SUSPENDED))


def at_random(scheduler, rng, lag):
    in_flight, pinned, seen = [], {}, collections.Counter()
    for step in range(300):
        row, chance = rng.integers(6), rng.random() + 2 * (step > 70)
        if chance < 0.15:
            scheduler.receive(ratio=rng.dirichlet([0.3] * 3))
        elif chance < 0.2:
            scheduler.receive(cancelled=[row])
        elif chance < 1 and row in scheduler.rows_that_are(Status.FREE):
            prompt = [rng.integers(3)] * rng.integers(1, 20) + [
                *rng.integers(0, 2, rng.integers(4))
            ]
            route, adapter = Route(rng.choice([0, 1, 1, 1, 3])), int(rng.choice([0, 0, 1, 2]))
            new = 1 if route == Route.SEND else rng.integers(1, 16)
            names = {"adapter": adapter, "adapter_digest": str(adapter)}
            scheduler.add(row, map(int, prompt), new, route=route, **names)
        for row in scheduler.rows_that_are(Status.IN_TRANSFER):
            if (chance := rng.random()) < 0.3:
                scheduler.deliver(row) if chance > 0.03 else scheduler.receive(failed=[row])
        before = {row: scheduler.holdings(row)[0] for row in under_transfer(scheduler)}
        scheduler.clock += 100
        in_flight.append(scheduler.plan())
        pinned = before.keys() & under_transfer(scheduler)
        assert all(np.array_equal(before[x], scheduler.holdings(x)[0]) for x in pinned)
        seen.update(scheduler.decisions.reason.tolist())
        seen["moved"] += bool(pinned) and scheduler.decisions.resizing.moved.any()
        if len(in_flight) > lag:
            scheduler.commit(in_flight.pop(0))
        if step > 70 and len(scheduler.rows_that_are(Status.FREE)) == 6:
            break
    invariants.assert_idle(scheduler.config, scheduler.state)
    return seen


def under_transfer(scheduler):
    return {*scheduler.rows_that_are(Status.IN_TRANSFER), *scheduler.rows_that_are(Status.SENDING)}
