"""The part of a layer that looks at other tokens: attention, or a recurrence."""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

import fnllm_kernels as kernels
from fnllm.arrays import Int, ceil_div
from fnllm.models import mesh
from fnllm.models.context import Context, Hidden, LayerConfig, linear
from fnllm.models.placement import CROSS, Placement
from fnllm.models.spec import PROJECTION_TILE, Attention, LatentAttention, Recurrent, Weights
from fnllm_kernels import Backend, Gate, Recurrence, Turns
from fnllm_kernels.paging import Arena, Tables


def mix(
    kind: LayerConfig,
    weights: Weights,
    place: Int,
    table: Tables,
    context: Context,
    arena: Arena,
    x: Hidden,
) -> tuple[Arena, Hidden]:
    spec = kind.spec.mixer
    if isinstance(spec, Attention):
        arena, mixed = _attend(spec, kind, weights, place, table, context, arena, x)
    elif isinstance(spec, LatentAttention):
        arena, mixed = _attend_to_latents(spec, kind, weights, place, table, context, arena, x)
    else:
        arena, mixed = _recur(spec, kind, weights, place, context, arena, x)
    return arena, _project_out(kind, context, mixed, weights["out"])


def attend_to_source(
    kind: LayerConfig, weights: Weights, place: Int, context: Context, arena: Arena, x: Hidden
) -> Hidden:
    """Cross attention, to what `store_source` has left in the arena."""
    spec, table = kind.spec.cross, context.cross_table
    assert spec and kind.cross_plan is not None and table is not None
    q = linear(kind, context, x, **weights["cross_q"]).reshape(len(x), spec.heads, -1)
    args = q, arena, place, table, context.plans[kind.cross_plan]
    mixed = kernels.paged_attention(*args, scale=spec.scale, backend=kind.backend)
    return _project_out(kind, context, mixed, weights["cross_out"])


def store_source(
    kind: LayerConfig, weights: Weights, place: Int, context: Context, arena: Arena, encoded: Hidden
) -> Arena:
    """Writes a decoder layer's cross keys and values. `context` is the encoder's."""
    assert kind.spec.cross
    kv = linear(kind, context, encoded, **weights["cross_kv"])
    kv = kv.reshape(len(kv), -1, kind.spec.cross.head_dim)
    where = arena, place, context.sheets[CROSS], context.offset
    return kernels.rotate_and_store(
        kv, None, None, *where, eps=kind.eps, live=context.live, backend=kind.backend
    )[1]


def fold(
    placement: Placement, backend: Backend, weights: Weights, arena: Arena, turns: Turns
) -> Arena:
    """Takes taped inputs into the states of all the recurrent layers. The turns have no tokens."""
    runs, dtype = len(turns.size), weights["embedding"].dtype
    plan = kernels.plan_recurrence(turns, tokens=runs, backend=backend)
    alike = collections.defaultdict(list)
    layers = zip(placement.model.layers, placement.homes, weights["layers"], strict=True)
    for spec, (_, place), own in layers:
        if isinstance(spec.mixer, Recurrent):
            alike[spec.mixer].append((own["recurrence"], np.int32(place)))

    def one(spec: Recurrence, arena: Arena, layer: tuple[Weights, Int]) -> tuple[Arena, None]:
        unread = jnp.zeros((runs, ceil_div(spec.inputs, PROJECTION_TILE) * PROJECTION_TILE), dtype)
        own, place = layer
        args = spec, unread, own, arena, place, plan
        return kernels.recur(*args, tape=placement.tape, backend=backend)[1], None

    for mixer, group in alike.items():
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *group)
        arena, _ = lax.scan(functools.partial(one, mixer.recurrence), arena, stacked)
    return arena


def _attend(
    spec: Attention,
    kind: LayerConfig,
    weights: Weights,
    place: Int,
    table: Tables,
    context: Context,
    arena: Arena,
    x: Hidden,
) -> tuple[Arena, Float[Array, "tokens heads head_dim"]]:
    assert kind.plan is not None
    projected, backend = linear(kind, context, x, **weights["qkv"]), kind.backend
    qkv, spare = projected.reshape(len(x), -1, spec.head_dim), spec.heads * spec.gated
    rotation = weights.get("qk_norm"), None if kind.rope is None else context.cos_sin[kind.rope]
    common: Any = {"eps": kind.eps, "scale_offset": kind.norm_offset, "live": context.live}
    if backend is Backend.PLAIN:
        heads = kernels.rotate(qkv[:, : -spare or None], *rotation, spec.kv_heads, **common)
        mixed = kernels.whole_attention(*heads, scale=spec.scale, window=spec.window)
    else:
        where = arena, place, context.sheets[kind.pool], context.offset
        q, arena = kernels.rotate_and_store(
            qkv, *rotation, *where, **common, spare_heads=spare, backend=backend
        )
        args = q, arena, place, table, context.plans[kind.plan]
        mixed = kernels.paged_attention(*args, scale=spec.scale, bias=context.bias, backend=backend)
    return arena, _gate(Gate.SIGMOID, kind, context, mixed, projected) if spec.gated else mixed


def _attend_to_latents(
    spec: LatentAttention,
    kind: LayerConfig,
    weights: Weights,
    place: Int,
    table: Tables,
    context: Context,
    arena: Arena,
    x: Hidden,
) -> tuple[Arena, Float[Array, "tokens heads value_dim"]]:
    assert kind.plan is not None
    common: Any = {"live": context.live, "backend": kind.backend}
    projected = linear(kind, context, x, **weights["in"])
    q = projected[:, : spec.query_rank or spec.query_width]
    if spec.query_rank:
        nothing = jnp.zeros(q.shape, jnp.float32)
        _, q = kernels.add_rms_norm(nothing, q, weights["query_norm"], eps=spec.norm_eps, **common)
        q = linear(kind, context, q, **weights["query"])
    q, up = q.reshape(len(x), spec.heads, -1), weights["kv_up"]
    absorbed = kernels.head_matmul(q, up, range(spec.key_dim), transposed=True, **common)
    cos_sin = None if kind.rope is None else context.cos_sin[kind.rope]
    args = q, projected, weights["latent_norm"], cos_sin
    if kind.backend is Backend.PLAIN:
        rotated, key = kernels.rotate_latent(*args, spec.rotary_dim, None, spec.norm_eps)
        q = jnp.concatenate([absorbed, rotated], axis=2)
        mixed = kernels.whole_attention(
            q, key, key[..., : spec.rank], scale=spec.scale, window=None
        )
    else:
        where = arena, place, context.sheets[kind.pool], context.offset
        rotated, arena = kernels.rotate_and_store_latent(*args, *where, eps=spec.norm_eps, **common)
        q, plan = jnp.concatenate([absorbed, rotated], axis=2), context.plans[kind.plan]
        mixed = kernels.paged_attention(
            q,
            arena,
            place,
            table,
            plan,
            scale=spec.scale,
            value_dim=spec.rank,
            backend=kind.backend,
        )
    return arena, kernels.head_matmul(mixed, up, range(spec.key_dim, up.shape[1]), **common)


def _recur(
    spec: Recurrent,
    kind: LayerConfig,
    weights: Weights,
    place: Int,
    context: Context,
    arena: Arena,
    x: Hidden,
) -> tuple[Arena, Float[Array, "tokens heads*value_dim"]]:
    inputs = gates = linear(kind, context, x, **weights["in"])
    if spec.rank:
        low_decay, low_gate = jnp.split(inputs[:, -2 * spec.rank :], 2, axis=1)
        qkv, rest = jnp.split(inputs, [spec.recurrence.conv_channels], axis=1)
        decay = linear(kind, context, low_decay, weights["decay"])
        inputs = jnp.concatenate([qkv, decay, rest], axis=1)
        gates = linear(kind, context, low_gate, weights["gate"])
    if kind.backend is Backend.PLAIN:
        mixed = kernels.whole_recurrence(spec.recurrence, inputs, weights["recurrence"])
    else:
        args = inputs, weights["recurrence"], arena, place, context.turns
        mixed, arena = kernels.recur(spec.recurrence, *args, tape=kind.tape, backend=kind.backend)

    def gated(mixed: Array, gates: Array) -> Array:
        mixed = mixed.reshape(len(x), spec.norm_groups, -1)
        return _gate(spec.gate, kind, context, mixed, gates, weights["gate_norm"]).reshape(
            len(x), -1
        )

    if spec.sharers > 1:
        return arena, mesh.jointly(gated, spec.sharers, mixed, gates[:, -spec.width :])
    return arena, gated(mixed, gates)


def _project_out(kind: LayerConfig, context: Context, mixed: Array, weights: Weights) -> Hidden:
    return mesh.total(linear(kind, context, mixed.reshape(len(mixed), -1), **weights), kind.devices)


def _gate(gate: Gate, kind: LayerConfig, context: Context, *args: Array) -> Array:
    return kernels.gate_output(
        *args, gate=gate, eps=kind.eps, live=context.live, backend=kind.backend
    )
