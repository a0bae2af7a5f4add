"""Pages are 4 tokens. The harness checks that every token sees the right contents."""

import hypothesis
import hypothesis.strategies as st
import pytest

from fnllm.cache.layout import Layout
from fnllm.scheduler.decisions import Reason
from fnllm.scheduler.policies import POLICIES
from tests import invariants
from tests.scheduler.harness import SCRIPTS, Scheduler, at_random, distinct, mixed

pytestmark = pytest.mark.slow

A, B, C = range(3)


def flush(scheduler):
    """Evicts every page of the full pool."""
    for i in 8, 9:
        scheduler.add(i - 8, distinct(i, 32), 0)
    scheduler.finish()


def test_an_evicted_prefix_goes_to_the_host_and_comes_back_down_to_the_token():
    scheduler = mixed()
    scheduler.run(range(10))
    scheduler.run(distinct(8, 24))
    scheduler.add(A, distinct(9, 24), 12)
    scheduler.finish()
    scheduler.add(A, [*range(10), 7])
    assert scheduler.step() == {}  # Its pages arrive after this step's compute.
    assert scheduler.decisions.reused[A] == 10
    assert scheduler.decisions.restored[A] > 0
    assert scheduler.step() == {A: 1}


def test_without_room_an_evicted_prefix_is_gone():
    scheduler = mixed(host_pages=0)
    scheduler.run(range(10))
    flush(scheduler)
    assert scheduler.run(range(11)) == 0


def test_one_request_a_step_is_restored_and_its_twin_shares_the_pages():
    scheduler = mixed()
    scheduler.run(range(8))
    flush(scheduler)
    for row in A, B:
        scheduler.add(row, [*range(8), 50 + row], 3)
    scheduler.step()
    assert (scheduler.decisions.restored[A], scheduler.why(B)) == (4, ("short", "restores", 1, 0))
    assert scheduler.step() == {A: 1, B: 1}
    assert (scheduler.decisions.reused[B], scheduler.decisions.restored[B]) == (8, 0)


def test_a_page_that_the_host_has_is_not_copied_again():
    scheduler = mixed()
    scheduler.receive(ratio=(1, 0))  # Leaves the full pool 10 pages.
    scheduler.run(range(8))
    scheduler.run(distinct(8, 39))
    assert scheduler.run(range(9)) == 8
    scheduler.run(distinct(7, 39))
    assert (len(scheduler.evicted(pool=1)), scheduler.decisions.stored[1]) == (4, 2)


def test_a_large_pool_evicts_to_the_host_in_batches():
    scheduler, stored = Scheduler(pages=(96,), host_pages=(20,)), []
    for i in range(24):
        scheduler.run(distinct(i, 16))
    scheduler.add(A, [7], 32)
    for _ in range(32):
        scheduler.step()
        stored += [len(scheduler.evicted())] * bool(scheduler.decisions.stored[0])
    assert stored == [4, 4]
    assert scheduler.run(distinct(0, 17)) == 16


def outgrow_the_full_pool(scheduler, **more):
    """Three requests fill it, and the next step needs a page for each."""
    for row, length in (A, 20), (B, 20), (C, 24):
        scheduler.add(row, distinct(row, length - 3), 10, **more)
    while not {Reason.PREEMPTED, Reason.SUSPENDED} & scheduler.reasons:
        scheduler.step()


@pytest.mark.parametrize(("host_pages", "reason"), [(10, "suspended"), (5, "preempted")])
def test_the_latest_request_goes_to_the_host_if_there_is_room(host_pages, reason):
    scheduler = mixed(host_pages=host_pages)
    outgrow_the_full_pool(scheduler)
    assert scheduler.why(C)[0] == reason
    computed = int(scheduler.state.rows.length[C]) - 1
    while scheduler.why(C)[0] != "started":
        scheduler.step()
    assert (scheduler.decisions.reused[C] == computed) == (reason == "suspended")
    scheduler.finish()


def test_a_suspended_request_keeps_its_pages_whatever_else_is_evicted():
    scheduler = mixed()
    outgrow_the_full_pool(scheduler)
    computed = int(scheduler.state.rows.suspended[C])
    scheduler.receive(cancelled=[A, B])
    for i in range(4):
        scheduler.add(A, distinct(5 + i, 39), priority=-1)
        scheduler.add(B, distinct(5 + i, 39)[::-1], priority=-1)
        assert (scheduler.step(), scheduler.step()) == ({A: 24}, {A: 15})
        assert scheduler.state.rows.suspended[C] == computed
    scheduler.receive(cancelled=[A, B])
    scheduler.step()
    assert scheduler.decisions.reused[C] == computed
    scheduler.finish()


def test_cancelling_a_suspended_request_frees_the_tier():
    scheduler = mixed()
    outgrow_the_full_pool(scheduler)
    assert scheduler.state.host[1].available < 10
    scheduler.receive(cancelled=[A, B, C])
    invariants.assert_idle(scheduler.config, scheduler.state)


def test_two_offloaded_prefixes_that_do_not_fit_together_both_finish():
    scheduler = mixed()
    scheduler.receive(ratio=(1, 0))  # Leaves the full pool 10 pages.
    for row in A, B:
        scheduler.run(distinct(row, 24))
    scheduler.run(distinct(C, 24))
    for row in A, B:
        scheduler.add(row, [*distinct(row, 24), 7], 3)
    assert scheduler.finish() <= 8


@pytest.mark.parametrize("policy", POLICIES)
@hypothesis.settings(max_examples=6)
@hypothesis.given(host=st.sampled_from([10, 4]), **SCRIPTS)
def test_pages_are_conserved_across_pools_tiers_and_rebalances(policy, host, seed, lag):
    at_random(mixed(policy, host), policy, seed, lag)


@pytest.mark.parametrize("policy", POLICIES)
@hypothesis.settings(max_examples=8)
@hypothesis.given(**SCRIPTS)
def test_so_they_are_with_bursts_three_pools_and_a_window_within_a_page(policy, seed, lag):
    layout = Layout((2, 1, 3), 1, 1, page_size=4, windows=(3, None, 9))
    sizes = {
        "pages": (9, 18, 8),
        "host_pages": (9, 9, 9),
        "token_budget": 7,
        "burst": 3,
        "max_num_seqs": 4,
    }
    at_random(
        Scheduler(policy, layout=layout, rebalance_after=(2, 300), **sizes), policy, seed, lag
    )
