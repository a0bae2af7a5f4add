"""`logprobs` on a mesh, where each device takes some of the sequences or a shard of the model.

`shard_map` gives each device an equal share of a result's cotangent, and adds up the gradients of
the arguments that it replicated.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from fnllm.errors import InputError
from fnllm.models import mesh, user_weights
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.models.weights import partitions
from fnllm.training import passes
from fnllm.training.passes import LogprobsConfig, Range, ScoringBatch, Trainable
from fnllm.training.scoring import Scores
from fnllm_kernels import derivatives

Out = TypeVar("Out")


def check_mesh(model: Model, value: Mesh | None) -> None:
    if value is None:
        return
    mesh.check("mesh", value)
    if model.mesh:
        raise InputError(
            "mesh divides the sequences, and needs a model that was loaded without one"
        )
    if not value.are_all_axes_auto:
        raise InputError("mesh must have Auto axes, as jax.sharding.Mesh(devices, names) has")


def on_devices(
    config: LogprobsConfig,
    fn: Callable[[Weights, Weights, PyTree], Out],
    weights: Weights,
    rest: PyTree,
) -> Out:
    """`fn(weights, rounded weights, rest)`, whose result must be the same on every device."""
    model = config.passes.model
    # Rounded first, so that sharded float32 weights are gathered in the narrower type.
    rounded = derivatives.constant(user_weights.rounded, model, weights, config.dtype)
    if devices := config.mesh or model.mesh:
        own = mesh.WEIGHTS if model.mesh else mesh.REPLICATED
        specs: PyTree = {"in_specs": (own, own, mesh.REPLICATED), "out_specs": mesh.REPLICATED}
        fn = jax.jit(jax.shard_map(fn, mesh=devices, check_vma=False, **specs))
    return fn(weights, rounded, rest)


def replicated(config: LogprobsConfig, fn: Callable[..., Out]) -> Callable[..., Out]:
    """Each device computes all of `fn`, since XLA cannot divide a kernel among them."""
    devices, whole = config.mesh or config.passes.model.mesh, mesh.REPLICATED
    specs: PyTree = {"in_specs": whole, "out_specs": whole}
    return jax.shard_map(fn, mesh=devices, check_vma=False, **specs) if devices else fn


def one_copy(model: Model, weight: Array) -> Array:
    """Of a weight that each shard holds whole. As in `add_copies`, each gets its whole gradient."""
    if not model.mesh:
        return weight

    def first(x: Array) -> Array:
        return x[: len(x) // model.devices]

    def vjp(_: Array, __: Array, cotangent: Array, active: tuple[int, ...]) -> list[Array]:
        return [jnp.concatenate([cotangent] * model.devices)]

    return derivatives.with_custom_vjp(first, vjp, weight, lax.stop_gradient(first(weight)))


def own_sequences(config: LogprobsConfig, batch: ScoringBatch) -> Range:
    if config.mesh is None:
        return jnp.int32(0), batch.sequences.total
    return batch.sequences.share_of(lax.axis_index(config.mesh.axis_names), config.mesh.size)


def total(config: LogprobsConfig, x: Out) -> Out:
    """The sum over the devices that divide the sequences."""
    return lax.psum(x, config.mesh.axis_names) if config.mesh else x


def gather(config: LogprobsConfig, batch: ScoringBatch, own: Scores) -> Scores:
    """Every device's scores. Each sum has one term, so nothing is rounded."""
    if config.mesh is None:
        return own
    blank = passes.blank_scores(config, batch)
    return total(config, passes.within(batch, own_sequences(config, batch), own, blank))


def add_copies(config: LogprobsConfig, gradient: Trainable) -> Trainable:
    """Several shards may hold one weight. Each gets its whole gradient, so that they stay equal."""
    if not config.passes.model.mesh:
        return gradient
    # An adapter's copies were made by JAX, which adds up their gradients itself.
    by_path = dict(jax.tree.leaves_with_path(partitions(config.passes.model)))
    layers = jax.tree.map_with_path(
        lambda path, x: by_path[path].add_copies(x) if path in by_path else x, gradient.layers
    )
    return gradient._replace(layers=layers)
