"""Pages are 4 tokens. Pool 0 has a window of 6, and pool 1 full attention."""

import dataclasses

import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm.cache import prefix_index
from fnllm.scheduler import ledgers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Reason
from tests.scheduler.harness import MIXED, SIZES, distinct, mixed

pytestmark = pytest.mark.slow


def test_a_window_of_512_at_1000_tokens_is_done_with_pages_0_to_14():
    layout = dataclasses.replace(MIXED, page_size=32, windows=(512, None))
    config = SchedulerConfig(**SIZES | {"layout": layout})
    assert ledgers.first_pages(config, jnp.int32(1000)).tolist() == [15, 0]


def test_a_row_lets_go_of_what_its_window_has_left():
    scheduler = mixed()
    scheduler.add(0, range(20), 10)
    in_flight = scheduler.plan()
    assert scheduler.held(0) == [0, 1, 2, 3, 4]
    scheduler.commit(in_flight)
    assert (scheduler.held(0), scheduler.held(0, pool=1)) == ([3, 4], [0, 1, 2, 3, 4])
    assert scheduler.state.pools[0].num_idle == 3


def after_losing(pool, places, prompt):
    """What a prompt reuses of 22 cached tokens, once one pool has evicted some of their pages."""
    scheduler = mixed()
    scheduler.add(0, range(22))
    in_flight = scheduler.plan()
    pages = scheduler.state.pools[pool].table[0, np.int32(places)]
    scheduler.commit(in_flight)
    pools = list(scheduler.state.pools)
    old = pools[pool]
    pools[pool] = old._replace(
        prefixes=prefix_index.forget(old.prefixes, pages),
        free=old.free.at[old.num_free + np.arange(len(places))].set(pages),
        num_free=old.num_free + len(places),
        num_idle=old.num_idle - len(places),
    )
    scheduler.state = scheduler.state._replace(pools=tuple(pools))
    scheduler.add(0, prompt)
    scheduler.step()
    return tuple(int(getattr(scheduler.decisions, x)[0]) for x in ("matched", "allowed", "reused"))


@pytest.mark.parametrize(
    ("pool", "lost", "length", "expected"),
    [
        (0, [], 30, (22, 22, 22)),
        (0, [0, 1, 2], 30, (22, 22, 22)),
        (0, [3], 30, (22, 22, 22)),  # Position 20 would need it, but 22 does not.
        (0, [4], 30, (20, 16, 16)),
        (0, [2, 4], 30, (20, 8, 8)),
        (0, [5], 30, (22, 20, 20)),
        (1, [2], 30, (20, 8, 8)),
        (0, [0, 1], 13, (12, 0, 0)),  # A chat's first turn, after the window has moved on.
        (0, [0], 15, (14, 14, 14)),
    ],
)
def test_a_match_is_cut_back_until_every_pool_has_what_it_needs(pool, lost, length, expected):
    assert after_losing(pool, lost, range(length)) == expected


def test_a_window_is_promised_its_width_and_not_the_whole_length():
    scheduler = mixed("guaranteed_no_evict")
    for row in range(3):
        scheduler.add(row, distinct(row, 2), 19)  # 5 pages each, and the window pool has 12.
    assert scheduler.step() == {0: 2, 1: 2, 2: 2}
    assert scheduler.finish() == 18


def test_a_chunk_behind_one_in_flight_waits_for_window_pages_and_preempts_no_one():
    scheduler = mixed()
    scheduler.receive(ratio=(0, 1))
    scheduler.step()
    scheduler.add(0, range(39))
    first, second = scheduler.plan(), scheduler.plan()
    assert (scheduler.decisions.tokens[0], scheduler.why(0)) == (8, ("continued", "kv", 4, 2))
    scheduler.commit(first)
    scheduler.commit(second)
    assert scheduler.step() == {0: 7}


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    st.lists(st.tuples(st.integers(5, 14), st.integers(0, 3)), min_size=3, max_size=6)
)
def test_sharing_window_pages_breaks_no_guarantee(requests):
    scheduler = mixed("guaranteed_no_evict", host_pages=0)
    scheduler.receive(ratio=(0, 1))
    for row, (length, pause) in enumerate(requests):
        scheduler.add(row, [*range(length), 100 + row], 12)
        for _ in range(pause):
            scheduler.step()
    scheduler.finish()
    assert Reason.PREEMPTED not in scheduler.reasons
