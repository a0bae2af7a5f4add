"""How much of a waiting row is computed already, and where in the pools and tiers that lies."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import NOWHERE, Int, arange, ceil_div, only, pick
from fnllm.cache import index, keys
from fnllm.scheduler import ledgers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.control import Control, Status

ByPlace = Int32[Array, "pools max_pages"]


class Match(NamedTuple):
    matched: Int  # The furthest that any pool has.
    reused: Int  # The furthest for which every pool has what the next token sees.
    pages: ByPlace  # The whole pages among those, in the arena.
    source: Int32[Array, " pools"]  # The arena's page that has the rest, if one does.
    stored: ByPlace  # The host tier's pages, where the arena has none.
    coming: Bool[Array, ""]  # Whether a running row is about to compute the next whole page.


class Parts(NamedTuple):
    """The pages that start with the most of a row's next tokens, and with how many."""

    page: Int32[Array, "tiers pools"]
    tokens: Int32[Array, "tiers pools"]


def look_up(config: SchedulerConfig, control: Control, row: Int) -> Match:
    rows, size, place = control.rows, config.page_size, arange(config.max_pages)
    # The last token must be computed for its logits, and scoring needs every token's.
    usable = jnp.where(config.prefix_caching & ~rows.scored[row], rows.length[row] - 1, 0)
    tiers = [control.pools, control.host] if control.host else [control.pools]
    found = jnp.array([[index.find(x.prefixes, rows.page_keys[row]) for x in xs] for xs in tiers])
    has = jnp.any(found != NOWHERE, axis=0) & (place < usable // size)

    def parts_after(whole: Int) -> Parts:
        wanted = rows.parent(row, whole), rows.page_tokens(row, whole, usable, size)
        closest = [
            [index.closest(x.prefixes, *wanted, known[i, whole]) for i, x in enumerate(pools)]
            for pools, known in zip(tiers, found, strict=True)
        ]
        return Parts(*jnp.moveaxis(jnp.array(closest, jnp.int32), -1, 0))

    matched, reused, parts = _deepest(config, has, usable, parts_after)
    source = only(parts.tokens[0] >= reused % size, parts.page[0])
    stored = jnp.where(place == reused // size, parts.page[-1][:, None], found[-1])
    if control.host:
        suspended = rows.suspended[row] > 0
        reused = jnp.where(suspended, rows.suspended[row], reused)
        source = only(~suspended, source)
        stored = jnp.where(suspended, jnp.stack([x.table[row] for x in control.host]), stored)

    first, whole, end = ledgers.first_pages(config, reused), reused // size, ceil_div(reused, size)
    seen = (place >= first[:, None]) & (place < end)
    pages = only(seen & has & (place < whole), found[0])
    lacking = jnp.where(place == whole, source[:, None], pages) == NOWHERE
    coming = _is_coming(config, control, row, whole, usable)
    return Match(matched, reused, pages, source, only(seen & lacking, stored), coming)


def _deepest(
    config: SchedulerConfig,
    has: Bool[Array, "pools max_pages"],
    usable: Int,
    parts_after: Callable[[Int], Parts],
) -> tuple[Int, Int, Parts]:
    """The raw match, the match cut back to what all pools can serve, and that one's last page."""
    size, place = config.page_size, arange(config.max_pages)
    gaps = jnp.cumsum(~has, axis=1, dtype=jnp.int32) - ~has  # Before each place.

    def covered(lengths: Int32[Array, " n"]) -> Bool[Array, " n"]:
        """Whether every pool has all the whole pages that the token after each length sees."""
        first = ledgers.first_pages(config, lengths)
        behind = jnp.take_along_axis(gaps, first, axis=1, mode="clip")
        return jnp.all(gaps[:, lengths // size] <= behind, axis=0)

    # A page's start may need a window page that its later positions do not, so both are tried.
    offsets = (0, size - 1) if any(config.layout.windows) else (0,)
    start = place * size
    wholes = jnp.stack([jnp.max(place * ((start <= usable) & covered(start + x))) for x in offsets])
    parts = jax.vmap(parts_after)(wholes)
    depths = wholes * size + parts.tokens.max(axis=1).min(axis=1)
    best = jnp.argmax(jnp.where(covered(depths), depths, -1))
    whole, depth, parts = pick((wholes, depths, parts), best)
    return (
        jnp.maximum(jnp.max(has * (start + size)), whole * size + parts.tokens.max()),
        depth,
        parts,
    )


def _is_coming(
    config: SchedulerConfig, control: Control, row: Int, place: Int, usable: Int
) -> Bool[Array, ""]:
    rows, end = control.rows, (place + 1) * config.page_size
    will_compute = (rows.status == Status.RUNNING) & (rows.computed < end)
    will_compute &= end <= jnp.minimum(rows.length, rows.limit - 1)
    same = keys.equal(rows.page_keys[:, place], rows.page_keys[row, place])
    return (end <= usable) & (rows.suspended[row] == 0) & jnp.any(will_compute & same)
