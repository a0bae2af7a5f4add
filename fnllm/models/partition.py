"""Which part of a weight each device of a mesh holds, and the copies there and back."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int

from fnllm.arrays import ceil_div
from fnllm.models.mesh import AXIS, REPLICATED, WEIGHTS

Indices = Int[np.ndarray, "devices size"]
Heads = tuple[int, int]  # How many, and the size of each.
PADDING = -1


@dataclasses.dataclass(frozen=True)
class Partition:
    """Each device's indices along one axis of the unsharded weight. `PADDING` stands for zeros."""

    axis: int
    indices: Indices

    @staticmethod
    def replicated(rows: int, devices: int) -> "Partition":
        return Partition(0, np.broadcast_to(np.arange(rows), (devices, rows)))

    @property
    def is_replicated(self) -> bool:
        return bool((self.indices == self.indices[0]).all())

    def shard(self, weight: np.ndarray, device: int) -> np.ndarray:
        shard = weight.take(self.indices[device], self.axis)
        shard.swapaxes(0, self.axis)[self.indices[device] == PADDING] = 0
        return shard

    def device_put(self, weight: Array | np.ndarray, mesh: Mesh) -> Array:
        """The shards on their devices. From the host's memory, each gets no more than its own."""
        sharding = NamedSharding(mesh, WEIGHTS)
        if isinstance(weight, jax.core.Tracer) or _can_move_between_devices(weight, mesh):
            if not self.axis and np.array_equal(self.indices.ravel(), np.arange(len(weight))):
                # So go the experts, of which a full copy might not fit beside the KV cache.
                return jax.device_put(weight, sharding)
            copies = jax.device_put(weight, NamedSharding(mesh, REPLICATED))
            return _take(copies, self.indices.astype(np.int32), self.axis, mesh)
        shards = [
            jax.device_put(self.shard(np.asarray(weight), i), mesh.devices[i]).block_until_ready()
            for i in local_shards(mesh)
        ]
        shape = mesh.size * len(shards[0]), *shards[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    def add_copies(self, local: Array) -> Array:
        """On each device, its shard with each element summed over the devices that hold a copy."""
        real = self.indices[self.indices != PADDING]
        if len(np.unique(real)) == len(real):
            return local
        size, local = real.max() + 1, local.swapaxes(0, self.axis)
        own = jnp.where(self.indices == PADDING, size, self.indices)[lax.axis_index(AXIS)]
        whole = jnp.zeros((size, *local.shape[1:]), local.dtype).at[own].set(local, mode="drop")
        total = lax.psum(whole, AXIS).at[own].get(mode="fill", fill_value=0)
        return total.swapaxes(0, self.axis)

    def unshard(self, shards: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        weight = np.zeros(shape, shards.dtype)
        for shard, indices in zip(np.split(shards, len(self.indices)), self.indices, strict=True):
            real = indices != PADDING
            weight.swapaxes(0, self.axis)[indices[real]] = shard.swapaxes(0, self.axis)[real]
        return weight


def local_shards(mesh: Mesh) -> list[int]:
    """The indices of this process's devices."""
    return [i for i, x in enumerate(mesh.devices) if x.process_index == jax.process_index()]


def assign_heads(devices: int, heads: int, groups: int) -> tuple[Indices, Indices]:
    """Each device's heads, and the groups that they are in. `PADDING` evens out the shares.

    A device has whole groups, or a part of one. So a KV head may be on several devices.
    """
    if groups >= devices:
        each = ceil_div(groups, devices)
        return in_order(devices, heads, each * heads // groups), in_order(devices, groups, each)
    size, sharers = heads // groups, devices // groups
    group = in_order(devices, groups * sharers, 1) // sharers
    part = in_order(sharers, size, ceil_div(size, sharers))[np.arange(devices) % sharers]
    return np.where((group == PADDING) | (part == PADDING), PADDING, group * size + part), group


def channels(*parts: tuple[Indices, int]) -> Indices:
    """Each device's elements of parts that lie end to end: its heads of each, and their size."""
    start, sharded = 0, []
    for heads, size in parts:
        elements = start + heads[..., None] * size + np.arange(size)
        sharded.append(np.where(heads[..., None] == PADDING, PADDING, elements))
        start += (heads.max() + 1) * size
    return np.hstack([x.reshape(len(x), -1) for x in sharded])


def by_heads(devices: int, *parts: Heads) -> Indices:
    """`channels` for heads that are in no groups. Too few heads are replicated."""
    return channels(*((assign_heads(devices, count, count)[1], size) for count, size in parts))


def in_order(devices: int, total: int, each: int) -> Indices:
    """`each` to a device, until all are given out."""
    indices = np.arange(devices * each).reshape(devices, each)
    return np.where(indices < total, indices, PADDING)


def _can_move_between_devices(x: Array | np.ndarray, mesh: Mesh) -> bool:
    """An array that belongs to one process cannot go to another process's device."""
    return isinstance(x, jax.Array) and x.is_fully_addressable != mesh.is_multi_process


@functools.partial(jax.jit, static_argnums=(2, 3))
def _take(weight: Array, indices: Array, axis: int, mesh: Mesh) -> Array:
    def shard(weight: Array, indices: Array) -> Array:
        local = jnp.where(indices == PADDING, weight.shape[axis], indices)[lax.axis_index(AXIS)]
        return jnp.take(weight, local, axis, mode="fill", fill_value=0)

    on_each = jax.shard_map(
        shard, mesh=mesh, in_specs=REPLICATED, out_specs=WEIGHTS, check_vma=False
    )
    return on_each(weight, indices)
