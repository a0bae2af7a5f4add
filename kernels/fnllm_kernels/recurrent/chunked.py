"""A recurrence over whole sequences, a chunk of tokens at a time, with no arena.

Every rule is S = decay S + k u for some u. So within a chunk, what a query reads is the decayed
state from before it plus attention over the chunk's u. The delta rules' u depends on what k reads
in the same way, which makes a triangular system.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.recurrent.portable import TokenInputs, prepare
from fnllm_kernels.recurrent.spec import Recurrence, Rule, Weights

CHUNK = 64

State = Float32[Array, "key_dim value_dim"]


def chunked_recurrence(
    spec: Recurrence,
    x: Float[Array, "tokens columns"],
    weights: Weights,
    position: Int32[Array, " tokens"],
) -> Float[Array, "tokens heads*value_dim"]:
    """What `recur` gives, within rounding, for sequences that lie end to end from position 0."""
    weights = jax.tree.map(lambda w: w.astype(jnp.float32), weights)
    tokens, size = len(x), min(len(x), CHUNK)
    padding = (spec.history, -tokens % size), (0, 0)
    padded = jnp.pad(x[:, : spec.inputs].astype(jnp.float32), padding)
    taps = jnp.stack([padded[i : len(padded) - spec.history + i] for i in range(spec.conv_width)])
    position = jnp.pad(position, padding[0])[spec.history :]
    taps = jnp.where((position >= jnp.arange(spec.history, -1, -1)[:, None])[..., None], taps, 0)
    every = jax.vmap(functools.partial(prepare, spec, weights), in_axes=1)(taps)
    chunks = jax.tree.map(lambda y: y.reshape(len(y) // size, size, spec.heads, -1), every)

    advance = jax.vmap(functools.partial(_advance, spec.rule), (0, (1, None)), out_axes=(0, 1))
    empty = jnp.zeros((spec.heads, spec.key_dim, spec.value_dim), jnp.float32)
    with jax.default_matmul_precision("highest"):
        _, y = lax.scan(jax.checkpoint(advance), empty, (chunks, position.reshape(-1, size)))
    if spec.rule is Rule.MAMBA2:
        y += weights["skip"][:, None] * chunks.v
    else:
        y *= spec.key_dim**-0.5
    return y.reshape(-1, spec.heads * spec.value_dim)[:tokens].astype(x.dtype)


def _advance(
    rule: Rule, state: State, chunk: tuple[TokenInputs, Int32[Array, " chunk"]]
) -> tuple[State, Float32[Array, "chunk value_dim"]]:
    """One head. Each of the chunk's arrays has a row per token."""
    (q, k, v, log_decay, gain), position = chunk
    so_far, index = jnp.cumsum(log_decay, axis=0), jnp.arange(len(k))
    start = (index - position)[:, None]  # Of each token's sequence.
    sees, carried = (start <= index) & (index <= index[:, None]), (start < 0) * jnp.exp(so_far)
    # Masked before `exp`, which would overflow for a later key.
    between = jnp.exp(jnp.where(sees[..., None], so_far[:, None] - so_far, -jnp.inf))

    def scores(x: Float32[Array, "chunk key_dim"]) -> Float32[Array, "chunk chunk"]:
        if between.shape[-1] == 1:
            return x @ k.T * between[..., 0]
        return jnp.sum(x[:, None] * k * between, axis=-1)

    if rule is Rule.MAMBA2:
        u = gain * v
    else:
        u = _invert(gain * scores(k)) @ (gain * (v - k * carried @ state))
    y = q * carried @ state + scores(q) @ u
    return carried[-1][:, None] * state + (k * between[-1]).T @ u, y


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
