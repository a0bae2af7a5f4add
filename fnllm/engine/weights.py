"""Copies a user's weights into the engine's own buffers, a tensor at a time."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnllm.engine.program import Program
from fnllm.errors import InputError
from fnllm.models import mesh, trees
from fnllm.models.cuts import Cut, cuts
from fnllm.models.spec import Model, Weights


def checked(model: Model, weights: Any) -> Weights:
    """A model on a mesh takes the whole weights, or shares like its own."""
    require_values(weights)
    return trees.checked(model if _are_shares(model, weights) else model.whole, weights)


def require_values(tree: Any) -> None:
    if trees.is_traced(tree):
        raise InputError("an Engine cannot take weights inside jit; use fnllm.rollout there")


def copy(model: Model, weights: Weights, dtype: np.dtype) -> Weights:
    shapes = trees.held_shapes(model, dtype)
    empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), shapes)
    return overwrite(model, empty, weights)


def overwrite(model: Model, own: Weights, new: Weights) -> Weights:
    """`own` is donated. Once it returns, the caller may do as it likes with `new`."""
    place = mesh.home(model.mesh)

    def one(own: jax.Array, new: Any, cut: Cut | None = None) -> jax.Array:
        there = cut.held(new, place) if cut else jax.device_put(new, own.sharding)
        program = _overwriting(place, own.shape, there.dtype, own.dtype)
        [result] = program({"": own}, {"": there}).values()
        # Or all of a host's arrays, or all the shares, could be on the device at once.
        return result if isinstance(new, jax.Array) and not cut else result.block_until_ready()

    to_cut = [cuts(model)] if model.mesh and not _are_shares(model, new) else []
    with jax.set_mesh(None):
        return jax.block_until_ready(jax.tree.map(one, own, new, *to_cut))


def programs(model: Model, own: Weights) -> set[Program]:
    """Those that `overwrite` needs for weights in float32, or in the engine's own types."""
    place, leaves, wide = mesh.home(model.mesh), jax.tree.leaves(own), np.dtype(np.float32)
    return {_overwriting(place, x.shape, y, x.dtype) for x in leaves for y in (wide, x.dtype)}


def _are_shares(model: Model, weights: Any) -> bool:
    norm = weights.get("final_norm") if isinstance(weights, Mapping) else None
    return getattr(norm, "shape", None) == (model.devices * model.width,)


@functools.lru_cache(256)
def _overwriting(place: Any, shape: tuple[int, ...], given: np.dtype, own: np.dtype) -> Program:
    def overwrite(old: jax.Array, new: jax.Array) -> jax.Array:
        # An argument that is not read cannot be donated.
        return jax.lax.dynamic_update_slice(old, trees.cast(new, own), (0,) * len(shape))

    likes = ({"": jax.ShapeDtypeStruct(shape, x)} for x in (own, given))  # Weights come in dicts.
    return Program(place, {}, functools.partial(jax.tree.map, overwrite), *likes, donate=0)
