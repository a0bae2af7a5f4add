"""From the final hidden states of some tokens to the logprobs of the tokens that follow them."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, PyTree

import fnllm_kernels as kernels
from fnllm.arrays import Int, arange, zeros
from fnllm.models import transformer
from fnllm.models.layers.base import Hidden, by_row
from fnllm.models.spec import Model
from fnllm.sampling import tensors
from fnllm.sampling.logits_processors import Processor, for_batch, process
from fnllm.sampling.params import SamplingParams
from fnllm_kernels import Backend, Logits, derivatives

NO_CANDIDATE = -1


@dataclasses.dataclass(frozen=True)
class ScoringConfig:
    model: Model
    backend: Backend
    truncation: tuple[tuple[str, float], ...]  # `top_k`, `top_p` and `min_p`, where they are set.
    with_entropy: bool
    top: int


class Head(NamedTuple):
    matrix: Float[Array, "vocab width"]
    processor: Processor | None


class Targets(NamedTuple):
    """The tokens to score."""

    token: Int32[Array, " n"]
    sequence: Int32[Array, "n length"]  # From position 0. A processor sees those before the token.
    position: Int32[Array, " n"]
    row: Int32[Array, " n"]
    temperature: Float32[Array, " n"]
    candidates: Int32[Array, "n candidates"] | None


class Scores(NamedTuple):
    """In the order in which `logprobs` returns them. Those that were not asked for are None."""

    logprob: Float32[Array, " n"] | None = None
    entropy: Float32[Array, " n"] | None = None
    hidden: Float32[Array, "n width"] | None = None
    candidates: Float32[Array, "n candidates"] | None = None
    top_ids: Float32[Array, "n top"] | None = None  # Floats, so that every field has a tangent.
    top_logprobs: Float32[Array, "n top"] | None = None


class _Choices(NamedTuple):
    """What only the exact logits can decide."""

    kept: Bool[Array, "n vocab"] | None
    top_ids: Int32[Array, "n top"] | None


def score(
    config: ScoringConfig,
    head: Head,
    before: Hidden,
    targets: Targets,
    live: Int,
    differentiable: bool,
    known: Float32[Array, " n"] | None = None,
) -> Scores:
    """With the sampler's bits. Rows from `live` on are unspecified, unless it is differentiable.

    A backward pass gives the targets' `known` logprobs, which saves it two reads of the logits.
    """
    model, backend = config.model, config.backend
    live = jnp.int32(len(before)) if differentiable else live
    weights = {model.head_name: head.matrix}
    logits = transformer.logits(model, backend, weights, before, live, differentiable)

    def exact(processor: Processor | None, *rows: PyTree) -> tuple[Scores, _Choices]:
        return by_row(backend, functools.partial(_exact, config, processor), live, *rows)

    scores, choices = derivatives.constant(exact, head.processor, logits, targets)
    if not differentiable:
        return scores
    logits = _process(config, head.processor, logits, targets, exact=False)
    logits = _truncate(logits * lax.stop_gradient(1 / targets.temperature[:, None]), choices.kept)
    if known is None or head.processor:  # A processor may give a target -inf.
        total = jax.nn.logsumexp(logits, axis=1)
    else:
        total = _as_log_sum_exp(logits[arange(len(logits)), targets.token] - known, logits)
    # A gather's transpose would write a whole array of zeros.
    own = jnp.where(_is_target(logits, targets), logits, 0).sum(axis=1)
    plain = _scores(config, logits, own, total, targets, choices.top_ids)
    return derivatives.with_gradient_of(scores, plain)


@jax.custom_jvp
def _as_log_sum_exp(total: Float32[Array, " n"], logits: Logits) -> Float32[Array, " n"]:
    """`total`, which must be that of `logits`, with its derivatives."""
    return total


@_as_log_sum_exp.defjvp
def _as_log_sum_exp_jvp(primals: tuple[Array, Logits], tangents: tuple[Array, Logits]) -> PyTree:
    total = _as_log_sum_exp(*primals)
    return total, jnp.sum(jnp.exp(primals[1] - total[:, None]) * tangents[1], axis=1)


def _exact(
    config: ScoringConfig, processor: Processor | None, logits: Logits, targets: Targets
) -> tuple[Scores, _Choices]:
    backend, kept, top_ids = config.backend, None, None
    logits = _process(config, processor, logits, targets, exact=True)
    if config.truncation:
        rules = tensors.blank(1)
        tensors.encode(rules, 0, SamplingParams(seed=0, **dict(config.truncation)), 0, ())  # type: ignore[arg-type]
        rules = jax.tree.map(lambda x: jnp.asarray(x)[zeros(len(logits))], rules)
        rules = lax.optimization_barrier(rules._replace(temperature=targets.temperature))
        # After an update the sampled token may fall below the cut, and must not score -inf.
        kept = kernels.kept_by_truncation(logits, rules, backend=backend)
        kept |= _is_target(logits, targets)
    # The barrier keeps XLA from fusing the temperature's product into the last subtraction.
    logits = kernels.apply_temperature(logits, targets.temperature, backend=backend)
    logits = lax.optimization_barrier(_truncate(logits, kept))
    if config.top:
        best = kernels.token_logprobs(logits, top=config.top, backend=backend)
        top_ids = jnp.where(best.top_logprobs > -jnp.inf, best.top_ids, NO_CANDIDATE)
    own = logits[arange(len(logits)), targets.token]
    total = kernels.log_sum_exp(logits, backend=backend)
    return _scores(config, logits, own, total, targets, top_ids), _Choices(kept, top_ids)


def _process(
    config: ScoringConfig,
    processor: Processor | None,
    logits: Logits,
    targets: Targets,
    exact: bool,
) -> Logits:
    if processor is None:
        return logits
    known = targets.sequence, targets.position, targets.row
    return process(for_batch(processor, exact), config.model.vocab_size, logits, *known)


def _truncate(logits: Logits, kept: Bool[Array, "n vocab"] | None) -> Logits:
    return logits if kept is None else jnp.where(kept, logits, -jnp.inf)


def _scores(
    config: ScoringConfig,
    logits: Logits,
    own_logit: Float32[Array, " n"],
    total: Float32[Array, " n"],
    targets: Targets,
    top_ids: Int32[Array, "n top"] | None,
) -> Scores:
    def logprobs_of(ids: Int32[Array, "n ids"]) -> Float32[Array, "n ids"]:
        found = jnp.take_along_axis(logits, jnp.maximum(ids, 0), axis=1, mode="clip")
        return jnp.where((ids >= 0) & (found != -jnp.inf), found - total[:, None], -jnp.inf)

    scores = Scores(own_logit - total)
    if config.with_entropy:
        every = logits - total[:, None]
        terms = jnp.exp(every) * jnp.where(every == -jnp.inf, 0, every)
        scores = scores._replace(entropy=-terms.sum(axis=1))
    if targets.candidates is not None:
        scores = scores._replace(candidates=logprobs_of(targets.candidates))
    if top_ids is not None:
        top = {"top_ids": top_ids.astype(jnp.float32), "top_logprobs": logprobs_of(top_ids)}
        scores = scores._replace(**top)
    return scores


def _is_target(logits: Logits, targets: Targets) -> Bool[Array, "n vocab"]:
    return arange(logits.shape[1]) == targets.token[:, None]
