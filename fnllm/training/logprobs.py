"""Logprobs whose value comes from the sampler's kernels, and whose gradient from plain JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool

from fnllm import platforms
from fnllm.arrays import arange, ceil_div, up_to_last
from fnllm.config.static import Config
from fnllm.errors import InputError
from fnllm.fields import boolean, integer
from fnllm.models.lora import lora_params
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.sampling.logits_processors import Processor
from fnllm.sampling.tensors import GREEDY_BELOW
from fnllm.training import arguments, scores
from fnllm.training.scores import ScoreInputs, Scores
from fnllm.training.transform_barrier import without_transforms

MAX_NUM_SEQS = 64  # Sequences in a pass. Each needs pages, and perhaps a recurrent state.


def logprobs(
    model: Model,
    weights: Weights,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    temperature: ArrayLike = 1.0,
    logits_processor: Processor | None = None,
    adapter: lora_params.Tree | None = None,
    return_entropy: bool = False,
    return_hidden: bool = False,
    dtype: DTypeLike = "auto",
    max_num_batched_tokens: int | None = None,
    page_size: int | None = None,
    kernels: str = "auto",
) -> Any:
    """Each token's logprob after those before it, with the sampler's bits. It is differentiable.

    Args:
      model: From `load`.
      weights: In any floating-point type. They are rounded to `dtype`.
      tokens: Token ids, [batch, length], padded on the right.
      mask: The tokens to score, by default all. The last of them ends its sequence.
      return_entropy: Also return the entropy of the distribution that each came from.
      return_hidden: Also return the final norm's output for every token of each sequence.
      max_num_batched_tokens: The tokens in one pass through the layers, forward or backward.

    The rest are as in `rollout`.

    Returns:
      float32 of the shape of `tokens`, with 0 outside `mask` and for each first token. With
      entropies or hidden states, a tuple in that order. See docs/training.md.
    """
    params = arguments.parameters(model, weights, adapter)
    if model.mesh:
        raise InputError(
            "logprobs needs a model that was loaded without a mesh; an Engine can score"
        )
    tokens = arguments.token_grid("tokens", tokens)
    (batch, length), mask = tokens.shape, arguments.mask("mask", mask, tokens.shape)
    used = mask[:, ::-1].cumsum(axis=1)[:, ::-1] > 0
    tokens, known = arguments.in_vocabulary("tokens", tokens, used, model.vocab_size)
    temperature, allowed = arguments.temperatures(temperature, batch, least=GREEDY_BELOW)
    asked = True, boolean("return_entropy", return_entropy), boolean("return_hidden", return_hidden)

    if max_num_batched_tokens is None:
        max_num_batched_tokens = platforms.current().logprobs_batched_tokens
    budget = min(integer(1)("max_num_batched_tokens", max_num_batched_tokens), batch * length)
    config = arguments.config(
        params,
        model,
        dtype,
        length,
        rows=batch,
        # Enough to fill a pass if sequences are a quarter as long as they could be.
        max_num_seqs=min(1 + ceil_div(4 * budget, length), MAX_NUM_SEQS, batch),
        max_num_batched_tokens=budget,
        page_size=page_size,
        kernels=kernels,
    )
    targets = ScoreInputs(tokens, mask, temperature, arguments.processor(logits_processor))
    results = _logprobs(config, asked, params, targets, known & allowed)
    return results if len(results) > 1 else results[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _logprobs(
    config: Config,
    asked: tuple[bool, ...],
    params: arguments.Parameters,
    targets: ScoreInputs,
    good: Bool[Array, " batch"],
) -> tuple[Array, ...]:
    model, lengths = config.device.model, up_to_last(targets.mask)
    position = arange(targets.mask.shape[1])
    # XLA would turn a division by a constant temperature into a product, with other bits.
    temperature = lax.optimization_barrier(lax.stop_gradient(targets.temperature))
    targets = targets._replace(mask=targets.mask & (position > 0), temperature=temperature)
    exact = functools.partial(scores.exact, config, asked[1])
    logprob, entropy, hidden = _with_gradient_of(
        without_transforms(exact, params, targets, lengths),
        scores.differentiable(config, asked[1], params.unrounded(model), targets),
    )
    hidden = jnp.where((position < lengths[:, None])[..., None], hidden, 0)
    if model.logit_gain != 1:  # The final norm has it folded in.
        hidden = (hidden.astype(jnp.float32) / model.logit_gain).astype(hidden.dtype)
    by_token = (jnp.where(targets.mask, x, 0) for x in (logprob, entropy))
    results = zip((*by_token, hidden), asked, strict=True)
    return tuple(jnp.where(good, x.T, jnp.nan).T for x, wanted in results if wanted)


@jax.custom_jvp
def _with_gradient_of(value: Scores, differentiable: Scores) -> Scores:
    """`value`, with the derivatives of `differentiable`, whose own value is never computed."""
    return value


@_with_gradient_of.defjvp
def _with_gradient_of_jvp(primals: tuple[Scores, Scores], tangents: tuple[Scores, Scores]) -> Any:
    return _with_gradient_of(*primals), tangents[1]
