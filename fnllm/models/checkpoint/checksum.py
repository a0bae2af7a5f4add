"""A checksum of every weight, computed on the devices that hold them.

Each element counts by its value and by its place in the checkpoint's tensors. So the result does
not depend on files, padding, fusing or the mesh, and stored results can name it across releases.
"""

import functools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Int64, PyTree, UInt32

from fnllm.models.partition import PADDING, Partition
from fnllm.models.registry import weight_sources
from fnllm.models.spec import Model
from fnllm.models.weight_map import WeightSource
from fnllm.models.weight_spec import Weights, WeightSpec
from fnllm.models.weights import partitions
from fnllm_kernels import dequantize

Keys = Int64[np.ndarray, "..."]  # An element's key is that of its row plus that of its column.
SKIPPED = -1  # The key of padding, and of a copy that another device has too.


def checksum(model: Model, weights: Weights, dtype: DTypeLike = jnp.float32) -> str:
    """Of weights as `model` holds them, with quantised ones in `dtype`. None is left out."""

    def sums_of(source: WeightSource, spec: WeightSpec, partition: Partition, x: PyTree) -> PyTree:
        if x is None:
            return None
        unsharded = _keys(source, spec.shape)
        keys = [_shard_keys(k, partition) if model.mesh else k[None] for k in unsharded]
        return _sums(
            x, np.dtype(dtype), *(np.stack([k, k != SKIPPED]).astype(np.uint32) for k in keys)
        )

    trees = weight_sources(model), model.weight_specs, partitions(model), weights
    with jax.set_mesh(None):
        return from_sums(jax.device_get(jax.tree.leaves(jax.tree.map(sums_of, *trees))))


def from_sums(sums: list[UInt32[np.ndarray, "2"]]) -> str:
    """Given the sums of sets of weights that have none in common."""
    return np.sum(sums, axis=0, dtype=np.uint32).astype(">u4").tobytes().hex()


def to_sums(text: str) -> UInt32[np.ndarray, "2"]:
    return np.frombuffer(bytes.fromhex(text), ">u4").astype(np.uint32)


def local_checksum(model: Model, weights: Weights, are_shards: bool) -> str:
    """Of the weights that this process has whole, which other processes' can be compared with."""

    def unsharded(partition: Partition, spec: WeightSpec, x: PyTree) -> PyTree:
        if are_shards:
            has_copy = partition.is_replicated and x.shape[0] == model.devices * spec.shape[0]
            return x.addressable_data(0) if has_copy and isinstance(x, jax.Array) else None
        if not isinstance(x, jax.Array) or x.is_fully_addressable:
            return x
        return x.addressable_data(0) if x.is_fully_replicated else None

    local = jax.tree.map(unsharded, partitions(model), model.weight_specs, weights)
    return checksum(model.unsharded, local)


def _keys(source: WeightSource, shape: tuple[int, ...]) -> tuple[Keys, Keys]:
    """For the rows and the columns of a whole weight. Both broadcast to its shape."""
    stored = shape[::-1] if source.transposed else shape
    has_rows = all(math.prod(dims[1:]) % stored[-1] == 0 for dims in source.shapes.values())
    width = stored[-1] if has_rows else 1  # In a vector, each element is a row.
    rows = np.full((*stored[:-1], stored[-1] // width), SKIPPED)
    for name, dims in source.shapes.items():
        starts = np.arange(0, math.prod(dims), width).reshape(dims[0], -1)
        rows.reshape(-1, starts.shape[1])[source.rows(name)] = zlib.crc32(name.encode()) + starts
    columns = np.arange(width).reshape(*[1] * (len(stored) - 1), width)
    return (rows.T, columns.T) if source.transposed else (rows, columns)


def _shard_keys(keys: Keys, partition: Partition) -> Keys:
    """Each device's keys. An axis of length 1 is the same for all of them."""
    places, first = np.unique(partition.indices, return_index=True)
    counts = np.zeros(partition.indices.shape, bool)
    counts.flat[first[places != PADDING]] = True
    if keys.shape[partition.axis] == 1 and places.max() > 0:
        return keys[None]
    axis = partition.axis
    by_device = np.moveaxis(keys.take(partition.indices, axis), (axis, axis + 1), (-2, -1))
    return np.moveaxis(np.where(counts, by_device, SKIPPED), (-2, -1), (0, axis + 1))


@functools.partial(jax.jit, static_argnums=1)
def _sums(
    weight: PyTree,
    dtype: np.dtype,
    rows: UInt32[Array, "2 devices ..."],
    columns: UInt32[Array, "2 devices ..."],
) -> UInt32[Array, "2"]:
    """`rows` and `columns` are keys, and whether they count. Any one changed element shows."""
    by_device = jax.tree.map(
        lambda x: x.reshape(max(rows.shape[1], columns.shape[1]), -1, *x.shape[1:]), weight
    )
    bits = dequantize(by_device, dtype).astype(jnp.float32).view(jnp.uint32)
    bits = bits.reshape(jnp.broadcast_shapes(rows.shape[1:], columns.shape[1:]))
    first = _mix(bits ^ _mix(rows[0] + columns[0])) * (rows[1] & columns[1])
    return jnp.stack([jnp.sum(x, dtype=jnp.uint32) for x in (first, _mix(first))])


def _mix(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """One-to-one, and 0 stays 0. The factors are MurmurHash3's."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        x = (x ^ (x >> shift)) * jnp.uint32(factor)
    return x ^ (x >> 16)
