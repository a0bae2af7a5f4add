"""Cascade attention: finds the runs that begin with the same pages, so that those are read once.

Each run merges its own segments after the prefix's. If the prefix ends within one, the run goes on
from that one's exact state. So no choice of groups changes a result.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from fnllm_kernels.attention import segments, work_items
from fnllm_kernels.attention.block_shapes import ROWS, BlockShapes, choose_blocks
from fnllm_kernels.attention.open_segment import HALVES
from fnllm_kernels.attention.segments import KEYS
from fnllm_kernels.attention.work_items import AttentionWork, Runs, SharedWork
from fnllm_kernels.paging import Arena, Ragged, Tables

SLOTS_PER_TOKEN = 64  # A token in a group needs a slot for each of its segments.
# The sort compares every pair of runs on so many segments. Later segments are still shared.
SORTED_SEGMENTS = 32


class PrefixGroups(NamedTuple):
    """The runs in the order of their pages, which makes neighbours of a group's members."""

    run: Int32[Array, " runs"]
    leader: Int32[Array, " runs"]  # Where its group begins in this order.
    prefix: Int32[Array, " runs"]  # The keys that the group shares. 0 for a run that is alone.


def shared_blocks(tokens: int, group: int, arena: Arena) -> BlockShapes:
    """The blocks of the launch for the prefixes. Both launches use a scratch of these slots."""
    slots = min(max(SLOTS_PER_TOKEN * tokens, segments.SLOTS), 4 * segments.SLOTS)
    return choose_blocks(tokens, group, arena, decoding=False)._replace(slots=slots)


def plan(
    batch: Ragged,
    page_ids: Tables,
    page_size: int,
    tokens: int,
    heads_per_kv: int,
    kv_heads: int,
    own_shape: BlockShapes,
    shared_shape: BlockShapes,
) -> AttentionWork:
    """Plans one launch for the groups' prefixes, and one for each run's further keys."""
    sizes, resumes = (heads_per_kv, kv_heads), own_shape.rows < ROWS
    groups = find_groups(batch, page_ids, page_size, *sizes, shared_shape, resumes)
    is_member = groups.leader == jnp.arange(len(groups.run))[:, None]
    size = jnp.where(groups.prefix > 0, batch.size[groups.run], 0)
    place, total = jnp.cumsum(size) - size, jnp.where(is_member, size, 0).sum(axis=1)
    # A group is a run of all its members' tokens, which come after every key.
    prefix, row = groups.prefix, batch.row[groups.run]
    prefixes = Runs(row, place, prefix, total, 0 * prefix, prefix, must_split=total > 0)
    shared_items, shared = work_items.cut(prefixes, tokens, *sizes, shared_shape, spare_segments=1)
    taken = jnp.sum(shared.stride * (shared.segments + 1))  # An open segment takes two slots.
    closed = shared._replace(segments=segments.holding(prefix))

    rank, runs = jnp.argsort(groups.run), work_items.runs_of(batch, window=None)
    block, leader = shared_shape.tokens(tokens, heads_per_kv), groups.leader[rank]
    ahead = place[rank] - place[leader]  # The group's tokens before each run's.
    opened = closed.of_tokens(leader, ahead, block)
    runs = runs._replace(begin=prefix[rank], must_split=prefix[rank] > 0, opened=opened)
    items, own = work_items.cut(runs, tokens, *sizes, own_shape, first_slot=taken)

    run, nth, merged = work_items.split_tokens(own, tokens, own_shape)
    before = closed.of_tokens(leader[run], ahead[run] + nth, block)
    after = own.of_tokens(run, nth, own_shape.tokens(tokens, heads_per_kv))
    # For the shared launch: the tokens of the groups, in their order.
    member, nth, _ = work_items.spread(size, jnp.zeros_like(size), tokens)
    token_order = runs.token[groups.run[member]] + nth
    positions = runs.first[groups.run[member]] + nth
    merges = work_items.table([*before, *after], merged)
    return AttentionWork(items, merges, SharedWork(shared_items, token_order, positions))


def find_groups(
    batch: Ragged,
    page_ids: Tables,
    page_size: int,
    heads_per_kv: int,
    kv_heads: int,
    shape: BlockShapes,
    resumes: bool,
) -> PrefixGroups:
    """If runs of one token can resume a segment, their groups share all their common tiles."""
    # A run that fills a block has no rows to spare for another.
    may_share = (batch.size > 0) & (batch.size < shape.rows // heads_per_kv)
    cached_keys, pages = jnp.where(may_share, batch.first, 0), page_ids[batch.row]
    run = _sort_by_pages(pages, cached_keys, page_size)
    common = _in_common_with_previous(pages[run], cached_keys[run], page_size)

    has_partner = jnp.maximum(common, jnp.roll(common, -1)) > 0
    slots = batch.size * (segments.holding(batch.first + batch.size - 1) + 1 + HALVES)
    common = jnp.where(jnp.cumsum(has_partner * slots[run]) <= shape.slots, common, 0)

    # In a tree of prefixes, a much longer one is worth more than a wider group.
    longest = jnp.maximum(jnp.roll(common, 1), jnp.roll(common, -1))
    joins, index = (common > 0) & (common >= longest - longest // 4), jnp.arange(len(run))
    leader = jnp.where(~joins & (index <= index[:, None]), index, 0).max(axis=1)
    is_link = joins & (leader == leader[:, None])
    prefix = jnp.where(is_link, common, common.max()).min(axis=1) * is_link.any(axis=1)
    has_long_run = jnp.any((leader == leader[:, None]) & (batch.size[run] > 1), axis=1)
    whole_segments = segments.start_of(segments.holding(prefix))
    prefix = jnp.where(has_long_run, whole_segments, prefix) if resumes else whole_segments

    # The launch takes as long as one segment on every block, however little it has to do.
    is_worthwhile = jnp.sum(joins * prefix) >= shape.at_once * segments.KV_SPLIT // kv_heads
    return PrefixGroups(run, jnp.where(is_worthwhile, leader, index), is_worthwhile * prefix)


def _sort_by_pages(
    pages: Int32[Array, "runs max_pages"], cached_keys: Int32[Array, " runs"], page_size: int
) -> Int32[Array, " runs"]:
    """The runs in the lexicographic order of the pages that end their segments."""
    ends = segments.start_of(1 + jnp.arange(SORTED_SEGMENTS, dtype=jnp.int32))
    last_pages = jnp.take(pages, (ends - 1) // page_size, axis=1, mode="clip")
    keys = jnp.where(ends <= cached_keys[:, None], last_pages, -1)
    keys = jnp.column_stack([keys, jnp.arange(len(keys))])
    # One reduction finds the first difference of each pair, with its sign in the lowest bit.
    ours, theirs, columns = keys[:, None], keys, keys.shape[1]
    codes = jnp.where(ours != theirs, 2 * jnp.arange(columns) + (ours > theirs), 2 * columns)
    return jnp.argsort((codes.min(axis=2) % 2).sum(axis=1))


def _in_common_with_previous(
    pages: Int32[Array, "runs max_pages"], cached_keys: Int32[Array, " runs"], page_size: int
) -> Int32[Array, " runs"]:
    """The keys, in whole tiles, that each run reads from the same pages as the one before."""
    width = pages.shape[1]
    equal = jnp.where(pages[1:] == pages[:-1], width, jnp.arange(width)).min(axis=1)
    keys = jnp.minimum(equal * page_size, jnp.minimum(cached_keys[1:], cached_keys[:-1]))
    return jnp.pad(keys - keys % KEYS, (1, 0))
