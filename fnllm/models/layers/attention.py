"""Multi-head and grouped-query attention, and an encoder-decoder's cross attention."""

import dataclasses
from typing import Self

import fnllm_kernels as kernels
from fnllm.models.layers.base import BlockContext, Cost, ForwardBatch, Hidden, KvCacheSpec, RmsNorm
from fnllm.models.partition import by_heads, heads_per_device
from fnllm.models.rope import Rope
from fnllm.models.weight_spec import Weights, column_parallel, row_parallel
from fnllm_kernels import AttentionPlan, Backend, OutputGate
from fnllm_kernels.paging import Arena, Tables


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
        projected, live, backend = context.linear(x, weights["qkv"]), context.live, context.backend
        qkv, gates = projected.reshape(len(x), -1, self.head_dim), self.heads * self.gated
        norm, scale = self.qk_norm or RmsNorm(0), self.score_scale or self.head_dim**-0.5
        rotation = weights.get("qk_norm"), context.cos_sin
        if backend is Backend.DIFFERENTIABLE:
            qkv = qkv[:, : -gates or None]
            heads = kernels.rotate(qkv, *rotation, self.kv_heads, live, norm.eps, norm.offset)
            mixed = kernels.dense_attention(*heads, scale=scale, window=self.window)
        else:
            q, arena = kernels.rotate_and_store(
                qkv,
                *rotation,
                arena,
                *context.slot_mapping,
                eps=norm.eps,
                scale_offset=norm.offset,
                spare_heads=gates,
                live=live,
                backend=backend,
            )
            args = q, arena, context.layer_offset, context.table, context.plan
            mixed = kernels.paged_attention(
                *args, scale=scale, bias=context.score_bias, backend=backend
            )
        if self.gated:
            mixed = kernels.gate_output(
                mixed, projected, gate=OutputGate.SIGMOID, eps=0, live=live, backend=backend
            )
        return arena, context.project_out(mixed, weights["out"])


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
