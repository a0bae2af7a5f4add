"""Checks and rounds the weights that a user gives in memory."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

import fnllm_kernels as kernels
from fnllm.errors import InputError
from fnllm.models import weight_formats
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.models.weights import global_shapes, in_floats, weight_shapes
from fnllm.validation import show


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(f"model must be the first result of fnllm.load, not {show(model)}")


def checked(model: Model, weights: PyTree) -> Weights:
    """The same arrays, in the containers that `load` gives."""
    check_model(model)
    if weight_formats.any_quantized(weights):
        raise InputError(
            "weights that were loaded with quantization serve fnllm.step alone; load them without "
            "it, and an Engine with quantization will quantise its own copy"
        )
    return matching("weights", weights, global_shapes(in_floats(model), jnp.float32))


def matching(name: str, tree: PyTree, like: PyTree) -> PyTree:
    """The leaves of `tree` in the structure of `like`. Each must be floats of its twin's shape."""
    leaves, wanted = _by_path(name, tree), _by_path(name, like)
    for path in (path for path in wanted if path not in leaves):
        stray = next((f", but there is {x}" for x in leaves if x not in wanted), "")
        raise InputError(f"{path} is missing{stray}")
    for path, leaf in leaves.items():
        if path not in wanted:
            raise InputError(f"{path} has no place in the model")
        is_codes = not jnp.issubdtype(wanted[path].dtype, jnp.floating)
        if not _is_array(leaf) or not jnp.issubdtype(
            leaf.dtype, wanted[path].dtype if is_codes else jnp.floating
        ):
            kind = leaf.dtype if _is_array(leaf) else type(leaf).__name__
            raise InputError(f"{path} must be an array of floats, not {kind}")
        if leaf.shape != wanted[path].shape:
            raise InputError(f"{path} has shape {leaf.shape}, but must have {wanted[path].shape}")
        if isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.is_deleted():
            raise InputError(f"{path} was deleted, or donated to another function")
    return jax.tree.unflatten(jax.tree.structure(like), map(leaves.get, wanted))


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def require_values(tree: PyTree) -> None:
    if is_traced(tree):
        raise InputError("an Engine cannot take weights inside jit; use fnllm.rollout there")


def rounded(model: Model, weights: Weights, dtype: DTypeLike) -> Weights:
    """Some or all of the weights, and any adapter slots, as an engine of that dtype holds them."""
    held = {
        path: x.dtype
        for path, x in jax.tree.leaves_with_path(weight_shapes(in_floats(model), dtype))
    }
    return jax.tree.map_with_path(lambda path, x: cast(x, held.get(path, dtype)), weights)


def cast(x: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    if x.dtype == dtype:
        return x
    # The barrier has it done once, and not in each trip of a loop that reads the result.
    return lax.optimization_barrier(kernels.round_to(x.astype(jnp.float32), dtype))


def _is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _by_path(name: str, tree: PyTree) -> dict[str, PyTree]:
    return {name + jax.tree_util.keystr(keys): x for keys, x in jax.tree.leaves_with_path(tree)}
