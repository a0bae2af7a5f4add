"""The scores of a whole batch, with derivatives that hold under any of JAX's transforms.

On a mesh, these functions are one device's part, within `parallel.on_devices`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Bool, Float32, PyTree

from fnllm.arrays import Int
from fnllm.models import user_weights
from fnllm.models.weight_spec import Weights
from fnllm.training import parallel, passes
from fnllm.training.passes import LogprobsConfig, Progress, ScoringBatch, Trainable
from fnllm.training.scoring import Scores
from fnllm.training.transform_barrier import sequential, without_transforms
from fnllm_kernels import derivatives

TOLERANCE = 1e-5  # Of the largest cotangent. Two evaluations of one loss differ by less.

Loss = Callable[[Scores], Float32[Array, ""]]  # A pytree of the arrays that it needs.
Active = tuple[int, ...]  # The indices of the leaves of a `Trainable` that are differentiated.


class ScoringInputs(NamedTuple):
    params: Trainable  # In the user's types. Only their tangents are read.
    rounded: Weights  # As an Engine would hold them.
    batch: ScoringBatch


def scores(config: LogprobsConfig, inputs: ScoringInputs) -> Scores:
    """Reverse mode runs the layers forward again, since no pass's activations were kept."""

    def vjp(inputs: ScoringInputs, value: Scores, cotangents: Scores, active: Active) -> PyTree:
        return sequential(functools.partial(_backward, config, active), inputs, value, cotangents)

    value = without_transforms(functools.partial(_forward, config, False), inputs)
    forward = functools.partial(_forward, config, True)
    return derivatives.with_custom_vjp(forward, vjp, inputs, value)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scores_for_loss(
    config: LogprobsConfig, inputs: ScoringInputs, loss: Loss
) -> tuple[Scores, Float32[Array, ""]]:
    """The scores, with no derivative, and a zero that has the gradient of `loss(scores)`."""
    return without_transforms(functools.partial(_forward, config, False), inputs), jnp.float32(0)


def _scores_and_gradient(config: LogprobsConfig, *primals: PyTree) -> PyTree:
    active = tuple(i for i, x in enumerate(jax.tree.leaves(primals[0].params)) if x.perturbed)
    args = custom_vjp_primal_tree_values(primals)
    if not active:
        return scores_for_loss(config, *args), None
    found, gradient = sequential(functools.partial(_fused, config, active), *args)
    return (found, jnp.float32(0)), gradient


def _scale_gradient(config: LogprobsConfig, gradient: PyTree, cotangents: PyTree) -> PyTree:
    if isinstance(scale := cotangents[1], SymbolicZero):
        return None, None
    scaled = jax.tree.map(lambda x: (x * scale).astype(x.dtype), gradient)
    return ScoringInputs(scaled, None, None), None  # type: ignore[arg-type]


scores_for_loss.defvjp(_scores_and_gradient, _scale_gradient, symbolic_zeros=True)


def _forward(config: LogprobsConfig, differentiable: bool, inputs: ScoringInputs) -> Scores:
    batch, own = inputs.batch, parallel.own_sequences(config, inputs.batch)
    found = passes.forward(config, _rounded(config, inputs), batch, own, differentiable)
    return parallel.gather(config, batch, found)


def _backward(
    config: LogprobsConfig, active: Active, inputs: ScoringInputs, value: Scores, cotangents: Scores
) -> list[Array]:
    batch, own = inputs.batch, parallel.own_sequences(config, inputs.batch)
    start = Progress(value, parallel.total(config, cotangents), _zeros(inputs.params, active))
    gradient = passes.backward(config, _rounded(config, inputs), batch, own, start).gradient
    return jax.tree.leaves(_finish(config, gradient, inputs.params))


def _fused(
    config: LogprobsConfig, active: Active, inputs: ScoringInputs, loss: Loss
) -> tuple[Scores, Trainable]:
    """Each pass takes its cotangents before later passes have their scores.

    That is right if the loss is a sum over sequences. If the final scores give other cotangents, it
    is not, and the passes run once more with all the scores known.
    """
    params, batch = _rounded(config, inputs), inputs.batch
    blank, own = passes.blank_scores(config, batch), parallel.own_sequences(config, batch)
    start = Progress(blank, blank, _zeros(params, active))

    def sweep(state: tuple[Int, Progress]) -> tuple[Int, Progress]:
        known = start._replace(scores=state[1].scores)
        scores, used, gradient = passes.backward(config, params, batch, own, known, jax.grad(loss))
        scores, used = (parallel.gather(config, batch, x) for x in (scores, used))
        every = jnp.int32(0), batch.sequences.total
        is_done = _are_close(used, passes.within(batch, every, jax.grad(loss)(scores), blank))
        return jnp.where(is_done, 0, state[0] - 1), Progress(scores, used, gradient)

    _, (scores, _, gradient) = lax.while_loop(lambda x: x[0] > 0, sweep, (jnp.int32(2), start))
    return scores, _finish(config, gradient, inputs.params)


def _are_close(found: Scores, expected: Scores) -> Bool[Array, ""]:
    def close(x: Array, y: Array) -> Array:
        return jnp.all(abs(x - y) <= TOLERANCE * abs(y).max())

    return jnp.stack(jax.tree.leaves(jax.tree.map(close, found, expected))).all()


def _rounded(config: LogprobsConfig, inputs: ScoringInputs) -> Trainable:
    model = config.passes.model
    again = user_weights.rounded(model, inputs.params.weights(model), config.dtype)
    weights = derivatives.with_gradient_of(inputs.rounded, again)
    return Trainable.of(model, weights, inputs.params.head.processor)


def _zeros(params: Trainable, active: Active) -> Trainable:
    leaves, tree = jax.tree.flatten(params)
    zeros = [jnp.zeros(x.shape, jnp.float32) if i in active else None for i, x in enumerate(leaves)]
    return jax.tree.unflatten(tree, zeros)


def _finish(config: LogprobsConfig, gradient: Trainable, params: Trainable) -> Trainable:
    def cast(x: Array | None, like: Array | None) -> Array | None:
        return None if x is None or like is None else x.astype(like.dtype)

    gradient = parallel.add_copies(config, gradient)
    return jax.tree.map(cast, gradient, params, is_leaf=lambda x: x is None)
