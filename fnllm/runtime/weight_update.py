"""Copies a user's weights into the engine's own buffers, a tensor at a time."""

import functools
import weakref
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from fnllm.models import mesh, user_weights
from fnllm.models.partition import Partition
from fnllm.models.spec import Model
from fnllm.models.weight_formats import WeightFormat, is_quantized, of_matrix
from fnllm.models.weight_spec import Weights
from fnllm.models.weights import global_shapes, partitions
from fnllm.runtime.aot import Executable

_alive = weakref.WeakValueDictionary[tuple[PyTree, ...], Executable]()


def checked(model: Model, weights: PyTree) -> Weights:
    """A model on a mesh takes the whole weights, or shards like its own."""
    user_weights.require_values(weights)
    return user_weights.checked(model if _are_shards(model, weights) else model.unsharded, weights)


def copy(model: Model, weights: Weights, dtype: np.dtype, format: WeightFormat | None) -> Weights:
    shapes = global_shapes(model, dtype, format)
    empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), shapes)
    return overwrite(model, empty, weights)


def overwrite(model: Model, own: Weights, new: Weights) -> Weights:
    """`own` is donated. Once it returns, the caller may do as it likes with `new`."""
    place, dtype = mesh.mesh_or_device(model.mesh), own["embedding"].dtype

    def one(own: PyTree, new: PyTree, partition: Partition | None = None) -> PyTree:
        sharding = jax.tree.leaves(own)[0].sharding
        there = partition.device_put(new, place) if partition else jax.device_put(new, sharding)
        program = _overwriting(
            place, own.shape, there.dtype, _unquantized_dtype(own, dtype), of_matrix(own)
        )
        [result] = program({"": own}, {"": there}).values()
        # Or all of a host's arrays, or all the shards, could be on the device at once.
        return (
            result
            if isinstance(new, jax.Array) and not partition
            else jax.block_until_ready(result)
        )

    to_shard = [partitions(model)] if model.mesh and not _are_shards(model, new) else []
    with jax.set_mesh(None):
        return jax.block_until_ready(jax.tree.map(one, own, new, *to_shard, is_leaf=is_quantized))


def executables(model: Model, own: Weights) -> set[Executable]:
    """Those that `overwrite` needs for weights in float32, or in the engine's own types.

    They are kept for as long as `model` is, however many other shapes are written meanwhile.
    """
    place, dtype = mesh.mesh_or_device(model.mesh), own["embedding"].dtype
    needed = {
        _overwriting(place, x.shape, given, _unquantized_dtype(x, dtype), of_matrix(x))
        for x in jax.tree.leaves(own, is_quantized)
        for given in (np.dtype(np.float32), _unquantized_dtype(x, dtype))
    }
    weakref.finalize(model, set(needed).clear)
    return needed


def _unquantized_dtype(own: PyTree, dtype: np.dtype) -> np.dtype:
    """A weight's type before it is quantised, given the engine's."""
    return dtype if is_quantized(own) else own.dtype


def _are_shards(model: Model, weights: PyTree) -> bool:
    norm = weights.get("final_norm") if isinstance(weights, Mapping) else None
    return getattr(norm, "shape", None) == (model.devices * model.width,)


@functools.lru_cache(256)
def _overwriting(*key: PyTree) -> Executable:
    _alive[key] = program = _alive.get(key) or _make_executable(*key)
    return program


def _make_executable(
    place: mesh.Place,
    shape: tuple[int, ...],
    given: np.dtype,
    own: np.dtype,
    format: WeightFormat | None,
) -> Executable:
    def hold(new: jax.Array) -> PyTree:
        rounded = user_weights.cast(new, own)
        return format.quantize(rounded) if format else rounded

    def write(old: jax.Array, new: jax.Array) -> jax.Array:
        # An argument that is not read cannot be donated.
        return jax.lax.dynamic_update_slice(old, new, (0,) * old.ndim)

    def overwrite(old: Weights, new: Weights) -> Weights:
        return jax.tree.map(write, old, jax.tree.map(hold, new))

    like = jax.ShapeDtypeStruct(shape, given)  # Weights come in dicts.
    return Executable(place, {}, overwrite, {"": jax.eval_shape(hold, like)}, {"": like}, donate=0)
