"""From the sum of a sequence's final hidden states to its embedding, or its classifier's logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int32

import fnllm_kernels as kernels
from fnllm.arrays import Int, arange
from fnllm.errors import InputError
from fnllm.models.spec import Model, Pooling
from fnllm.validation import boolean, integer, one_of
from fnllm_kernels import Backend

SHORTEST = 1e-12  # As in torch, a shorter vector is divided by this and not by its length.


class PoolingParams(NamedTuple):
    """What a request asks for in place of tokens."""

    task: str  # "embed" or "classify".
    pooling: str  # A `Pooling.kind`.
    normalize: bool
    dimensions: int


class Pooled(NamedTuple):
    """For each sequence, the float32 sum of some of its states, added first to last."""

    total: Float32[Array, "n width"]
    tokens: Int32[Array, " n"]
    normalize: Bool[Array, " n"]
    dimensions: Int32[Array, " n"]


def resolve(
    model: Model,
    task: object,
    pooling: object = None,
    normalize: object = None,
    dimensions: object = None,
) -> PoolingParams:
    """An option that is None is the checkpoint's."""
    task = one_of("embed", "classify")("task", task)
    if model.encoder:
        raise InputError(f"{task} needs a decoder-only model")
    if task == "classify":
        if not model.labels:
            raise InputError("classify needs a sequence classifier, and this model has no labels")
        if any(x is not None for x in (pooling, normalize, dimensions)):
            raise InputError("pooling, normalize and dimensions are for embed alone")
        return PoolingParams(task, "last", False, model.width)
    own = model.pooling or Pooling()
    return PoolingParams(
        "embed",
        own.kind if pooling is None else one_of("last", "mean", "first")("pooling", pooling),
        own.normalize if normalize is None else boolean("normalize", normalize),
        model.width if dimensions is None else integer(1, model.width)("dimensions", dimensions),
    )


def needed_tokens(model: Model, params: PoolingParams, ids: list[int]) -> list[int]:
    """Up to the last token whose state is pooled, which depends on no later one."""
    end = 1 if params.pooling == "first" else len(ids)
    while params.task == "classify" and end > 1 and ids[end - 1] == model.pad_token_id:
        end -= 1
    return ids[:end]


@jax.named_scope("pooling")
def outputs(
    model: Model,
    backend: Backend,
    dtype: DTypeLike,
    score: Float[Array, "padded_labels width"] | None,
    pooled: Pooled,
    live: Int | None,
) -> Float32[Array, "n outputs"]:
    """Embeddings, which are 0 past their dimensions, or with `score` the logits of the labels.

    With no `live`, the order of its sums is not fixed, but it can be differentiated.
    """

    def embedding(x: Pooled) -> Float32[Array, "n width"]:
        mean = x.total / (x.tokens[:, None] * jnp.float32(model.logit_gain))
        mean = jnp.where(arange(model.width) < x.dimensions[:, None], mean, 0)
        length = jnp.sqrt(jnp.maximum(jnp.sum(mean * mean, axis=1, keepdims=True), SHORTEST**2))
        return mean / jnp.where(x.normalize[:, None], length, 1)

    # XLA would round otherwise where it knew the options.
    states = kernels.map_rows(embedding, live, lax.optimization_barrier(pooled))
    if score is None:
        return states
    states = kernels.round_to(states, dtype)
    logits = kernels.matmul(states, score, dtype=jnp.float32, live=live, backend=backend)
    return logits[:, : len(model.labels)]
