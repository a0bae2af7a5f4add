"""From hidden states to logprobs and entropies, on any backend."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int32

import fnllm_kernels as kernels
from fnllm.arrays import Int
from fnllm.device.sampling import by_row
from fnllm.models import transformer
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.sampling.processing import Processor, process
from fnllm_kernels import Backend, Logits

Column = Float32[Array, " n"]
Indices = Int32[Array, " n"]


class ScoreInputs(NamedTuple):
    tokens: Int32[Array, "batch length"]
    mask: Bool[Array, "batch length"]
    temperature: Float32[Array, " batch"]
    processor: Processor | None


class Scores(NamedTuple):
    """Unspecified where they were not asked for."""

    logprob: Float32[Array, "batch length"]
    entropy: Float32[Array, "batch length"]
    hidden: Float[Array, "batch length width"]


def score_tokens(
    model: Model,
    backend: Backend,
    with_entropy: bool,
    weights: Weights,
    targets: ScoreInputs,
    before: Float[Array, "n width"],
    index: Indices,
    position: Indices,
    live: Int | None = None,
) -> tuple[Column, Column]:
    """The logprobs and entropies of some tokens, from the states of those before them."""
    change = functools.partial(process, targets.processor, model.vocab_size)

    def judge(logits: Logits, index: Indices, position: Indices) -> tuple[Column, Column]:
        logits = change(logits, targets.tokens[index], position, index)
        logits = kernels.apply_temperature(logits, targets.temperature[index], backend=backend)
        logprob = kernels.token_logprobs(
            logits, targets.tokens[index, position], backend=backend
        ).logprob
        return logprob, _entropy(backend, logits) if with_entropy else jnp.zeros_like(logprob)

    logits = transformer.logits(model, backend, weights, before, live)
    return by_row(backend, judge, live, logits, index, position)


def _entropy(backend: Backend, logits: Logits) -> Column:
    every = logits - kernels.log_sum_exp(logits, backend=backend)[:, None]
    return -jnp.sum(jnp.exp(every) * jnp.where(every == -jnp.inf, 0, every), axis=1)
