"""Cuts a ragged batch into the work items of the Hopper kernels. No cut changes a result."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from fnllm_kernels.attention.block_shapes import BlockShapes
from fnllm_kernels.attention.segments import KV_SPLIT, SLOTS, between, start_of
from fnllm_kernels.paging import Ragged, window_start

LONGEST_SPLIT_RUN = 64  # Longer runs have enough blocks as it is, and many tokens to merge.


class Items(NamedTuple):
    """Each is a block of one run's tokens and a range of its keys, for every KV head."""

    row: Int32[Array, " items"]
    token: Int32[Array, " items"]
    first: Int32[Array, " items"]  # The position of that token.
    size: Int32[Array, " items"]
    start: Int32[Array, " items"]  # Where a segment starts, or else a window.
    stop: Int32[Array, " items"]
    # If the run is split, the token's result over segment `i` goes to `slot + i * stride`.
    # Segments count from position 0, so behind a window `slot` itself may be negative.
    slot: Int32[Array, " items"]
    stride: Int32[Array, " items"]  # Zero if it is not.


class Merges(NamedTuple):
    """Each is a token of a split run."""

    token: Int32[Array, " merges"]
    place: Int32[Array, " merges"]  # In its block.
    slot: Int32[Array, " merges"]
    stride: Int32[Array, " merges"]
    segments: Int32[Array, " merges"]  # The first is at `slot`.


class AttentionWork(NamedTuple):
    """Tables with a row per item or merge: its fields, and then the number of real rows."""

    items: Int32[Array, "items 9"]
    merges: Int32[Array, "merges 6"]


def plan(
    batch: Ragged,
    tokens: int,
    heads: int,
    kv_heads: int,
    window: int | None,
    shape: BlockShapes,
) -> AttentionWork:
    """Cuts runs into blocks of tokens, and splits keys that are more than a share of the step."""
    runs, block = len(batch.size), shape.tokens(tokens, heads // kv_heads)
    begin, end = window_start(batch.first, window), batch.first + batch.size
    behind, after = between(begin, end)  # The window has left the segments `behind`.
    blocks, segments = -(-batch.size // block), after - behind
    shares = max(1, shape.at_once // kv_heads)
    # Keys are shared out in spans of `KV_SPLIT`, or if there is room a segment at a time.
    singly = jnp.sum(blocks * segments) <= shares
    spans = jnp.where(singly, segments, -(-end // KV_SPLIT) - begin // KV_SPLIT)
    load = jnp.sum(blocks * _spans_per_block(batch, spans, block, window))
    share = jnp.maximum(1, -(-load // shares))

    slots = segments * batch.size
    wanted = (spans > share) & (batch.size <= LONGEST_SPLIT_RUN) & (slots <= SLOTS)
    slots = jnp.where(wanted, slots, 0)
    token, slot = _starts(jnp.stack([batch.size, slots]), priority=jnp.zeros_like(end))
    split = wanted & (slot + slots <= SLOTS)
    stride = jnp.where(split, batch.size, 0)
    pieces = jnp.where(split, -(-spans // share), 1)
    keys = -(-spans // pieces) * KV_SPLIT

    # The longest items go first, so that short ones fill the gaps at the end.
    capacity = min(tokens, runs + tokens // block) + shares
    run, nth, total = _spread(blocks * pieces, jnp.minimum(keys, end - begin), capacity)
    piece, from_last = jnp.divmod(nth, jnp.maximum(blocks, 1)[run])
    skipped = (blocks[run] - 1 - from_last) * block
    first = batch.first[run] + skipped
    size = jnp.minimum(batch.size[run] - skipped, block)
    # Each block of a split run visits all the run's segments, since the merge reads them all.
    sides = piece + jnp.arange(2)[:, None]
    by_spans = (begin - begin % KV_SPLIT)[run] + sides * keys[run]
    edges = jnp.where(singly, start_of(behind[run] + sides), by_spans)
    whole = jnp.stack([window_start(first, window), first + size])
    start, stop = jnp.where(split[run], edges.clip(begin[run], end[run]), whole)
    items = Items(
        batch.row[run],
        token[run] + skipped,
        first,
        size,
        start,
        stop,
        (slot - behind * stride)[run] + skipped,
        stride[run],
    )

    run, nth, merged = _spread(stride, segments, min(tokens, SLOTS // 2))
    merges = Merges(token[run] + nth, nth % block, slot[run] + nth, stride[run], segments[run])
    return AttentionWork(jnp.stack([*items, total], axis=1), jnp.stack([*merges, merged], axis=1))


def _spans_per_block(
    batch: Ragged, spans: Int32[Array, " runs"], block: int, window: int | None
) -> Int32[Array, " runs"]:
    """An upper bound. Where a run is too long to split, a block visits its own window alone."""
    if window is None:
        return spans
    reach = -(-(window + block) // KV_SPLIT) + 1
    return jnp.where(batch.size > LONGEST_SPLIT_RUN, jnp.minimum(spans, reach), spans)


def _starts(
    counts: Int32[Array, "*batch runs"], priority: Int32[Array, " runs"]
) -> Int32[Array, "*batch runs"]:
    """Exclusive prefix sums by falling priority: one fusion, where sort and cumsum take many."""
    run = jnp.arange(len(priority))
    ahead = priority + (run < run[:, None]) > priority[:, None]
    return jnp.where(ahead, counts[..., None, :], 0).sum(axis=-1)


def _spread(
    counts: Int32[Array, " runs"], priority: Int32[Array, " runs"], capacity: int
) -> tuple[Array, Array, Array]:
    """Lists each run `counts` times. Per entry: its run, its rank there, and the list's length."""
    starts = _starts(counts, priority)
    entry = jnp.arange(capacity)
    owns = (starts <= entry[:, None]) & (entry[:, None] < starts + counts)
    run = jnp.where(owns, jnp.arange(len(counts)), 0).sum(axis=1)
    return run, entry - starts[run], jnp.full(capacity, counts.sum())
