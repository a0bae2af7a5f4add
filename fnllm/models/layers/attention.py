"""Multi-head and grouped-query attention, and an encoder-decoder's cross attention."""

import dataclasses
from typing import Self

from jaxtyping import Array, Float

import fnllm_kernels as kernels
from fnllm.models.layers.base import BlockContext, Cost, ForwardBatch, Hidden, KvCacheSpec, RmsNorm
from fnllm.models.partition import by_heads, heads_per_device
from fnllm.models.rope import Rope
from fnllm.models.weight_spec import Weights, column_parallel, row_parallel
from fnllm_kernels import (
    AttentionInputs,
    AttentionPlan,
    Backend,
    OutputGate,
    TokenTree,
    derivatives,
)
from fnllm_kernels.paging import Arena, Tables

Heads = Float[Array, "tokens heads head_dim"]


@dataclasses.dataclass(frozen=True)
class AttentionPlanner:
    heads: int
    window: int | None = None
    causal: bool = True

    def __call__(
        self, batch: ForwardBatch, tokens: int, arena: Arena, tables: Tables, backend: Backend
    ) -> AttentionPlan:
        return kernels.plan_attention(
            batch.runs,
            tokens=tokens,
            heads=self.heads,
            arena=arena,
            window=self.window,
            lengths=None if self.causal else batch.source_length,
            decoding=batch.decoding,
            page_ids=batch.page_ids,
            backend=backend,
        )


@dataclasses.dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    qk_norm: RmsNorm | None = None  # Of each head.
    qkv_bias: bool = False
    out_bias: bool = False
    window: int | None = None  # The positions that a token sees, its own included. None is all.
    score_scale: float | None = None  # None is `head_dim ** -0.5`.
    gated: bool = False  # By the sigmoid of columns that follow the values in the projection.
    causal: bool = True  # If not, a token sees all of the encoder's input.

    @property
    def cache(self) -> KvCacheSpec:
        return KvCacheSpec(2, self.kv_heads, self.head_dim, self.window)

    @property
    def planner(self) -> AttentionPlanner:
        return AttentionPlanner(self.heads, self.window, self.causal)

    def weights(self, width: int, devices: int) -> Weights:
        q, kv = (self.heads, self.head_dim), (self.kv_heads, self.head_dim)
        outputs = ((1 + self.gated) * self.heads + 2 * self.kv_heads) * self.head_dim
        qkv = by_heads(devices, q, kv, kv, *[q] * self.gated)
        out = row_parallel(width, self.heads * self.head_dim, self.out_bias, by_heads(devices, q))
        return {
            "qkv": column_parallel(outputs, width, self.qkv_bias, qkv),
            **({"qk_norm": self.qk_norm.weight(2, self.head_dim)} if self.qk_norm else {}),
            "out": out,
        }

    def shard(self, devices: int) -> Self:
        heads = heads_per_device(self.heads, devices, "heads")
        kv_heads = heads_per_device(self.kv_heads, devices, "KV heads", may_replicate=True)
        return dataclasses.replace(self, heads=heads, kv_heads=kv_heads)

    def cost(self, width: int) -> Cost:
        return Cost(flops_per_key=4 * self.heads * self.head_dim)

    def apply(
        self, weights: Weights, context: BlockContext, arena: Arena, x: Hidden
    ) -> tuple[Arena, Hidden]:
        projected, qk_scale = context.linear(x, weights["qkv"]), weights.get("qk_norm")
        qkv = projected.reshape(len(x), -1, self.head_dim)
        arena, mixed = context.constant(self._attend, context, arena, qkv, qk_scale)
        if context.tree:
            mixed = self._with_gradient(context, context.tree, mixed, qkv, qk_scale)
        if self.gated:
            gate_output = context.kernel(kernels.gate_output)
            mixed = gate_output(mixed, projected, gate=OutputGate.SIGMOID, eps=0)
        return arena, context.project_out(mixed, weights["out"])

    @property
    def _scale(self) -> float:
        return self.score_scale or self.head_dim**-0.5

    def _attend(
        self, context: BlockContext, arena: Arena, qkv: Heads, qk_scale: Array | None
    ) -> tuple[Arena, Heads]:
        norm = self.qk_norm or RmsNorm(0)
        q, arena = kernels.rotate_and_store(
            qkv,
            qk_scale,
            context.cos_sin,
            arena,
            *context.slot_mapping,
            eps=norm.eps,
            scale_offset=norm.offset,
            spare_heads=self.heads * self.gated,
            live=context.live,
            backend=context.backend,
        )
        args = q, arena, context.layer_offset, context.table, context.plan
        return arena, kernels.paged_attention(
            *args, scale=self._scale, bias=context.score_bias, backend=context.backend
        )

    def _with_gradient(
        self,
        context: BlockContext,
        tree: TokenTree,
        mixed: Heads,
        qkv: Heads,
        qk_scale: Array | None,
    ) -> Heads:
        norm, qkv = self.qk_norm or RmsNorm(0), qkv[:, : self.heads + 2 * self.kv_heads]
        args = qkv, qk_scale, context.cos_sin, self.kv_heads, norm.eps, norm.offset
        inputs = AttentionInputs(*derivatives.recomputed(kernels.rotate, *args), tree)
        return kernels.with_attention_gradient(
            mixed, inputs, scale=self._scale, window=self.window, backend=context.backend
        )


@dataclasses.dataclass(frozen=True)
class CrossAttention:
    """Attends to the keys and values that `store` made of the encoder's output."""

    heads: int
    head_dim: int
    score_scale: float

    @property
    def planner(self) -> AttentionPlanner:
        return AttentionPlanner(self.heads, causal=False)

    def weights(self, width: int, devices: int) -> Weights:
        heads, inner = (self.heads, self.head_dim), self.heads * self.head_dim
        return {
            "cross_q": column_parallel(inner, width, False, by_heads(devices, heads)),
            "cross_kv": column_parallel(2 * inner, width, False, by_heads(devices, heads, heads)),
            "cross_out": row_parallel(width, inner, False, by_heads(devices, heads)),
        }

    def shard(self, devices: int) -> Self:
        return dataclasses.replace(self, heads=heads_per_device(self.heads, devices, "heads"))

    def store(
        self, weights: Weights, context: BlockContext, arena: Arena, encoded: Hidden
    ) -> Arena:
        """`context` is of the encoder's tokens."""
        kv = context.linear(encoded, weights["cross_kv"]).reshape(len(encoded), -1, self.head_dim)
        args = kv, None, None, arena, *context.slot_mapping
        return kernels.rotate_and_store(*args, eps=0, live=context.live, backend=context.backend)[1]

    def apply(self, weights: Weights, context: BlockContext, arena: Arena, x: Hidden) -> Hidden:
        q = context.linear(x, weights["cross_q"]).reshape(len(x), self.heads, -1)
        args = q, arena, context.layer_offset, context.cross_table, context.cross_plan
        mixed = kernels.paged_attention(*args, scale=self.score_scale, backend=context.backend)
        return context.project_out(mixed, weights["cross_out"])
