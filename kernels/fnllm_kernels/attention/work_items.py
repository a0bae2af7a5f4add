"""Cuts a ragged batch into the work items of the Pallas kernels. No cut changes a result."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm_kernels.attention.block_shapes import BlockShapes
from fnllm_kernels.attention.segments import KV_SPLIT, between, start_of
from fnllm_kernels.paging import Ragged, window_start

LONGEST_SPLIT_RUN = 64  # Longer runs have enough blocks as it is, and many tokens to merge.


class Items(NamedTuple):
    """Each is a block of one run's tokens and a range of its keys, for every KV head."""

    row: Int32[Array, " items"]
    token: Int32[Array, " items"]
    first: Int32[Array, " items"]  # The position of that token.
    size: Int32[Array, " items"]
    start: Int32[Array, " items"]  # Where a segment starts or a window does, or a prefix ends.
    stop: Int32[Array, " items"]
    # If the run is split, the token's result over segment `i` goes to `slot + i * stride`.
    # Segments count from position 0, so behind a window `slot` itself may be negative.
    slot: Int32[Array, " items"]
    stride: Int32[Array, " items"]  # Zero if it is not.
    run_first: Int32[Array, " items"]  # The position of the run's first token.
    # If it starts within a segment that a shared prefix left open: where that one's state is.
    open_slot: Int32[Array, " items"]
    open_stride: Int32[Array, " items"]
    open_place: Int32[Array, " items"]


class Merges(NamedTuple):
    """Each is a token of a split run."""

    token: Int32[Array, " merges"]
    place: Int32[Array, " merges"]  # In its block.
    slot: Int32[Array, " merges"]
    stride: Int32[Array, " merges"]
    segments: Int32[Array, " merges"]  # The first is at `slot`.


class SharedWork(NamedTuple):
    """The items of the launch for shared prefixes. An item's `token` indexes `token_order`."""

    items: Int32[Array, "items fields"]
    token_order: Int32[Array, " tokens"]
    positions: Int32[Array, " tokens"]  # In that order.


class AttentionWork(NamedTuple):
    """Tables with a row per item or merge: its fields, and then the number of real rows."""

    items: Int32[Array, "items fields"]
    merges: Int32[Array, "merges fields"]  # With `shared`, a prefix's `Merges` come first.
    shared: SharedWork | None = None
    lengths: Int32[Array, " runs"] | None = None  # If attention is not causal.


class Runs(NamedTuple):
    """Consecutive tokens, and the range of the keys that a launch gives them."""

    row: Int32[Array, " runs"]
    token: Int32[Array, " runs"]
    first: Int32[Array, " runs"]
    size: Int32[Array, " runs"]
    begin: Int32[Array, " runs"]
    end: Int32[Array, " runs"]
    must_split: Bool[Array, " runs"]  # Since another launch has the other keys.
    opened: Merges | None = None  # The segment that it left open, for a run of one token.
    causal: bool = True


class Splits(NamedTuple):
    """Where the results of each run's segments go. A run that is not split has no stride."""

    token: Int32[Array, " runs"]
    slot: Int32[Array, " runs"]
    stride: Int32[Array, " runs"]
    segments: Int32[Array, " runs"]

    def of_tokens(self, run: Int32[Array, " n"], nth: Int32[Array, " n"], block: int) -> Merges:
        token, slot, stride, segments = (x[run] for x in self)
        return Merges(token + nth, nth % block, slot + nth, stride, segments)


def plan(
    batch: Ragged,
    tokens: int,
    group: int,
    kv_heads: int,
    window: int | None,
    shape: BlockShapes,
    lengths: Int32[Array, " runs"] | None = None,
) -> AttentionWork:
    runs = runs_of(batch, window)
    if lengths is not None:
        runs = runs._replace(end=lengths.astype(jnp.int32), causal=False)
    items, splits = cut(runs, tokens, group, kv_heads, shape, window)
    run, nth, merged = split_tokens(splits, tokens, shape)
    merges = splits.of_tokens(run, nth, shape.tokens(tokens, group))
    return AttentionWork(items, table(merges, merged), lengths=lengths)


def runs_of(batch: Ragged, window: int | None) -> Runs:
    row, first, size = batch
    token = _starts(size, priority=jnp.zeros_like(size))
    keys = window_start(first, window), first + size
    return Runs(row, token, first, size, *keys, must_split=jnp.zeros(len(row), bool))


def cut(
    runs: Runs,
    tokens: int,
    group: int,
    kv_heads: int,
    shape: BlockShapes,
    window: int | None = None,
    first_slot: Int32[Array, ""] | int = 0,
    spare_segments: int = 0,
) -> tuple[Int32[Array, "items fields"], Splits]:
    """Cuts runs into blocks of tokens, and splits keys that are more than a share of the step.

    A split run gets slots from `first_slot` on, for its own segments and so many spare ones.
    """
    begin, end, block = runs.begin, runs.end, shape.tokens(tokens, group)
    behind, after = between(begin, end)  # The window, or a shared prefix, has left `behind`.
    blocks, segments = -(-runs.size // block), jnp.where(runs.size > 0, after - behind, 0)
    shares = max(1, shape.at_once // kv_heads)
    # Keys are shared out in spans of `KV_SPLIT`, or if there is room a segment at a time.
    singly = jnp.sum(blocks * segments) <= shares
    spans = jnp.where(singly, segments, -(-end // KV_SPLIT) - begin // KV_SPLIT)
    load = jnp.sum(blocks * _spans_per_block(runs, spans, block, window))
    share = jnp.maximum(1, -(-load // shares))

    slots, must = (segments + spare_segments) * runs.size, runs.must_split
    wanted = must | (spans > share) & (runs.size <= LONGEST_SPLIT_RUN) & (slots <= shape.slots)
    slots = jnp.where(wanted, slots, 0)
    slot = first_slot + _starts(slots, priority=must.astype(jnp.int32))
    split = wanted & (slot + slots <= shape.slots)
    stride = jnp.where(split, runs.size, 0)
    pieces = jnp.where(split, -(-spans // share), 1)
    keys = -(-spans // pieces) * KV_SPLIT

    # The longest items go first, so that short ones fill the gaps at the end.
    capacity = min(tokens, len(end) + tokens // block) + shares
    run, nth, total = spread(blocks * pieces, jnp.minimum(keys, end - begin), capacity)
    piece, from_last = jnp.divmod(nth, jnp.maximum(blocks, 1)[run])
    skipped = (blocks[run] - 1 - from_last) * block
    first = runs.first[run] + skipped
    size = jnp.minimum(runs.size[run] - skipped, block)
    # Each block of a split run visits all the run's segments, since the merge reads them all.
    sides = piece + jnp.arange(2)[:, None]
    by_spans = (begin - begin % KV_SPLIT)[run] + sides * keys[run]
    edges = jnp.where(singly, start_of(behind[run] + sides), by_spans)
    whole = jnp.stack([window_start(first, window), first + size if runs.causal else end[run]])
    start, stop = jnp.where(split[run], edges.clip(begin[run], end[run]), whole)
    prefix = runs.opened or Merges(*[0 * end] * len(Merges._fields))
    opened = prefix.slot + prefix.segments * prefix.stride, prefix.stride, prefix.place
    items = Items(
        runs.row[run],
        runs.token[run] + skipped,
        first,
        size,
        start,
        stop,
        (slot - behind * stride)[run] + skipped,
        stride[run],
        runs.first[run],
        *(x[run] for x in opened),
    )
    return table(items, total), Splits(runs.token, slot, stride, segments)


def split_tokens(splits: Splits, tokens: int, shape: BlockShapes) -> tuple[Array, Array, Array]:
    """As `spread`, for the tokens of the split runs. Each has two slots or more."""
    return spread(splits.stride, splits.segments, min(tokens, shape.slots // 2))


def table(fields: Sequence[Array], total: Array) -> Int32[Array, "rows fields"]:
    return jnp.stack([*fields, total], axis=1)


def _spans_per_block(
    runs: Runs, spans: Int32[Array, " runs"], block: int, window: int | None
) -> Int32[Array, " runs"]:
    """An upper bound. Where a run is too long to split, a block visits its own window alone."""
    if window is None:
        return spans
    reach = -(-(window + block) // KV_SPLIT) + 1
    return jnp.where(runs.size > LONGEST_SPLIT_RUN, jnp.minimum(spans, reach), spans)


def _starts(
    counts: Int32[Array, " runs"], priority: Int32[Array, " runs"]
) -> Int32[Array, " runs"]:
    """Exclusive prefix sums by falling priority: one fusion, where sort and cumsum take many."""
    run = jnp.arange(len(priority))
    ahead = priority + (run < run[:, None]) > priority[:, None]
    return jnp.where(ahead, counts, 0).sum(axis=1)


def spread(
    counts: Int32[Array, " runs"], priority: Int32[Array, " runs"], capacity: int
) -> tuple[Array, Array, Array]:
    """Lists each run `counts` times. Per entry: its run, its rank there, and the list's length."""
    starts = _starts(counts, priority)
    entry = jnp.arange(capacity)
    owns = (starts <= entry[:, None]) & (entry[:, None] < starts + counts)
    run = jnp.where(owns, jnp.arange(len(counts)), 0).sum(axis=1)
    return run, entry - starts[run], jnp.full(capacity, counts.sum())
