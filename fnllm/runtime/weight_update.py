"""Copies a user's weights into the engine's own buffers, a tensor at a time."""

import functools
import weakref
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from fnllm.errors import InputError
from fnllm.models import mesh, user_weights
from fnllm.models.checkpoint.checksum import local_checksum
from fnllm.models.mtp import MtpHead
from fnllm.models.partition import Partition
from fnllm.models.spec import Model
from fnllm.models.weight_formats import (
    Codes,
    StoredFormat,
    WeightFormat,
    any_quantized,
    is_quantized,
    of_matrix,
)
from fnllm.models.weight_spec import Weights, WeightSpec, model_dtype
from fnllm.models.weights import (
    from_codes,
    global_shapes,
    in_floats,
    matrix_dtype,
    partitions,
    stored_formats,
    weight_shapes,
)
from fnllm.runtime.aot import Executable
from fnllm.runtime.multihost import MultiHost, SingleHost
from fnllm_kernels import unpack

_alive = weakref.WeakValueDictionary[tuple[PyTree, ...], Executable]()


def checked(model: Model, weights: PyTree) -> Weights:
    """A model on a mesh takes the whole weights, or shards like its own."""
    user_weights.require_values(weights)
    if model.stored_formats and any_quantized(weights):  # As `Engine.read_weights` gives them.
        like = weight_shapes(model.unsharded, jnp.float32)
        if _formats(weights) != _formats(like):
            raise InputError("the weights are not quantised as the Engine's checkpoint is")
        return user_weights.matching("weights", weights, like)
    return user_weights.checked(model if _are_shards(model, weights) else model.unsharded, weights)


def require_same(hosts: SingleHost, model: Model, weights: Weights) -> None:
    """In every process. A weight that spans the processes is one and the same already."""
    if isinstance(hosts, MultiHost):
        checksum = local_checksum(model, weights, _are_shards(model, weights))
        hosts.require_equal({"the weights": checksum})


def allocate(model: Model, dtype: np.dtype, format: WeightFormat | None) -> Weights:
    shapes = global_shapes(model, dtype, format)
    return jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding or model.device), shapes
    )


def widened(model: Model, new: Weights) -> Model | None:
    """The model with wider matrices, if its own cannot hold those in `new` without rounding."""
    wide = model if any_quantized(new) else in_floats(model)
    if wide.matrix_dtype not in (None, matrix_dtype(wide, new)):
        wide = wide.with_matrix_dtype(None)
    return None if wide is model else wide


def overwrite(model: Model, old: Weights, new: Weights) -> Weights:
    """`old` is donated. Once it returns, the caller may do as it likes with `new`."""
    return _overwrite(model, model_dtype(old), old, new, _are_shards(model, new))


def copy_lm_head(head: MtpHead, old: Weights, model: Model, new: Weights) -> Weights:
    """`old`, the head's weights, with the LM head of `new` in place of the copy that they have."""
    lm_head, are_shards = new[model.head_name], _are_shards(model, new)
    if is_quantized(lm_head):  # As a checkpoint stores it.
        lm_head = Codes(*unpack(jax.device_get(lm_head))).dequantized(lm_head.encoding)
    matrices = {"head": old["head"]}, {"head": lm_head}
    return old | _overwrite(head, model_dtype(old), *matrices, are_shards)


def _overwrite(
    model: Model, dtype: np.dtype, old: Weights, new: Weights, are_shards: bool
) -> Weights:
    """`old` and `new` may be a part of the model's weights."""
    place = model.place

    def write(
        spec: WeightSpec,
        stored: StoredFormat | None,
        old: PyTree,
        new: PyTree,
        partition: Partition | None = None,
    ) -> PyTree:
        if stored:
            moved = from_codes(model, spec, stored, Codes(*unpack(jax.device_get(new))), dtype)
            return jax.block_until_ready(_replace(old, moved))
        sharding = jax.tree.leaves(old)[0].sharding
        moved = partition.device_put(new, place) if partition else jax.device_put(new, sharding)
        key = place, old.shape, moved.dtype, _unquantized_dtype(old, dtype), of_matrix(old)
        [result] = _overwriting(*key)({"": old}, {"": moved}).values()
        if partition or not isinstance(new, jax.Array):
            # Or all of a host's arrays, or all the shards, could be on the device at once.
            jax.block_until_ready(result)
        return result

    to_shard = [partitions(model)] if model.mesh and not are_shards else []
    with jax.set_mesh(None):
        trees = model.weight_specs, stored_formats(model), old, new, *to_shard
        parts = ({name: x[name] for name in old} for x in trees)
        return jax.block_until_ready(jax.tree.map(write, *parts))


def executables(model: Model, old: Weights) -> set[Executable]:
    """What `overwrite` needs for weights in float32, or in the engine's own types.

    They are kept for as long as `model` is, however many other shapes are written meanwhile.
    """
    place, dtype = model.place, model_dtype(old)
    if isinstance(model, MtpHead):  # For `copy_lm_head`.
        written = [old["head"]]
    else:
        leaves = jax.tree.leaves(old, is_quantized)
        written = [x for x in leaves if not (model.stored_formats and is_quantized(x))]
    needed = {
        _overwriting(place, x.shape, new_dtype, _unquantized_dtype(x, dtype), of_matrix(x))
        for x in written
        for new_dtype in (np.dtype(np.float32), _unquantized_dtype(x, dtype))
    }
    weakref.finalize(model, set(needed).clear)
    return needed


def _unquantized_dtype(weight: PyTree, dtype: np.dtype) -> np.dtype:
    """A weight's type before it is quantised, given the engine's."""
    return dtype if is_quantized(weight) else weight.dtype


def _formats(weights: PyTree) -> list[object]:
    matrices = filter(is_quantized, jax.tree.leaves(weights, is_quantized))
    return [(x.encoding, [y.dtype for y in jax.tree.leaves(x)]) for x in matrices]


def _write(old: PyTree, new: PyTree) -> PyTree:
    # An argument that is not read cannot be donated.
    return jax.tree.map(lambda x, y: jax.lax.dynamic_update_slice(x, y, (0,) * x.ndim), old, new)


_replace = jax.jit(_write, donate_argnums=0)


def _are_shards(model: Model, weights: PyTree) -> bool:
    norm = weights.get("final_norm") if isinstance(weights, Mapping) else None
    return getattr(norm, "shape", None) == (model.devices * model.width,)


@functools.lru_cache(256)
def _overwriting(*key: PyTree) -> Executable:
    _alive[key] = executable = _alive.get(key) or _make_executable(*key)
    return executable


def _make_executable(
    place: mesh.Place,
    shape: tuple[int, ...],
    new_dtype: np.dtype,
    old_dtype: np.dtype,
    format: WeightFormat | None,
) -> Executable:
    def hold(new: jax.Array) -> PyTree:
        rounded = user_weights.cast(new, old_dtype)
        return format.quantize(rounded) if format else rounded

    def overwrite(old: Weights, new: Weights) -> Weights:
        return _write(old, jax.tree.map(hold, new))

    devices = place if isinstance(place, Mesh) else None
    shard = jax.ShapeDtypeStruct(
        (shape[0] // (devices.size if devices else 1), *shape[1:]), new_dtype
    )
    old, new = mesh.global_shapes(devices, (jax.eval_shape(hold, shard), shard))
    # Weights come in dicts.
    return Executable(place, {}, overwrite, {"": old}, {"": new}, donate=0)
