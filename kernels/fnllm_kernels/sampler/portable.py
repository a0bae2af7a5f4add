"""The sampler in plain JAX, with sums a row at a time or on the whole batch, and with no sort."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.fixed_order import map_rows, rows_to_loop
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
    *,
    backend: Backend,
) -> TokenLogprobs:
    rules, seen = jax.tree.map(lambda column: column[samples.row], (rules, seen))
    changed = logits if changed is None else changed
    # The barriers keep XLA from fusing one stage's rounding into the next.
    adjusted = lax.optimization_barrier(_adjust(changed, rules, seen, samples))
    kept = lax.optimization_barrier(_truncate(adjusted, rules, backend))
    token = _argmax(kept + _gumbel(rules.seed, samples.position, logits.shape[1]))

    sampled = spec.unless_neutral(kept, adjusted, rules.temperature[:, None])
    reported = jnp.where(
        rules.processed[:, None], jnp.where(kept > -jnp.inf, sampled, kept), logits
    )
    result = token_logprobs(reported, token, top, None, backend=backend)
    return result._replace(finite=result.finite & jnp.isfinite(adjusted.max(axis=1)))


def token_logprobs(
    logits: Logits,
    token: Int32[Array, " n"] | None,
    top: int,
    live: Int32[Array, ""] | None,
    *,
    backend: Backend,
) -> TokenLogprobs:
    total, token = log_sum_exp(logits, backend=backend), _argmax(logits) if token is None else token
    values, ids = _top(logits, top) if top else (logits[:, :0], jnp.zeros((len(logits), 0), "i4"))
    logprob = _at(logits, token) - total
    return TokenLogprobs(token, logprob, ids, values - total[:, None], jnp.isfinite(total))


def apply_temperature(logits: Logits, temperature: Column, *, backend: Backend) -> Logits:
    scaled = _scale(logits, logits.max(axis=1), temperature)
    return spec.unless_neutral(lax.optimization_barrier(scaled), logits, temperature[:, None])


def kept_by_truncation(
    logits: Logits, rules: SamplingTensors, *, backend: Backend
) -> Bool[Array, "n vocab"]:
    kept = _truncate(lax.optimization_barrier(logits), rules, backend)
    return lax.optimization_barrier(kept) > -jnp.inf


def log_sum_exp(logits: Logits, *, backend: Backend) -> Column:
    live = rows_to_loop(jnp.int32(len(logits)), backend)
    return map_rows(lambda rows: jax.nn.logsumexp(rows, axis=-1), live, logits)


def cutoff(
    logits: Logits, top_k: Int32[Array, " n"], top_p: Column, backend: Backend = Backend.PORTABLE
) -> Column:
    """The tokens that top-k and then top-p keep are those at or above this. A row's peak must be 0.

    Top-k keeps the `top_k` largest; top-p keeps the fewest of those that hold `top_p` of their
    mass. Tokens tied with the last one kept stay too.
    """
    # An accelerator compares with 15 thresholds in the time that it takes to read the logits.
    search = functools.partial(_search, digit_bits=4 if backend is Backend.XLA else 1)

    def of_rows(rows: Logits, k: Int32[Array, " n"], p: Column) -> Column:
        floor = search(rows, jnp.ones_like, lambda _: k, wanted=k > 0)

        def mass(rows: Logits) -> Logits:
            return jnp.where(rows >= floor[:, None], jnp.exp(rows), 0)

        return jnp.maximum(floor, search(rows, mass, lambda x: p * x.sum(axis=1), wanted=p < 1))

    return map_rows(of_rows, rows_to_loop(jnp.int32(len(logits)), backend), logits, top_k, top_p)


def _search(
    logits: Logits,
    weigh: Callable[[Logits], Logits],
    goal_of: Callable[[Logits], Array],
    wanted: Bool[Array, " n"],
    digit_bits: int,
) -> Column:
    """Each row's highest threshold that keeps its goal of the weight, or -inf if none does.

    Non-negative floats are ordered as their bit patterns are, so each pass finds a digit of those.
    """

    def threshold(bits: UInt32[Array, " n"]) -> Column:
        return -lax.bitcast_convert_type(jnp.minimum(bits, INFINITY_BITS), jnp.float32)

    def find() -> Column:
        weights = weigh(logits)
        goal = goal_of(weights)

        def add_digit(bits: UInt32[Array, " n"], unit: UInt32[Array, ""]) -> tuple[Array, None]:
            tried = (threshold(bits + digit * unit - 1) for digit in range(1, 2**digit_bits))
            kept = (jnp.where(logits >= x[:, None], weights, 0).sum(axis=1) for x in tried)
            return bits + sum(jnp.where(x >= goal, 0, unit) for x in kept), None

        units = jnp.array([1 << x for x in reversed(range(0, 31, digit_bits))], jnp.uint32)
        return threshold(lax.scan(add_digit, jnp.zeros(len(logits), jnp.uint32), units)[0])

    nothing = jnp.full(len(logits), -jnp.inf, jnp.float32)
    return jnp.where(wanted, lax.cond(wanted.any(), find, lambda: nothing), nothing)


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


def _truncate(logits: Logits, rules: SamplingTensors, backend: Backend) -> Logits:
    """The logits of the distribution to sample. At temperature 0 that is a single token."""
    greedy, token = rules.temperature == 0, _argmax(logits)
    scaled = _scale(logits, _at(logits, token), jnp.where(greedy, 1, rules.temperature))
    floor = cutoff(scaled, rules.top_k, rules.top_p, backend)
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
