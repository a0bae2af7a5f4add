"""What must hold of the scheduler's state between any two calls."""

import numpy as np

from fnllm.scheduler.control import Status


def assert_conserved(control):
    """Every page is free, idle or held, in exactly one way, and the counters agree."""
    status = np.array(control.rows.status)
    for pool in control.pools:
        holders, held, cached = map(np.array, (pool.holders, pool.held, pool.prefixes.cached))
        table = np.array(pool.table)
        in_tables = table[np.arange(table.shape[1]) < held[:, None]]
        np.testing.assert_array_equal(np.bincount(in_tables, minlength=len(holders)), holders)
        free = np.array(pool.free)[: int(pool.num_free)]
        np.testing.assert_array_equal(np.sort(free), np.flatnonzero((holders == 0) & ~cached))
        assert int(pool.num_idle) == np.sum((holders == 0) & cached)
        assert not held[status != Status.RUNNING].any()
        assert cached[holders > 1].all()


def assert_idle(control):
    assert_conserved(control)
    assert (np.array(control.rows.status) == Status.FREE).all()
    for pool in control.pools:
        assert int(pool.available) == len(pool.holders)
