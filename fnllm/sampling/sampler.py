"""From logits to tokens and logprobs. Every sum comes from a fixed-order kernel."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Bool, Float32, Int32, UInt32

import fnllm_kernels as kernels
from fnllm.arrays import arange, only, zeros
from fnllm.sampling.params import MAX_LOGPROBS
from fnllm.sampling.rules import Rules
from fnllm_kernels import Backend

Logits = Float32[Array, "rows vocab"]
# For each token: twice the times it was generated, plus 1 if the prompt has it.
Seen = Int32[Array, "rows vocab"]

BLOCK = 64


class Choice(NamedTuple):
    token: Int32[Array, " rows"]
    logprob: Float32[Array, " rows"]
    top_ids: Int32[Array, "rows top"]
    top_logprobs: Float32[Array, "rows top"]
    finite: Bool[Array, " rows"]


def best(backend: Backend, logits: Logits) -> Choice:
    """What `choose` gives for plain greedy rules, in two passes and without the top tokens."""
    token = _argmax(logits)
    logprob = logprob_of(backend, logits, token)
    none = zeros(len(logits), 0)
    return Choice(token, logprob, none, none.astype(jnp.float32), jnp.isfinite(logprob))


def logprob_of(
    backend: Backend, logits: Logits, token: Int32[Array, " rows"]
) -> Float32[Array, " rows"]:
    return _at(logits, token) - kernels.log_sum_exp(logits, backend=backend)


def rate(backend: Backend, logits: Logits, token: Int32[Array, " rows"]) -> Choice:
    """The logprobs of `token` and of the likeliest tokens."""
    total, (top, top_ids) = kernels.log_sum_exp(logits, backend=backend), _top(logits)
    logprob = _at(logits, token) - total
    return Choice(token, logprob, top_ids, top - total[:, None], jnp.isfinite(total))


def choose(
    backend: Backend,
    logits: Logits,
    rules: Rules,
    seen: Seen,
    position: Int32[Array, " rows"],
    changed: Logits | None = None,
) -> Choice:
    """Samples the token at `position` of each row's sequence, from `changed` if that is given."""
    changed = logits if changed is None else changed
    # The barriers keep XLA from fusing one stage's rounding into the next.
    adjusted = lax.optimization_barrier(_adjust(changed, rules, seen, position))
    kept = lax.optimization_barrier(_truncate(backend, adjusted, rules))
    token = _argmax(kept + _gumbel(rules.seed, position, logits.shape[1]))

    sampled = jnp.where(kept > -jnp.inf, _unless_neutral(kept, adjusted, rules.temperature), kept)
    reported = jnp.where(rules.processed[:, None], sampled, logits)
    choice = rate(backend, reported, token)
    return choice._replace(finite=choice.finite & jnp.isfinite(adjusted.max(axis=1)))


def tempered(logits: Logits, temperature: Float32[Array, " rows"]) -> Logits:
    """What `choose` takes processed logprobs of, if nothing but a temperature above 0 is set."""
    scaled = _scale(logits, lax.stop_gradient(logits.max(axis=1)), temperature)
    return _unless_neutral(lax.optimization_barrier(scaled), logits, temperature)


def _scale(
    logits: Logits, peak: Float32[Array, " rows"], temperature: Float32[Array, " rows"]
) -> Logits:
    return (logits - peak[:, None]) / temperature[:, None]


def _unless_neutral(scaled: Logits, logits: Logits, temperature: Float32[Array, " rows"]) -> Logits:
    """At temperature 1 processed logprobs have the raw ones' bits, which the shift would change."""
    return jnp.where(temperature[:, None] == 1, logits, scaled)


def _adjust(logits: Logits, rules: Rules, seen: Seen, position: Int32[Array, " rows"]) -> Logits:
    row = arange(len(logits))[:, None]
    x = logits.at[row, rules.bias_ids].add(rules.bias, mode="drop")
    too_soon = (position < rules.min_length)[:, None]
    x = x.at[row, only(too_soon, rules.stop_ids)].set(-jnp.inf, mode="drop")
    penalty, generated = rules.repetition_penalty[:, None], seen >> 1
    x = jnp.where(seen > 0, jnp.where(x > 0, x / penalty, x * penalty), x)
    x -= rules.frequency_penalty[:, None] * generated.astype(jnp.float32)
    return x - jnp.where(generated > 0, rules.presence_penalty[:, None], 0)


def _truncate(backend: Backend, logits: Logits, rules: Rules) -> Logits:
    """The logits of the distribution to sample. At temperature 0 that is a single token."""
    greedy, token = rules.temperature == 0, _argmax(logits)
    scaled = _scale(logits, _at(logits, token), jnp.where(greedy, 1, rules.temperature))
    floor = kernels.cutoff(scaled, rules.top_k, rules.top_p, backend=backend)
    allowed = scaled >= jnp.maximum(floor, rules.log_min_p)[:, None]
    allowed = jnp.where(greedy[:, None], arange(logits.shape[1]) == token[:, None], allowed)
    return jnp.where(allowed, scaled, -jnp.inf)


def _gumbel(seed: UInt32[Array, "rows 2"], position: Int32[Array, " rows"], vocab: int) -> Logits:
    """Noise that is a function of (seed, position, token id), and of no JAX setting."""
    operands = seed[:, :1], seed[:, 1:], position[:, None], arange(vocab)
    bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(*(x.astype(jnp.uint32) for x in operands)))
    # Large noise comes from uniforms near 0, where float32 keeps all 32 bits apart.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def _top(logits: Logits) -> tuple[Float32[Array, "rows top"], Int32[Array, "rows top"]]:
    """The largest logits, lowest id first among equals. They lie in the best few blocks."""
    blocks = logits.reshape(len(logits), -1, BLOCK)
    _, chosen = lax.top_k(blocks.max(axis=2), min(MAX_LOGPROBS, blocks.shape[1]))
    chosen = jnp.sort(chosen, axis=1)
    candidates = jnp.take_along_axis(blocks, chosen[:, :, None], axis=1)
    values, place = lax.top_k(candidates.reshape(len(logits), -1), MAX_LOGPROBS)
    return values, jnp.take_along_axis(chosen, place // BLOCK, axis=1) * BLOCK + place % BLOCK


def _argmax(logits: Logits) -> Int32[Array, " rows"]:
    return lax.argmax(logits, 1, jnp.int32)


def _at(logits: Logits, token: Int32[Array, " rows"]) -> Float32[Array, " rows"]:
    return logits[arange(len(logits)), token]
