"""Scores in plain JAX, to be differentiated. Memory follows one pass, and not the batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from fnllm.arrays import arange, ceil_div
from fnllm.config.static import Config
from fnllm.models import uncached_forward
from fnllm.models.spec import Experts, Weights
from fnllm.training.scores import ScoreInputs, Scores, score_tokens
from fnllm_kernels import Backend

# Each tile of logits adds to the whole gradient of the head, so a tile should not be small.
HEAD_ROWS = 1024


def scores(config: Config, with_entropy: bool, weights: Weights, question: ScoreInputs) -> Scores:
    core, (batch, length) = config.device, question.tokens.shape
    layers = functools.partial(
        uncached_forward.hidden_states, core.placements[0], core.dtype, weights
    )
    head = functools.partial(
        score_tokens, core.model, Backend.PLAIN, with_entropy, weights, question
    )
    stand_in = jnp.argmax(question.mask.ravel()).astype(jnp.int32)

    def one_pass(index: Int32[Array, " sequences"]) -> Scores:
        hidden = jax.vmap(layers)(question.tokens[index])

        def tile(place: Int32[Array, " n"]) -> tuple[Array, Array]:
            which, position = jnp.divmod(place, length)
            # A processor may fail where no token is sampled, and 0 times NaN would spread.
            scored = question.mask[index[which], position]
            at = jnp.where(scored, index[which] * length + position, stand_in)
            return head(hidden[which, position - 1], *jnp.divmod(at, length))

        by_token = _in_pieces(tile, len(index) * length, HEAD_ROWS)
        return Scores(*(x.reshape(-1, length) for x in by_token), hidden)  # type: ignore[call-arg]

    # Each sequence of a pass would have a copy of the experts that it uses.
    alone = any(isinstance(x.feed_forward, Experts) for x in core.model.layers)
    return _in_pieces(one_pass, batch, 1 if alone else max(config.scheduler.budget // length, 1))


def _in_pieces(fn: Callable[[Int32[Array, " n"]], Any], total: int, most: int) -> Any:
    """`fn(arange(total))`, in equal pieces that the backward pass computes again one by one."""
    pieces = ceil_div(total, most)
    items = jnp.minimum(arange(pieces * ceil_div(total, pieces)), total - 1).reshape(pieces, -1)
    results = lax.map(jax.checkpoint(fn), items)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:total], results)
