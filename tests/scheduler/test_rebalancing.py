"""The arena is 20 units: each one page of the window pool, or two of the full pool."""

import jax.numpy as jnp
import numpy as np
import pytest

from fnllm.cache import pool_ratio
from fnllm.cache.layout import Layout
from fnllm.cache.snapshots import NO_POINTS
from tests.scheduler.harness import distinct, mixed

pytestmark = pytest.mark.slow


def test_the_average_is_bias_corrected():
    average = pool_ratio.Average(jnp.float32(0), jnp.float32(0))
    assert pool_ratio.update_average(
        pool_ratio.update_average(average, 100), 200
    ).value == pytest.approx(150.0025, abs=2e-5)


@pytest.mark.parametrize(("length", "shares"), [(256, (5 / 6, 1 / 6)), (4096, (5 / 13, 8 / 13))])
def test_the_target_is_what_a_request_needs_of_each_pool(length, shares):
    layout = Layout((5, 1), 1, 1, page_size=32, windows=(512, None))
    assert pool_ratio.target(layout, NO_POINTS, jnp.float32(length)).tolist() == pytest.approx(
        shares
    )


@pytest.mark.parametrize(("target", "due"), [((0.55, 0.45), False), ((0.6, 0.4), True)])
def test_a_rebalance_is_due_when_a_pool_is_far_from_its_target(target, due):
    assert pool_ratio.is_due(jnp.array(target), jnp.array([0.5, 0.5])) == due


def test_shares_add_up_and_keep_their_floors():
    rng = np.random.default_rng(0)
    for _ in range(200):
        least, ratio = tuple(rng.integers(1, 50, 3).tolist()), rng.dirichlet([0.2] * 3)
        units = sum(least) + int(rng.choice([0, 1, 100, 10**6]))
        shares = pool_ratio.share(ratio, units, least)
        assert shares.sum() == units
        assert (shares >= least).all()
        assert (ratio * units < least).any() or np.abs(shares - ratio * units).max() <= 1


@pytest.mark.parametrize(
    ("ratio", "sizes"), [((1, 1), (10, 20)), ((0, 1), (8, 24)), ((1, 0), (15, 10))]
)
def test_a_forced_ratio_leaves_each_pool_one_longest_request(ratio, sizes):
    scheduler = mixed()
    scheduler.receive(ratio=ratio)
    scheduler.step()
    assert scheduler.sizes() == sizes == tuple(scheduler.decisions.resizing.size)
    assert scheduler.run(range(39)) == 0


@pytest.mark.parametrize("in_flight", [False, True])
def test_shrinking_evicts_and_moves_live_pages(in_flight):
    scheduler = mixed()
    scheduler.run(distinct(1, 39))
    scheduler.add(0, distinct(2, 20), 9)
    flights = [scheduler.plan()]
    if not in_flight:
        scheduler.commit(flights.pop())
    scheduler.receive(ratio=(1, 0))
    flights.append(scheduler.plan())
    decisions = scheduler.decisions
    assert (scheduler.sizes(), decisions.resizing.moved[1], decisions.stored[1]) == ((15, 10), 6, 6)
    for flight in flights:
        scheduler.commit(flight)
    scheduler.finish()
    assert scheduler.run(distinct(1, 39)) >= 36  # From moved idle pages, and from the host.


@pytest.mark.parametrize("ratio", [(0, 0), (np.inf, 1), (np.nan, 1)])
def test_a_ratio_without_a_finite_positive_sum_begins_nothing(ratio):
    scheduler = mixed()
    scheduler.receive(ratio=ratio)
    scheduler.step()
    assert scheduler.sizes() == (12, 16)


def test_no_pool_falls_below_what_admitted_requests_were_promised():
    scheduler = mixed("guaranteed_no_evict")
    for row in range(2):
        scheduler.add(row, distinct(row, 2), 23 + 4 * row)  # 6 and 7 pages, with one held by each.
    scheduler.step()
    scheduler.receive(ratio=(1, 0))
    scheduler.step()
    assert scheduler.sizes() == (13, 14)
    assert scheduler.finish() == 25
    assert not scheduler.state.balance.active


def test_an_automatic_rebalance_waits_for_samples_and_the_cool_down():
    scheduler = mixed()

    def sizes_after(requests, length, clock):
        scheduler.clock = clock
        for i in range(requests):
            scheduler.run(distinct(i, length))
        scheduler.step()
        return scheduler.sizes()

    assert sizes_after(3, 39, clock=1000) == (12, 16)
    assert sizes_after(1, 39, clock=1000) == (8, 24)
    assert scheduler.decisions.resizing.length == 40
    scheduler = mixed()
    assert sizes_after(4, 39, clock=999) == (12, 16)
    assert sizes_after(0, 39, clock=1000) == (8, 24)
    scheduler = mixed()
    assert sizes_after(4, 11, clock=1000) == (12, 16)  # Its target of (11, 18) is near enough.
