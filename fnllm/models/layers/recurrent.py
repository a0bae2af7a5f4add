"""Mamba-2 and the gated delta rules: a convolution, a recurrence and a gated norm."""

import collections
import dataclasses
import functools
from collections.abc import Iterable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

import fnllm_kernels as kernels
from fnllm.arrays import ceil_div
from fnllm.errors import InputError
from fnllm.models import mesh
from fnllm.models.layers import recurrent_groups
from fnllm.models.layers.base import BlockContext, Cost, ForwardBatch, Hidden, StateCacheSpec
from fnllm.models.layers.recurrent_groups import GroupedBatch, GroupedPlan
from fnllm.models.partition import PADDING, Heads, Indices, Partition, by_heads
from fnllm.models.weight_spec import Weights, WeightSpec, column_parallel, row_parallel
from fnllm_kernels import Backend, OutputGate, Recurrence, RecurrentRuns, Rule, derivatives
from fnllm_kernels.paging import Arena, Tables

PROJECTION_TILE = 128  # The input projection is padded to a multiple of so many outputs.


@dataclasses.dataclass(frozen=True)
class Recurrent:
    """The input projection holds the recurrence's inputs, then padding, then the gate."""

    recurrence: Recurrence
    gate: OutputGate
    norm_eps: float
    bias: bool = False  # Of the projections in and out.
    conv_bias: bool = False
    # If set, the projection has no decay, and ends in so many columns for it and for the gate. A
    # second product widens each.
    rank: int | None = None
    devices_per_norm: int = 1  # Over which the heads of one norm are spread.

    rope: ClassVar[None] = None

    @property
    def inner_width(self) -> int:
        return self.recurrence.heads * self.recurrence.value_dim

    @property
    def columns(self) -> int:
        """The input projection's outputs."""
        inputs, gates = self.recurrence.inputs, self.inner_width
        if self.rank:
            inputs, gates = inputs - self.recurrence.decay_channels, 2 * self.rank
        return ceil_div(inputs + gates, PROJECTION_TILE) * PROJECTION_TILE

    @property
    def cache(self) -> StateCacheSpec:
        return StateCacheSpec(self.recurrence)

    @staticmethod
    def planner(
        batch: ForwardBatch, tokens: int, arena: Arena, tables: Tables, backend: Backend
    ) -> PyTree:
        row, first, size = batch.runs
        if isinstance(batch, GroupedBatch):
            return recurrent_groups.plan(batch.runs, tables[row, 0], tokens, backend)
        runs = RecurrentRuns(tables[row, 0], first == 0, batch.replay, size, batch.keep)
        return kernels.plan_recurrence(runs, tokens=tokens, backend=backend)

    def weights(self, width: int, devices: int) -> Weights:
        sizes, is_mamba = self.recurrence, self.recurrence.rule is Rule.MAMBA2
        key, value = (sizes.groups, sizes.key_dim), (sizes.heads, sizes.value_dim)
        decay, scalar = (sizes.heads, sizes.decay_channels // sizes.heads), (sizes.heads, 1)

        def float32(heads: Heads, dummy: tuple[float, float], shared: bool = False) -> WeightSpec:
            """Some checkpoints keep these few in float32. An error in a decay compounds."""
            partition = None if shared else Partition(0, by_heads(devices, heads))
            return WeightSpec((heads[0] * heads[1],), partition, always_float32=True, dummy=dummy)

        conv = by_heads(devices, key, key, value)
        # With these dummy rates and steps a state lasts from a few tokens to a thousand.
        recurrence = {
            "conv": WeightSpec(
                (sizes.conv_width, sizes.conv_channels), Partition(1, conv), dummy=(0, 0.9)
            ),
            "log_rate": float32(scalar, (0, 1.5)),
            "step_bias": float32(decay, (-4.5, 2)),
        }
        if self.conv_bias:
            recurrence["conv_bias"] = WeightSpec((sizes.conv_channels,), Partition(0, conv))
        if is_mamba:
            recurrence["skip"] = float32(scalar, (1, 0.25))
        # Mamba-2 norms the heads of a group together. The others' heads share one scale.
        by_group = sizes.groups, self.inner_width // sizes.groups
        norm = by_group if is_mamba else (1, sizes.value_dim)
        inputs = key, key, value, *[decay] * (not self.rank), *[scalar] * (not is_mamba)
        weights = {
            "in": column_parallel(self.columns, width, self.bias, self._outputs(devices, inputs)),
            "recurrence": recurrence,
            "gate_norm": float32(norm, (1, 0.25), shared=not is_mamba),
            "out": row_parallel(width, self.inner_width, self.bias, by_heads(devices, value)),
        }
        for name, heads in [("decay", decay), ("gate", value)] if self.rank else []:
            shape = heads[0] * heads[1], self.rank or 0
            weights[name] = WeightSpec(shape, Partition(0, by_heads(devices, heads)))
        return weights

    def shard(self, devices: int) -> Self:
        sizes = self.recurrence
        # Heads of zeros would change the norm of their group.
        if sizes.heads % devices or (sizes.groups % devices and devices % sizes.groups):
            raise InputError(
                f"{devices} devices cannot share the model's {sizes.heads} recurrent heads in "
                f"{sizes.groups} groups; use a tensor_parallel_size that divides {sizes.groups}"
            )
        heads, groups = sizes.heads // devices, max(sizes.groups // devices, 1)
        local = dataclasses.replace(sizes, heads=heads, groups=groups)
        per_norm = max(devices // sizes.groups, 1) if sizes.rule is Rule.MAMBA2 else 1
        return dataclasses.replace(self, recurrence=local, devices_per_norm=per_norm)

    def cost(self, width: int) -> Cost:
        return Cost(activation_width=self.columns)

    def apply(
        self, weights: Weights, context: BlockContext, arena: Arena, x: Hidden
    ) -> tuple[Arena, Hidden]:
        sizes = self.recurrence
        inputs = gates = context.linear(x, weights["in"])
        if self.rank:
            low_decay, low_gate = jnp.split(inputs[:, -2 * self.rank :], 2, axis=1)
            qkv, rest = jnp.split(inputs, [sizes.conv_channels], axis=1)
            decay = context.linear(low_decay, {"weight": weights["decay"]})
            inputs = jnp.concatenate([qkv, decay, rest], axis=1)
            gates = context.linear(low_gate, {"weight": weights["gate"]})
        mixed, arena = context.constant(self._recur, context, inputs, weights["recurrence"], arena)
        if tree := context.tree:
            args = sizes, inputs, weights["recurrence"], tree.position
            plain = derivatives.recomputed(kernels.chunked_recurrence, *args)
            mixed = derivatives.with_gradient_of(tree.without_padding(mixed), plain)

        def gated_norm(mixed: Array, gates: Array) -> Array:
            groups = sizes.groups if sizes.rule is Rule.MAMBA2 else sizes.heads
            args = mixed.reshape(len(x), groups, -1), gates, weights["gate_norm"]
            normed = context.kernel(kernels.gate_output)(*args, gate=self.gate, eps=self.norm_eps)
            return normed.reshape(len(x), -1)

        if self.devices_per_norm > 1:
            gates = gates[:, -self.inner_width :]
            mixed = mesh.on_device_group(gated_norm, self.devices_per_norm, mixed, gates)
        else:
            mixed = gated_norm(mixed, gates)
        return arena, context.project_out(mixed, weights["out"])

    def _recur(
        self, context: BlockContext, inputs: Array, weights: Weights, arena: Arena
    ) -> tuple[Array, Arena]:
        sizes, place, drafts = self.recurrence, context.layer_offset, context.max_drafts

        def launch(x: Array, arena: Arena, plan: PyTree) -> tuple[Array, Arena]:
            args = sizes, x, weights, arena, place, plan
            return kernels.recur(*args, max_drafts=drafts, backend=context.backend)

        if not isinstance(context.plan, GroupedPlan):
            return launch(inputs, arena, context.plan)
        depth = kernels.state_sheets(sizes, drafts, arena.shape[1:], inputs.dtype)
        return recurrent_groups.recur(launch, inputs, arena, context.plan, place, depth)

    def _outputs(self, devices: int, inputs: tuple[Heads, ...]) -> Indices:
        """Each device's outputs of the input projection, with padding of its own."""
        sizes, first = self.recurrence, by_heads(devices, *inputs)
        gates = (1, 2 * self.rank) if self.rank else (sizes.heads, sizes.value_dim)
        last = by_heads(devices, gates)
        spare = self.shard(devices).columns - first.shape[1] - last.shape[1]
        padding = np.full((devices, spare), PADDING)
        return np.hstack([first, padding, last + self.columns - last.max() - 1])


def commit_drafts(
    layers: Iterable[tuple[Recurrence, Weights, int]],
    arena: Arena,
    runs: RecurrentRuns,
    max_drafts: int,
    backend: Backend,
) -> Arena:
    """Advances states by their buffered drafts. A layer is its spec, weights and offset."""
    rows = len(runs.size)
    plan = kernels.plan_recurrence(runs, tokens=rows, backend=backend)
    by_spec = collections.defaultdict(list)
    for spec, weights, offset in layers:
        by_spec[spec].append((weights["recurrence"], np.int32(offset)))

    def advance(spec: Recurrence, arena: Arena, layer: tuple[Weights, Array]) -> tuple[Arena, None]:
        (weights, offset), columns = layer, ceil_div(spec.inputs, PROJECTION_TILE) * PROJECTION_TILE
        args = spec, jnp.zeros((rows, columns), weights["conv"].dtype), weights, arena, offset, plan
        return kernels.recur(*args, max_drafts=max_drafts, backend=backend)[1], None

    for spec, group in by_spec.items():
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *group)
        arena, _ = jax.lax.scan(functools.partial(advance, spec), arena, stacked)
    return arena
