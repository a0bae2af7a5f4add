"""Attention whose keys and values serve later layers too, as in Gemma 4."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from fnllm.models.layers.attention import Attention
from fnllm.models.layers.base import BlockContext, Hidden, KvCacheSpec
from fnllm.models.weight_spec import Weights
from fnllm_kernels.paging import Arena


class SharedKv(NamedTuple):
    """A step's keys and values as they were projected, and the weight of the keys' norm."""

    projected: Float[Array, "tokens 2*kv_heads*head_dim"]
    key_scale: Float[Array, "1 head_dim"]


@dataclasses.dataclass(frozen=True)
class SharedKvAttention(Attention):
    """It either gives its keys and values to later layers, or reuses the last that were given.

    A layer that reuses them stores them again, in the same sheets. So it needs no other kernel, and
    its gradient reaches the layer that projected them.
    """

    reuses: bool = False
    group: int = 0  # The index of its `SharedKv` among the model's.

    def __post_init__(self) -> None:
        if self.gated or not self.qk_norm:
            raise ValueError("Attention that shares KV needs a qk_norm, and can have no gate.")

    @property
    def cache(self) -> KvCacheSpec:
        return super().cache._replace(reused=self.reuses)

    @property
    def projections(self) -> list[str]:
        return ["q"] if self.reuses else super().projections

    def blank(self, tokens: int, dtype: DTypeLike) -> SharedKv:
        shapes = (tokens, 2 * self.kv_heads * self.head_dim), (1, self.head_dim)
        return SharedKv(*(jnp.zeros(x, dtype) for x in shapes))

    def apply_shared(
        self,
        weights: Weights,
        context: BlockContext,
        arena: Arena,
        x: Hidden,
        shared: tuple[SharedKv, ...],
    ) -> tuple[Arena, Hidden, tuple[SharedKv, ...]]:
        projected, scale = self.project(weights, context, x), weights["qk_norm"]
        if self.reuses:
            projected = jnp.hstack([projected, shared[self.group].projected])
            scale = jnp.vstack([scale, shared[self.group].key_scale])
        else:
            own = SharedKv(projected[:, self.heads * self.head_dim :], scale[1:])
            shared = *shared[: self.group], own, *shared[self.group + 1 :]
        return *self.attend(weights, context, arena, projected, scale), shared
