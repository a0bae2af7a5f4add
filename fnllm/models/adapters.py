"""LoRA adapters on the host, and the slots that hold them on the device."""

import dataclasses
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from fnllm.arrays import Int
from fnllm.errors import InputError, blame
from fnllm.models import hub, peft
from fnllm.models.names import Source, sources
from fnllm.models.peft import Update
from fnllm.models.spec import Model, Weights, weight_shapes
from fnllm_kernels import Lora, lora_shapes

# Both are keyed by a product's path in the weights, such as "layers/0/qkv".
Slots = dict[str, Lora]
Padded = dict[str, Update]


@dataclasses.dataclass(frozen=True)
class Adapter:
    """Two adapters are equal if they compute the same, wherever they came from."""

    digest: str
    rank: int  # The largest of any update.
    folder: Path = dataclasses.field(compare=False)
    updates: dict[str, Update] = dataclasses.field(compare=False, repr=False)  # By matrix name.


def read(name: hub.ModelName, model: Model, dtype: DTypeLike) -> Adapter:
    """Reads a PEFT LoRA adapter for `model` from a folder or the Hub."""
    parts = [source.shapes for _, source in _products(sources(model))]
    shapes = {matrix: shape for part in parts for matrix, shape in part.items()}
    with blame(f"adapter {name}"):
        config = peft.read_config(hub.find(name))  # First, so that a refusal downloads no weights.
        folder = hub.find(name, weights=True).resolve()
        updates = peft.read_updates(folder, config, shapes, dtype)
    digest = hashlib.blake2b(digest_size=16)
    for matrix, (a, b) in sorted(updates.items()):
        digest.update(f"{matrix} {a.dtype} {a.shape} {b.shape}".encode())
        digest.update(a.tobytes() + b.tobytes())
    return Adapter(digest.hexdigest(), max(len(a) for a, _ in updates.values()), folder, updates)


def slot_shapes(model: Model, slots: int, rank: int, dtype: DTypeLike) -> Slots:
    """`ShapeDtypeStruct`s for so many adapters of up to that rank. Zeros are empty slots."""
    weights = dict(_products(weight_shapes(model, dtype)))

    def shapes(path: str, source: Source) -> Lora:
        outputs, inputs = weights[path].shape
        return lora_shapes(outputs, inputs, slots, rank * len(source.shapes), dtype)

    return {path: shapes(path, source) for path, source in _products(sources(model))}


def attach(weights: Weights, slots: Slots) -> Weights:
    """The weights with each product's slots beside its matrix, where the kernels expect them."""

    def add(keys: Any, node: Any) -> Any:
        return node | {"lora": slots[_path(keys)]} if _path(keys) in slots else node

    return jax.tree.map_with_path(add, weights, is_leaf=_is_product)


def padded(adapter: Adapter, model: Model, rank: int, dtype: DTypeLike) -> Padded:
    """What `write` puts in one slot. Its shapes do not depend on the adapter."""
    if adapter.rank > rank:
        raise InputError(f"adapter {adapter.folder} has rank {adapter.rank}; the slots take {rank}")
    shapes = slot_shapes(model, 1, rank, dtype)
    return {path: _fuse(adapter, x, shapes[path]) for path, x in _products(sources(model))}


def write(slots: Slots, slot: Int, adapter: Padded) -> Slots:
    """Replaces all that one slot holds."""

    def put(lora: Lora, update: Update) -> Lora:
        a = lax.dynamic_update_index_in_dim(lora.a, update.a, slot, axis=0)
        return Lora(a, lax.dynamic_update_index_in_dim(lora.b, update.b, slot, axis=1))

    return {path: put(lora, adapter[path]) for path, lora in slots.items()}


def _fuse(adapter: Adapter, source: Source, like: Lora) -> Update:
    """The updates of a product's matrices as one: their `a` stacked, their `b` on a diagonal.

    The padding comes last, so where a rank lies depends on the adapter alone.
    """
    (_, rank, inputs), outputs = like.a.shape, like.b.shape[0]
    fused = Update(np.zeros((rank, inputs), like.a.dtype), np.zeros((outputs, rank), like.b.dtype))
    rows = ranks = slice(0, 0)
    for matrix, (count, _) in source.shapes.items():
        rows = slice(rows.stop, rows.stop + count)
        if update := adapter.updates.get(matrix):
            ranks = slice(ranks.stop, ranks.stop + len(update.a))
            fused.a[ranks] = update.a
            fused.b[rows if source.places is None else source.places[rows], ranks] = update.b
    return fused


def _products(tree: Weights) -> Iterator[tuple[str, Any]]:
    """The path and the "weight" of each linear layer, in a tree that is shaped like the weights."""
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_product):
        if _is_product(node):
            yield _path(keys), node["weight"]


def _is_product(node: Any) -> bool:
    return isinstance(node, dict) and "weight" in node


def _path(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")
