"""Copies a user's weights into the engine's own buffers, a tensor at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnllm.engine.program import Program
from fnllm.errors import InputError
from fnllm.models import trees
from fnllm.models.spec import Model, Weights, weight_shapes


def checked(model: Model, weights: Any) -> Weights:
    require_values(weights)
    return trees.checked(model, weights)


def require_values(tree: Any) -> None:
    if trees.is_traced(tree):
        raise InputError("an Engine cannot take weights inside jit; use fnllm.rollout there")


def copy(model: Model, weights: Weights, dtype: np.dtype) -> Weights:
    empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), weight_shapes(model, dtype))
    return overwrite(empty, weights)


def overwrite(own: Weights, new: Weights) -> Weights:
    """`own` is donated. Once it returns, the caller may do as it likes with `new`."""

    def one(own: jax.Array, new: Any) -> jax.Array:
        there = jax.device_put(new, jax.devices()[0])
        result = _overwriting(own.shape, there.dtype, own.dtype)(own, there)
        # Or all of a host's arrays could be on the device at once.
        return result if isinstance(new, jax.Array) else result.block_until_ready()

    return jax.block_until_ready(jax.tree.map(one, own, new))


def programs(own: Weights) -> set[Program]:
    """Those that `overwrite` needs for weights in float32, or in the engine's own types."""
    leaves, wide = jax.tree.leaves(own), np.dtype(np.float32)
    return {_overwriting(x.shape, given, x.dtype) for x in leaves for given in (wide, x.dtype)}


@functools.lru_cache(256)
def _overwriting(shape: tuple[int, ...], given: np.dtype, own: np.dtype) -> Program:
    def overwrite(old: jax.Array, new: jax.Array) -> jax.Array:
        # An argument that is not read cannot be donated.
        return jax.lax.dynamic_update_slice(old, trees.cast(new, own), (0,) * len(shape))

    likes = (jax.ShapeDtypeStruct(shape, x) for x in (own, given))
    return Program(jax.devices()[0], {}, overwrite, *likes, donate=0)
