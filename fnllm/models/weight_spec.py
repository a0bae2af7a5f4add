"""One description of a weight: its shape, its sharding, whether it is quantised, a dummy value."""

import dataclasses
from typing import Any

import jax
import numpy as np

from fnllm.models.partition import Indices, Partition, in_order

Weights = dict[str, Any]  # Nested dicts and lists, whose leaves are arrays or describe arrays.

ROW_TILE = 64  # The Pallas matmul's outputs come in tiles of so many.


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    shape: tuple[int, ...]  # Unsharded. Matrices are [outputs, inputs].
    partition: Partition | None = None  # None is replicated.
    quantizable: bool = False
    is_embedding: bool = False
    always_float32: bool = False
    default_format: str | None = None  # If it is quantised even when the others are not.
    # Dummy weights are uniform, with this centre and radius. None keeps activations near 1.
    dummy: tuple[float, float] | None = None

    @property
    def is_matrix(self) -> bool:
        """Whether `Model.matrix_dtype` applies. Checkpoints may keep smaller weights wider."""
        return self.quantizable or self.is_embedding

    @property
    def shard_shape(self) -> tuple[int, ...]:
        if self.partition is None:
            return self.shape
        axis, size = self.partition.axis, self.partition.indices.shape[1]
        return *self.shape[:axis], size, *self.shape[axis + 1 :]


def path_of(keys: jax.tree_util.KeyPath) -> str:
    """A weight's or a layer's place in the weights, such as "layers/0/qkv"."""
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def model_dtype(weights: Weights) -> np.dtype:
    """The type that a model computes in. Its matrices may be held in a narrower one."""
    return np.dtype(weights["final_norm"].dtype)


def column_parallel(outputs: int, inputs: int, bias: bool, indices: Indices | None) -> Weights:
    """A linear layer of which each device computes some outputs, or all if there are no indices."""
    partition = None if indices is None else Partition(0, indices)
    weight = WeightSpec((outputs, inputs), partition, quantizable=True)
    return {"weight": weight} | ({"bias": WeightSpec((outputs,), partition)} if bias else {})


def row_parallel(outputs: int, inputs: int, bias: bool, indices: Indices) -> Weights:
    """Each device takes some inputs. Their products are added up, so only one has the bias."""
    on_first = Partition(0, in_order(len(indices), outputs, outputs))
    weight = WeightSpec((outputs, inputs), Partition(1, indices), quantizable=True)
    return {"weight": weight} | ({"bias": WeightSpec((outputs,), on_first)} if bias else {})
