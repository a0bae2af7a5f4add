"""Copies a user's weights into the engine's own buffers, a tensor at a time."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fnllm_kernels as kernels
from fnllm.models import mesh, trees
from fnllm.models.cuts import Cut, cuts
from fnllm.models.quantization import is_quantized
from fnllm.models.spec import Model, Weights
from fnllm.runtime.aot import Executable

_alive = weakref.WeakValueDictionary[tuple[Any, ...], Executable]()


def checked(model: Model, weights: Any) -> Weights:
    """A model on a mesh takes the whole weights, or shares like its own."""
    trees.require_values(weights)
    return trees.checked(model if _are_shares(model, weights) else model.whole, weights)


def copy(model: Model, weights: Weights, dtype: np.dtype, quantized: bool) -> Weights:
    shapes = trees.held_shapes(model, dtype, quantized)
    empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), shapes)
    return overwrite(model, empty, weights)


def overwrite(model: Model, own: Weights, new: Weights) -> Weights:
    """`own` is donated. Once it returns, the caller may do as it likes with `new`."""
    place, dtype = mesh.home(model.mesh), own["embedding"].dtype

    def one(own: Any, new: Any, cut: Cut | None = None) -> Any:
        sharding = jax.tree.leaves(own)[0].sharding
        there = cut.held(new, place) if cut else jax.device_put(new, sharding)
        program = _overwriting(place, own.shape, there.dtype, _wide(own, dtype), is_quantized(own))
        [result] = program({"": own}, {"": there}).values()
        # Or all of a host's arrays, or all the shares, could be on the device at once.
        return result if isinstance(new, jax.Array) and not cut else jax.block_until_ready(result)

    to_cut = [cuts(model)] if model.mesh and not _are_shares(model, new) else []
    with jax.set_mesh(None):
        return jax.block_until_ready(jax.tree.map(one, own, new, *to_cut, is_leaf=is_quantized))


def programs(model: Model, own: Weights) -> set[Executable]:
    """Those that `overwrite` needs for weights in float32, or in the engine's own types.

    They are kept for as long as `model` is, however many other shapes are written meanwhile.
    """
    place, dtype = mesh.home(model.mesh), own["embedding"].dtype
    needed = {
        _overwriting(place, x.shape, given, _wide(x, dtype), is_quantized(x))
        for x in jax.tree.leaves(own, is_quantized)
        for given in (np.dtype(np.float32), _wide(x, dtype))
    }
    weakref.finalize(model, set(needed).clear)
    return needed


def _wide(own: Any, dtype: np.dtype) -> np.dtype:
    """A weight's type before it is quantised, given the engine's."""
    return dtype if is_quantized(own) else own.dtype


def _are_shares(model: Model, weights: Any) -> bool:
    norm = weights.get("final_norm") if isinstance(weights, Mapping) else None
    return getattr(norm, "shape", None) == (model.devices * model.width,)


@functools.lru_cache(256)
def _overwriting(*key: Any) -> Executable:
    _alive[key] = program = _alive.get(key) or _make_program(*key)
    return program


def _make_program(
    place: Any, shape: tuple[int, ...], given: np.dtype, own: np.dtype, quantized: bool
) -> Executable:
    def hold(new: jax.Array) -> Any:
        return kernels.quantize(trees.cast(new, own)) if quantized else trees.cast(new, own)

    def write(old: jax.Array, new: jax.Array) -> jax.Array:
        # An argument that is not read cannot be donated.
        return jax.lax.dynamic_update_slice(old, new, (0,) * old.ndim)

    def overwrite(old: Weights, new: Weights) -> Weights:
        return jax.tree.map(write, old, jax.tree.map(hold, new))

    like = jax.ShapeDtypeStruct(shape, given)  # Weights come in dicts.
    return Executable(place, {}, overwrite, {"": jax.eval_shape(hold, like)}, {"": like}, donate=0)
