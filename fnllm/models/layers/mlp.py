"""Dense feed-forward blocks."""

import dataclasses
import math
from typing import Self

import numpy as np

import fnllm_kernels as kernels
from fnllm.arrays import ceil_div
from fnllm.models import mesh
from fnllm.models.layers.base import BlockContext, Cost, Hidden
from fnllm.models.partition import PADDING, in_order
from fnllm.models.weight_spec import ROW_TILE, Weights, column_parallel, row_parallel
from fnllm_kernels import Activation


@dataclasses.dataclass(frozen=True)
class Mlp:
    """`down(activation(up(x)))`."""

    inner_width: int
    bias: bool = False
    activation: Activation = Activation.RELU

    def weights(self, width: int, devices: int) -> Weights:
        return {
            "up": column_parallel(self.inner_width, width, self.bias, self._channels(devices)),
            "down": row_parallel(width, self.inner_width, self.bias, self._channels(devices)),
        }

    def shard(self, devices: int) -> Self:
        tile = math.gcd(self.inner_width, ROW_TILE)  # Zeros fill the last devices' tiles.
        tiles = ceil_div(self.inner_width, devices * tile)
        return dataclasses.replace(self, inner_width=tiles * tile)

    def cost(self, width: int) -> Cost:
        return Cost(activation_width=self.inner_width)

    def apply(self, weights: Weights, context: BlockContext, x: Hidden) -> Hidden:
        return mesh.all_reduce(self.partial_sum(weights, context, x), context.devices)

    def partial_sum(self, weights: Weights, context: BlockContext, x: Hidden) -> Hidden:
        """This device's term of the output."""
        return context.linear(context.linear(x, weights["up"], self.activation), weights["down"])

    def _channels(self, devices: int) -> np.ndarray:
        return in_order(devices, self.inner_width, self.shard(devices).inner_width)


@dataclasses.dataclass(frozen=True)
class GatedMlp(Mlp):
    """`down(activation(gate(x)) * up(x))`."""

    activation: Activation = Activation.SILU

    def weights(self, width: int, devices: int) -> Weights:
        gate = self._channels(devices)
        both = np.hstack([gate, np.where(gate == PADDING, PADDING, gate + self.inner_width)])
        return {
            "gate_up": column_parallel(2 * self.inner_width, width, self.bias, both),
            "down": row_parallel(width, self.inner_width, self.bias, gate),
        }

    def partial_sum(self, weights: Weights, context: BlockContext, x: Hidden) -> Hidden:
        inner = context.kernel(kernels.gated_matmul)(
            x, **weights["gate_up"], activation=self.activation, slot=context.lora_slot
        )
        return context.linear(inner, weights["down"])
