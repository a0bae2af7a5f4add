"""The sampler's launches, in order. docs/kernels.md says what each is for."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from fnllm_kernels import mosaic
from fnllm_kernels.backend import Backend
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.softmax import draw, report, search, survey
from fnllm_kernels.softmax.job import SamplerArgs, SamplingCutoff, gain
from fnllm_kernels.softmax.spec import (
    BLOCK,
    Logits,
    Rating,
    Samples,
    SamplingTensors,
    Seen,
    unless_neutral,
)
from fnllm_kernels.softmax.summary import Summary
from fnllm_kernels.softmax.tiles import TILE


@functools.partial(jax.jit, static_argnames=("top", "backend"))
def sample(
    logits: Logits,
    changed: Logits | None,
    rules: SamplingTensors,
    seen: Seen,
    samples: Samples,
    top: int,
    backend: Backend,
) -> Rating:
    job, raw, peaks, cut = prepare(logits, changed, rules, seen, samples, backend)
    finalists, processed = draw.draw(job, peaks, cut, backend)
    rating = _rating(report.of_drawn(job, cut, finalists, (raw, processed), top, backend))
    return rating._replace(finite=rating.finite & jnp.isfinite(cut.peak))


def prepare(
    logits: Logits,
    changed: Logits | None,
    rules: SamplingTensors,
    seen: Seen,
    samples: Samples,
    backend: Backend,
) -> tuple[SamplerArgs, Summary, Array, SamplingCutoff]:
    """All that comes before the noise."""
    mosaic.require_dtype(jnp.float32, logits=logits, changed=changed)
    if any(len(x) != len(logits) for x in samples):
        raise ValueError(f"The Pallas sampler needs one sample for each of {len(logits)} rows.")
    job = SamplerArgs(
        _in_blocks(logits),
        None if changed is None else _in_blocks(changed),
        rules,
        samples if samples.drafted.size else samples._replace(drafted=None),  # type: ignore[arg-type]
    )
    job, raw, peaks = survey.adjust(job, _in_blocks(seen, 0), backend)
    cut = search.cut(job, peaks, backend)
    return job, raw, peaks, cut


@functools.partial(jax.jit, static_argnames=("top", "backend"))
def rate(logits: Logits, token: Int32[Array, " n"] | None, top: int, backend: Backend) -> Rating:
    return _rating(_report(logits, token, top, backend))


@functools.partial(jax.jit, static_argnames="backend")
def log_sum_exp(logits: Logits, backend: Backend) -> Float32[Array, " n"]:
    return _report(logits, None, 0, backend).total


@functools.partial(jax.jit, static_argnames="backend")
def temper(logits: Logits, temperature: Float32[Array, " n"], backend: Backend) -> Logits:
    mosaic.require_dtype(jnp.float32, logits=logits, temperature=temperature)

    def invert(temperature: Ref, out: Ref) -> None:
        """XLA's division need not round as the sampler's does."""
        sample = lax.axis_index("sample")
        out[sample] = gain(temperature[sample])

    like, grid = jax.ShapeDtypeStruct(temperature.shape, jnp.float32), {"sample": len(logits)}
    gains = mosaic.launch(
        invert, name="gain", backend=backend, out_type=like, grid=grid, approx_math=True
    )(temperature)
    scaled = (logits - logits.max(axis=1, keepdims=True)) * gains[:, None]
    return unless_neutral(scaled, logits, temperature[:, None])


def _report(
    logits: Logits, token: Array | None, top: int, backend: Backend
) -> report.SamplerOutput:
    mosaic.require_dtype(jnp.float32, logits=logits)
    blocks = _in_blocks(logits)
    return report.of_given(blocks, survey.survey(blocks, backend), token, top, backend)


def _rating(found: report.SamplerOutput) -> Rating:
    token, logit, total, ids, logits = found
    if ids is None:
        ids, logits = token[:, None][:, :0], logit[:, None][:, :0]
    return Rating(token, logit - total, ids, logits - total[:, None], jnp.isfinite(total))


def _in_blocks(x: Array, fill: float = -jnp.inf) -> Array:
    """Only a vocabulary of less than a tile is copied."""
    rows, vocab = x.shape
    if vocab % BLOCK:
        raise ValueError(f"The Pallas sampler needs a multiple of 64 logits a row, not {vocab}.")
    if vocab < TILE * BLOCK:
        x = jnp.pad(x, ((0, 0), (0, TILE * BLOCK - vocab)), constant_values=fill)
    return x.reshape(rows, -1, BLOCK)
