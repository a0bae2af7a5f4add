"""Scores in plain JAX, to be differentiated. Memory follows one pass, and not the batch."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32, PyTree

from fnllm.arrays import arange, ceil_div
from fnllm.config.static import Config
from fnllm.models import uncached_forward
from fnllm.models.weight_spec import Weights
from fnllm.training.scores import ScoreInputs, Scores, score_tokens
from fnllm_kernels import Backend

# Each tile of logits adds to the whole gradient of the head, so a tile should not be small.
HEAD_ROWS = 1024


def scores(config: Config, with_entropy: bool, weights: Weights, targets: ScoreInputs) -> Scores:
    static, (batch, length) = config.device, targets.tokens.shape
    layers = functools.partial(
        uncached_forward.hidden_states, static.model_layouts[0], static.dtype, weights
    )
    head = functools.partial(
        score_tokens, static.model, Backend.DIFFERENTIABLE, with_entropy, weights, targets
    )
    stand_in = jnp.argmax(targets.mask.ravel()).astype(jnp.int32)

    def one_pass(index: Int32[Array, " sequences"]) -> Scores:
        hidden = jax.vmap(layers)(targets.tokens[index])

        def tile(place: Int32[Array, " n"]) -> tuple[Array, Array]:
            which, position = jnp.divmod(place, length)
            # A processor may fail where no token is sampled, and 0 times NaN would spread.
            scored = targets.mask[index[which], position]
            at = jnp.where(scored, index[which] * length + position, stand_in)
            return head(hidden[which, position - 1], *jnp.divmod(at, length))

        by_token = _in_pieces(tile, len(index) * length, HEAD_ROWS)
        return Scores(*(x.reshape(-1, length) for x in by_token), hidden)  # type: ignore[call-arg]

    # Each sequence of a pass would have a copy of the experts that it uses.
    alone = any(x.expert_parameters for x in static.model.costs)
    return _in_pieces(
        one_pass, batch, 1 if alone else max(config.scheduler.token_budget // length, 1)
    )


def _in_pieces(fn: Callable[[Int32[Array, " n"]], PyTree], total: int, most: int) -> PyTree:
    """`fn(arange(total))`, in equal pieces that the backward pass computes again one by one."""
    pieces = ceil_div(total, most)
    items = jnp.minimum(arange(pieces * ceil_div(total, pieces)), total - 1).reshape(pieces, -1)
    results = lax.map(jax.checkpoint(fn), items)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:total], results)
