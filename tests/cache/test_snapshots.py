import jax.numpy as jnp
import numpy as np
import pytest

from fnllm.arrays import OUT_OF_RANGE
from fnllm.cache import pool_ratio, snapshots
from fnllm.cache.layout import Layout
from fnllm.cache.snapshots import NO_POINTS, SnapshotPoints, Why


def pending(points=SnapshotPoints(), page=32, prompt=256, match=0, reused=0, computed=None):  # noqa: B008
    """Each point that is still to come, with its reason."""
    prompt, at, found = jnp.int32(prompt), reused if computed is None else computed, {}
    branch, why = snapshots.branch_point(points, page, prompt, jnp.int32(match), jnp.int32(reused))
    while True:
        at, reason = snapshots.next_point(points, page, prompt, branch * (why == Why.BRANCH), at)
        if at == OUT_OF_RANGE:
            return found
        found[int(at)] = Why(int(reason))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"match": 192, "reused": 64}, [192, 256]),
        ({"match": 192, "reused": 64, "computed": 192}, [256]),
        ({"page": 64, "prompt": 512, "match": 200}, [192, 512]),
        ({"page": 64, "points": SnapshotPoints(from_end=(2,)), "match": 192}, [192, 254]),
        ({"points": SnapshotPoints(64, from_end=(0, 64)), "match": 192}, [64, 128, 192, 256]),
        ({"match": 100, "reused": 96}, [256]),
        ({"match": 20}, [256]),
        ({"match": 128, "reused": 64}, [128, 256]),  # An abandoned attempt leaves no cursor.
        ({"match": 255}, [224, 256]),
        ({"points": NO_POINTS, "match": 192}, []),
        ({"points": SnapshotPoints(100, (7, 300), (256, 999), branch=False)}, [7, 100, 200]),
        ({"points": SnapshotPoints(300, (257,), (256,))}, [256]),  # None falls within the prompt.
        ({"points": SnapshotPoints(10), "prompt": 75}, [30, 60, 70]),  # The deepest of each page.
    ],
)
def test_pending_points(case, expected):
    assert list(pending(**case)) == expected


def test_each_point_has_its_reason():
    assert pending(SnapshotPoints(200, (7,)), match=100) == {
        7: Why.OFFSET,
        96: Why.BRANCH,
        200: Why.INTERVAL,
    }
    assert pending() == {256: Why.PROMPT_END}


@pytest.mark.parametrize(
    ("match", "reused", "why"),
    [(20, 0, Why.NO_MATCH), (100, 96, Why.REUSED), (260, 0, Why.PAST_PROMPT), (255, 0, Why.BRANCH)],
)
def test_why_a_branch_point_is_skipped(match, reused, why):
    assert snapshots.branch_point(SnapshotPoints(), 32, *jnp.array([256, match, reused]))[1] == why


@pytest.mark.parametrize(
    ("points", "final", "displaces"),
    [
        (SnapshotPoints(from_end=(2,)), 256, True),
        (SnapshotPoints(from_end=(2,)), 257, False),
        (SnapshotPoints(interval=50), 256, True),
        (SnapshotPoints(), 256, False),
    ],
)
def test_a_final_state_spares_a_configured_snapshot(points, final, displaces):
    assert snapshots.would_displace(points, 64, jnp.int32(255), jnp.int32(final)) == displaces


@pytest.mark.parametrize(
    ("points", "states"),
    [
        (NO_POINTS, 1),
        (SnapshotPoints(), 2),
        (SnapshotPoints(64, (9, 300)), 6),
        (SnapshotPoints(1), 9),
    ],
)
def test_the_recurrent_pools_target_counts_snapshots(points, states):
    share = pool_ratio.target(Layout((4, 4), 1, 1, page_size=32), points, np.float64(256))
    np.testing.assert_allclose(share, np.array([8, states]) / (8 + states))


def test_but_gives_them_no_more_than_half_of_the_arena():
    share = pool_ratio.target(
        Layout((1, 4), 1, 1, page_size=32), SnapshotPoints(32), np.float64(256)
    )
    np.testing.assert_allclose(share, np.array([8, 4 + 12]) / 24)
