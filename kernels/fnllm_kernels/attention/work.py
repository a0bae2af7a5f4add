"""Cuts a ragged batch into the work items of the Hopper kernels. No cut changes a result."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from fnllm_kernels.mosaic import MULTIPROCESSORS
from fnllm_kernels.paging import Ragged

ROWS = 64  # The height of a `wgmma`. A row is one query head of one token.
KV_SPLIT = 512  # The keys in a segment. Changing it changes bits.
SLOTS = 2048  # Scratch capacity. A slot holds one token's result over one segment.
WORKERS = 2 * MULTIPROCESSORS
IMBALANCE = 1


class Items(NamedTuple):
    """Each is a block of one run's tokens and a range of its keys, for every KV head."""

    row: Int32[Array, " items"]
    token: Int32[Array, " items"]
    first: Int32[Array, " items"]  # The position of that token.
    size: Int32[Array, " items"]
    start: Int32[Array, " items"]
    stop: Int32[Array, " items"]
    slot: Int32[Array, " items"]  # Where a lone segment's results go; -1 if the range is all keys.


class Merges(NamedTuple):
    """Each is a token whose segments went to different items."""

    token: Int32[Array, " merges"]
    index: Int32[Array, " merges"]  # Its place in its run.
    size: Int32[Array, " merges"]  # Of its run, whose segments each take that many slots.
    slot: Int32[Array, " merges"]  # The run's first.
    segments: Int32[Array, " merges"]


class Work(NamedTuple):
    """Tables with a column per item or merge, and a last row that says which are real."""

    items: Int32[Array, "8 items"]
    merges: Int32[Array, "6 merges"]


def block_size(tokens: int, group: int) -> int:
    """The tokens whose query heads fit in one tile of rows."""
    return min(tokens, ROWS // group)


def plan(batch: Ragged, tokens: int, heads: int, kv_heads: int) -> Work:
    block = block_size(tokens, heads // kv_heads)
    end = batch.first + batch.size
    blocks = -(-batch.size // block)
    segments = -(-end // KV_SPLIT)

    # Splitting costs a merge, so it is for short runs that would hold the other workers up.
    share = jnp.sum(blocks * segments) * kv_heads // WORKERS
    wanted = (blocks == 1) & (segments > 1) & (segments * IMBALANCE > share)
    slots = jnp.where(wanted, segments * batch.size, 0)
    token, slot = _starts(jnp.stack([batch.size, slots]))
    split = wanted & (slot + slots <= SLOTS)

    most_blocks = min(tokens, len(end) + tokens // block)
    run, nth, real = _spread(jnp.where(split, segments, blocks), most_blocks + SLOTS)
    # A run's last block has the most keys, so it goes first.
    skipped = jnp.where(split[run], 0, (blocks[run] - 1 - nth) * block)
    first = batch.first[run] + skipped
    size = jnp.minimum(batch.size[run] - skipped, block)
    items = Items(
        row=batch.row[run],
        token=token[run] + skipped,
        first=first,
        size=size,
        start=jnp.where(split[run], nth * KV_SPLIT, 0),
        stop=jnp.where(split[run], jnp.minimum((nth + 1) * KV_SPLIT, end[run]), first + size),
        slot=jnp.where(split[run], slot[run] + nth * size, -1),
    )
    run, nth, merged = _spread(jnp.where(split, batch.size, 0), min(tokens, SLOTS // 2))
    merges = Merges(token[run] + nth, nth, batch.size[run], slot[run], segments[run])
    return Work(jnp.stack([*items, real]), jnp.stack([*merges, merged]))


def _starts(counts: Int32[Array, "*batch runs"]) -> Int32[Array, "*batch runs"]:
    """Exclusive prefix sums, as one fusion where `cumsum` takes several."""
    run = jnp.arange(counts.shape[-1])
    return jnp.where(run < run[:, None], counts[..., None, :], 0).sum(axis=-1)


def _spread(counts: Int32[Array, " runs"], capacity: int) -> tuple[Array, Array, Array]:
    """Lists each run `counts` times. Per entry: its run, its rank there, and the list's length."""
    starts = _starts(counts)
    entry = jnp.arange(capacity)
    run = jnp.sum(starts <= entry[:, None], axis=1) - 1
    return run, entry - starts[run], jnp.full(capacity, starts[-1] + counts[-1])
