"""A recurrence over whole sequences, a chunk of tokens at a time, with no arena.

Every rule is S = decay S + k u for some u. So within a chunk, what a query reads is the decayed
state from before it plus attention over the chunk's u. The delta rules' u depends on what k reads
in the same way, which makes a triangular system.

The scan carries two states: the one after the last token, and the one after the last shared prefix.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from fnllm_kernels.recurrent.portable import TokenInputs, output, prepare
from fnllm_kernels.recurrent.spec import Recurrence, Rule, Weights

CHUNK = 64

States = Float32[Array, "states key_dim value_dim"]


class Links(NamedTuple):
    """How the tokens of a chunk depend on each other, and on the carried states."""

    sees: Bool[Array, "chunk chunk"]  # Each token sees itself and the earlier ones of its sequence.
    reads: Bool[Array, "chunk states"]  # The one with the rest of its sequence, if there is more.
    writes: Int32[Array, " states"]  # The token that each ends at, or -1 if it stays as it is.


def chunked_recurrence(
    spec: Recurrence,
    x: Float[Array, "tokens columns"],
    weights: Weights,
    position: Int32[Array, " tokens"],
) -> Float[Array, "tokens heads*value_dim"]:
    """What `recur` gives, within rounding, for groups of sequences that lie end to end.

    A group's first sequence is whole, from position 0. The others leave out the prefix that they
    share with it, which must be of one length for them all.
    """
    weights = jax.tree.map(lambda w: w.astype(jnp.float32), weights)
    tokens, size = len(x), min(len(x), CHUNK)
    position = jnp.pad(position, (0, -tokens % size))
    previous = _previous(position)
    taps = [jnp.pad(x[:, : spec.inputs].astype(jnp.float32), ((0, -tokens % size), (0, 0)))]
    for _ in range(spec.history):
        taps.insert(0, jnp.where(position[:, None] > 0, taps[0][previous], 0))
    every = jax.vmap(functools.partial(prepare, spec, weights), in_axes=1)(jnp.stack(taps))
    chunks = jax.tree.map(lambda y: y.reshape(len(y) // size, size, spec.heads, -1), every)

    advance = jax.vmap(functools.partial(advance_chunk, spec.rule), (0, (1, None)), out_axes=(0, 1))
    empty = jnp.zeros((spec.heads, 2, spec.key_dim, spec.value_dim), jnp.float32)
    with jax.default_matmul_precision("highest"):
        _, y = lax.scan(jax.checkpoint(advance), empty, (chunks, _links(position, previous, size)))
    y = output(spec, weights, y, chunks.v)
    return y.reshape(-1, spec.heads * spec.value_dim)[:tokens].astype(x.dtype)


def _previous(position: Int32[Array, " tokens"]) -> Int32[Array, " tokens"]:
    """The token before each in its sequence. At position 0, the one before it in the array."""
    index = jnp.arange(len(position))
    group_start = lax.cummax((position == 0) * index)
    return jnp.where(position == jnp.roll(position, 1) + 1, index, group_start + position) - 1


def _links(
    position: Int32[Array, " tokens"], previous: Int32[Array, " tokens"], size: int
) -> Links:
    """For each chunk of `size` tokens."""
    jumps, index = previous != jnp.arange(len(position)) - 1, jnp.arange(size)
    ends_prefix = jnp.zeros_like(jumps).at[previous].max(jumps)

    def of_chunk(position: Array, jumps: Array, ends_prefix: Array) -> Links:
        # A token goes out of sight at the next one whose position is no greater.
        is_hidden = lax.cummax(((index < index[:, None]) & (position[:, None] <= position)) * 1)
        sees = (index <= index[:, None]) & (is_hidden == 0)
        oldest = jnp.argmax(sees, axis=1)
        reads = jnp.stack([~jumps & (position > 0), jumps], axis=1)[oldest]
        return Links(sees, reads, jnp.array([size - 1, jnp.where(ends_prefix, index, -1).max()]))

    return jax.vmap(of_chunk)(*(x.reshape(-1, size) for x in (position, jumps, ends_prefix)))


def advance_chunk(
    rule: Rule, states: States, chunk: tuple[TokenInputs, Links]
) -> tuple[States, Float32[Array, "chunk value_dim"]]:
    """One head. Each of the inputs has a row per token."""
    (q, k, v, log_decay, gain), (sees, reads, writes) = chunk
    so_far = sees.astype(jnp.float32) @ log_decay
    carried = reads[..., None] * jnp.exp(so_far)[:, None]
    # Masked before `exp`, which would overflow for a later key.
    between = jnp.exp(jnp.where(sees[..., None], so_far[:, None] - so_far, -jnp.inf))

    def scores(x: Float32[Array, "chunk key_dim"]) -> Float32[Array, "chunk chunk"]:
        if between.shape[-1] == 1:
            return x @ k.T * between[..., 0]
        return jnp.sum(x[:, None] * k * between, axis=-1)

    def recalled(x: Float32[Array, "chunk key_dim"]) -> Float32[Array, "chunk value_dim"]:
        return jnp.tensordot(x[:, None] * carried, states, axes=2)

    u = gain * v
    if rule is not Rule.MAMBA2:
        u = _invert(gain * scores(k)) @ (u - gain * recalled(k))
    stays = writes[:, None, None] < 0
    identity = jnp.eye(len(states), dtype=jnp.float32)[..., None]
    kept = jnp.where(stays, identity, carried[writes])[..., None]
    added = jnp.where(stays, 0, k * between[writes]).mT @ u
    return sum((kept[:, i] * x for i, x in enumerate(states)), added), recalled(q) + scores(q) @ u


def _invert(lower: Float32[Array, "chunk chunk"]) -> Float32[Array, "chunk chunk"]:
    """Of ones on the diagonal and `lower` beneath it, by joining diagonal blocks in pairs.

    On a CPU with few cores, two of XLA's own batched solves at once can deadlock.
    """
    inverse = jnp.eye(len(lower), dtype=lower.dtype)
    for level in range((len(lower) - 1).bit_length()):
        block = np.arange(len(lower)) >> level
        joins = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse -= inverse @ jnp.where(joins, lower, 0) @ inverse
    return inverse
