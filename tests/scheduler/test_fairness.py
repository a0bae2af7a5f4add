"""Large requests beside small ones, and what a policy sees of the cache."""

import hypothesis
import jax
import numpy as np
import pytest

import fnllm
from fnllm.scheduler import cached_tokens
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Reason
from fnllm.scheduler.state import Status
from tests.scheduler import harness
from tests.scheduler.harness import Scheduler, distinct


def crowded(policy="max_utilization", length=2, choices=5, **more):
    """Three choices of a large request hold the three slots, and a fourth waits."""
    scheduler = Scheduler(policy)
    for row in range(4):
        scheduler.add(row, distinct(row, length), 6, choices=choices, **more)
    scheduler.step()
    return scheduler


def test_a_small_request_takes_a_surplus_choices_slot_in_the_same_step():
    scheduler = crowded()
    scheduler.add(4, distinct(4, 2), 3)
    scheduler.add(5, distinct(5, 2), 3)
    assert scheduler.step() == {0: 1, 1: 1, 4: 2}
    assert scheduler.why(2) == ("preempted", "slots", 5, 3)
    assert scheduler.step() == {0: 1, 1: 1, 4: 1}  # The large request keeps its share.
    scheduler.step()
    assert scheduler.step().keys() == {0, 1, 5}


def test_it_takes_their_pages_too():
    scheduler = Scheduler()
    for row in range(3):
        scheduler.add(row, distinct(row, 5), 4, choices=3)
    scheduler.step()
    scheduler.add(4, distinct(4, 9), 2)
    scheduler.step()
    assert scheduler.why(2) == ("preempted", "kv", 3, 1)
    assert scheduler.step()[4] == 9


@pytest.mark.parametrize(
    ("running", "late"),
    [
        ({"choices": 1}, {}),
        ({}, {"choices": 5}),
        ({}, {"priority": 1}),
        ({"policy": "guaranteed_no_evict"}, {}),
        ({"policy": "static_batch"}, {}),
    ],
)
def test_no_one_else_is_preempted_for_a_slot(running, late):
    scheduler = crowded(**running)
    scheduler.add(4, distinct(4, 2), 3, **late)
    assert scheduler.step().keys() == {0, 1, 2}


def test_where_none_may_be_preempted_a_small_request_gets_the_next_free_slot():
    scheduler = crowded("guaranteed_no_evict")
    scheduler.add(4, distinct(4, 2), 3)
    scheduler.receive(cancelled=[1])
    assert scheduler.step().keys() == {0, 2, 4}


def test_a_flow_of_small_requests_does_not_starve_a_large_one():
    scheduler, steps = crowded(), 0
    while np.array(scheduler.state.rows.status)[:4].any():
        for row in {4, 5} & set(scheduler.rows_that_are(Status.FREE)):
            scheduler.add(row, distinct(row, 2), 2)
        scheduler.step()
        steps += 1
        assert steps <= 2 * 6  # Two choices at a time.
    assert Reason.PREEMPTED in scheduler.reasons


@pytest.mark.slow
@hypothesis.settings(max_examples=12)
@hypothesis.given(**harness.SCRIPTS)
def test_any_mix_keeps_every_tokens_memory_right(seed, lag):
    scheduler, rng = harness.mixed(), np.random.default_rng(seed)
    add = scheduler.add
    scheduler.add = lambda *x: add(*x, choices=rng.choice([1, 9, 9]))
    harness.at_random(scheduler, "max_utilization", seed, lag)


def test_only_a_policy_that_reads_cached_pays_for_a_lookup():
    def program(**functions):
        policy = fnllm.max_utilization()._replace(**functions)
        config = SchedulerConfig(policy=policy, **harness.SIZES)
        state = jax.eval_shape(lambda: harness.state.init(config))
        traced = jax.make_jaxpr(lambda x: cached_tokens.looked_up(config, x))(state)
        return len(traced.eqns)

    assert program() == program(order=lambda state, x: x.computed) == 0
    assert program(order=lambda state, x: x.cached) > 0
    assert program(victim=lambda state, x: -x.cached) > 0
    assert program(update=lambda state, x, decisions: x.cached.sum()) > 0


def test_cached_is_what_a_start_reuses_in_whole_pages_of_either_tier():
    scheduler = harness.mixed()
    reads = fnllm.max_utilization()._replace(order=lambda state, x: x.cached)
    config = SchedulerConfig(**vars(scheduler.config) | {"policy": reads})
    look_up, seen = harness.jit(cached_tokens.looked_up), set()
    rng = np.random.default_rng(0)
    for _ in range(30):
        scheduler.add(0, distinct(rng.integers(4), rng.integers(1, 30)), 1)
        cached = int(look_up(config, scheduler.state).cached[0])
        scheduler.step()
        decided = scheduler.decisions
        assert cached == decided.reused[0] // 4 * 4
        seen.add((cached > 0, bool(decided.restored[0])))
        scheduler.finish()
    assert seen >= {(False, False), (True, False), (True, True)}
