"""Weights that come from no file: a user's, to check and to round, and random ones."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

import fnllm_kernels as kernels
from fnllm.errors import InputError
from fnllm.fields import show
from fnllm.models import mesh, quantization
from fnllm.models.cuts import cuts
from fnllm.models.shapes import random_makers, weight_shapes
from fnllm.models.spec import Model, Weights


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise InputError(f"model must be the first result of fnllm.load, not {show(model)}")


def held_shapes(model: Model, dtype: DTypeLike, quantized: bool = False) -> Weights:
    """Of the weights that go with the model: on a mesh, all the devices' shares."""
    return mesh.end_to_end(model.mesh, quantization.shapes(weight_shapes(model, dtype), quantized))


def random_weights(model: Model, dtype: DTypeLike, quantized: bool = False) -> Weights:
    """For benchmarks. They are the same on any mesh."""
    makers, devices = random_makers(model.whole, dtype), model.mesh
    build = functools.partial(quantization.build, mesh=devices, quantized=quantized)
    if devices is None:
        return build(lambda make: make(), makers)
    return build(lambda make, cut: cut.held(make(), devices), makers, cuts(model))


def checked(model: Model, weights: Any) -> Weights:
    """The same arrays, in the containers that `load` gives."""
    check_model(model)
    if quantization.found_in(weights):
        raise InputError(
            "weights that were loaded with quantization serve fnllm.step alone; load them without "
            "it, and an Engine with quantization will quantise its own copy"
        )
    return matching("weights", weights, held_shapes(model, jnp.float32))


def matching(name: str, tree: Any, like: Any) -> Any:
    """The leaves of `tree` in the structure of `like`. Each must be floats of its twin's shape."""
    given, wanted = _by_path(name, tree), _by_path(name, like)
    for path in (path for path in wanted if path not in given):
        stray = next((f", but there is {x}" for x in given if x not in wanted), "")
        raise InputError(f"{path} is missing{stray}")
    for path, leaf in given.items():
        if path not in wanted:
            raise InputError(f"{path} has no place in the model")
        if not _is_array(leaf) or not jnp.issubdtype(leaf.dtype, jnp.floating):
            kind = leaf.dtype if _is_array(leaf) else type(leaf).__name__
            raise InputError(f"{path} must be an array of floats, not {kind}")
        if leaf.shape != wanted[path].shape:
            raise InputError(f"{path} has shape {leaf.shape}, but must have {wanted[path].shape}")
        if isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.is_deleted():
            raise InputError(f"{path} was deleted, or donated to another function")
    return jax.tree.unflatten(jax.tree.structure(like), map(given.get, wanted))


def is_traced(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def require_values(tree: Any) -> None:
    if is_traced(tree):
        raise InputError("an Engine cannot take weights inside jit; use fnllm.rollout there")


def rounded(model: Model, weights: Weights, dtype: DTypeLike) -> Weights:
    """The weights as an engine of that dtype holds them."""
    return jax.tree.map(lambda x, like: cast(x, like.dtype), weights, weight_shapes(model, dtype))


def cast(x: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    if x.dtype == dtype:
        return x
    # The barrier has it done once, and not in each trip of a loop that reads the result.
    return lax.optimization_barrier(kernels.round_to(x.astype(jnp.float32), dtype))


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _by_path(name: str, tree: Any) -> dict[str, Any]:
    return {name + jax.tree_util.keystr(keys): x for keys, x in jax.tree.leaves_with_path(tree)}
