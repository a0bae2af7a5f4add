"""The sampler's launches, in order. docs/kernels.md says what each is for."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from fnllm_kernels import mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.sampler import finalize, gumbel, row_stats, threshold
from fnllm_kernels.sampler.block_stats import BlockStats
from fnllm_kernels.sampler.launch_args import SamplerArgs, SamplingCutoff, gain
from fnllm_kernels.sampler.spec import (
    BLOCK,
    Logits,
    SamplePositions,
    SamplingTensors,
    TokenCounts,
    TokenLogprobs,
    unless_neutral,
)
from fnllm_kernels.sampler.tiles import TILE


@functools.partial(jax.jit, static_argnames=("top", "backend"))
def sample(
    logits: Logits,
    changed: Logits | None,
    rules: SamplingTensors,
    seen: TokenCounts,
    samples: SamplePositions,
    top: int,
    backend: Backend,
) -> TokenLogprobs:
    args, raw, peaks, cut = prepare(logits, changed, rules, seen, samples, backend)
    winners, processed = gumbel.draw_per_tile(args, peaks, cut, backend)
    result = _token_logprobs(finalize.of_drawn(args, cut, winners, (raw, processed), top, backend))
    return result._replace(finite=result.finite & jnp.isfinite(cut.peak))


def prepare(
    logits: Logits,
    changed: Logits | None,
    rules: SamplingTensors,
    seen: TokenCounts,
    samples: SamplePositions,
    backend: Backend,
) -> tuple[SamplerArgs, BlockStats, Array, SamplingCutoff]:
    """All that comes before the noise."""
    mosaic.require_dtype(jnp.float32, logits=logits, changed=changed)
    if any(len(x) != len(logits) for x in samples):
        raise ValueError(f"The Pallas sampler needs one sample for each of {len(logits)} rows.")
    args = SamplerArgs(
        _in_blocks(logits),
        None if changed is None else _in_blocks(changed),
        rules,
        samples if samples.drafted.size else samples._replace(drafted=None),  # type: ignore[arg-type]
    )
    args, raw, peaks = row_stats.adjust(args, _in_blocks(seen, 0), backend)
    cut = threshold.find_cutoff(args, peaks, backend)
    return args, raw, peaks, cut


@functools.partial(jax.jit, static_argnames=("top", "backend"))
def token_logprobs(
    logits: Logits,
    token: Int32[Array, " n"] | None,
    top: int,
    live: Int32[Array, ""] | None,
    backend: Backend,
) -> TokenLogprobs:
    return _token_logprobs(_finalize(logits, token, top, backend))


@functools.partial(jax.jit, static_argnames="backend")
def log_sum_exp(logits: Logits, backend: Backend) -> Float32[Array, " n"]:
    return _finalize(logits, None, 0, backend).total


@functools.partial(jax.jit, static_argnames="backend")
def apply_temperature(
    logits: Logits, temperature: Float32[Array, " n"], backend: Backend
) -> Logits:
    return unless_neutral(_scale(logits, temperature, backend), logits, temperature[:, None])


@functools.partial(jax.jit, static_argnames="backend")
def kept_by_truncation(
    logits: Logits, rules: SamplingTensors, backend: Backend
) -> Bool[Array, "n vocab"]:
    blocks, row = _in_blocks(logits), jnp.arange(len(logits), dtype=jnp.int32)
    samples = SamplePositions(row, rules.min_length, None)  # type: ignore[arg-type]
    args = SamplerArgs(blocks, None, rules, samples, adjusted=blocks)
    cut = threshold.find_cutoff(args, row_stats.summarize_rows(blocks, backend).peaks, backend)
    return _scale(logits, rules.temperature, backend) >= cut.floor[:, None]


def _scale(logits: Logits, temperature: Float32[Array, " n"], backend: Backend) -> Logits:
    mosaic.require_dtype(jnp.float32, logits=logits, temperature=temperature)

    def invert(temperature: Ref, out: Ref) -> None:
        """XLA's division need not round as the sampler's does."""
        sample = lax.axis_index("sample")
        out[sample] = gain(temperature[sample])

    like, grid = jax.ShapeDtypeStruct(temperature.shape, jnp.float32), {"sample": len(logits)}
    gains = mosaic.launch(invert, name="gain", backend=backend, out_type=like, grid=grid)(
        temperature
    )
    return (logits - logits.max(axis=1, keepdims=True)) * gains[:, None]


def _finalize(
    logits: Logits, token: Array | None, top: int, backend: Backend
) -> finalize.SamplerOutput:
    mosaic.require_dtype(jnp.float32, logits=logits)
    blocks = _in_blocks(logits)
    return finalize.of_given(blocks, row_stats.summarize_rows(blocks, backend), token, top, backend)


def _token_logprobs(found: finalize.SamplerOutput) -> TokenLogprobs:
    token, logit, total, ids, logits = found
    if ids is None:
        ids, logits = token[:, None][:, :0], logit[:, None][:, :0]
    return TokenLogprobs(token, logit - total, ids, logits - total[:, None], jnp.isfinite(total))


def _in_blocks(x: Array, fill: float = -jnp.inf) -> Array:
    """Only a vocabulary of less than a tile is copied."""
    rows, vocab = x.shape
    if vocab % BLOCK:
        raise ValueError(f"The Pallas sampler needs a multiple of 64 logits a row, not {vocab}.")
    if vocab < TILE * BLOCK:
        x = jnp.pad(x, ((0, 0), (0, TILE * BLOCK - vocab)), constant_values=fill)
    return x.reshape(rows, -1, BLOCK)
