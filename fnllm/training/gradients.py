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
from fnllm.training.packing import PlaceList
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


BackwardArgs = tuple[ScoringInputs, Scores, Scores]  # With the scores and their cotangents.


def scores(config: LogprobsConfig, inputs: ScoringInputs) -> Scores:
    """Reverse mode runs the layers forward again, since no pass's activations were kept."""

    def vjp(inputs: ScoringInputs, value: Scores, cotangents: Scores, active: Active) -> PyTree:
        args, backward = (inputs, value, cotangents), functools.partial(_backward, config, active)
        # `_second_vjp` needs `_backward` to be a true transpose, which `add_copies` spoils.
        if config.passes.model.mesh:
            return sequential(backward, args)
        second_vjp = functools.partial(_second_vjp, config, active)
        return derivatives.with_custom_vjp(
            backward, second_vjp, args, without_transforms(backward, args)
        )

    value = without_transforms(functools.partial(_forward, config, False), inputs)
    forward = functools.partial(_forward, config, True)
    return derivatives.with_custom_vjp(forward, vjp, inputs, value)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def loss_and_scores(
    config: LogprobsConfig, inputs: ScoringInputs, loss: Loss
) -> tuple[Float32[Array, ""], Scores]:
    """`loss(scores)` with its gradient, and the scores with none."""
    found = scores(config, inputs)
    return loss(found), found


def _with_gradients(config: LogprobsConfig, inputs: PyTree, loss: PyTree) -> PyTree:
    active, closed_over = (
        tuple(i for i, x in enumerate(jax.tree.leaves(tree)) if x.perturbed)
        for tree in (inputs.params, loss)
    )
    inputs, loss = custom_vjp_primal_tree_values((inputs, loss))
    if active:
        found, gradient = sequential(functools.partial(_fused, config, active), inputs, loss)
    else:
        found, gradient = scores(config, inputs), _zeros(inputs.params, active)
    own_loss, leaves = derivatives.of_leaves(lambda loss: loss(found), loss, closed_over)
    value, of_leaves = jax.value_and_grad(own_loss)(leaves)
    of_loss = _sparse(loss, dict(zip(closed_over, of_leaves, strict=True)))
    # The gradient stays in float32 until it is scaled, as loss scaling needs.
    types = jax.tree.map(lambda x: jnp.zeros((), x.dtype), inputs.params)
    return (value, found), (gradient, types, of_loss)


def _scale_gradients(config: LogprobsConfig, saved: PyTree, cotangents: PyTree) -> PyTree:
    (gradient, types, of_loss), scale = saved, cotangents[0]
    if isinstance(scale, SymbolicZero):
        return None, None
    whole = parallel.total(config, scale)
    gradient = _cast(jax.tree.map(lambda x: x * whole, gradient), types)
    of_loss = jax.tree.map(lambda x: (x * scale).astype(x.dtype), of_loss)
    return ScoringInputs(gradient, None, None), of_loss  # type: ignore[arg-type]


loss_and_scores.defvjp(_with_gradients, _scale_gradients, symbolic_zeros=True)


def _forward(config: LogprobsConfig, differentiable: bool, inputs: ScoringInputs) -> Scores:
    batch, own = inputs.batch, parallel.own_sequences(config, inputs.batch)
    found = passes.forward(config, _rounded(config, inputs), batch, own, differentiable)
    return parallel.gather(config, batch, found)


def _backward(config: LogprobsConfig, active: Active, args: BackwardArgs) -> list[Array]:
    inputs, value, cotangents = args
    batch, own = inputs.batch, parallel.own_sequences(config, inputs.batch)
    start = Progress(value, parallel.total(config, cotangents), _zeros(inputs.params, active))
    gradient = passes.backward(config, _rounded(config, inputs), batch, own, start).gradient
    return jax.tree.leaves(_cast(parallel.add_copies(config, gradient), inputs.params))


def _second_vjp(
    config: LogprobsConfig,
    inner: Active,
    args: BackwardArgs,
    _: list[Array],
    direction: list[Array],
    outer: Active,
) -> list[Array]:
    """The VJP of `_backward`. A Hessian is symmetric, so forward mode can compute it."""
    weights = tuple(i for i in outer if i < len(jax.tree.leaves(args[0].params)))

    def both(args: BackwardArgs) -> tuple[list[Array], Scores]:
        return _backward(config, weights, args), _forward(config, True, args[0])

    def along(args: BackwardArgs, direction: list[Array]) -> PyTree:
        own, leaves = derivatives.of_leaves(both, args, inner)
        return jax.jvp(own, (leaves,), (direction,))[1]

    of_weights, of_cotangents = sequential(along, args, direction)
    every = jax.tree.leaves((*jax.tree.map(jnp.zeros_like, args[:2]), of_cotangents))
    return [*of_weights, *(every[i] for i in outer[len(weights) :])]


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
        is_done = _are_close(*(_where_computed(batch, x) for x in (used, jax.grad(loss)(scores))))
        return jnp.where(is_done, 0, state[0] - 1), Progress(scores, used, gradient)

    _, (scores, _, gradient) = lax.while_loop(lambda x: x[0] > 0, sweep, (jnp.int32(2), start))
    return scores, parallel.add_copies(config, gradient)


def _where_computed(batch: ScoringBatch, x: Scores) -> Scores:
    """The results that the model computes, followed by zeros."""

    def at(listed: PlaceList, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda y: y.at[listed.places].get(mode="fill", fill_value=0), tree)

    scored = at(batch.sequences.scored, x._replace(hidden=None))
    return scored._replace(hidden=at(batch.sequences.used, x.hidden))


def _are_close(found: Scores, expected: Scores) -> Bool[Array, ""]:
    def close(x: Array, y: Array) -> Array:
        return jnp.all(abs(x - y) <= TOLERANCE * abs(y).max())

    return jnp.stack(jax.tree.leaves(jax.tree.map(close, found, expected))).all()


def _rounded(config: LogprobsConfig, inputs: ScoringInputs) -> Trainable:
    model = config.passes.model
    again = user_weights.rounded(model, inputs.params.weights(model), config.dtype)
    weights = derivatives.with_gradient_of(inputs.rounded, again)
    return Trainable.of(model, weights, inputs.params.head.processor, inputs.params.hooks)


def _zeros(params: Trainable, active: Active) -> Trainable:
    leaves = jax.tree.leaves(params)
    return _sparse(params, {i: jnp.zeros(leaves[i].shape, jnp.float32) for i in active})


def _sparse(like: PyTree, leaves: dict[int, Array]) -> PyTree:
    """A tree with these leaves by index, and None for the others."""
    indices = range(len(jax.tree.leaves(like)))
    return jax.tree.unflatten(jax.tree.structure(like), map(leaves.get, indices))


def _cast(gradient: Trainable, like: Trainable) -> Trainable:
    def cast(x: PyTree, like: PyTree) -> PyTree:
        return None if x is None else x.astype(like.dtype)

    return jax.tree.map(cast, gradient, like, is_leaf=lambda x: x is None)
