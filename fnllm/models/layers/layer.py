"""A transformer layer: its blocks, their norms and the residual stream."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import jax
from jaxtyping import Array, Float, Float32

import fnllm_kernels as kernels
from fnllm.models.layers.attention import CrossAttention
from fnllm.models.layers.base import BlockContext, FeedForward, Hidden, Mixer, RmsNorm
from fnllm.models.weight_spec import Weights
from fnllm_kernels.paging import Arena

Scale = Float[Array, " width"]  # The weight of a norm.


class ResidualState(NamedTuple):
    """What passes from layer to layer. The last update is kept apart, for the next norm to add."""

    residual: Float32[Array, "tokens width"]
    update: Hidden
    update_scale: Scale | None  # Of the update's own norm, if it has one.


@dataclasses.dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward
    norm: RmsNorm
    # "pre" norms each block's input. "sandwich" also norms its output, before that is added.
    norm_placement: Literal["pre", "sandwich"] = "pre"
    update_gain: float = 1.0  # Multiplies each block's output.
    cross: CrossAttention | None = None  # Between the two other blocks.

    def weights(self, width: int, devices: int) -> Weights:
        norms = ["mixer_norm", "mlp_norm", *["cross_norm"] * bool(self.cross)]
        norms += ["mixer_post_norm", "mlp_post_norm"] * (self.norm_placement == "sandwich")
        return {
            **dict.fromkeys(norms, self.norm.weight(width)),
            **self.mixer.weights(width, devices),
            **(self.cross.weights(width, devices) if self.cross else {}),
            **self.feed_forward.weights(width, devices),
        }

    def shard(self, devices: int) -> Self:
        return dataclasses.replace(
            self,
            mixer=self.mixer.shard(devices),
            feed_forward=self.feed_forward.shard(devices),
            cross=self.cross and self.cross.shard(devices),
        )

    def apply(
        self, weights: Weights, context: BlockContext, arena: Arena, state: ResidualState
    ) -> tuple[Arena, ResidualState]:
        norm = context.kernel(kernels.add_rms_norm)
        with jax.named_scope(type(self.mixer).__name__):
            residual, x = self.add_and_norm(norm, weights["mixer_norm"], state)
            arena, update = self.mixer.apply(weights, context, arena, x)
        if self.cross:
            with jax.named_scope(type(self.cross).__name__):
                state = ResidualState(residual, update, None)
                residual, x = self.add_and_norm(norm, weights["cross_norm"], state)
                update = self.cross.apply(weights, context, arena, x)
        with jax.named_scope(type(self.feed_forward).__name__):
            state = ResidualState(residual, update, weights.get("mixer_post_norm"))
            residual, x = self.add_and_norm(norm, weights["mlp_norm"], state)
            update = self.feed_forward.apply(weights, context, x)
        return arena, ResidualState(residual, update, self.update_scale(weights))

    def update_scale(self, weights: Weights) -> Scale | None:
        """Of the norm of the layer's last update, which the next layer applies."""
        return weights.get("mlp_post_norm")

    def add_and_norm(
        self, add_rms_norm: Callable[..., tuple[Array, Array]], scale: Scale, state: ResidualState
    ) -> tuple[Float32[Array, "tokens width"], Hidden]:
        """The residual with the last update added, and the norm of that sum."""
        return add_rms_norm(
            **state._asdict(),
            scale=scale,
            eps=self.norm.eps,
            scale_offset=self.norm.offset,
            update_gain=self.update_gain,
        )
