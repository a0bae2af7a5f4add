"""Where the segments of a sequence's keys begin. Changing that changes bits.

The first are short, so that even a short context can be spread over the GPU.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

KEYS = 64  # In a tile. Every segment is whole tiles.
SLOTS = 4096  # Scratch capacity. A slot holds one token's result over one segment.
KV_SPLIT = 512  # The keys in all the later ones. Each of its multiples begins a segment.
# For each length: segment `i`, if it has that length, begins at `(i - lead) * length`.
LEADS = {128: 0, 256: 2, KV_SPLIT: 4}


def holding(position: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
    each = (lax.div(position, jnp.int32(length)) + lead for length, lead in LEADS.items())
    return functools.reduce(jnp.minimum, each)


def start_of(index: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
    each = ((index - lead) * length for length, lead in LEADS.items())
    return functools.reduce(jnp.maximum, each)


def is_mid_segment(position: Int32[Array, "*shape"]) -> Bool[Array, "*shape"]:
    """Whether the position comes after the first of its segment."""
    return position > start_of(holding(position))


def between(start: Int32[Array, "*shape"], stop: Int32[Array, "*shape"]) -> tuple[Array, Array]:
    """The range of the segments that hold some of those positions."""
    return holding(start), holding(stop - 1) + 1
