"""The points of a prompt at which recurrent state is kept for later requests.

A snapshot at position p is the state after p tokens. It belongs to page (p - 1) // T, and a page
keeps one, the deepest.
"""

import dataclasses
import enum
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int32

from fnllm.arrays import OUT_OF_RANGE, Int, ceil_div, mask_index


class Why(enum.IntEnum):
    """The reason for a snapshot, or from `NO_MATCH` on, for leaving one out."""

    NONE = 0
    INTERVAL = 1
    OFFSET = 2
    PROMPT_END = 3
    BRANCH = 4
    FINAL = 5
    NO_MATCH = 6  # Not even a page of the prompt was cached.
    REUSED = 7  # The request starts at the branch point or beyond it.
    PAST_PROMPT = 8
    NO_ROOM = 9  # Every state is held, promised or, for a prompt's end, in the reserve.
    CONFIGURED = 10  # A final state would displace an interval's or an offset's snapshot.
    DEEPER = 11  # Its page has one that is at least as deep.
    STOP_STRING = 12  # The host finds one, by when the state may have gone on.


@dataclasses.dataclass(frozen=True)
class SnapshotPoints:
    interval: int = 0  # 0 is off.
    from_start: tuple[int, ...] = ()
    from_end: tuple[int, ...] = ()  # 0 is the prompt's end.
    branch: bool = True

    def per_request(self, length: Any, page_size: int) -> Any:
        """About how many snapshots a request leaves besides its final state. NumPy or JAX."""
        multiples = length // max(self.interval, page_size) if self.interval else 0 * length
        configured = multiples + sum(x <= length for x in self.from_start + self.from_end)
        return configured + (configured == 0) * self.branch

    def reserve(self, states: Any) -> Any:
        """Of a pool's states, those that admission leaves, or a queue would end all sharing."""
        return ceil_div(states, 8) * ((states > 1) & (self != NO_POINTS))


NO_POINTS = SnapshotPoints(branch=False)


def branch_point(
    points: SnapshotPoints, page_size: int, prompt_length: Int, matched: Int, reused: Int
) -> tuple[Int, Int]:
    """Where a prompt leaves the cached pages, and `Why.BRANCH` or why that is no point."""
    point = matched // page_size * page_size
    objections = [point == 0, point <= reused, point >= prompt_length]
    why = jnp.select(objections, [Why.NO_MATCH, Why.REUSED, Why.PAST_PROMPT], Why.BRANCH)
    return point, why.astype(jnp.int32) * points.branch


def next_point(
    points: SnapshotPoints, page_size: int, prompt_length: Int, branch: Int, computed: Int
) -> tuple[Int, Int]:
    """The next snapshot beyond `computed` and its reason, or `OUT_OF_RANGE`.

    A `branch` of 0 is none.
    """

    def candidates(multiple: Int) -> tuple[Int32[Array, " n"], Int32[Array, " n"]]:
        configured, reasons = _configured(points, prompt_length, multiple)
        any_configured = jnp.any(_configured(points, prompt_length, 1)[0])
        end = prompt_length * (points.branch & ~any_configured)
        at = jnp.append(configured, jnp.stack([end, branch]))
        return at, jnp.array([*reasons, Why.PROMPT_END, Why.BRANCH], jnp.int32)

    interval = points.interval or OUT_OF_RANGE
    at, _ = candidates(computed // interval + 1)
    nearest = mask_index(at > computed, at).min()
    # The deepest of its page would only displace it.
    reach = jnp.minimum(ceil_div(nearest, page_size) * page_size, prompt_length)
    at, reasons = candidates(reach // interval)
    best = jnp.argmax(at * (at <= reach))
    return mask_index(nearest != OUT_OF_RANGE, at[best]), reasons[best] * (nearest != OUT_OF_RANGE)


def would_displace(
    points: SnapshotPoints, page_size: int, prompt_length: Int, position: Int
) -> Array:
    """Whether a final state's page has a configured point before it."""
    at, _ = _configured(points, prompt_length, prompt_length // (points.interval or OUT_OF_RANGE))
    return jnp.any((at > (position - 1) // page_size * page_size) & (at < position))


def _configured(
    points: SnapshotPoints, prompt_length: Int, multiple: Int | int
) -> tuple[Int32[Array, " n"], list[Why]]:
    """One multiple of the interval, and the offsets. Those outside the prompt are 0."""
    offsets = [*points.from_start, *(prompt_length - x for x in points.from_end)]
    at = jnp.array([multiple * points.interval, *offsets], jnp.int32)
    return at * ((at > 0) & (at <= prompt_length)), [Why.INTERVAL, *[Why.OFFSET] * len(offsets)]
