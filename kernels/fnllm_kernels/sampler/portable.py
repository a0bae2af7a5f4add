"""The sampler on whole rows, with sums a row at a time and thresholds by bisection."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from fnllm_kernels.fixed_order import map_rows
from fnllm_kernels.sampler import spec
from fnllm_kernels.sampler.spec import (
    BLOCK,
    INFINITY_BITS,
    Logits,
    SamplePositions,
    SamplingTensors,
    TokenCounts,
    TokenLogprobs,
)

Column = Float32[Array, " n"]


def sample(
    logits: Logits,
    changed: Logits | None,
    rules: SamplingTensors,
    seen: TokenCounts,
    samples: SamplePositions,
    top: int,
) -> TokenLogprobs:
    rules, seen = jax.tree.map(lambda column: column[samples.row], (rules, seen))
    changed = logits if changed is None else changed
    # The barriers keep XLA from fusing one stage's rounding into the next.
    adjusted = lax.optimization_barrier(_adjust(changed, rules, seen, samples))
    kept = lax.optimization_barrier(_truncate(adjusted, rules))
    token = _argmax(kept + _gumbel(rules.seed, samples.position, logits.shape[1]))

    sampled = spec.unless_neutral(kept, adjusted, rules.temperature[:, None])
    reported = jnp.where(
        rules.processed[:, None], jnp.where(kept > -jnp.inf, sampled, kept), logits
    )
    result = token_logprobs(reported, token, top, None)
    return result._replace(finite=result.finite & jnp.isfinite(adjusted.max(axis=1)))


def token_logprobs(
    logits: Logits, token: Int32[Array, " n"] | None, top: int, live: Int32[Array, ""] | None
) -> TokenLogprobs:
    total, token = log_sum_exp(logits), _argmax(logits) if token is None else token
    values, ids = _top(logits, top) if top else (logits[:, :0], jnp.zeros((len(logits), 0), "i4"))
    logprob = _at(logits, token) - total
    return TokenLogprobs(token, logprob, ids, values - total[:, None], jnp.isfinite(total))


def apply_temperature(logits: Logits, temperature: Column) -> Logits:
    scaled = _scale(logits, logits.max(axis=1), temperature)
    return spec.unless_neutral(lax.optimization_barrier(scaled), logits, temperature[:, None])


def kept_by_truncation(logits: Logits, rules: SamplingTensors) -> Bool[Array, "n vocab"]:
    return lax.optimization_barrier(_truncate(lax.optimization_barrier(logits), rules)) > -jnp.inf


def log_sum_exp(logits: Logits) -> Column:
    return map_rows(lambda row: jax.nn.logsumexp(row, axis=-1), jnp.int32(len(logits)), logits)


def cutoff(logits: Logits, top_k: Int32[Array, " n"], top_p: Column) -> Column:
    """The tokens that top-k and then top-p keep are those at or above this. A row's peak must be 0.

    Top-k keeps the `top_k` largest; top-p keeps the fewest of those that hold `top_p` of their
    mass. Tokens tied with the last one kept stay too.
    """

    def one(row: Array, k: Array, p: Array) -> Float32[Array, "1"]:
        floor = _search(row, jnp.ones_like(row), k[0], wanted=k[0] > 0)
        mass = jnp.where(row >= floor, jnp.exp(row), 0)
        return jnp.maximum(floor, _search(row, mass, p[0] * mass.sum(), wanted=p[0] < 1))[None]

    return map_rows(one, jnp.int32(len(logits)), logits, top_k, top_p)


def _search(
    logits: Float32[Array, "1 vocab"],
    weights: Float32[Array, "1 vocab"],
    goal: Array,
    wanted: Array,
) -> Float32[Array, ""]:
    """The highest threshold that keeps `goal` of the weight, or -inf if none does."""

    # Non-negative floats are ordered as their bit patterns are, so 31 halvings are exact.
    def threshold(bits: Int32[Array, ""]) -> Float32[Array, ""]:
        return -lax.bitcast_convert_type(bits, jnp.float32)

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        enough = jnp.where(logits >= threshold(middle), weights, 0).sum() >= goal
        return jnp.where(enough, low, jnp.minimum(middle + 1, high)), jnp.where(
            enough, middle, high
        )

    bounds = jnp.int32(0), jnp.int32(INFINITY_BITS)
    return threshold(lax.fori_loop(0, jnp.where(wanted, 31, 0), halve, bounds)[1])


def _adjust(
    logits: Logits, rules: SamplingTensors, seen: TokenCounts, samples: SamplePositions
) -> Logits:
    row = _arange(len(logits))[:, None]
    x = logits.at[row, rules.bias_ids].add(rules.bias, mode="drop")
    too_soon = (samples.position < rules.min_length)[:, None]
    x = x.at[row, jnp.where(too_soon, rules.stop_ids, x.shape[1])].set(-jnp.inf, mode="drop")
    seen = seen.at[row, samples.drafted].add(2, mode="drop")
    penalties = rules.repetition_penalty, rules.frequency_penalty, rules.presence_penalty
    return spec.penalize(x, seen, *(penalty[:, None] for penalty in penalties))


def _truncate(logits: Logits, rules: SamplingTensors) -> Logits:
    """The logits of the distribution to sample. At temperature 0 that is a single token."""
    greedy, token = rules.temperature == 0, _argmax(logits)
    scaled = _scale(logits, _at(logits, token), jnp.where(greedy, 1, rules.temperature))
    floor = cutoff(scaled, rules.top_k, rules.top_p)
    allowed = scaled >= jnp.maximum(floor, rules.log_min_p)[:, None]
    allowed = jnp.where(greedy[:, None], _arange(logits.shape[1]) == token[:, None], allowed)
    return jnp.where(allowed, scaled, -jnp.inf)


def _scale(logits: Logits, peak: Column, temperature: Column) -> Logits:
    return (logits - peak[:, None]) / temperature[:, None]


def _gumbel(seed: UInt32[Array, "n 2"], position: Int32[Array, " n"], vocab: int) -> Logits:
    """Noise that is a function of (seed, position, token id), and of no JAX setting."""
    operands = seed[:, :1], seed[:, 1:], position[:, None], _arange(vocab)
    bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(*(x.astype(jnp.uint32) for x in operands)))
    return -jnp.log(-jnp.log1p(-spec.uniform(bits)))


def _top(logits: Logits, top: int) -> tuple[Float32[Array, "n top"], Int32[Array, "n top"]]:
    """The largest logits, lowest id first among equals. They lie in the best few blocks."""
    blocks = logits.reshape(len(logits), -1, BLOCK)
    _, chosen = lax.top_k(blocks.max(axis=2), min(top, blocks.shape[1]))
    chosen = jnp.sort(chosen, axis=1)
    candidates = jnp.take_along_axis(blocks, chosen[:, :, None], axis=1)
    values, place = lax.top_k(candidates.reshape(len(logits), -1), top)
    return values, jnp.take_along_axis(chosen, place // BLOCK, axis=1) * BLOCK + place % BLOCK


def _argmax(logits: Logits) -> Int32[Array, " n"]:
    return lax.argmax(logits, 1, jnp.int32)


def _at(logits: Logits, token: Int32[Array, " n"]) -> Column:
    return logits[_arange(len(logits)), token]


def _arange(size: int) -> Int32[Array, " size"]:
    return jnp.arange(size, dtype=jnp.int32)
