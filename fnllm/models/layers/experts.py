"""A mixture of experts."""

import dataclasses
from typing import Self

import fnllm_kernels as kernels
from fnllm.arrays import ceil_div
from fnllm.models import mesh
from fnllm.models.layers.base import BlockContext, Cost, Hidden
from fnllm.models.layers.mlp import GatedMlp
from fnllm.models.partition import Partition, in_order
from fnllm.models.weight_spec import ROW_TILE, Weights, WeightSpec
from fnllm_kernels import Activation, Routing


@dataclasses.dataclass(frozen=True)
class Experts:
    """Gated MLPs of which each token takes a few, and perhaps one more that all tokens take."""

    routing: Routing
    inner_width: int
    local_experts: int  # The experts that one device holds.
    shared: GatedMlp | None = None
    activation: Activation = Activation.SILU

    def weights(self, width: int, devices: int) -> Weights:
        rows = ceil_div(self.routing.experts + self.routing.gates_shared, ROW_TILE) * ROW_TILE
        count, inner = self.local_experts, self.inner_width
        by_expert = Partition(0, in_order(devices, count, ceil_div(count, devices)))
        bias = WeightSpec((rows,), always_float32=True, dummy=(0, 0.05))
        return {
            "router": WeightSpec((rows, width)),
            **({"router_bias": bias} if self.routing.sigmoid else {}),
            "experts": {
                "gate_up": WeightSpec((count, 2 * inner, width), by_expert, quantizable=True),
                "down": WeightSpec((count, width, inner), by_expert, quantizable=True),
            },
            **(self.shared.weights(width, devices) if self.shared else {}),
        }

    def shard(self, devices: int) -> Self:
        local = ceil_div(self.local_experts, devices)
        shared = self.shared and self.shared.shard(devices)
        return dataclasses.replace(self, local_experts=local, shared=shared)

    def cost(self, width: int) -> Cost:
        experts, chosen = self.routing.experts, self.routing.chosen
        parameters = self.local_experts * 3 * self.inner_width * width
        return Cost(
            activation_width=chosen * (width + self.inner_width) // 2,
            expert_parameters=parameters,
            idle_parameters=parameters * (experts - chosen) // experts,
            tokens_for_all_experts=ceil_div(experts, chosen),
        )

    def apply(self, weights: Weights, context: BlockContext, x: Hidden) -> Hidden:
        """Every device routes every token, and adds up the experts that it holds."""
        router = weights["router"], weights.get("router_bias")
        mixed = context.kernel(kernels.mix_experts)(
            self.routing,
            x,
            context.kernel(kernels.route)(self.routing, x, *router),
            **weights["experts"],
            shared=self.shared.partial_sum(weights, context, x) if self.shared else None,
            first=mesh.axis_index(context.devices) * self.local_experts,
            activation=self.activation,
        )
        return mesh.all_reduce(mixed, context.devices)
