"""A mixture of experts."""

import dataclasses
import functools
from typing import Self

import jax.numpy as jnp

import fnllm_kernels as kernels
from fnllm.arrays import ceil_div
from fnllm.models import mesh
from fnllm.models.layers.base import BlockContext, Cost, Hidden, RmsNorm
from fnllm.models.layers.mlp import Mlp
from fnllm.models.partition import Partition, in_order
from fnllm.models.weight_spec import ROW_TILE, Weights, WeightSpec, column_parallel
from fnllm_kernels import Activation, ClampedSwiglu, ExpertChoice, Routing


@dataclasses.dataclass(frozen=True)
class Experts:
    """MLPs of which each token takes a few, and perhaps one more that all tokens take."""

    routing: Routing
    inner_width: int
    local_experts: int  # The experts that one device holds.
    shared: Mlp | None = None
    activation: Activation | ClampedSwiglu = Activation.SILU
    gated: bool = True
    bias: bool = False  # Of the router's logits, and of each expert's two products.
    gains: bool = False  # Whether a learnt factor multiplies each expert's output.

    @property
    def up_name(self) -> str:
        return "gate_up" if self.gated else "up"

    def weights(self, width: int, devices: int) -> Weights:
        shared = self.shared.weights(width, devices) if self.shared else {}
        return self._router_weights(width) | self._expert_weights(width, devices) | shared

    def shard(self, devices: int) -> Self:
        local = ceil_div(self.local_experts, devices)
        shared = self.shared and self.shared.shard(devices)
        return dataclasses.replace(self, local_experts=local, shared=shared)

    def cost(self, width: int) -> Cost:
        experts, chosen = self.routing.experts, self.routing.chosen
        parameters = self.local_experts * (2 + self.gated) * self.inner_width * width
        return Cost(
            activation_width=chosen * (width + self.inner_width) // 2,
            expert_parameters=parameters,
            idle_parameters=parameters * (experts - chosen) // experts,
            tokens_for_all_experts=ceil_div(experts, chosen),
        )

    def apply(self, weights: Weights, context: BlockContext, x: Hidden) -> Hidden:
        choice = self.route(weights, context, x)
        shared = self.shared.partial_sum(weights, context, x) if self.shared else None
        return self.mix(weights, context, x, choice, shared)

    def route(self, weights: Weights, context: BlockContext, x: Hidden) -> ExpertChoice:
        return context.kernel(kernels.route)(
            self.routing,
            x,
            weights["router"],
            weights.get("router_bias"),
            logit_bias=weights.get("router_logit_bias"),
            gains=weights.get("expert_gains"),
        )

    def mix(
        self,
        weights: Weights,
        context: BlockContext,
        x: Hidden,
        choice: ExpertChoice,
        shared: Hidden | None = None,
    ) -> Hidden:
        """Every device has routed every token, and adds up the experts that it holds."""
        own = weights["experts"]
        mixed = context.kernel(kernels.mix_experts)(
            self.routing,
            x,
            choice,
            own[self.up_name],
            own["down"],
            shared,
            up_bias=own.get("up_bias"),
            down_bias=own.get("down_bias"),
            first=mesh.axis_index(context.devices) * self.local_experts,
            activation=self.activation,
        )
        return mesh.all_reduce(mixed, context.devices)

    def _router_weights(self, width: int) -> Weights:
        rows = ceil_div(self.routing.experts + self.routing.gates_shared, ROW_TILE) * ROW_TILE
        vectors = {
            "router_bias": (self.routing.sigmoid, 0),  # It steers the choice, and not the weights.
            "router_logit_bias": (self.bias, 0),
            "expert_gains": (self.gains, 1),
        }
        return {"router": WeightSpec((rows, width))} | {
            name: WeightSpec((rows,), always_float32=True, dummy=(centre, 0.05))
            for name, (is_present, centre) in vectors.items()
            if is_present
        }

    def _expert_weights(self, width: int, devices: int) -> Weights:
        count, inner = self.local_experts, self.inner_width
        by_expert = Partition(0, in_order(devices, count, ceil_div(count, devices)))
        up = (1 + self.gated) * inner
        specs = {
            self.up_name: WeightSpec((count, up, width), by_expert, quantizable=True),
            "down": WeightSpec((count, width, inner), by_expert, quantizable=True),
        }
        if self.bias:
            specs["up_bias"] = WeightSpec((count, up), by_expert)
            specs["down_bias"] = WeightSpec((count, width), by_expert)
        return {"experts": specs}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentExperts(Experts):
    """The routed experts work on a narrower projection of each token, as in Nemotron-H."""

    latent_width: int
    latent_bias: bool = False

    def weights(self, width: int, devices: int) -> Weights:
        return super().weights(width, devices) | {
            **self._expert_weights(self.latent_width, devices),
            "latent_in": column_parallel(self.latent_width, width, self.latent_bias, None),
            "latent_out": column_parallel(width, self.latent_width, self.latent_bias, None),
        }

    def cost(self, width: int) -> Cost:
        return super().cost(self.latent_width)

    def apply(self, weights: Weights, context: BlockContext, x: Hidden) -> Hidden:
        latent, choice = context.linear(x, weights["latent_in"]), self.route(weights, context, x)
        routed = context.linear(self.mix(weights, context, latent, choice), weights["latent_out"])
        shared = self.shared.apply(weights, context, x) if self.shared else 0
        return kernels.round_to(routed.astype(jnp.float32) + shared, x.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormedExperts(Experts):
    """Gemma 4's: the shared MLP and the routed experts each lie between norms of their own.

    The router has one too, so the layer should put no norm before this block.
    """

    norm: RmsNorm

    def weights(self, width: int, devices: int) -> Weights:
        names = "router_norm", "shared_norm", "shared_post_norm", "routed_norm", "routed_post_norm"
        return super().weights(width, devices) | dict.fromkeys(names, self.norm.weight(width))

    def apply(self, weights: Weights, context: BlockContext, x: Hidden) -> Hidden:
        assert self.shared
        norm = functools.partial(context.rms_norm, self.norm)
        shared = self.shared.apply(weights, context, norm(x, weights["shared_norm"]))
        router_scale = weights["router_norm"].astype(jnp.float32) * x.shape[1] ** -0.5
        choice = self.route(weights, context, norm(x, router_scale))
        routed = self.mix(weights, context, norm(x, weights["routed_norm"]), choice)
        first = norm(shared, weights["shared_post_norm"]).astype(jnp.float32)
        add = context.kernel(kernels.add_rms_norm)
        return add(first, routed, None, weights["routed_post_norm"], **self.norm.options)[1]
