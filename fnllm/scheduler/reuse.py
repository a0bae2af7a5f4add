"""Between rows and the prefix index: looking a row up, publishing its pages, letting them go."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import NOWHERE, Int, arange, assign, count, first, in_chunks, locate, only
from fnllm.cache import index, keys, pool
from fnllm.cache.eviction import Use
from fnllm.cache.keys import Key
from fnllm.scheduler.control import Control, Rows, SchedulerConfig, Status, view

PUBLISHED_AT_ONCE = 32


class Match(NamedTuple):
    matched: Int  # The most tokens that any pool has.
    reused: Int  # Those that every pool has.
    pages: Int32[Array, "pools max_pages"]  # The whole pages among them, then `NOWHERE`.
    source: Int32[Array, " pools"]  # The page that has the rest.
    coming: Bool[Array, ""]  # Whether a running row is about to compute the next whole page.


def look_up(config: SchedulerConfig, control: Control, row: Int) -> Match:
    rows, size = control.rows, config.page_size
    # The last token must be computed for its logits, and scoring needs every token's.
    may_reuse = config.prefix_caching & ~rows.scored[row]
    usable = jnp.where(may_reuse, rows.length[row] - 1, 0)
    place = arange(config.max_pages)
    found = jnp.stack([index.find(p.prefixes, rows.page_keys[row]) for p in control.pools])
    depths = jnp.stack([first((pages == NOWHERE) | (place >= usable // size)) for pages in found])
    whole = depths.min()

    parent, tokens = _parent(rows, row, whole), _tokens(config, rows, row, whole, usable)
    closest = [
        index.closest(p.prefixes, parent, tokens, pages[whole])
        for p, pages in zip(control.pools, found, strict=True)
    ]
    source, shared = (jnp.stack(column) for column in zip(*closest, strict=True))

    end = (whole + 1) * size
    will_compute = (rows.status == Status.RUNNING) & (rows.computed < end)
    will_compute &= end <= jnp.minimum(rows.length, rows.limit - 1)
    same = keys.equal(rows.page_keys[:, whole], rows.page_keys[row, whole])
    return Match(
        matched=jnp.maximum(depths * size, whole * size + shared).max(),
        reused=whole * size + shared.min(),
        pages=only(place < whole, found),
        source=source,
        coming=(end <= usable) & jnp.any(will_compute & same),
    )


def publish(
    config: SchedulerConfig,
    control: Control,
    row: Int32[Array, " runs"],
    start: Int32[Array, " runs"],
    stop: Int32[Array, " runs"],
) -> Control:
    """Offers the computed part of each row's pages from `start` to before `stop`."""
    rows, sizes = control.rows, stop - start

    def offer(items: Int32[Array, " n"], indices: list[index.Index]) -> list[index.Index]:
        run, place = locate(sizes, len(items), items[0])
        owner, place = row[run], start[run] + place
        parent, key = _parent(rows, owner, place), rows.page_keys[owner, place]
        tokens = _tokens(config, rows, owner, place, rows.computed[owner])
        return [
            index.publish(old, only(run < len(row), p.table[owner, place]), parent, key, tokens)
            for old, p in zip(indices, control.pools, strict=True)
        ]

    indices = in_chunks(count(sizes), PUBLISHED_AT_ONCE, offer, [p.prefixes for p in control.pools])
    pools = (p._replace(prefixes=new) for p, new in zip(control.pools, indices, strict=True))
    return control._replace(pools=tuple(pools))


def release(
    config: SchedulerConfig, control: Control, row: Int, status: Status, spoilt: ArrayLike = False
) -> Control:
    """Takes back a row's slot and pages. `spoilt` pages leave the index."""
    rows, time_left = control.rows, view(control).time_left[row]

    def give_back(old: pool.Pool) -> pool.Pool:
        own = pool.pages_of(old, row)
        prefixes = index.forget(old.prefixes, only(spoilt, own))
        # Where the row computed a page again, the cached twin counts as used, or it could be
        # evicted before the pages that the row put after it.
        full = arange(config.max_pages) < rows.computed[row] // config.page_size
        twins = only(full, index.find(prefixes, rows.page_keys[row]))
        used = jnp.where(index.is_cached(prefixes, own), own, twins)
        use = Use(used, rows.priority[row], time_left)
        return pool.release(config.eviction, old._replace(prefixes=prefixes), row, use)

    return control._replace(
        rows=assign(rows, row, status=status, planned=0, computed=0),
        pools=tuple(give_back(old) for old in control.pools),
    )


def _parent(rows: Rows, row: Int32[Array, "*batch"], place: Int32[Array, "*batch"]) -> Key:
    return jnp.where((place > 0)[..., None], rows.page_keys[row, place - 1], rows.scope[row])


def _tokens(
    config: SchedulerConfig,
    rows: Rows,
    row: Int32[Array, "*batch"],
    place: Int32[Array, "*batch"],
    end: Int32[Array, "*batch"],
) -> Int32[Array, "*batch page_size"]:
    """The tokens of a row's page that lie before position `end`."""
    position = place[..., None] * config.page_size + arange(config.page_size)
    return jnp.where(position < end[..., None], rows.tokens[row[..., None], position], index.ABSENT)
