"""A queue of the next pages to evict, so that most steps need not score the whole pool."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from fnllm.arrays import NOWHERE, Int, arange, assign, before, count, only, zeros

Score = Callable[[Int32[Array, " n"]], Array]

QUEUED_SHARE = 32  # One ranking serves this share of the pool: 1 in 32 pages.


class Ranking(NamedTuple):
    queue: Int32[Array, " length"]  # Lowest score first.
    head: Int
    valid: Bool[Array, " pages"]  # Queued, and not used since.
    last: Int  # The queue's last page. Every idle page outside the queue scores at least as high.


def empty(pages: int, most_per_take: int) -> Ranking:
    length = min(pages, max(2 * most_per_take, pages // QUEUED_SHARE))
    return Ranking(zeros(length) + NOWHERE, zeros(), jnp.zeros(pages, bool), zeros())


def take(
    ranking: Ranking,
    score: Score,
    idle: Callable[[], Bool[Array, " pages"]],
    wanted: Int,
    size: int,
) -> tuple[Ranking, Int32[Array, " size"]]:
    """The `wanted` idle pages with the lowest scores, then `NOWHERE`. That many must be idle."""

    def window(ranking: Ranking) -> Int32[Array, " window"]:
        # Wider than a take, so that a few stale entries force no new ranking.
        places = ranking.head + arange(size + 64)
        pages = ranking.queue.at[places].get(mode="fill", fill_value=NOWHERE)
        return only(ranking.valid.at[pages].get(mode="fill", fill_value=False), pages)

    # A loop of no trips or one works in place, where `cond` would copy.
    short = count(window(ranking) != NOWHERE) < wanted
    ranking = lax.fori_loop(0, count(short), lambda _, old: _rank(old, score, idle()), ranking)

    pages = window(ranking)
    ahead = before(pages != NOWHERE)
    victims = (zeros(size) + NOWHERE).at[only(ahead < wanted, ahead)].min(pages, mode="drop")
    return drop(ranking, victims)._replace(head=ranking.head + count(ahead < wanted)), victims


def drop(ranking: Ranking, pages: Int32[Array, " n"]) -> Ranking:
    return assign(ranking, pages, valid=False)


def rescored(ranking: Ranking, score: Score, pages: Int32[Array, " n"]) -> Ranking:
    """Takes note of new scores. One that belongs inside the queue empties it; under LRU none does."""
    jumps = jnp.any((pages != NOWHERE) & (score(pages) <= score(ranking.last[None])))
    return drop(ranking, pages)._replace(head=jnp.where(jumps, len(ranking.queue), ranking.head))


def _rank(old: Ranking, score: Score, idle: Bool[Array, " pages"]) -> Ranking:
    largest = jnp.finfo(jnp.float32).max
    scores: Float32[Array, " pages"] = score(arange(len(idle))).astype(jnp.float32)
    # Whatever a policy returns, an idle page ranks ahead of one that is held.
    urgency = jnp.where(idle, -jnp.nan_to_num(scores, nan=largest), -jnp.inf)
    _, pages = lax.top_k(urgency, len(old.queue))
    queue = only(idle[pages], pages)
    valid = jnp.zeros_like(idle).at[queue].set(True, mode="drop")
    return Ranking(queue, zeros(), valid, pages[count(idle[pages]) - 1])
