"""Pages are 4 tokens. There are 7 of them, 3 slots, and 24 tokens a step."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnllm
from fnllm.scheduler import admission
from fnllm.scheduler.decisions import Reason
from fnllm.scheduler.policies import POLICIES
from tests import invariants
from tests.scheduler.harness import Scheduler, distinct

pytestmark = pytest.mark.slow

A, B, C, D, E = range(5)


def three_that_outgrow_the_pool(scheduler, priorities=(0, 0, 0)):
    for row, priority in zip((A, B, C), priorities, strict=True):
        scheduler.add(row, distinct(row, 8), 4, priority=priority)
    return scheduler.step()


def test_max_utilization_preempts_the_latest_request():
    scheduler = Scheduler()
    assert three_that_outgrow_the_pool(scheduler) == {A: 8, B: 8, C: 8}
    # Each holds 2 pages and needs 1, with 1 free.
    assert scheduler.step() == {A: 1, B: 1}
    assert scheduler.why(C) == ("preempted", "kv", 3, 1)
    scheduler.finish()


def test_a_higher_priority_number_is_preempted_first():
    scheduler = Scheduler()
    scheduler.add(A, distinct(A, 7), 5, priority=1)
    scheduler.step()
    for row in B, C:
        scheduler.add(row, distinct(row, 8), 4)
    scheduler.step()
    assert scheduler.step() == {B: 1, C: 1}


def test_guaranteed_no_evict_charges_requests_up_to_their_completion():
    scheduler = Scheduler("guaranteed_no_evict")
    assert three_that_outgrow_the_pool(scheduler) == {A: 8, B: 8}
    assert scheduler.why(C) == ("short", "kv", 3, 1)
    scheduler.add(D, distinct(D, 1))
    assert scheduler.step() == {A: 1, B: 1}
    assert scheduler.why(D)[0] == "queued"  # It would fit, but a shortage stops the list.


def test_static_batch_admits_only_when_no_request_holds_a_slot():
    scheduler = Scheduler("static_batch")
    scheduler.add(A, distinct(A, 2), 1)
    scheduler.add(B, distinct(B, 2), 3)
    assert scheduler.step() == {A: 2, B: 2}
    scheduler.add(C, distinct(C, 2))
    assert [scheduler.step(), scheduler.step()] == [{B: 1}, {B: 1}]
    assert scheduler.why(C)[0] == "held_by_policy"
    assert scheduler.step() == {C: 2}


def test_slots_bind_in_order_of_arrival():
    scheduler = Scheduler()
    for row in E, D, C, B, A:
        scheduler.add(row, distinct(row, 1), 2)
    assert scheduler.step() == {E: 1, D: 1, C: 1}
    assert [scheduler.why(B), scheduler.why(A)[0]] == [("short", "slots", 1, 0), "queued"]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_request_that_can_never_fit_is_refused_and_blocks_no_one(policy):
    scheduler = Scheduler(policy)
    scheduler.add(A, distinct(A, 20), 10)
    scheduler.add(B, distinct(B, 3))
    assert scheduler.step() == {B: 3}
    assert scheduler.why(A) == ("refused", "kv", 8, 7)
    invariants.assert_idle(scheduler.config, scheduler.state)


def test_decodes_get_the_budget_first_and_prompts_the_rest():
    scheduler = Scheduler(pages=(64,))
    scheduler.add(C, distinct(C, 2), 9, priority=1)
    scheduler.step()
    scheduler.add(A, distinct(A, 30))
    scheduler.add(B, distinct(B, 30))
    assert scheduler.step() == {A: 23, C: 1}
    assert scheduler.step() == {A: 7, B: 16, C: 1}
    assert scheduler.why(B) == ("continued", "tokens", 30, 16)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_request_waits_for_a_page_that_another_is_about_to_compute(policy):
    scheduler = Scheduler(policy)
    scheduler.add(A, [*range(8), 50], 3)
    scheduler.add(B, [*range(8), 60], 3)
    scheduler.add(C, [70])
    assert scheduler.step() == {A: 9, C: 1}
    assert scheduler.why(B)[0] == "awaits_prefix"
    assert scheduler.step() == {A: 1, B: 1}
    assert scheduler.decisions.reused[B] == 8


def test_samples_that_wait_together_get_the_decisions_that_each_would_get(monkeypatch):
    """Samples of one prompt, with another prompt and another limit among them."""

    def decisions():
        jax.clear_caches()
        scheduler, found = Scheduler(pages=(60,), rows=10, max_num_seqs=10, token_budget=5), []
        for row in range(10):
            scheduler.add(row, distinct(row == 4 or row == 8, 22), max_tokens=2 + (row == 6))
        while np.array(scheduler.state.rows.status).any():
            scheduler.step()
            found.append(scheduler.decisions)
        return found

    together = decisions()
    assert sum((x.reason == Reason.AWAITS_PREFIX).sum() > 5 for x in together) > 2
    monkeypatch.setattr(admission, "_alike", lambda state, *_: state.rows.status < 0)
    jax.tree.map(np.testing.assert_array_equal, together, decisions())
    jax.clear_caches()


def test_a_waiter_goes_on_alone_if_the_other_is_cancelled():
    scheduler = Scheduler()
    for row in A, B:
        scheduler.add(row, range(9))
    in_flight = scheduler.plan()
    scheduler.receive(cancelled=[A])
    scheduler.commit(in_flight)
    assert scheduler.step() == {B: 9}


def test_pages_that_another_request_holds_are_not_charged_again():
    scheduler = Scheduler("guaranteed_no_evict")
    scheduler.add(A, [*range(20), 50], 3)
    scheduler.step()
    scheduler.add(B, [*range(20), 60], 3)
    assert scheduler.step() == {A: 1, B: 1}
    assert scheduler.why(B) == ("started", "kv", 1, 1)


def test_a_step_attaches_a_bounded_number_of_cached_pages():
    scheduler = Scheduler(pages=(200,), max_model_len=400, token_budget=400)
    scheduler.run(range(397))
    for row in A, B:
        scheduler.add(row, range(397))
    assert scheduler.step() == {A: 1}
    assert scheduler.why(B) == ("short", "moves", 99, 49)
    assert scheduler.step() == {B: 1}


def test_results_for_a_row_that_was_reused_are_dropped():
    scheduler = Scheduler()
    scheduler.add(A, distinct(A, 5))
    stale = scheduler.plan()
    scheduler.add(A, distinct(B, 3), 2)
    fresh = scheduler.plan()
    scheduler.commit(stale)
    assert (scheduler.state.rows.length[A], scheduler.state.rows.computed[A]) == (3, 0)
    scheduler.commit(fresh)
    assert (scheduler.state.rows.length[A], scheduler.state.rows.computed[A]) == (4, 3)


def test_a_policy_of_your_own_keeps_state_and_picks_victims():
    policy = fnllm.max_utilization()._replace(
        init=lambda rows: jnp.zeros(rows, jnp.int32),
        update=lambda served, requests, decisions: served + decisions.tokens,
        victim=lambda served, requests: -requests.arrival,
    )
    scheduler = Scheduler(policy)
    three_that_outgrow_the_pool(scheduler)
    assert scheduler.step() == {B: 1, C: 1}
    assert scheduler.state.policy_state.tolist() == [8, 9, 9, 0, 0, 0]


def test_order_survives_the_counters_wrapping():
    scheduler = Scheduler()
    scheduler.state = scheduler.state._replace(serial=jnp.int32(2**31 - 2))
    three_that_outgrow_the_pool(scheduler)
    assert scheduler.state.serial < 0
    assert scheduler.step() == {A: 1, B: 1}


REQUEST = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=18), st.integers(0, 10))


@pytest.mark.parametrize("policy", POLICIES)
@hypothesis.settings(max_examples=20)
@hypothesis.given(
    script=st.lists(st.tuples(st.integers(0, 5), st.none() | REQUEST, st.booleans()), max_size=25),
    lag=st.booleans(),
)
def test_pages_are_conserved_and_all_requests_finish(policy, script, lag):
    scheduler, in_flight = Scheduler(policy), []
    for row, request, pause in script:
        if request is None:
            scheduler.receive(cancelled=[row])
        else:
            scheduler.add(row, [7, *request[0]], request[1])
        if pause:
            in_flight.append(scheduler.plan())
            assert policy == "max_utilization" or Reason.PREEMPTED not in scheduler.decisions.reason
            assert np.sum(scheduler.decisions.tokens) <= scheduler.config.token_budget
            if len(in_flight) > lag:
                scheduler.commit(in_flight.pop(0))
    for flight in in_flight:
        scheduler.commit(flight)
    scheduler.finish(most_steps=6 * 12)
    invariants.assert_idle(scheduler.config, scheduler.state)


@pytest.mark.parametrize(("left", "plan"), [(5, (5, 8)), (4, (1, 1))])
def test_the_last_tokens_come_in_a_burst_if_they_fill_over_half_of_it(left, plan):
    scheduler = Scheduler(burst=8, burst_slack=3)
    assert scheduler.config == scheduler.config.with_burst(8)
    scheduler.add(A, distinct(A, 3), 1 + left)
    scheduler.step()
    batch, _ = scheduler.plan()
    assert (batch.size[0], scheduler.decisions.steps) == plan


def test_a_burst_waits_for_prompts_and_takes_no_promised_page():
    scheduler = Scheduler(burst=6)
    scheduler.add(A, distinct(A, 3), 20)
    scheduler.add(B, distinct(B, 3), 5)
    assert (scheduler.step(), scheduler.decisions.steps) == ({A: 3, B: 3}, 1)
    batch, _ = scheduler.plan()
    assert (batch.size.tolist(), scheduler.decisions.steps) == ([6, 4, 0], 6)
    scheduler.add(C, distinct(C, 1), 20)
    batch, _ = scheduler.plan()  # A and C would need 3 more pages, with 2 free.
    assert (batch.size.tolist(), scheduler.decisions.steps) == ([1, 1, 0], 1)
