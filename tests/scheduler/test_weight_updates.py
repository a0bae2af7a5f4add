"""Rows whose KV is outdated by new weights. The random scripts of other files have them too."""

import numpy as np
import pytest

from fnllm.scheduler.state import Status
from tests.scheduler.harness import Scheduler, distinct


@pytest.mark.parametrize("in_flight", [False, True])
def test_outdated_rows_wait_for_a_step_and_start_again_before_later_ones(in_flight):
    scheduler = Scheduler()
    for row in range(2):
        scheduler.add(row, distinct(row, 6), 4)
    scheduler.step()
    flight = in_flight and scheduler.plan()
    scheduler.add(2, distinct(2, 3))
    scheduler.update_weights()
    if flight:
        scheduler.commit(flight)  # Its tokens are of the old weights, and count for nothing.
    assert scheduler.rows_that_are(Status.WAITING) == [0, 1, 2]
    assert scheduler.step() == {}
    assert [scheduler.why(row)[0] for row in range(3)] == ["outdated", "outdated", "queued"]
    assert scheduler.decisions.position[:2].tolist() == [6, 6]
    assert scheduler.step() == {0: 7, 1: 7, 2: 3}
    assert not scheduler.decisions.matched.any()


def test_a_row_that_leaves_is_not_reported_as_outdated():
    scheduler = Scheduler()
    scheduler.add(0, distinct(0, 6), 4)
    scheduler.step()
    scheduler.update_weights()
    scheduler.add(0, distinct(1, 5))
    assert scheduler.step() == {0: 5}
    assert not np.array(scheduler.state.rows.outdated).any()
