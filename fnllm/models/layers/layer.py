"""A transformer layer: its blocks, their norms and the residual stream."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import jax
from jaxtyping import Array, Float, Float32

import fnllm_kernels as kernels
from fnllm.models.layers.attention import CrossAttention
from fnllm.models.layers.base import BlockContext, FeedForward, Hidden, Mixer, Norm, RmsNorm
from fnllm.models.layers.embedding import PerLayerEmbedding
from fnllm.models.layers.shared_kv import SharedKv, SharedKvAttention
from fnllm.models.weight_spec import Weights, WeightSpec
from fnllm_kernels.paging import Arena

Scale = Float[Array, " width"]  # The weight of a norm.
# A norm before a block, or after it and before its output is added, or both.
NormPlacement = Literal["pre", "post", "sandwich"]


class ResidualState(NamedTuple):
    """What passes from layer to layer. The last update is kept apart, for the next norm to add."""

    residual: Float32[Array, "tokens width"]
    update: Hidden
    update_scale: Scale | None  # Of the update's own norm, if it has one.
    total_gain: Float32[Array, " 1"] | None = None  # Multiplies their sum.
    shared_kv: tuple[SharedKv, ...] = ()


@dataclasses.dataclass(frozen=True)
class Layer:
    """Its blocks run in the order: mixer, cross attention, feed-forward, per-layer embedding."""

    mixer: Mixer
    feed_forward: FeedForward | None
    norm: Norm
    norm_placement: NormPlacement = "pre"
    update_gain: float = 1.0  # Multiplies each block's output.
    cross: CrossAttention | None = None
    parallel: bool = False  # Whether the feed-forward reads the layer's input, as the mixer does.
    feed_forward_placement: NormPlacement | None = None  # If it is not `norm_placement`.
    embedding: PerLayerEmbedding | None = None  # Its norm comes after it.
    output_gain: bool = False  # Whether a weight multiplies the residual stream at the end.

    def __post_init__(self) -> None:
        is_normed_after = any(x != "pre" for x in self.placements.values())
        # The first layer norms an update of zero.
        if is_normed_after and not (isinstance(self.norm, RmsNorm) and self.norm.eps):
            raise ValueError("A norm after a block must be an RMS norm, with an epsilon above 0.")

    @property
    def blocks(self) -> dict[str, Mixer | CrossAttention | FeedForward]:
        """By the names with which the weights of their norms begin."""
        named = {"mixer": self.mixer, "cross": self.cross, **self._token_blocks}
        return {name: block for name, block in named.items() if block}

    @property
    def placements(self) -> dict[str, NormPlacement]:
        own = {"mlp": self.feed_forward_placement, "embedding": "post"}
        return {x: own.get(x) or self.norm_placement for x in self.blocks}  # type: ignore[misc]

    @property
    def norm_names(self) -> list[str]:
        before = [f"{x}_norm" for x, place in self.placements.items() if place != "post"]
        return before + [f"{x}_post_norm" for x, place in self.placements.items() if place != "pre"]

    @property
    def ends_in_norm(self) -> bool:
        """Whether its `ResidualState` has an `update_scale`."""
        return self.placements[self._last_block] != "pre"

    def weights(self, width: int, devices: int) -> Weights:
        parts = [self.norm.weights(name, width) for name in self.norm_names]
        parts += [block.weights(width, devices) for block in self.blocks.values()]
        if self.output_gain:
            parts.append({"output_gain": WeightSpec((1,), always_float32=True, dummy=(1, 0.1))})
        return {name: spec for part in parts for name, spec in part.items()}

    def shard(self, devices: int) -> Self:
        return dataclasses.replace(
            self,
            mixer=self.mixer.shard(devices),
            feed_forward=self.feed_forward and self.feed_forward.shard(devices),
            cross=self.cross and self.cross.shard(devices),
        )

    def apply(
        self, weights: Weights, context: BlockContext, arena: Arena, state: ResidualState
    ) -> tuple[Arena, ResidualState]:
        norm = functools.partial(self.add_and_norm, context.kernel(kernels.add_rms_norm), weights)
        layer_input, shared_kv = state, state.shared_kv
        for name, block in self.blocks.items():
            with jax.named_scope(type(block).__name__):
                residual, x = norm(f"{name}_norm", state)
                if name == "mlp" and self.parallel:
                    _, x = norm("mlp_norm", layer_input)
                if name in self._token_blocks:
                    update = self._token_blocks[name].apply(weights, context, x)
                elif isinstance(block, CrossAttention):
                    update = block.apply(weights, context, arena, x)
                elif isinstance(block, SharedKvAttention):
                    args = weights, context, arena, x, shared_kv
                    arena, update, shared_kv = block.apply_shared(*args)
                else:
                    arena, update = self.mixer.apply(weights, context, arena, x)
            state = ResidualState(residual, update, weights.get(f"{name}_post_norm"))
        return arena, state._replace(total_gain=weights.get("output_gain"), shared_kv=shared_kv)

    def update_scale(self, weights: Weights) -> Scale | None:
        """Of the norm of the layer's last update, which the next layer applies."""
        return weights.get(f"{self._last_block}_post_norm")

    def add_and_norm(
        self,
        add_rms_norm: Callable[..., tuple[Array, Array]],
        weights: Weights,
        name: str,
        state: ResidualState,
    ) -> tuple[Float32[Array, "tokens width"], Hidden]:
        """The residual with the last update added, and that sum under the norm `name`, if any."""
        return add_rms_norm(
            state.residual,
            state.update,
            weights.get(name),
            state.update_scale,
            bias=weights.get(f"{name}_bias"),
            update_gain=self.update_gain,
            total_gain=state.total_gain,
            **self.norm.options,
        )

    def add(
        self, add_rms_norm: Callable[..., tuple[Array, Array]], state: ResidualState
    ) -> Float32[Array, "tokens width"]:
        """The sum of `add_and_norm` alone."""
        terms = state.residual, state.update, None, state.update_scale
        gains = {"update_gain": self.update_gain, "total_gain": state.total_gain}
        return add_rms_norm(*terms, **gains, eps=self.norm.eps, scale_offset=self.norm.offset)[0]

    @property
    def _token_blocks(self) -> dict[str, FeedForward]:
        named = {"mlp": self.feed_forward, "embedding": self.embedding}
        return {name: block for name, block in named.items() if block}

    @property
    def _last_block(self) -> str:
        return list(self.blocks)[-1]
