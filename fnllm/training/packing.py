"""Packs a padded batch into passes of whole sequences, with each shared prefix once in a pass.

A *place* is an index into the flattened batch. Prefixes are shared in whole pages.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    ceil_div,
    compact_indices,
    count,
    exclusive_cumsum,
    mask_index,
    zeros,
)
from fnllm.models import transformer
from fnllm_kernels import Ragged, TokenTree

Grid = Int32[Array, "batch length"]
Mask = Bool[Array, "batch length"]


class PassSizes(NamedTuple):
    tokens: int
    sequences: int
    longest: int  # Of the sequences. It is at most `tokens`.
    page_size: int
    one_level: bool  # Whether a sequence may share only the prefix that its whole group has.

    @property
    def pages(self) -> int:
        """The most that a pass fills."""
        return self.tokens // self.page_size + self.sequences


class PlaceList(NamedTuple):
    """Some of the batch's tokens, ordered by sequence."""

    places: Int32[Array, " places"]
    starts: Int32[Array, " sequences+1"]  # Each sequence's first item, and the end of the list.


class Sequences(NamedTuple):
    """In the order in which they are computed. The first `total` are real."""

    total: Int
    start: Int32[Array, " sequences"]  # A place.
    length: Int32[Array, " sequences"]
    shared: Int32[Array, " sequences"]  # The tokens that it has in common with the one before.
    number: Int32[Array, " places"]  # Of each place's sequence.
    position: Int32[Array, " places"]
    used: PlaceList
    scored: PlaceList

    def share_of(self, device: Int, devices: int) -> tuple[Int, Int]:
        """A range of sequences, with about as many tokens for each device."""
        sizes = self.length - self.shared
        each = ceil_div(count(sizes), devices)
        owner = jnp.minimum(exclusive_cumsum(sizes) // jnp.maximum(each, 1), devices - 1)
        first, stop = count(owner < device), count(owner <= device)
        return jnp.minimum(first, self.total), jnp.minimum(stop, self.total)


class PackedPass(NamedTuple):
    """The sequences from `first` up to `stop`. Each is a run, and may read earlier ones' pages."""

    first: Int
    stop: Int
    runs: Ragged
    places: Int32[Array, " tokens"]
    tree: TokenTree
    page_table: Int32[Array, "runs max_pages"]
    page_start: Int32[Array, "runs max_pages"]  # In the pass, the first token of each page.

    def index_of(self, sequence: Array, position: Array, page_size: int) -> Array:
        """Where the pass computes that token."""
        page, offset = jnp.divmod(position, page_size)
        return self.page_start[sequence - self.first, page] + offset


@jax.jit
def positions(mask: Mask, segment_ids: Grid | None) -> tuple[Grid, Mask]:
    """Each token's position in its sequence, and whether it or a later one there is in `mask`."""
    column = jnp.broadcast_to(arange(mask.shape[1]), mask.shape)
    is_first = column == 0
    if segment_ids is not None:
        is_first |= segment_ids != jnp.roll(segment_ids, 1, axis=1)
    start = lax.cummax(is_first * column, axis=1)
    return column - start, lax.cummin(mask_index(mask, start), axis=1, reverse=True) == start


def find_sequences(
    sizes: PassSizes, most: int, tokens: Grid, position: Grid, used: Mask, scored: Mask
) -> Sequences:
    """There are at most `most`. `tokens` must be 0 where they are not `used`."""
    batch, length = tokens.shape
    rows = _sorted_rows(tokens, sizes.page_size)
    order = (rows[:, None] * length + arange(length)).ravel()
    is_first = used & (position == 0)
    before = zeros(batch).at[rows].set(exclusive_cumsum(count(is_first, axis=1)[rows]))
    number = before[:, None] + jnp.cumsum(is_first, axis=1, dtype=jnp.int32) - 1
    number, tokens, position = mask_index(used, number).ravel(), tokens.ravel(), position.ravel()

    def listed(mask: Mask) -> PlaceList:
        places = compact_indices(mask_index(mask.ravel()[order], order), len(order))
        counts = zeros(most + 1).at[number].add(mask.ravel(), mode="drop")
        return PlaceList(places, exclusive_cumsum(counts))

    every = listed(used)
    start, lengths = every.places[every.starts[:-1]], jnp.diff(every.starts)
    differs = tokens != tokens[start[number - 1] + position]
    common = jnp.minimum(lengths, jnp.pad(lengths[:-1], (1, 0)))
    common = common.at[number].min(mask_index(differs, position), mode="drop")
    total, shared = count(is_first), common - common % sizes.page_size
    return Sequences(total, start, lengths, shared, number, position, every, listed(scored))


def next_pass(sizes: PassSizes, sequences: Sequences, first: Int, stop: Int) -> PackedPass:
    """As many of the sequences from `first` up to `stop` as fit."""
    run, page_size = arange(sizes.sequences), sizes.page_size
    is_left = first + run < stop
    length = is_left * sequences.length[first + run]
    shared = (is_left & (run > 0)) * sequences.shared[first + run]
    if sizes.one_level:
        shared = _in_groups(length, shared, sizes.tokens)
    size = length - shared
    fits = is_left & (jnp.cumsum(size) <= sizes.tokens)
    runs = Ragged(run, fits * shared, fits * size)

    # A run's page belongs to the last run so far that does not share it.
    page = arange(ceil_div(sizes.longest, page_size))
    is_own = page >= runs.first[:, None] // page_size
    owner = lax.cummax(is_own * run[:, None], axis=0)
    nth, starts = page - runs.first[owner] // page_size, exclusive_cumsum(runs.size)
    table = exclusive_cumsum(ceil_div(runs.size, page_size))[owner] + nth

    # A token is seen until a later run has a page of its own in that token's place.
    live, own_run, _, position = transformer.flatten(runs, sizes.tokens)
    replaced = jnp.where(is_own, starts[:, None], live)
    replaced = jnp.pad(replaced[1:], ((0, 1), (0, 0)), constant_values=OUT_OF_RANGE)
    end = jnp.minimum(lax.cummin(replaced, axis=0, reverse=True), live)
    is_real, index = arange(sizes.tokens) < live, arange(sizes.tokens)
    end = jnp.where(is_real, end[own_run, position // page_size], index + 1)
    return PackedPass(
        first=first,
        stop=first + count(fits),
        runs=runs,
        places=sequences.start[first + is_real * own_run] + position,
        tree=TokenTree(position, end, live),
        page_table=jnp.minimum(table, sizes.pages - 1),
        page_start=starts[owner] + nth * page_size,
    )


def _in_groups(
    length: Int32[Array, " runs"], shared: Int32[Array, " runs"], tokens: int
) -> Int32[Array, " runs"]:
    """`shared`, cut down to 0 for each group's first run, and to its common prefix for the others.

    A group ends where neighbours share less than some threshold. The best threshold fits the most
    runs into `tokens`, and then has the fewest tokens. So it passes over a short system prompt, and
    over the tokens that two samples happen to begin with.
    """

    def with_threshold(least: Int) -> Int32[Array, " runs"]:
        joins = shared >= jnp.maximum(least, 1)
        group = jnp.cumsum(~joins) - 1
        return joins * jax.ops.segment_min(mask_index(joins, shared), group, len(group))[group]

    choices = jax.vmap(with_threshold)(shared)
    fits = jnp.cumsum(length - choices, axis=1) <= tokens
    return choices[jnp.lexsort((count(fits * choices, axis=1), count(fits, axis=1)))[-1]]


def _sorted_rows(tokens: Grid, page_size: int) -> Int32[Array, " batch"]:
    """Rows that begin alike become neighbours, by a radix sort of their pages' hashes."""
    pages = jnp.pad(tokens, ((0, 0), (0, -tokens.shape[1] % page_size))).astype(jnp.uint32)
    pages = pages.reshape(len(tokens), -1, page_size)
    factors = np.random.default_rng(0).integers(2**32, size=page_size, dtype=np.uint32) | 1
    hashes = jnp.sum(pages * factors, axis=2, dtype=jnp.uint32)

    def by_page(rows: Array, key: Array) -> tuple[Array, None]:
        return lax.sort_key_val(key[rows], rows, is_stable=True)[1], None

    return lax.scan(by_page, arange(len(tokens)), hashes.T, reverse=True)[0]
