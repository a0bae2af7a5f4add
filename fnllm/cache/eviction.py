"""Eviction policies, which score the cached pages that no request holds, and their ranking."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32, PyTree, Real

from fnllm.arrays import OUT_OF_RANGE, Int, arange, count, exclusive_cumsum, mask_index, zeros

Score = Callable[[Int32[Array, " n"]], Array]
IsIdle = Callable[[Int32[Array, " n"]], Bool[Array, " n"]]

LONGEST_QUEUE = 4096


class PageUse(NamedTuple):
    """A request lets go of its pages, or requests' windows leave some behind."""

    pages: Int32[Array, " n"]  # Each request's in order; out of range where there is none.
    priority: Int32[Array, " n"]
    time_left: Int32[Array, " n"]


class Eviction(NamedTuple):
    """Pure functions over a state of their own. The lowest score is evicted first.

    The ranking is kept between steps, so `update` may reorder only the pages that it is given.
    """

    init: Callable[[int], PyTree]  # From the number of pages.
    update: Callable[[PyTree, PageUse], PyTree]
    score: Callable[[PyTree, Int32[Array, " n"]], Real[Array, " n"]]


class LruState(NamedTuple):
    clock: Int
    stamp: Int32[Array, " pages"]


@functools.cache
def lru() -> Eviction:
    """Evicts the least recently used page, and a prefix's last page before its first."""

    def update(state: LruState, use: PageUse) -> LruState:
        real = use.pages != OUT_OF_RANGE
        clock = state.clock + count(real)
        stamps = clock - jnp.cumsum(real, dtype=jnp.int32)
        return LruState(clock, state.stamp.at[use.pages].set(stamps, mode="drop"))

    def score(state: LruState, pages: Int32[Array, " n"]) -> Real[Array, " n"]:
        # An unsigned difference stays right when the clock wraps.
        return -(state.clock - state.stamp[pages]).astype(jnp.uint32).astype(jnp.float32)

    return Eviction(lambda pages: LruState(zeros(), zeros(pages)), update, score)


EVICTIONS: dict[str, Eviction] = {"lru": lru()}


class EvictionQueue(NamedTuple):
    """The next pages to evict, so that most steps need not score the whole pool."""

    pages: Int32[Array, " length"]  # Lowest score first.
    uses: Int32[Array, " length"]  # Of each page, when it was ranked.
    head: Int
    last: Int  # Its last page. Every idle page outside the queue scores at least as high.


class Ranking(NamedTuple):
    queue: EvictionQueue
    uses: Int32[Array, " pages"]  # An entry is stale once its page has been used again.


def empty_ranking(pages: int, most_per_take: int) -> Ranking:
    length = min(pages, max(most_per_take, LONGEST_QUEUE))
    queue = EvictionQueue(zeros(length) + OUT_OF_RANGE, zeros(length), zeros(), zeros())
    return Ranking(queue, zeros(pages))


def take_victims(
    ranking: Ranking, score: Score, is_idle: IsIdle, wanted: Int, size: int
) -> tuple[Ranking, Int32[Array, " size"]]:
    """The `wanted` idle pages with the lowest scores, and padding. That many must be idle."""

    def window(queue: EvictionQueue) -> Int32[Array, " window"]:
        # Wider than a take, so that a few stale entries force no new ranking.
        places = queue.head + arange(size + 64)
        pages = queue.pages.at[places].get(mode="fill", fill_value=OUT_OF_RANGE)
        return mask_index(is_idle(pages) & (ranking.uses[pages] == queue.uses[places]), pages)

    def rank() -> EvictionQueue:
        every = arange(len(ranking.uses))
        # Whatever a policy returns, an idle page ranks ahead of one that is held.
        urgency = jnp.where(is_idle(every), -jnp.nan_to_num(score(every).astype("f")), -jnp.inf)
        _, pages = lax.top_k(urgency, len(ranking.queue.pages))
        idle = is_idle(pages)
        queued = mask_index(idle, pages)
        return EvictionQueue(queued, ranking.uses[pages], zeros(), pages[count(idle) - 1])

    short = count(window(ranking.queue) != OUT_OF_RANGE) < wanted
    queue = lax.cond(short, rank, lambda: ranking.queue)
    pages = window(queue)
    ahead = exclusive_cumsum(pages != OUT_OF_RANGE)
    padding = zeros(size) + OUT_OF_RANGE
    victims = padding.at[mask_index(ahead < wanted, ahead)].min(pages, mode="drop")
    return Ranking(queue._replace(head=queue.head + count(ahead < wanted)), ranking.uses), victims


def rescored(ranking: Ranking, score: Score, pages: Int32[Array, " n"]) -> Ranking:
    """Notes new scores. A score that belongs inside the queue empties it, rarely so under LRU."""
    queue = ranking.queue
    jumps = jnp.any((pages != OUT_OF_RANGE) & (score(pages) <= score(queue.last[None])))
    head = jnp.where(jumps, len(queue.pages), queue.head)
    return Ranking(queue._replace(head=head), ranking.uses.at[pages].add(1, mode="drop"))
