"""`embed` and `classify`: the passes of `logprobs`, with the Engine's pooling on their states."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float32

from fnllm.arrays import arange, count
from fnllm.device.pooling import Pooled, PoolingParams, outputs, resolve
from fnllm.models import user_weights
from fnllm.models.hooks import Hook
from fnllm.models.lora import lora_params
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.training import arguments, logprobs, parallel
from fnllm.training.logprobs import CheckedArguments
from fnllm.training.packing import Mask
from fnllm.training.passes import LogprobsConfig
from fnllm.training.transform_barrier import without_transforms
from fnllm_kernels import Backend, derivatives


def embed(
    model: Model,
    weights: Weights,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    pooling: str | None = None,
    normalize: bool | None = None,
    dimensions: int | None = None,
    hooks: Mapping[str, Hook] | None = None,
    adapter: lora_params.Tree | None = None,
    mesh: Mesh | None = None,
    dtype: DTypeLike = "auto",
    max_num_batched_tokens: int | None = None,
    gradient_checkpointing: bool | None = None,
    page_size: int | None = None,
    kernels: str = "auto",
) -> Float32[Array, "batch dimensions"]:
    """Each row's embedding, with the bits of `Engine.embed`. It is differentiable.

    `mask` says which of `tokens` are real, and not padding on either side. `pooling`, `normalize`
    and `dimensions` are as in `Engine.embed`, and the rest as in `logprobs`.
    """
    return _run("embed", **locals())


def classify(
    model: Model,
    weights: Weights,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    hooks: Mapping[str, Hook] | None = None,
    adapter: lora_params.Tree | None = None,
    mesh: Mesh | None = None,
    dtype: DTypeLike = "auto",
    max_num_batched_tokens: int | None = None,
    gradient_checkpointing: bool | None = None,
    page_size: int | None = None,
    kernels: str = "auto",
) -> Float32[Array, "batch labels"]:
    """Each row's logits, with the bits of `Engine.classify`. The arguments are as in `embed`."""
    return _run("classify", **locals())


def _run(task: str, model: Model, weights: Weights, tokens: Any, mask: Any, **options: Any) -> Any:
    user_weights.check_model(model)
    params = resolve(model, task, **{x: options.pop(x, None) for x in PoolingParams._fields[1:]})
    tokens = arguments.token_grid("tokens", tokens)
    mask = arguments.mask("mask", mask, tokens.shape)
    has_tokens = arguments.require(mask.any(axis=1), "mask", "the sequence is empty")
    tokens, mask = _needed_tokens(model, params, tokens, mask)
    config, inputs = logprobs.check_for_states(model, weights, tokens, mask, **options)
    return _pool(config, params, inputs._replace(good=inputs.good & has_tokens))


def _needed_tokens(model: Model, params: PoolingParams, tokens: Any, mask: Any) -> tuple[Any, Mask]:
    """As `pooling.needed_tokens`, with all the padding on the right. What is known stays known."""
    xp: Any = jnp if user_weights.is_traced((tokens, mask)) else np
    tokens = xp.take_along_axis(tokens, xp.argsort(~mask, axis=1, stable=True), axis=1)
    column, length = np.arange(tokens.shape[1]), mask.sum(axis=1, keepdims=True)
    if params.pooling == "first":
        length = xp.ones_like(length)
    elif params.task == "classify" and model.pad_token_id is not None:
        is_text = (column < length) & (tokens != model.pad_token_id)
        length = 1 + (column * is_text).max(axis=1, keepdims=True)
    widths = (0, 0), (0, int(len(column) == 1))  # A pass has room for two tokens or more.
    return xp.pad(tokens, widths), xp.pad(column < xp.maximum(length, 1), widths)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _pool(config: LogprobsConfig, params: PoolingParams, inputs: CheckedArguments) -> Array:
    model, (batch, longest) = config.passes.model, inputs.tokens.shape
    states = logprobs.scores(config, inputs).hidden
    assert states is not None
    states = states[:, : model.width].reshape(batch, longest, -1)
    length = count(inputs.mask, axis=1)
    is_pooled = inputs.mask if params.pooling == "mean" else arange(longest) == length[:, None] - 1
    states = jnp.where(is_pooled[..., None], states, 0)
    options = jnp.full(batch, params.normalize), jnp.full(batch, params.dimensions, jnp.int32)
    pooled = Pooled(states.sum(axis=1), count(is_pooled, axis=1), *options)

    score = None
    if params.task == "classify":
        score = parallel.one_copy(model, inputs.params.weights["score"])
        score = user_weights.rounded(model, {"score": score}, config.dtype)["score"]

    def exact(score: Array | None, pooled: Pooled, states: Array) -> Array:
        if params.pooling == "mean":  # In the Engine's order.
            blank = jnp.zeros_like(pooled.total)
            total = lax.fori_loop(0, length.max(), lambda i, x: x + states[:, i], blank)
            pooled = pooled._replace(total=total)
        finish = functools.partial(outputs, model, config.passes.backend, config.dtype)
        return parallel.replicated(config, finish)(score, pooled, jnp.int32(batch))

    plain = outputs(model, Backend.DIFFERENTIABLE, config.dtype, score, pooled, None)
    found = derivatives.with_gradient_of(without_transforms(exact, score, pooled, states), plain)
    found = found[:, : params.dimensions] if params.task == "embed" else found
    return jnp.where(inputs.good[:, None], found, jnp.nan)
