"""Recurrent state in the scheduler. The model of memory checks every state that is read."""

import hypothesis
import numpy as np
import pytest

from fnllm.cache.layout import Layout
from fnllm.cache.snapshots import SnapshotPoints, Why
from fnllm.scheduler.decisions import Reason
from fnllm.scheduler.policies import POLICIES
from fnllm.scheduler.state import Status
from tests.scheduler.harness import SCRIPTS, Scheduler, at_random, distinct

pytestmark = pytest.mark.slow

A, B, C = range(3)
# Pages of 4 tokens. A unit is two of them, or one state.
HYBRID = Layout((1, 2), 1, 1, page_size=4)
STEM = distinct(9, 13)


def hybrid(policy="max_utilization", **changes):
    """24 pages and 6 states, which can shrink to 10 and to 1. Drafts are offered on request."""
    sizes = {"pages": (24, 6), "host_pages": (12, 3), "rebalance_after": (4, 1000), "burst": 2}
    sizes |= {"points": SnapshotPoints(), "drafts": 3, "draft_budget": 8}
    scheduler = Scheduler(policy, layout=HYBRID, **sizes | changes)
    scheduler.memory.offer = 0
    return scheduler


def kept(scheduler, tier=0):
    """The positions of the snapshots in the arena, or in the host tier."""
    entries = scheduler.state.state_tiers[tier].prefixes
    return sorted(np.array(entries.tokens)[np.array(entries.cached), 0].tolist())


def depths(scheduler, row):
    d = scheduler.decisions
    return d.matched[row], d.allowed[row], d.reused[row]


def test_prompts_that_share_a_prefix_hit_from_the_third_on():
    scheduler = hybrid()
    assert [scheduler.run([*STEM, i, i]) for i in range(5)] == [0, 0, 12, 12, 12]


def test_so_they_do_when_they_arrive_together():
    scheduler, reused = hybrid(), {}
    for row in range(5):
        scheduler.add(row, [*STEM, row, row])
    while len(reused) < 5:
        scheduler.step()
        d = scheduler.decisions
        reused |= {row: d.reused[row] for row in np.flatnonzero(d.reason == Reason.STARTED)}
    assert reused == {0: 0, 1: 0, 2: 12, 3: 12, 4: 12}


@pytest.mark.parametrize("states", [2, 3])
def test_so_they_do_when_more_of_them_wait_than_there_are_states(states):
    scheduler, reused, tails = hybrid(), [], iter(range(100))
    scheduler.receive(ratio=(18 - states, states))
    scheduler.step()
    assert scheduler.sizes()[-1] == states
    while len(reused) < 14:
        for row in np.flatnonzero(np.array(scheduler.state.rows.status) == Status.FREE):
            scheduler.add(row, [*STEM, *[next(tails)] * 4], 2 + row % 3)
        scheduler.step()
        d = scheduler.decisions
        reused += d.reused[d.reason == Reason.STARTED].tolist()
        assert not d.restored.any()
    assert reused[:14] == [0, 0] + [12] * 12


def test_a_repeated_prompt_hits_from_the_third_on():
    scheduler = hybrid()
    assert [scheduler.run(range(16), 2) for _ in range(4)] == [0, 0, 12, 12]


def test_the_record_has_the_points_their_reasons_and_the_three_depths():
    scheduler = hybrid()
    scheduler.add(A, [*STEM, 0, 0])
    assert scheduler.step() == {A: 15}
    d = scheduler.decisions
    assert (d.branch_why[A], d.snapshot[A], d.snapshot_why[A]) == (Why.NO_MATCH, 15, Why.PROMPT_END)
    scheduler.add(B, [*STEM, 1, 1])
    assert scheduler.step() == {B: 12}
    d = scheduler.decisions
    assert depths(scheduler, B) == (13, 13, 0)
    assert (d.branch[B], d.branch_why[B]) == (d.snapshot[B], d.snapshot_why[B]) == (12, Why.BRANCH)
    assert scheduler.step() == {B: 3}
    assert kept(scheduler) == [12, 15, 15]


@pytest.mark.parametrize(("new_tokens", "snapshots"), [(1, [13]), (3, [15]), (6, [13, 18])])
def test_the_next_turn_resumes_from_the_final_state_and_a_page_keeps_one(new_tokens, snapshots):
    scheduler = hybrid()
    scheduler.run(STEM, new_tokens)
    assert kept(scheduler) == snapshots
    assert scheduler.run([*scheduler.memory.tokens[0], 7]) == snapshots[-1]


def test_a_shallower_snapshot_does_not_displace_a_deeper_one():
    scheduler = hybrid()
    scheduler.run(STEM, 3)
    scheduler.run(STEM, 2)
    assert kept(scheduler) == [12, 15]
    assert scheduler.state.states.final_why[0] == Why.DEEPER


def test_an_evicted_snapshot_is_restored_and_a_lost_one_shortens_the_hit():
    scheduler = hybrid()
    scheduler.run(STEM)
    scheduler.receive(ratio=(1, 0))
    scheduler.run([1])
    assert 13 in kept(scheduler, tier=1)
    scheduler.add(A, [*STEM, 7])
    scheduler.step()
    assert (depths(scheduler, A), scheduler.decisions.restored[A]) == ((13, 13, 13), 1)
    scheduler.finish()
    for token in range(2, 8):
        scheduler.run([token])
    scheduler.add(A, [*STEM, 8])
    scheduler.step()
    assert depths(scheduler, A) == (13, 13, 0)


def test_a_snapshot_without_its_pages_is_a_match_that_is_not_allowed():
    scheduler = hybrid()
    scheduler.run(STEM)
    scheduler.receive(ratio=(0, 1))
    for row in range(3):
        scheduler.run(distinct(row, 39))
    scheduler.add(A, [*STEM, 7])
    scheduler.step()
    assert depths(scheduler, A) == (13, 0, 0)


def test_states_bound_admission_and_a_snapshot_takes_only_a_spare_one():
    scheduler = hybrid()
    scheduler.receive(ratio=(1, 0))
    scheduler.step()
    scheduler.add(A, distinct(A, 5), 3)
    scheduler.add(B, distinct(B, 5), 3)
    assert scheduler.step() == {A: 5}
    assert (scheduler.why(B), scheduler.decisions.pool[B]) == (("short", "kv", 1, 0), 1)
    assert scheduler.decisions.snapshot_why[A] == Why.NO_ROOM


def test_the_branch_point_survives_a_failed_admission():
    scheduler = hybrid()
    scheduler.run([*STEM, 0])
    scheduler.receive(ratio=(1, 0))
    scheduler.step()
    scheduler.add(A, [1], 4)
    scheduler.add(B, [*STEM, 1, 1], 4)
    scheduler.step()
    assert scheduler.why(B)[0] == "short"
    scheduler.receive(ratio=(2, 1))
    while scheduler.why(B)[0] != "started":
        scheduler.step()
    assert (scheduler.decisions.branch[B], scheduler.decisions.branch_why[B]) == (12, Why.BRANCH)


def test_nor_does_an_abandoned_attempt_that_had_passed_it_lose_it():
    scheduler = hybrid()
    scheduler.run([*STEM, 0])
    scheduler.add(B, [*STEM, 1, 1], 4)
    flight = scheduler.plan()
    scheduler.add(B, [*STEM, 1, 1], 4)
    scheduler.commit(flight)
    assert scheduler.step() == {B: 12}
    assert scheduler.decisions.snapshot_why[B] == Why.BRANCH


def test_a_state_in_flight_is_suspended_only_after_its_commit_and_a_fold():
    scheduler = hybrid()
    scheduler.memory.offer, scheduler.memory.accept = 1, lambda results: results - 1
    scheduler.receive(ratio=(0, 1))
    scheduler.step()
    for row in A, B:
        scheduler.add(row, distinct(row, 13), 20)
    flight = scheduler.plan()
    while Reason.AWAITS_RESULTS not in scheduler.decisions.reason:
        flight, earlier = scheduler.plan(), flight
        scheduler.commit(earlier)
    assert not scheduler.decisions.tokens.any()
    scheduler.step()
    assert (scheduler.why(B)[0], scheduler.decisions.folded[B]) == ("suspended", 1)
    scheduler.finish()


def test_a_final_state_is_folded_before_the_next_turn_starts_from_it():
    scheduler = hybrid()
    scheduler.memory.offer, scheduler.memory.accept = 3, lambda results: results - 1
    scheduler.run(STEM, 5)
    scheduler.add(A, [*scheduler.memory.tokens[A], 7])
    scheduler.step()
    assert (scheduler.decisions.folded[A], scheduler.decisions.reused[A]) == (3, 17)


def test_drafts_share_the_spare_tokens_evenly_and_rejected_ones_give_their_pages_back():
    scheduler = hybrid()
    scheduler.memory.offer, scheduler.memory.accept = 3, lambda results: 0
    for row in A, B, C:
        scheduler.add(row, distinct(row, 3), 20)
    scheduler.step()
    flight = scheduler.plan()
    assert (scheduler.decisions.drafts[:3].tolist(), scheduler.held(A)) == ([2, 2, 1], [0, 1])
    scheduler.commit(flight)
    assert scheduler.held(A) == [0]


@pytest.mark.parametrize("policy", POLICIES)
@hypothesis.settings(max_examples=8)
@hypothesis.given(offer=hypothesis.strategies.sampled_from([3, 0]), **SCRIPTS)
def test_every_state_is_right_under_drafts_tiers_and_rebalances(policy, offer, seed, lag):
    scheduler = hybrid(policy)
    scheduler.memory.offer = offer
    at_random(scheduler, policy, seed, lag)


@pytest.mark.parametrize("policy", POLICIES)
@hypothesis.settings(max_examples=8)
@hypothesis.given(**SCRIPTS)
def test_so_it_is_with_a_window_and_configured_points(policy, seed, lag):
    layout = Layout((1, 1, 2), 1, 1, page_size=4, windows=(6, None))
    sizes = {"pages": (10, 14, 5), "host_pages": (9, 9, 4), "token_budget": 7, "max_num_seqs": 4}
    sizes |= {"points": SnapshotPoints(5, (3,), (2,)), "drafts": 2, "draft_budget": 7}
    at_random(
        Scheduler(policy, layout=layout, rebalance_after=(2, 300), **sizes), policy, seed, lag
    )
