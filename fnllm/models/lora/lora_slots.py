"""LoRA adapters on the host, and the slots that hold them on the device."""

import dataclasses
import hashlib
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import KeyPath
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree

from fnllm.arrays import Int
from fnllm.errors import InputError, error_context
from fnllm.models.checkpoint import file_stats, hub
from fnllm.models.lora import peft
from fnllm.models.lora.peft import LoraUpdate
from fnllm.models.partition import Partition
from fnllm.models.registry import weight_sources
from fnllm.models.spec import Model
from fnllm.models.weight_map import WeightSource
from fnllm.models.weight_spec import Weights, path_of
from fnllm.models.weights import partitions
from fnllm_kernels import Lora, lora_shapes

# Both are keyed by a linear layer's path in the weights, such as "layers/0/qkv".
Slots = dict[str, Lora]
Padded = dict[str, LoraUpdate]

Pair = TypeVar("Pair", Lora, LoraUpdate)

MOST_RANK = 512


@dataclasses.dataclass(frozen=True)
class LoraWeights:
    """Two adapters are equal if they compute the same, wherever they came from."""

    digest: str
    rank: int  # The largest of any update.
    folder: Path | None = dataclasses.field(compare=False)  # None if it came from memory.
    updates: dict[str, LoraUpdate] = dataclasses.field(compare=False, repr=False)  # By matrix name.


def read(name: hub.ModelName, model: Model, dtype: DTypeLike) -> LoraWeights:
    """Reads a PEFT LoRA adapter for `model` from a folder or the Hub."""
    with error_context(f"adapter {name}"):
        peft.read_config(hub.find(name))  # First, so that a refusal downloads no weights.
        folder = hub.find(name, weights=True).resolve()
        updates = file_stats.read_unchanged(
            folder,
            file_stats.of_adapter,
            lambda: peft.read_updates(
                folder, peft.read_config(folder), model, matrices(model), dtype
            ),
        )
        return identified(updates, folder)


def identified(updates: dict[str, LoraUpdate], folder: Path | None = None) -> LoraWeights:
    digest = hashlib.blake2b(digest_size=16)
    for matrix, (a, b) in sorted(updates.items()):
        digest.update(f"{matrix} {a.dtype} {a.shape} {b.shape}".encode())
        digest.update(a.tobytes() + b.tobytes())
    return LoraWeights(
        digest.hexdigest(), max(len(a) for a, _ in updates.values()), folder, updates
    )


def matrices(model: Model) -> dict[str, tuple[int, ...]]:
    """The name and the shape of each of a checkpoint's matrices that an adapter can update."""
    sources = _linear_layers(weight_sources(model)).values()
    return {
        name: shape[:: -1 if x.transposed else 1]
        for x in sources
        for name, shape in x.shapes.items()
    }


def slot_shapes(model: Model, slots: int, rank: int, dtype: DTypeLike) -> Slots:
    """One device's `ShapeDtypeStruct`s for so many adapters of up to that rank. Zeros are empty."""
    specs = _linear_layers(model.weight_specs)

    def shapes(path: str, source: WeightSource) -> Lora:
        outputs, inputs = specs[path].shard_shape
        return lora_shapes(outputs, inputs, slots, rank * len(source.shapes), dtype)

    return {path: shapes(path, x) for path, x in _linear_layers(weight_sources(model)).items()}


def attach(weights: Weights, slots: Slots) -> Weights:
    """The weights with each linear layer's slots beside its matrix, as the kernels expect."""

    def add(keys: KeyPath, node: PyTree) -> PyTree:
        return node | {"lora": slots[path_of(keys)]} if path_of(keys) in slots else node

    return jax.tree.map_with_path(add, weights, is_leaf=_is_linear)


def padded(adapter: LoraWeights, model: Model, rank: int, dtype: DTypeLike) -> Padded:
    """What `write` puts in one slot. Its shapes do not depend on the adapter."""
    if adapter.rank > rank:
        raise InputError(f"adapter {adapter.folder} has rank {adapter.rank}; the slots take {rank}")
    shapes = slot_shapes(model.unsharded, 1, rank, dtype)
    sources = _linear_layers(weight_sources(model)).items()
    return _shard(model, {path: _fuse(adapter.updates, x, shapes[path], np) for path, x in sources})


def single_slot(model: Model, updates: dict[str, LoraUpdate]) -> Slots:
    """Slots with one adapter in the first, for the layers that it updates. It can be traced."""
    specs, slots = _linear_layers(model.weight_specs), {}
    for path, source in _linear_layers(weight_sources(model)).items():
        if halves := [updates[x].a for x in source.shapes if x in updates]:
            outputs, inputs = specs[path].shape
            like = lora_shapes(outputs, inputs, 1, sum(map(len, halves)), halves[0].dtype)
            a, b = _fuse(updates, source, like, jnp)
            slots[path] = Lora(_pad(a[None], like.a), _pad(b[:, None], like.b))
    return _shard(model, slots)


def write(slots: Slots, slot: Int, adapter: Padded) -> Slots:
    """Replaces all that one slot holds."""

    def put(lora: Lora, update: LoraUpdate) -> Lora:
        a = lax.dynamic_update_index_in_dim(lora.a, update.a, slot, axis=0)
        return Lora(a, lax.dynamic_update_index_in_dim(lora.b, update.b, slot, axis=1))

    return {path: put(lora, adapter[path]) for path, lora in slots.items()}


def _shard(model: Model, pairs: dict[str, Pair]) -> dict[str, Pair]:
    """On a mesh, `a` is sharded as the linear layer's inputs are, and `b` as its outputs."""
    if model.mesh is None:
        return pairs
    by_path, mesh = _linear_layers(partitions(model)), model.mesh

    def put(partition: Partition, pair: Pair) -> Pair:
        a, b = (Partition.replicated(len(x), mesh.size) for x in pair)
        if partition.axis:
            a = Partition(pair.a.ndim - 1, partition.indices)
        else:
            b = partition
        return type(pair)(a.device_put(pair.a, mesh), b.device_put(pair.b, mesh))

    return {path: put(by_path[path], pair) for path, pair in pairs.items()}


def _fuse(
    updates: dict[str, LoraUpdate], source: WeightSource, like: Lora, xp: ModuleType
) -> LoraUpdate:
    """The updates of a fused layer's matrices as one: their `a` stacked, their `b` on a diagonal.

    The padding comes last, so where a rank lies depends on the adapter alone. `xp` is NumPy or
    JAX's.
    """
    (_, rank, inputs), outputs = like.a.shape, like.b.shape[0]
    parts = {x: updates[x] for x in source.shapes if x in updates}

    def spread(matrix: str) -> np.ndarray:
        b, origin = parts[matrix].b, np.full(outputs, -1)
        origin[slice(len(b)) if source.transposed else source.rows(matrix)] = range(len(b))
        return xp.pad(b, ((0, 1), (0, 0)))[origin]

    spare = rank - sum(len(x.a) for x in parts.values())
    a = [*(x.a for x in parts.values()), xp.zeros((spare, inputs), like.a.dtype)]
    b = [*map(spread, parts), xp.zeros((outputs, spare), like.b.dtype)]
    return LoraUpdate(xp.concatenate(a), xp.concatenate(b, axis=1))


def _pad(x: ArrayLike, like: jax.Array) -> jax.Array:
    return jnp.pad(x, [(0, more) for more in np.subtract(like.shape, np.shape(x))])


def _linear_layers(tree: Weights) -> dict[str, PyTree]:
    """The "weight" of each linear layer by its path, in a tree that is shaped like the weights."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=_is_linear)
    return {path_of(keys): node["weight"] for keys, node in nodes if _is_linear(node)}


def _is_linear(node: object) -> bool:
    return isinstance(node, dict) and "weight" in node
