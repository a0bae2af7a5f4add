"""Finds cached pages by their content, at a cost that does not depend on how many there are.

Whole pages are found by key in a set-associative table. Partly matching ones are found through
hints: each prefix of a page points to the last page published with it. Neither table is cleaned,
since every candidate is checked against what its page holds now.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import OUT_OF_RANGE, Int, arange, assign, count, mask_index, zeros
from fnllm.cache import prefix_hash
from fnllm.cache.prefix_hash import Key

# With no fewer buckets than pages, about one page in 100,000 finds its bucket full and is not kept.
WAYS = 8
MIN_HINTS = 2**16
ABSENT = -1  # The tokens past the end of a page that is not full.


class Index(NamedTuple):
    cached: Bool[Array, " pages"]
    key: Int32[Array, "pages 4"]  # Of the prefix that ends with this page; 0 unless it is full.
    parent: Int32[Array, "pages 4"]  # Of the prefix before this page.
    tokens: Int32[Array, "pages page_size"]
    buckets: Int32[Array, "buckets ways"]
    hints: Int32[Array, " hints"]


def empty(pages: int, page_size: int) -> Index:
    return Index(
        cached=jnp.zeros(pages, bool),
        key=zeros(pages, prefix_hash.WORDS),
        parent=zeros(pages, prefix_hash.WORDS),
        tokens=zeros(pages, page_size),
        buckets=zeros(_power_of_two(pages), WAYS) + OUT_OF_RANGE,
        hints=zeros(_power_of_two(max(pages * page_size, MIN_HINTS))) + OUT_OF_RANGE,
    )


def find(index: Index, key: Int32[Array, "n 4"]) -> Int32[Array, " n"]:
    """The full page with each key, or `OUT_OF_RANGE`."""
    pages = index.buckets[_bucket(index, key)]
    same = is_cached(index, pages) & prefix_hash.equal(index.key[pages], key[:, None])
    return mask_index(same, pages).min(axis=-1)


def closest(
    index: Index, parent: Key, tokens: Int32[Array, " page_size"], known: Int
) -> tuple[Int, Int]:
    """The page after `parent` that starts with the most of `tokens`, and with how many.

    `known` is one more candidate, for a caller who has found the whole page by its key.
    """
    pages = jnp.append(known, index.hints[_hint_slots(index, parent, tokens)])
    siblings = is_cached(index, pages) & prefix_hash.equal(index.parent[pages], parent)
    same = (index.tokens[pages] == tokens) & (tokens != ABSENT) & siblings[:, None]
    shared = jnp.where(same, len(tokens), arange(len(tokens))).min(axis=-1)
    return pages[jnp.argmax(shared)], shared.max()


def publish(
    index: Index,
    pages: Int32[Array, " n"],
    parent: Int32[Array, "n 4"],
    key: Int32[Array, "n 4"],
    tokens: Int32[Array, "n page_size"],
) -> Index:
    """Offers computed pages for reuse. A full page that is there already is not added again."""
    full = (pages != OUT_OF_RANGE) & (tokens[:, -1] != ABSENT)
    earlier = jnp.tri(len(pages), k=-1, dtype=bool)
    repeated = jnp.any(earlier & full & prefix_hash.equal(key[:, None], key), axis=-1)
    new = full & ~repeated & (find(index, key) == OUT_OF_RANGE)

    # Pages that want the same bucket take its vacant ways in turn.
    bucket = _bucket(index, key)
    turn = count(earlier & new & (bucket[:, None] == bucket), axis=-1)
    tenants = index.buckets[bucket]
    taken = is_cached(index, tenants) & (_bucket(index, index.key[tenants]) == bucket[:, None])
    taken &= index.tokens[tenants, -1] != ABSENT
    way = count(jnp.cumsum(~taken, axis=-1) <= turn[:, None], axis=-1)
    placed = new & (way < WAYS)

    pages = mask_index(placed | ~full, pages)
    slots = mask_index(pages[:, None] != OUT_OF_RANGE, _hint_slots(index, parent, tokens))
    # `max` settles a slot that two pages want; `set` would leave that to the hardware.
    hints = index.hints.at[slots].set(0, mode="drop").at[slots].max(pages[:, None], mode="drop")
    key = jnp.where(full[:, None], key, 0)
    index = assign(index, pages, cached=True, key=key, parent=parent, tokens=tokens)
    return assign(index, (mask_index(placed, bucket), way), buckets=pages)._replace(hints=hints)


def forget(index: Index, pages: Int32[Array, " n"]) -> Index:
    return assign(index, pages, cached=False)


def is_cached(index: Index, pages: Int32[Array, "*shape"]) -> Bool[Array, "*shape"]:
    return index.cached.at[pages].get(mode="fill", fill_value=False)


def _bucket(index: Index, key: Key) -> Int32[Array, "*batch"]:
    return key[..., 0] & (len(index.buckets) - 1)


def _hint_slots(
    index: Index, parent: Key, tokens: Int32[Array, "*batch page_size"]
) -> Int32[Array, "*batch page_size"]:
    """A cheap hash of every prefix of each page. A collision can cost a hit, and nothing else."""
    golden = jnp.uint32(0x9E3779B1)
    mixed = (tokens + (arange(tokens.shape[-1]) << 20) + parent[..., 1:2]).astype(jnp.uint32)
    for _ in range(2):
        mixed *= golden
        mixed ^= mixed >> 15
    prefixes = jnp.cumsum(mixed, axis=-1, dtype=jnp.uint32)
    return prefixes.astype(jnp.int32) & (len(index.hints) - 1)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
