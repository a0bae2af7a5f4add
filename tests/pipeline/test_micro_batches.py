"""The scheduler of a pipeline, with a stand-in for the devices."""

import collections

import hypothesis
import pytest

from fnllm.scheduler.policies import POLICIES
from tests.scheduler.harness import MIXED, Scheduler, at_random, distinct

pytestmark = pytest.mark.slow

# With a window and full attention. One program serves every test.
SIZES = {
    "layout": MIXED,
    "pages": (12, 16),
    "token_budget": 7,
    "max_num_seqs": 6,
    "micro_batches": 3,
}


def plans(scheduler, steps):
    """The tokens of each row in each plan, with two plans in flight as the next is made."""
    in_flight = collections.deque()
    for _ in range(steps):
        in_flight.append(scheduler.plan())
        yield {row: n for row, n in enumerate(scheduler.decisions.tokens.tolist()) if n}
        if len(in_flight) == 3:
            scheduler.commit(in_flight.popleft())


def test_decoding_rows_take_turns_in_equal_micro_batches():
    scheduler = Scheduler(**SIZES)
    for row in range(5):
        scheduler.add(row, distinct(row, 1), max_tokens=4)
    turns = [list(x) for x in plans(scheduler, 9)]
    assert turns == [[0, 1], [2, 3], [4]] * 3


def test_a_row_that_waits_for_a_later_micro_batch_is_told_why():
    scheduler = Scheduler(**SIZES)
    for row in range(3):
        scheduler.add(row, distinct(row, 1), max_tokens=4)
    list(plans(scheduler, 2))
    assert scheduler.why(2) == ("short", "tokens", 1, 0)


def test_a_prompts_chunks_follow_each_other_and_its_first_token_waits():
    scheduler = Scheduler(**SIZES)
    scheduler.add(0, distinct(0, 18), max_tokens=3)
    assert [x.get(0, 0) for x in plans(scheduler, 9)] == [7, 7, 4, 0, 0, 1, 0, 0, 1]


@hypothesis.settings(max_examples=6)
@hypothesis.given(
    policy=hypothesis.strategies.sampled_from(list(POLICIES)),
    seed=hypothesis.strategies.integers(0, 2**32),
    lag=hypothesis.strategies.integers(2, 4),
)
def test_every_page_is_right_with_many_plans_in_flight(policy, seed, lag):
    at_random(Scheduler(policy, **SIZES), policy, seed, lag)
