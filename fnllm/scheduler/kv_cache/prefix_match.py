"""How much of a waiting row is computed already, and where in the pools and tiers that lies."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import OUT_OF_RANGE, Int, arange, ceil_div, in_chunks, mask_index, pick, zeros
from fnllm.cache import prefix_hash, prefix_index
from fnllm.cache.pool import Pool
from fnllm.scheduler import ledgers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.kv_cache import recurrent_cache
from fnllm.scheduler.state import Route, SchedulerState, Status

Has = Bool[Array, "attention_pools max_pages"]

KEYS_AT_ONCE = 128


class PrefixMatch(NamedTuple):
    matched: Int  # The furthest that any pool has.
    allowed: Int  # The furthest for which every attention pool has what the next token sees.
    reused: Int  # The same, with a snapshot if the model needs one.
    pages: Int32[Array, "attention_pools max_pages"]  # The whole pages among those, in the arena.
    source: Int32[Array, " pools"]  # The arena's page that has the rest, or the snapshot.
    stored: Int32[Array, "pools max_pages"]  # The host tier's pages, where the arena has none.
    lacking: Bool[Array, "pools max_pages"]  # The places to be loaded, fetched or encoded.
    fetches: Bool[Array, ""]  # Whether they come from a prefill worker.
    coming: Bool[Array, ""]  # Whether another row is about to have more that it could use.


class PartialPages(NamedTuple):
    """The pages that start with the most of a row's next tokens, and with how many."""

    page: Int32[Array, "tiers attention_pools"]
    tokens: Int32[Array, "tiers attention_pools"]


def look_up(config: SchedulerConfig, state: SchedulerState, row: Int) -> PrefixMatch:
    rows, size, place = state.rows, config.page_size, arange(config.max_pages)
    usable = jnp.where(config.prefix_caching, rows.reusable[row], 0)
    tiers = [xs[: config.layout.paged] for xs in (state.pools, state.host) if xs]
    by_key = _find(tiers, rows.page_keys[row], usable // size + 1)
    has = jnp.any(by_key != OUT_OF_RANGE, axis=0) & (place < usable // size)

    def parts_after(whole: Int) -> PartialPages:
        wanted = rows.parent(row, whole), rows.page_tokens(row, whole, usable, size)
        closest = [
            [
                prefix_index.closest(x.prefixes, *wanted, known[i, whole])
                for i, x in enumerate(pools)
            ]
            for pools, known in zip(tiers, by_key, strict=True)
        ]
        page, tokens = jnp.moveaxis(jnp.array(closest, jnp.int32), -1, 0)
        # A snapshot needs a match all the way to it, so it cannot confirm one guessed token.
        return PartialPages(page, tokens if state.states else tokens * (1 - rows.whole_pages[row]))

    matched, allowed, parts = _deepest(config, has, usable, parts_after)
    reused, holders = allowed, jnp.full(len(tiers), OUT_OF_RANGE)
    if state.states:
        furthest, reused, holders = _snapshot(config, state, row, has, usable, allowed)
        matched, parts = jnp.maximum(matched, furthest), parts_after(reused // size)
    source = mask_index((reused % size > 0) & (parts.tokens[0] >= reused % size), parts.page[0])
    source = ledgers.with_last(config, source, holders[0])
    stored = jnp.where(place == reused // size, parts.page[-1][:, None], by_key[-1])
    stored = ledgers.with_last(config, stored, holders[-1])
    coming = _is_coming(config, state, row, usable, allowed, reused)
    fetches = state.takes(Route.RECEIVE)[row] & (reused < rows.length[row] - 1)

    # A suspended row goes on from where it was, and a fetching one from before its last token.
    kept, last = rows.suspended[row], rows.length[row] - 1
    resumes, at = (kept > 0) | fetches, jnp.where(fetches, last, kept)
    if state.host:
        stored = jnp.where(kept > 0, jnp.stack([x.table[row] for x in state.host]), stored)
    allowed, reused = jnp.where(resumes, at, allowed), jnp.where(resumes, at, reused)
    source = mask_index(~resumes, source)

    first, whole, end = ledgers.first_pages(config, reused), reused // size, ceil_div(reused, size)
    seen = (place >= first[:, None]) & (place < end)
    pages = mask_index(seen & has & (place < whole), by_key[0])
    lacking = seen & (jnp.where(place == whole, source[: len(pages), None], pages) == OUT_OF_RANGE)
    is_missing = config.layout.cross | ((reused > 0) & (source[-1] == OUT_OF_RANGE))
    fixed = is_missing & (place < ledgers.fixed_pages(config, state)[row])
    lacking = ledgers.with_last(config, lacking, fixed)
    stored = mask_index(lacking & ~fetches, stored)
    return PrefixMatch(matched, allowed, reused, pages, source, stored, lacking, fetches, coming)


def in_whole_pages(
    config: SchedulerConfig, state: SchedulerState, keys: Int32[Array, "max_pages 4"], usable: Int
) -> Int:
    """`look_up`'s `allowed` for a prompt with those keys, short of a last part of a page."""
    whole, place = config.prefix_caching * usable // config.page_size, arange(config.max_pages)
    tiers = [xs[: config.layout.paged] for xs in (state.pools, state.host) if xs]
    has = jnp.any(_find(tiers, keys, whole) != OUT_OF_RANGE, axis=0)
    start = place * config.page_size
    return jnp.max(start * ((place <= whole) & _covered(config, has, start)))


def _find(
    tiers: list[tuple[Pool, ...]], page_keys: Int32[Array, "max_pages 4"], needed: Int
) -> Int32[Array, "tiers attention_pools max_pages"]:
    """The page with each key. A long table is searched only as far as is `needed`."""

    def search(some: Int32[Array, "n 4"]) -> Int32[Array, "tiers attention_pools n"]:
        return jnp.array([[prefix_index.find(x.prefixes, some) for x in xs] for xs in tiers])

    def add(places: Int32[Array, " n"], found: Array) -> Array:
        return found.at[..., places].set(search(page_keys[places]), mode="drop")

    if len(page_keys) <= KEYS_AT_ONCE:
        return search(page_keys)
    nothing = zeros(len(tiers), len(tiers[0]), len(page_keys)) + OUT_OF_RANGE
    return in_chunks(needed, KEYS_AT_ONCE, add, nothing)


def _snapshot(
    config: SchedulerConfig, state: SchedulerState, row: Int, has: Has, usable: Int, allowed: Int
) -> tuple[Int, Int, Int32[Array, " tiers"]]:
    """The furthest snapshot, the furthest that has its pages too, and where that one is kept."""
    by_tier = [
        recurrent_cache.snapshot_positions(config, state.rows, row, usable, x)
        for x in state.state_tiers
    ]
    at = jnp.concatenate(by_tier)
    whole, part = jnp.divmod(at, config.page_size)
    has_part = (part == 0) | (whole == allowed // config.page_size) | jnp.all(has, axis=0)[whole]
    reused = jnp.max(at * ((at <= allowed) & has_part & _covered(config, has, at)))
    holders = [mask_index((x == reused) & (reused > 0), arange(len(x))).min() for x in by_tier]
    return at.max(), reused, jnp.stack(holders)


def _covered(config: SchedulerConfig, has: Has, lengths: Int32[Array, " n"]) -> Bool[Array, " n"]:
    """Whether every pool has all the whole pages that the token after each length sees."""
    gaps = jnp.cumsum(~has, axis=1, dtype=jnp.int32) - ~has  # Before each place.
    behind = jnp.take_along_axis(gaps, ledgers.first_pages(config, lengths), axis=1, mode="clip")
    return jnp.all(gaps[:, lengths // config.page_size] <= behind, axis=0)


def _deepest(
    config: SchedulerConfig,
    has: Has,
    usable: Int,
    parts_after: Callable[[Int], PartialPages],
) -> tuple[Int, Int, PartialPages]:
    """The raw match, the match cut back to what all pools can serve, and that one's last page."""
    size, place = config.page_size, arange(config.max_pages)
    covered = functools.partial(_covered, config, has)

    # A page's start may need a window page that its later positions do not, so both are tried.
    offsets = (0, size - 1) if any(config.layout.windows) else (0,)
    start = place * size
    wholes = jnp.stack([jnp.max(place * ((start <= usable) & covered(start + x))) for x in offsets])
    parts = jax.vmap(parts_after)(wholes)
    depths = wholes * size + parts.tokens.max(axis=1).min(axis=1)
    best = jnp.argmax(jnp.where(covered(depths), depths, -1))
    whole, depth, parts = pick((wholes, depths, parts), best)
    matched = jnp.maximum(jnp.max(has * (start + size)), whole * size + parts.tokens.max())
    return matched, depth, parts


def _is_coming(
    config: SchedulerConfig, state: SchedulerState, row: Int, usable: Int, allowed: Int, reused: Int
) -> Bool[Array, ""]:
    """Whether another row is on its way to the next page's end, or to a branch point in reach."""
    rows, size = state.rows, config.page_size
    ends = [jnp.full(config.rows, (allowed // size + 1) * size)]
    if state.states:
        points = state.states.branch, recurrent_cache.context_ends(config, rows)
        ends += [mask_index(x > reused, x) for x in points]
    end = jnp.stack(ends)
    will_compute = (rows.status == Status.RUNNING) & (rows.computed < end)
    will_compute &= end <= jnp.minimum(rows.length, rows.limit - 1)
    fetching = state.takes(Route.RECEIVE) & (rows.status >= Status.RUNNING)
    # It fetches only the last pages of a window, which serve no shorter prefix.
    oldest = ledgers.first_pages(config, rows.computed[None])
    has_window = jnp.all(oldest <= ledgers.first_pages(config, end), axis=0)
    will_compute |= fetching & (end <= rows.computed) & has_window
    place = end // size - 1
    same = prefix_hash.equal(rows.page_keys[arange(config.rows), place], rows.page_keys[row, place])
    return (rows.suspended[row] == 0) & jnp.any(will_compute & same & (end <= usable))
