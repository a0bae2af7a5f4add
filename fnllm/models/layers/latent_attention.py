"""Multi-head latent attention (MLA), with the key and value matrices absorbed."""

import dataclasses
from typing import Self

import jax.numpy as jnp
import numpy as np

import fnllm_kernels as kernels
from fnllm.arrays import ceil_div
from fnllm.models.layers.attention import AttentionPlanner, Heads
from fnllm.models.layers.base import BlockContext, Cost, Hidden, KvCacheSpec, RmsNorm
from fnllm.models.partition import Partition, assign_heads, by_heads, channels
from fnllm.models.rope import Rope
from fnllm.models.weight_spec import Weights, WeightSpec, column_parallel, row_parallel
from fnllm_kernels import AttentionInputs, Backend, derivatives
from fnllm_kernels.attention.segments import SLOTS
from fnllm_kernels.paging import Arena

_NORM = RmsNorm(1e-6)  # Of the latents, whatever the model's other norms have.


@dataclasses.dataclass(frozen=True)
class LatentAttention:
    """A token leaves one latent and one rotary key, which all the heads share.

    A head's key is a matrix times the latent, then the rotary key; its value is another matrix
    times the latent. Neither is ever formed: the first matrix goes to the query, and the second to
    the mean of the latents.
    """

    heads: int
    rank: int  # Of the latent.
    key_dim: int  # Without the rotary part.
    rotary_dim: int
    value_dim: int
    query_rank: int | None  # If set, queries come through a normed latent too.
    rope: Rope | None
    scale: float
    bias: bool = False  # Of the projections to latents, and out.
    interleaved: bool = False  # Whether checkpoints keep the two elements of a pair adjacent.

    @property
    def query_width(self) -> int:
        return self.heads * (self.key_dim + self.rotary_dim)

    @property
    def cache(self) -> KvCacheSpec:
        return KvCacheSpec(1, 1, self.rank + self.rotary_dim)

    @property
    def planner(self) -> AttentionPlanner:
        return AttentionPlanner(self.heads)

    def weights(self, width: int, devices: int) -> Weights:
        heads, _ = assign_heads(devices, self.heads, self.heads)
        q, latent = channels((heads, self.key_dim + self.rotary_dim)), self.rank + self.rotary_dim
        up = self.heads, self.key_dim + self.value_dim, self.rank
        values = channels((heads, self.value_dim))
        specs: Weights = {
            "latent_norm": _NORM.weight(self.rank),
            "kv_up": WeightSpec(up, Partition(0, heads)),
            "out": row_parallel(width, self.heads * self.value_dim, self.bias, values),
        }
        if rank := self.query_rank:
            specs["in"] = column_parallel(rank + latent, width, self.bias, None)
            specs["query_norm"] = _NORM.weight(rank)
            specs["query"] = column_parallel(self.query_width, rank, False, q)
        else:
            outputs = np.hstack([q, self.query_width + by_heads(devices, (1, latent))])
            specs["in"] = column_parallel(self.query_width + latent, width, self.bias, outputs)
        return specs

    def shard(self, devices: int) -> Self:
        return dataclasses.replace(self, heads=ceil_div(self.heads, devices))

    def cost(self, width: int) -> Cost:
        return Cost(
            activation_width=self.heads * (self.rank + self.rotary_dim) // 2,
            scratch_words=SLOTS * self.heads * self.rank // 2,
            flops_per_key=2 * self.heads * (2 * self.rank + self.rotary_dim),
        )

    def apply(
        self, weights: Weights, context: BlockContext, arena: Arena, x: Hidden
    ) -> tuple[Arena, Hidden]:
        projected = context.linear(x, weights["in"])
        q = projected[:, : self.query_rank or self.query_width]
        if self.query_rank:
            q = context.linear(context.rms_norm(_NORM, q, weights["query_norm"]), weights["query"])
        inputs = weights, q.reshape(len(x), self.heads, -1), projected
        arena, mixed = context.constant(self._attend, context, arena, *inputs)
        if context.tree:
            expanded = derivatives.recomputed(self._expand, context, *inputs)
            mixed = kernels.with_attention_gradient(
                mixed,
                AttentionInputs(*expanded, context.tree),
                scale=self.scale,
                window=None,
                backend=context.backend,
            )
        return arena, context.project_out(mixed, weights["out"])

    def _attend(
        self, context: BlockContext, arena: Arena, weights: Weights, q: Heads, projected: Hidden
    ) -> tuple[Arena, Heads]:
        live, backend, up = context.live, context.backend, weights["kv_up"]
        keys, values = range(self.key_dim), range(self.key_dim, up.shape[1])
        absorbed = kernels.head_matmul(q, up, keys, transposed=True, live=live, backend=backend)
        inputs = q, projected, weights["latent_norm"], context.cos_sin
        rotated, arena = kernels.rotate_and_store_latent(
            *inputs, arena, *context.slot_mapping, eps=_NORM.eps, live=live, backend=backend
        )
        q = jnp.concatenate([absorbed, rotated], axis=2)
        paged = q, arena, context.layer_offset, context.table, context.plan
        mixed = kernels.paged_attention(
            *paged, scale=self.scale, value_dim=self.rank, backend=backend
        )
        return arena, kernels.head_matmul(mixed, up, values, live=live, backend=backend)

    def _expand(
        self, context: BlockContext, weights: Weights, q: Heads, projected: Hidden
    ) -> tuple[Heads, Heads, Heads]:
        """Each head's own queries, keys and values, with which a gradient takes fewer FLOPs."""
        inputs = q, projected, weights["latent_norm"], context.cos_sin
        rotated, shared = kernels.rotate_latent(*inputs, self.rotary_dim, None, _NORM.eps)
        latent, up = shared[:, 0, : self.rank], weights["kv_up"].reshape(-1, self.rank)
        both = kernels.matmul(latent, up, dtype=q.dtype, backend=Backend.DIFFERENTIABLE)
        k, v = jnp.split(both.reshape(len(q), self.heads, -1), [self.key_dim], axis=2)
        k = jnp.concatenate([k, jnp.broadcast_to(shared[..., self.rank :], rotated.shape)], axis=2)
        return jnp.concatenate([q[..., : self.key_dim], rotated], axis=2), k, v
