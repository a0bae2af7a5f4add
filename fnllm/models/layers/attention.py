"""Multi-head and grouped-query attention, and an encoder-decoder's cross attention."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

import fnllm_kernels as kernels
from fnllm.arrays import ceil_div
from fnllm.errors import InputError
from fnllm.models.layers.base import BlockContext, Cost, ForwardBatch, Hidden, KvCacheSpec, RmsNorm
from fnllm.models.layers.query_key import FullQkNorm, QueryScaling
from fnllm.models.partition import PADDING, Partition, assign_heads, channels
from fnllm.models.rope import Rope
from fnllm.models.weight_spec import Weights, WeightSpec, column_parallel, row_parallel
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
    soft_cap: float | None = None  # Of the scores.
    sinks: bool = False  # Whether each head has a learnt score that takes weight and has no value.
    norms_values: bool = False  # With `qk_norm`, less its weight.
    values_from_keys: bool = False  # Whether one projection gives both.
    full_qk_norm: FullQkNorm | None = None
    query_scaling: QueryScaling | None = None

    @property
    def cache(self) -> KvCacheSpec:
        return KvCacheSpec(2, self.kv_heads, self.head_dim, self.window)

    @property
    def planner(self) -> AttentionPlanner:
        return AttentionPlanner(self.heads, self.window, self.causal)

    @property
    def projections(self) -> list[str]:
        """What the input projection gives, in order."""
        return ["q", "k", *["v"] * (not self.values_from_keys), *["gate"] * self.gated]

    @property
    def edits_projection(self) -> bool:
        """Whether anything comes between the input projection and the rotary kernel."""
        return bool(self.values_from_keys or self.full_qk_norm or self.query_scaling)

    def weights(self, width: int, devices: int) -> Weights:
        q, kv = assign_heads(devices, self.heads, self.kv_heads)
        qkv = channels(*((kv if x in ("k", "v") else q, self.head_dim) for x in self.projections))
        inner = channels((q, self.head_dim))
        specs: Weights = {
            "qkv": column_parallel(int(qkv.max()) + 1, width, self.qkv_bias, qkv),
            "out": row_parallel(width, self.heads * self.head_dim, self.out_bias, inner),
        }
        if self.qk_norm:
            specs["qk_norm"] = self.qk_norm.weight(1 + ("k" in self.projections), self.head_dim)
        if self.sinks:
            specs["sinks"] = WeightSpec((self.heads,), Partition(0, q), always_float32=True)
        return specs | (self.full_qk_norm.weights(self.head_dim) if self.full_qk_norm else {})

    def shard(self, devices: int) -> Self:
        q, kv = assign_heads(devices, self.heads, self.kv_heads)
        if (q == PADDING).any() and self.qk_norm and not self.qk_norm.eps:
            raise InputError(f"{devices} devices need heads of zeros, whose norm needs an epsilon")
        return dataclasses.replace(self, heads=q.shape[1], kv_heads=kv.shape[1])

    def cost(self, width: int) -> Cost:
        return Cost(flops_per_key=4 * self.heads * self.head_dim)

    def apply(
        self, weights: Weights, context: BlockContext, arena: Arena, x: Hidden
    ) -> tuple[Arena, Hidden]:
        projected = self.project(weights, context, x)
        return self.attend(weights, context, arena, projected, weights.get("qk_norm"))

    def project(self, weights: Weights, context: BlockContext, x: Hidden) -> Hidden:
        """The queries, keys, values and gates side by side, before the heads' norms and RoPE."""
        projected = context.linear(x, weights["qkv"])
        if not self.edits_projection:
            return projected
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        q, k, rest = jnp.split(projected, [queries, queries + keys * ("k" in self.projections)], 1)
        if self.values_from_keys:
            rest = jnp.hstack([k, rest])
        if self.full_qk_norm:
            q, k = self.full_qk_norm.apply(weights, context, q, k)
        if self.query_scaling:
            q = self.query_scaling.apply(context.position, q)
        return jnp.hstack([q, k, rest])

    def attend(
        self,
        weights: Weights,
        context: BlockContext,
        arena: Arena,
        projected: Hidden,
        qk_scale: Float[Array, "2 head_dim"] | None,
    ) -> tuple[Arena, Hidden]:
        inputs = projected.reshape(len(projected), -1, self.head_dim), qk_scale
        sinks = weights.get("sinks")
        arena, mixed = context.constant(self._attend, context, arena, *inputs, sinks)
        if context.tree:
            mixed = self._with_gradient(context, context.tree, mixed, *inputs, sinks)
        if self.gated:
            gate_output = context.kernel(kernels.gate_output)
            mixed = gate_output(mixed, projected, gate=OutputGate.SIGMOID, eps=0)
        return arena, context.project_out(mixed, weights["out"])

    @property
    def _score_options(self) -> dict[str, Any]:
        return {"scale": self.score_scale or self.head_dim**-0.5, "soft_cap": self.soft_cap}

    @property
    def _norm_options(self) -> dict[str, Any]:
        return (self.qk_norm or RmsNorm(0)).options | {"norm_values": self.norms_values}

    def _attend(
        self,
        context: BlockContext,
        arena: Arena,
        qkv: Heads,
        qk_scale: Array | None,
        sinks: Array | None,
    ) -> tuple[Arena, Heads]:
        q, arena = kernels.rotate_and_store(
            qkv,
            qk_scale,
            context.cos_sin,
            arena,
            *context.slot_mapping,
            **self._norm_options,
            spare_heads=self.heads * self.gated,
            live=context.live,
            backend=context.backend,
        )
        args = q, arena, context.layer_offset, context.table, context.plan
        options: dict[str, Any] = self._score_options | {"bias": context.score_bias, "sinks": sinks}
        return arena, kernels.paged_attention(*args, **options, backend=context.backend)

    def _with_gradient(
        self,
        context: BlockContext,
        tree: TokenTree,
        mixed: Heads,
        qkv: Heads,
        qk_scale: Array | None,
        sinks: Array | None,
    ) -> Heads:
        args = qkv[:, : self.heads + 2 * self.kv_heads], qk_scale, context.cos_sin, self.kv_heads
        q, k, v = derivatives.recomputed(kernels.rotate, *args, **self._norm_options)
        inputs = AttentionInputs(q, k, v, tree, sinks)
        return kernels.with_attention_gradient(
            mixed, inputs, **self._score_options, window=self.window, backend=context.backend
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
        heads = assign_heads(devices, self.heads, self.heads)[0], self.head_dim
        inner = self.heads * self.head_dim
        return {
            "cross_q": column_parallel(inner, width, False, channels(heads)),
            "cross_kv": column_parallel(2 * inner, width, False, channels(heads, heads)),
            "cross_out": row_parallel(width, inner, False, channels(heads)),
        }

    def shard(self, devices: int) -> Self:
        return dataclasses.replace(self, heads=ceil_div(self.heads, devices))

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
