"""Pages are 4 tokens, and there are 7 of them unless a test says otherwise."""

import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import pytest

import fnllm
from fnllm.scheduler.kv_cache import prefix_match
from tests.scheduler.harness import Scheduler, distinct
from tests.scheduler.memory import listed

ONE_TO_TEN = list(range(1, 11))


@pytest.mark.parametrize(
    ("prompt", "reused"),
    [([1, 2, 3, 4, 5, 6, 99, 98], 6), (ONE_TO_TEN, 9), ([*ONE_TO_TEN, 11], 10), ([1, 9], 1)],
)
def test_a_partly_matching_page_is_copied(prompt, reused):
    scheduler = Scheduler()
    scheduler.run(ONE_TO_TEN)
    scheduler.add(0, prompt)
    scheduler.plan()
    new_rows = scheduler.new_rows
    assert (scheduler.decisions.matched[0], scheduler.decisions.reused[0]) == (reused, reused)
    assert list(listed(new_rows.copies)) == [(0, reused // 4, 3)]


def test_generated_tokens_are_reused():
    scheduler = Scheduler()
    scheduler.run([1, 2], 9)
    assert scheduler.run([1, 2, *range(1002, 1011), 5]) == 10


def test_a_page_is_published_only_once_its_step_is_committed():
    scheduler = Scheduler()
    scheduler.add(0, range(9))
    in_flight = scheduler.plan()
    assert not scheduler.state.pools[0].prefixes.cached.any()
    scheduler.commit(in_flight)
    assert scheduler.state.pools[0].prefixes.cached.sum() == 3


@hypothesis.settings(max_examples=30)
@hypothesis.given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=20), max_size=12))
def test_a_roomy_cache_reuses_the_longest_common_prefix(prompts):
    scheduler = Scheduler(pages=(64,))
    for i, prompt in enumerate(prompts):
        shared = [n for old in prompts[:i] for n in range(len(prompt)) if old[:n] == prompt[:n]]
        assert scheduler.run(prompt) == max(shared, default=0)


@pytest.mark.slow
def test_a_prompt_that_is_looked_up_in_chunks_reuses_as_much():
    chunk = 4 * prefix_match.KEYS_AT_ONCE
    scheduler = Scheduler(pages=(600,), max_model_len=2 * chunk + 9, token_budget=chunk)
    prompt = list(range(2 * chunk + 6))
    scheduler.run(prompt)
    for shared in 3, chunk - 1, chunk, chunk + 2, chunk + 4, 2 * chunk + 6:
        assert scheduler.run([*prompt[:shared], 9999]) == shared


def evictions_for(scheduler, pages):
    scheduler.add(0, distinct(9, 4 * pages))
    scheduler.step()
    return scheduler.evicted()


@pytest.mark.parametrize("clock", [0, 2**31 - 4])
def test_the_least_recently_used_page_goes_first_and_children_before_parents(clock):
    scheduler = Scheduler()
    [pool] = scheduler.state.pools
    state = pool.eviction_state._replace(clock=jnp.int32(clock))
    scheduler.state = scheduler.state._replace(pools=(pool._replace(eviction_state=state),))
    scheduler.run(distinct(1, 12))  # Pages 0, 1 and 2.
    scheduler.run(distinct(2, 12))  # Pages 3, 4 and 5.
    assert scheduler.run([*distinct(1, 8), 7]) == 8  # Pages 0, 1 and 6.
    assert evictions_for(scheduler, 6) == [2, 5, 4, 3, 6, 1]


def test_a_page_used_since_the_last_ranking_is_spared():
    scheduler = Scheduler()
    for i in range(7):
        scheduler.run(distinct(i, 4))
    assert evictions_for(scheduler, 1) == [0]
    scheduler.add(1, [*distinct(1, 4), 7])
    scheduler.step()
    assert scheduler.evicted() == [2]
    scheduler.add(1, distinct(8, 8))
    scheduler.step()
    assert scheduler.evicted() == [3, 4]


def test_a_page_that_was_computed_twice_outlives_its_children():
    scheduler = Scheduler()
    scheduler.run(range(4))  # Page 0.
    scheduler.run(range(4), 5)  # Copies it to page 1, which is then freed, and fills page 2.
    assert evictions_for(scheduler, 6) == [2]


@pytest.mark.slow
def test_an_eviction_policy_of_your_own_is_followed_exactly():
    by_priority = fnllm.Eviction(
        init=lambda pages: jnp.zeros(pages, jnp.int32),
        update=lambda state, use: state.at[use.pages].set(-use.priority, mode="drop"),
        score=lambda state, pages: state[pages],
    )
    scheduler = Scheduler(eviction=by_priority)
    for i, priority in enumerate([1, 2, 7, 3, 4, 6, 5]):
        scheduler.run(distinct(i, 4), priority=priority)
    scheduler.add(0, distinct(8, 4), priority=9)
    scheduler.step()
    assert scheduler.evicted() == [2]
    assert evictions_for(scheduler, 2) == [2, 5]  # The newcomer jumps the queue.
