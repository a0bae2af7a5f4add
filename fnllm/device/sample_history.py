"""The tokens of the latest samples, running or finished, for the n-gram drafter to search.

A row can read only the samples that have its prompt key, which covers the prompt and `cache_salt`.
"""

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    assign,
    count,
    exclusive_cumsum,
    mask_index,
    segment_ids,
    zeros,
)
from fnllm.cache import prefix_hash
from fnllm.scheduler.events import Arrival, Arrivals
from fnllm.scheduler.plan import NO_TOKEN

MOST_RELATED = 16  # A row reads so many samples that have left their rows, and so many in rows.


class Samples(NamedTuple):
    """Each is a prompt and its output so far."""

    tokens: Int32[Array, "samples max_model_len"]
    length: Int32[Array, " samples"]
    prompt_key: Int32[Array, "samples 4"]


class SampleHistory(NamedTuple):
    """A ring of samples, in which a new one replaces the oldest. `OUT_OF_RANGE` marks no sample."""

    samples: Samples
    oldest: Int
    own: Int32[Array, " rows"]  # The sample that each row writes,
    related: Int32[Array, "rows related"]  # and the other samples of its prompt, which it reads.


def init(size: int, rows: int, max_model_len: int) -> SampleHistory:
    samples = Samples(zeros(size, max_model_len), zeros(size), zeros(size, prefix_hash.WORDS))
    own, related = zeros(rows), zeros(rows, 2 * min(MOST_RELATED, size))
    return SampleHistory(samples, zeros(), own + OUT_OF_RANGE, related + OUT_OF_RANGE)


def with_prompt_keys(encoded: Arrivals, new: Sequence[Arrival]) -> Arrivals:
    """In NumPy, outside `jit`. A key leaves the adapter out, which changes as it is trained."""
    keys: Any = np.zeros_like(encoded.scope)
    for i, x in enumerate(new):
        ids = x.source, x.prompt[: len(x.prompt) - x.given_output]
        keys[i] = prefix_hash.scope(
            x.cache_salt, *(array.array("I", y).tobytes().hex() for y in ids)
        )
    return encoded._replace(prompt_key=keys)


def add_finished(history: SampleHistory, finished: Samples) -> SampleHistory:
    """Stores samples that come from elsewhere, before any request. They must fit."""
    total = len(finished.length)
    samples = assign(history.samples, arange(total), **finished._asdict())
    return history._replace(samples=samples, oldest=jnp.int32(total % len(samples.length)))


def add_requests(history: SampleHistory, new: Arrivals) -> SampleHistory:
    """Begins a sample for each new request, and finds the related samples of every row anew."""
    assert new.prompt_key is not None
    size, real = len(history.samples.length), arange(len(new.row)) < new.total
    # Drafts would let a request confirm a guess at a stranger's token, which `whole_pages` forbids.
    # A request for one token or none, such as an embedding or a score, has no drafts to give.
    shares = real & (new.whole_pages == 0) & (new.limit > new.length + 1)
    total, rank = count(shares), exclusive_cumsum(shares)
    index = mask_index(shares & (rank >= total - size), (history.oldest + rank) % size)

    owner, position = segment_ids(real * new.length, len(new.tokens))
    place = mask_index(owner < len(index), index[owner]), position
    samples = assign(history.samples, place, tokens=new.tokens)
    samples = assign(samples, index, length=new.length, prompt_key=new.prompt_key)

    # A row whose sample has gone to another request must stop writing to it.
    is_kept = (history.own - history.oldest) % size >= total
    own = mask_index(is_kept, history.own).at[mask_index(real, new.row)].set(index, mode="drop")
    history = history._replace(samples=samples, oldest=(history.oldest + total) % size, own=own)
    return history._replace(related=_find_related(history))


def append(
    history: SampleHistory,
    row: Int32[Array, " runs"],
    length: Int32[Array, " runs"],
    token: Int32[Array, "results runs"],
) -> SampleHistory:
    """Adds the tokens that rows of `length` tokens have sampled."""
    real, position = token != NO_TOKEN, length + arange(len(token))[:, None]
    index = mask_index(real, history.own[row])
    samples = assign(history.samples, (index, position), tokens=token)
    return history._replace(samples=assign(samples, index[0], length=length + count(real, axis=0)))


def _find_related(history: SampleHistory) -> Int32[Array, "rows related"]:
    """The latest samples of each row's prompt that have left their rows, and the first in rows."""
    keys, own, most = history.samples.prompt_key, history.own, history.related.shape[1] // 2
    size = len(keys)
    # Sorting by this puts a prompt's samples together, with those in rows last.
    sort_key = keys[:, 0] & ~1 | zeros(size).at[own].set(1, mode="drop")
    by_age = (history.oldest + arange(size)) % size
    order = by_age[jnp.argsort(sort_key[by_age], stable=True)]
    first_in_a_row = count(sort_key < sort_key[own][:, None], axis=1)
    place = first_in_a_row[:, None] + arange(2 * most) - most
    other, own = order[place], own[:, None]
    is_other = (own != OUT_OF_RANGE) & (place >= 0) & (place < size) & (other != own)
    return mask_index(is_other & prefix_hash.equal(keys[other], keys[own]), other)
