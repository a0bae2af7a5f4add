"""`logprobs` and `fused_loss`: their arguments and their results."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float32, Int32

from fnllm.errors import InputError, error_context
from fnllm.models import user_weights
from fnllm.models.hooks import Hook, HookArrays
from fnllm.models.lora import lora_params
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.sampling.logits_processors import Processor
from fnllm.sampling.request_checks import require_lm_head
from fnllm.sampling.tensors import GREEDY_BELOW
from fnllm.training import arguments, gradients, hook_arguments, packing, parallel, passes
from fnllm.training.arguments import Good, Parameters
from fnllm.training.gradients import ScoringInputs
from fnllm.training.logprobs_config import configure_logprobs
from fnllm.training.packing import Grid, Mask
from fnllm.training.passes import LogprobsConfig, ScoringBatch, Trainable
from fnllm.training.scoring import NO_CANDIDATE, Scores
from fnllm.training.transform_barrier import closure_as_pytree
from fnllm.validation import boolean, show

Out = TypeVar("Out")


class CheckedArguments(NamedTuple):
    params: Parameters
    processor: Processor | None
    tokens: Grid
    mask: Mask
    segment_ids: Grid | None
    temperature: Float32[Array, " batch"]
    candidates: Int32[Array, "batch length candidates"] | None
    good: Good
    hooks: tuple[HookArrays, ...]


def logprobs(
    model: Model,
    weights: Weights,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    segment_ids: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    logits_processor: Processor | None = None,
    adapter: lora_params.Tree | None = None,
    return_entropy: bool = False,
    return_hidden: bool = False,
    candidate_ids: ArrayLike | None = None,
    top_logprobs: int = 0,
    hidden_states: Sequence[int] | None = None,
    hooks: Mapping[str, Hook] | None = None,
    hook_inputs: Mapping[str, ArrayLike | None] | None = None,
    mesh: Mesh | None = None,
    dtype: DTypeLike = "auto",
    max_num_batched_tokens: int | None = None,
    gradient_checkpointing: bool | None = None,
    page_size: int | None = None,
    kernels: str = "auto",
) -> Any:
    """Each token's logprob after those before it, with the sampler's bits. It is differentiable.

    Args:
      model: From `load`.
      weights: In any floating-point type. They are rounded to `dtype`.
      tokens: Token ids, [batch, length], padded on the right.
      mask: The tokens to score, by default all. The last of them ends its sequence.
      segment_ids: For rows that hold several sequences. One begins wherever the id changes.
      top_k, top_p, min_p: As in `SamplingParams`, except that the scored token is always kept.
      return_entropy: Also return the entropy of the distribution that each came from.
      return_hidden: Also return the final norm's output for every token of each sequence.
      candidate_ids: Also return the logprobs of these ids, [batch, length, candidates].
      top_logprobs: Also return the ids and the logprobs of so many of the likeliest tokens.
      hidden_states: Also return a dict with the residual stream after each of these layers.
      hooks: As in `rollout`. If any of them read, a dict with their outputs is returned last.
      mesh: Devices among which to divide the sequences.
      max_num_batched_tokens: The tokens in one pass through the layers, or one row if more.
      gradient_checkpointing: Whether to compute each layer again, in place of keeping its
        activations. By default it depends on whether one sequence's activations fit.

    The rest are as in `rollout`.

    Returns:
      float32 of the shape of `tokens`, with 0 outside `mask` and for each first token. If more is
      asked for, a tuple in the order above. See docs/training.md.
    """
    return _logprobs(*_check_for_logprobs(**locals()))


def fused_loss(
    loss_fn: Callable[[Any], Any], *args: Any, has_aux: bool = False, **keywords: Any
) -> Any:
    """`loss_fn(logprobs(*args, **keywords))`, whose gradient runs the layers forward only once.

    `loss_fn` returns a scalar, or with `has_aux` a pair of a scalar and anything else. No gradient
    reaches the model through the second. The gradient is right for any loss, but quick only if
    that is a sum or a mean of terms that each depend on one sequence's results.
    """
    with error_context("fused_loss takes the arguments of logprobs"):
        given = inspect.signature(logprobs).bind(*args, **keywords)
    given.apply_defaults()
    config, inputs = _check_for_logprobs(**given.arguments)
    has_aux = boolean("has_aux", has_aux)

    def loss_of(scores: Scores) -> Float32[Array, ""]:
        result = loss_fn(_results(config, inputs, scores))
        is_pair = isinstance(result, tuple) and len(result) == 2
        loss = result[0] if is_pair else result
        if is_pair != has_aux or getattr(loss, "shape", None) != ():
            wanted = "a pair of a scalar and anything else" if has_aux else "a scalar"
            found = show(jax.tree.map(jnp.shape, result))
            raise InputError(f"loss_fn must return {wanted}, not {found}")
        return loss

    def on_device(own: ScoringInputs) -> tuple[Float32[Array, ""], Scores]:
        blank = passes.blank_scores(config, own.batch)
        loss = closure_as_pytree(loss_of, blank)
        # It runs once for each pass, and devices differ in their number of passes.
        if any(hasattr(x, "name") for x in jax.make_jaxpr(loss)(blank).effects):
            raise InputError("loss_fn cannot use a collective such as psum; apply it to the result")
        return gradients.loss_and_scores(config, own, loss)

    value, scores = _on_devices(config, on_device, inputs)
    if not has_aux:
        return value
    return value, loss_fn(_results(config, inputs, lax.stop_gradient(scores)))[1]


def check_for_states(*args: Any, **keywords: Any) -> tuple[LogprobsConfig, CheckedArguments]:
    """From arguments of `logprobs` to those of `scores`, which then leaves out the LM head."""
    given = inspect.signature(logprobs).bind(*args, **keywords, return_hidden=True)
    given.apply_defaults()
    config, inputs = _check(**given.arguments)
    return dataclasses.replace(config, with_logprobs=False), inputs


def readings(*args: Any, **keywords: Any) -> tuple[dict[int, Array], dict[str, Array]]:
    """The `hidden_states` and the hooks' outputs of `logprobs` alone."""
    return _only_readings(*check_for_states(*args, **keywords))


def scores(config: LogprobsConfig, inputs: CheckedArguments) -> Scores:
    """For each token of the flattened batch."""
    return _on_devices(config, functools.partial(gradients.scores, config), inputs)


@functools.partial(jax.jit, static_argnums=0)
def _logprobs(config: LogprobsConfig, inputs: CheckedArguments) -> Any:
    return _results(config, inputs, scores(config, inputs))


@functools.partial(jax.jit, static_argnums=0)
def _only_readings(config: LogprobsConfig, inputs: CheckedArguments) -> Any:
    return _split_readings(config, _by_row(inputs, scores(config, inputs)).hidden)


def _check_for_logprobs(model: Model, **keywords: Any) -> tuple[LogprobsConfig, CheckedArguments]:
    user_weights.check_model(model)
    require_lm_head(model.generates)
    return _check(model, **keywords)


def _check(
    model: Model,
    weights: Weights,
    tokens: Any,
    mask: Any,
    *,
    segment_ids: Any,
    temperature: Any,
    logits_processor: Any,
    adapter: Any,
    candidate_ids: Any,
    hooks: Any,
    hook_inputs: Any,
    **options: Any,
) -> tuple[LogprobsConfig, CheckedArguments]:
    params = arguments.parameters(model, weights, adapter)
    tokens = arguments.token_grid("tokens", tokens)
    (batch, longest), mask = tokens.shape, arguments.mask("mask", mask, tokens.shape)
    if segment_ids is not None:
        segment_ids = arguments.array("segment_ids", segment_ids, "iu", tokens.shape)
        longest = min(longest, model.context_length)
    with jax.ensure_compile_time_eval():
        found = packing.positions(mask, segment_ids)
    position, used = (arguments.array("mask", x, "ib") for x in found)
    rule = f"a sequence can have {longest} tokens"
    good = arguments.require(~(used & (position >= longest)).any(axis=1), "segment_ids", rule)
    tokens, known = arguments.in_vocabulary("tokens", tokens, used, model.vocab_size)
    temperature, allowed = arguments.temperatures(temperature, batch, least=GREEDY_BELOW)
    if candidate_ids is not None:
        candidate_ids, are_known = _check_candidates(candidate_ids, mask, model.vocab_size)
        good &= are_known
    sequences = batch if segment_ids is None else tokens.size
    specs, arrays = hook_arguments.checked(model, hooks, hook_inputs, batch)
    config = configure_logprobs(model, params, tokens.size, sequences, longest, specs, **options)
    processor, mask = arguments.processor(logits_processor), mask & (position < longest)
    rest = mask, segment_ids, temperature, candidate_ids, good & known & allowed
    return config, CheckedArguments(params, processor, tokens, *rest, arrays)


def _check_candidates(value: Any, mask: Any, vocab_size: int) -> tuple[Any, Good]:
    ids = arguments.array("candidate_ids", value, "iu")
    if ids.ndim != 3 or ids.shape[:2] != mask.shape or not ids.size:
        wanted = f"({mask.shape[0]}, {mask.shape[1]}, candidates)"
        raise InputError(f"candidate_ids must have shape {wanted}, not {ids.shape}")
    is_given = mask[..., None] & (ids != NO_CANDIDATE if ids.dtype.kind == "i" else ids >= 0)
    by_row = ids.reshape(len(ids), -1), is_given.reshape(len(ids), -1)
    known, good = arguments.in_vocabulary("candidate_ids", *by_row, vocab_size)
    return jnp.where(is_given, known.reshape(ids.shape), NO_CANDIDATE), good


def _on_devices(
    config: LogprobsConfig, fn: Callable[[ScoringInputs], Out], inputs: CheckedArguments
) -> Out:
    weights = inputs.params.with_slots(config.passes.model)
    rest = inputs._replace(params=None)  # type: ignore[arg-type]
    return parallel.on_devices(config, lambda *args: fn(_prepare(config, *args)), weights, rest)


def _prepare(
    config: LogprobsConfig, weights: Weights, rounded: Weights, inputs: CheckedArguments
) -> ScoringInputs:
    model, tokens, processor = config.passes.model, jnp.asarray(inputs.tokens), inputs.processor
    if processor is not None:  # What it closes over may be differentiated or mapped.
        like = jnp.zeros(model.vocab_size, jnp.float32), tokens[0], jnp.int32(0), jnp.int32(0)
        processor = closure_as_pytree(processor, *like)
    params = Trainable.of(model, weights, processor, inputs.hooks)

    position, used = packing.positions(inputs.mask, inputs.segment_ids)
    most = len(tokens) if inputs.segment_ids is None else tokens.size
    scored = inputs.mask & (position > 0)
    sequences = packing.find_sequences(config.passes.sizes, most, tokens, position, used, scored)
    if hook_arguments.differ_by_row(inputs.hooks):
        sequences = sequences._replace(shared=jnp.zeros_like(sequences.shared))
    # XLA would turn a division by a constant temperature into a product, with other bits.
    temperature = lax.optimization_barrier(lax.stop_gradient(inputs.temperature))
    candidates = jax.tree.map(lambda x: x.reshape(tokens.size, -1), inputs.candidates)
    return ScoringInputs(params, rounded, ScoringBatch(tokens, temperature, candidates, sequences))


def _by_row(inputs: CheckedArguments, scores: Scores) -> Scores:
    def by_row(x: Array) -> Array:
        x = x.reshape(*inputs.tokens.shape, *x.shape[1:])
        return jnp.where(jnp.expand_dims(inputs.good, range(1, x.ndim)), x, jnp.nan)

    return jax.tree.map(by_row, scores)


def _split_readings(config: LogprobsConfig, states: Any) -> tuple[dict[Any, Array], ...]:
    """Those by layer, and those by hook."""
    found, end = {}, config.passes.model.width
    for key, shape in config.passes.readings.items():
        start, end = end, end + math.prod(shape)
        found[key] = states[..., start:end].reshape(*states.shape[:2], *shape)
    return tuple({k: x for k, x in found.items() if isinstance(k, kind)} for kind in (int, str))


def _results(config: LogprobsConfig, inputs: CheckedArguments, scores: Scores) -> Any:
    model, scores = config.passes.model, _by_row(inputs, scores)
    states, scores = scores.hidden, scores._replace(hidden=None)
    if config.with_hidden:  # The final norm has the logits' gain folded in.
        assert states is not None
        hidden = states[..., : model.width] / model.logit_gain
        scores = scores._replace(hidden=hidden.astype(config.dtype))
    if scores.top_ids is not None:
        scores = scores._replace(top_ids=scores.top_ids.astype(np.int32))
    results = *(x for x in scores if x is not None), *filter(None, _split_readings(config, states))
    return results if len(results) > 1 else results[0]
