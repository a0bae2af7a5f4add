"""Scores and their gradients for a whole batch, on one device or a mesh, under any transform."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, PyTree

from fnllm.arrays import Int
from fnllm.models import mesh, user_weights
from fnllm.models.weights import partitions
from fnllm.training import passes
from fnllm.training.passes import LogprobsConfig, Progress, Range, ScoringBatch, Trainable
from fnllm.training.scoring import Head, Scores
from fnllm.training.transform_barrier import sequential, without_transforms
from fnllm_kernels import derivatives

DATA = "data"  # The axis of `LogprobsConfig.mesh`.
TOLERANCE = 1e-5  # Of the largest cotangent. Two evaluations of one loss differ by less.

Loss = Callable[[Scores], Float32[Array, ""]]  # A pytree of the arrays that it needs.


def scores(config: LogprobsConfig, params: Trainable, batch: ScoringBatch) -> Scores:
    """Reverse mode runs the layers forward again, since no pass's activations were kept."""

    def forward(args: tuple[Trainable, ScoringBatch], differentiable: bool = True) -> Scores:
        return _forward(config, differentiable, *args)

    def vjp(
        args: tuple[Trainable, ScoringBatch],
        value: Scores,
        cotangents: Scores,
        active: tuple[int, ...],
    ) -> list[Array]:
        def on_device(params: Trainable, batch: ScoringBatch, start: Progress) -> PyTree:
            start = start._replace(gradient=_zero_gradient(params, active))
            return None, passes.backward(config, params, batch, _own(config, batch), start).gradient

        start = Progress(value, cotangents, gradient=None)
        return jax.tree.leaves(_with_gradient(config, on_device, *args, start)[1])

    value = without_transforms(functools.partial(forward, differentiable=False), (params, batch))
    return derivatives.with_custom_vjp(forward, vjp, (params, batch), value)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scores_for_loss(
    config: LogprobsConfig, params: Trainable, batch: ScoringBatch, loss: Loss
) -> tuple[Scores, Float32[Array, ""]]:
    """The scores, with no derivative, and a zero that has the gradient of `loss(scores)`."""
    forward = functools.partial(_forward, config, False)
    return without_transforms(forward, params, batch), jnp.float32(0)


def _scores_and_gradient(config: LogprobsConfig, *primals: PyTree) -> PyTree:
    active = tuple(i for i, x in enumerate(jax.tree.leaves(primals[0])) if x.perturbed)
    args = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    if not active:
        return scores_for_loss(config, *args), None
    found, gradient = _with_gradient(config, functools.partial(_fused, config, active), *args)
    return (found, jnp.float32(0)), gradient


def _scale_gradient(config: LogprobsConfig, gradient: Trainable | None, cotangents: PyTree) -> Any:
    if isinstance(cotangents[1], jax.custom_derivatives.SymbolicZero):
        return None, None, None
    return jax.tree.map(lambda x: (x * cotangents[1]).astype(x.dtype), gradient), None, None


scores_for_loss.defvjp(_scores_and_gradient, _scale_gradient, symbolic_zeros=True)


def _forward(
    config: LogprobsConfig, differentiable: bool, params: Trainable, batch: ScoringBatch
) -> Scores:
    def on_device(params: Trainable, batch: ScoringBatch) -> Scores:
        found = passes.forward(config, params, batch, _own(config, batch), differentiable)
        return _gather(config, batch, found)

    return _on_devices(config, on_device, mesh.REPLICATED, params, batch)


def _fused(
    config: LogprobsConfig,
    active: tuple[int, ...],
    params: Trainable,
    batch: ScoringBatch,
    loss: Loss,
) -> tuple[Scores, Trainable]:
    """Each pass takes its cotangents before later passes have their scores.

    That is right if the loss is a sum over sequences. If the final scores give other cotangents, it
    is not, and the passes run once more with all the scores known.
    """
    blank, own = passes.blank_scores(config, batch), _own(config, batch)
    start = Progress(blank, blank, _zero_gradient(params, active))

    def sweep(state: tuple[Int, Progress]) -> tuple[Int, Progress]:
        known = start._replace(scores=state[1].scores)
        scores, used, gradient = passes.backward(config, params, batch, own, known, jax.grad(loss))
        scores, used = (_gather(config, batch, x) for x in (scores, used))
        every = jnp.int32(0), batch.sequences.total
        is_done = _are_close(used, passes.within(batch, every, jax.grad(loss)(scores), blank))
        return jnp.where(is_done, 0, state[0] - 1), Progress(scores, used, gradient)

    _, (scores, _, gradient) = lax.while_loop(lambda x: x[0] > 0, sweep, (jnp.int32(2), start))
    return scores, gradient


def _are_close(found: Scores, expected: Scores) -> Bool[Array, ""]:
    def close(x: Array, y: Array) -> Array:
        return jnp.all(abs(x - y) <= TOLERANCE * abs(y).max())

    return jnp.stack(jax.tree.leaves(jax.tree.map(close, found, expected))).all()


def _zero_gradient(params: Trainable, active: tuple[int, ...]) -> Trainable:
    leaves, tree = jax.tree.flatten(params)
    zeros = [jnp.zeros(x.shape, jnp.float32) if i in active else None for i, x in enumerate(leaves)]
    return jax.tree.unflatten(tree, zeros)


def _with_gradient(
    config: LogprobsConfig,
    fn: Callable[..., tuple[PyTree, Trainable]],
    params: Trainable,
    *args: PyTree,
) -> tuple[PyTree, Trainable]:
    """Runs `fn` on each device, and adds up the gradients that it returns, in the user's types."""

    def on_device(*args: PyTree) -> tuple[PyTree, Trainable]:
        result, gradient = fn(*args)
        return result, _add_over_devices(config, gradient)

    run = functools.partial(_on_devices, config, on_device, (mesh.REPLICATED, _specs(config)))
    result, gradient = sequential(run, params, *args)
    return result, jax.tree.map(
        lambda x, like: x if x is None else x.astype(like.dtype),
        gradient,
        params,
        is_leaf=lambda x: x is None,
    )


def _on_devices(
    config: LogprobsConfig,
    fn: Callable[..., PyTree],
    out_specs: PyTree,
    params: Trainable,
    *args: PyTree,
) -> PyTree:
    """`fn` gets a device's weights as an Engine would hold them, and the other arguments whole."""
    model, dtype = config.passes.model, config.dtype
    weights = user_weights.rounded(model, params.weights(model), dtype)
    params = Trainable.of(model, weights, params.head.processor)
    if devices := config.mesh or model.mesh:
        in_specs = _specs(config), *[mesh.REPLICATED] * len(args)
        fn = jax.shard_map(
            fn, mesh=devices, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
    return fn(params, *args)


def _own(config: LogprobsConfig, batch: ScoringBatch) -> Range:
    if config.mesh is None:
        return jnp.int32(0), batch.sequences.total
    return batch.sequences.share_of(lax.axis_index(DATA), config.mesh.size)


def _gather(config: LogprobsConfig, batch: ScoringBatch, own: Scores) -> Scores:
    """Every device's scores. Each sum has one term, so nothing is rounded."""
    if config.mesh is None:
        return own
    blank = passes.blank_scores(config, batch)
    return lax.psum(passes.within(batch, _own(config, batch), own, blank), DATA)


def _specs(config: LogprobsConfig) -> Any:
    weights: Any = mesh.WEIGHTS if config.passes.model.mesh else mesh.REPLICATED
    return Trainable(weights, weights, Head(weights, mesh.REPLICATED))  # type: ignore[arg-type]


def _add_over_devices(config: LogprobsConfig, gradient: Trainable) -> Trainable:
    model = config.passes.model
    if config.mesh:
        return lax.psum(gradient, DATA)
    if not model.mesh:
        return gradient
    # An adapter's copies were made by JAX, which adds up their gradients itself.
    by_path = dict(jax.tree.leaves_with_path(partitions(model)))
    layers = jax.tree.map_with_path(
        lambda path, x: by_path[path].add_copies(x) if path in by_path else x, gradient.layers
    )
    head = gradient.head._replace(processor=lax.psum(gradient.head.processor, mesh.AXIS))
    return gradient._replace(layers=layers, head=head)
