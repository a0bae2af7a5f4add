"""The forward pass over a ragged batch and the paged arena."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

import fnllm_kernels as kernels
from fnllm.arrays import Int, arange, count, segment_ids
from fnllm.models import mesh
from fnllm.models.context import Context, Hidden, LayerConfig
from fnllm.models.feed_forward import feed_forward
from fnllm.models.mixers import attend_to_source, fold, mix
from fnllm.models.placement import CROSS, Placement
from fnllm.models.spec import Attention, LatentAttention, Layer, Model, Recurrent, Rope, Weights
from fnllm_kernels import Backend, Ragged, Turns
from fnllm_kernels.paging import Arena, Tables

__all__ = [
    "Context",
    "LayerConfig",
    "ResidualState",
    "embed",
    "final_norm",
    "first_stream",
    "fold",
    "layer",
    "logits",
    "ropes",
    "spread",
    "stack",
]


class Tokens(NamedTuple):
    """A ragged batch token by token. The first `live` are real."""

    live: Int
    run: Int32[Array, " tokens"]
    row: Int32[Array, " tokens"]
    position: Int32[Array, " tokens"]


class ResidualState(NamedTuple):
    """What passes from layer to layer. The last update is kept apart, for the next norm to add."""

    arena: Arena
    residual: Float32[Array, "tokens width"]
    update: Hidden
    update_scale: Float[Array, " width"] | None  # Of the update's own norm, if it has one.


class Pattern(NamedTuple):
    """Attention blocks that agree in these share a plan."""

    heads: int
    window: int | None
    causal: bool


def spread(runs: Ragged, size: int) -> Tokens:
    run, place = segment_ids(runs.size, size)
    live = count(runs.size)
    position = jnp.where(arange(size) < live, runs.first[run] + place, 0)
    return Tokens(live, run, runs.row[run], position)


def embed(
    model: Model,
    backend: Backend,
    weights: Weights,
    arena: Arena,
    tables: tuple[Tables, ...],
    rope_tables: tuple[Float32[Array, "length 2 pairs"], ...],
    runs: Ragged,
    ids: Int32[Array, " tokens"],
    replay: Int32[Array, " runs"],
    keep: Int32[Array, " runs"],
    slot: Int32[Array, " runs"] | None = None,
    source_length: Int32[Array, " runs"] | None = None,
    decoding: bool = False,
) -> tuple[ResidualState, Context]:
    """`replay` and `keep` are for recurrent layers, as in `Turns`. `slot` is each run's adapter.

    An encoder, and a decoder that has one, need `source_length`. `decoding` is `plan_attention`'s.
    """
    live, run, row, position = spread(runs, len(ids))
    cos_sin = tuple(table[position] for table in rope_tables)
    page, offset = jnp.divmod(position, arena.shape[3])
    sheets = tuple(table[row, page] for table in tables)
    plan = functools.partial(
        kernels.plan_attention, tokens=len(ids), arena=arena, decoding=decoding, backend=backend
    )
    plans = tuple(
        plan(runs, heads=heads, window=window, lengths=None if causal else source_length)
        for heads, window, causal in _patterns(model)
    )
    turns = None
    if any(isinstance(x.mixer, Recurrent) for x in model.layers):
        turns = Turns(tables[-1][runs.row, 0], runs.first == 0, replay, runs.size, keep)
        turns = kernels.plan_recurrence(turns, tokens=len(ids), backend=backend)
    stream = first_stream(model, weights, arena, _look_up(model, weights["embedding"], ids))
    slots = None if slot is None else slot[run]
    bias = None
    if model.position_bias:
        bias = weights["position_bias"][np.array(model.position_bias.table, np.int32)]
    cross_table = tables[CROSS] if model.encoder else None
    return stream, Context(cos_sin, live, sheets, offset, plans, turns, slots, bias, cross_table)


def first_stream(model: Model, weights: Weights, arena: Any, embedded: Hidden) -> ResidualState:
    # An update of zero stays zero when normed, so the first layer is like any other.
    update_scale = jnp.zeros_like(weights["final_norm"]) if model.post_norms else None
    residual = embedded.astype(jnp.float32) * model.embedding_scale
    return ResidualState(arena, residual, jnp.zeros_like(embedded), update_scale)


def stack(placement: Placement, backend: Backend) -> list[tuple[LayerConfig, np.int32]]:
    """Each layer's kind, and its place in the pages of its pool."""
    model = placement.model
    rotations, patterns = ropes(model), _patterns(model)

    def describe(index: int, spec: Layer) -> tuple[LayerConfig, np.int32]:
        pool, place = placement.homes[index]
        mixer, rope, plan = spec.mixer, None, None
        if not isinstance(mixer, Recurrent):
            rope = None if mixer.rope is None else rotations.index(mixer.rope)
            plan = patterns.index(_pattern(mixer))
        cross_plan = patterns.index(_pattern(spec.cross)) if spec.cross else None
        norms = model.norm_eps, model.norm_offset, model.update_gain
        kind = LayerConfig(
            spec, *norms, rope, plan, cross_plan, pool, placement.tape, model.devices, backend
        )
        return kind, np.int32(place)

    return [describe(index, spec) for index, spec in enumerate(model.layers)]


@functools.partial(jax.jit, static_argnums=0)
def layer(
    kind: LayerConfig,
    weights: Weights,
    place: Int,
    table: Tables,
    context: Context,
    stream: ResidualState,
) -> ResidualState:
    norm = functools.partial(
        kernels.add_rms_norm,
        eps=kind.eps,
        scale_offset=kind.norm_offset,
        update_gain=kind.update_gain,
        live=context.live,
        backend=kind.backend,
    )
    residual, x = norm(stream.residual, stream.update, weights["mixer_norm"], stream.update_scale)
    arena, update = mix(kind, weights, place, table, context, stream.arena, x)
    if kind.spec.cross:
        residual, x = norm(residual, update, weights["cross_norm"])
        update = attend_to_source(kind, weights, place, context, arena, x)
    residual, x = norm(residual, update, weights["mlp_norm"], weights.get("mixer_post_norm"))
    update = feed_forward(kind, weights, context, x)
    return ResidualState(arena, residual, update, weights.get("mlp_post_norm"))


def final_norm(
    model: Model, backend: Backend, weights: Weights, live: Int | None, x: ResidualState
) -> Hidden:
    """The head's input. It carries the logits' gain, which saves a pass over them."""
    scale, gain = weights["final_norm"], model.logit_gain
    if gain != 1:
        scale = (scale.astype(jnp.float32) + model.norm_offset) * gain - model.norm_offset
    return kernels.add_rms_norm(
        x.residual,
        x.update,
        scale,
        x.update_scale,
        eps=model.norm_eps,
        scale_offset=model.norm_offset,
        update_gain=model.update_gain,
        live=live,
        backend=backend,
    )[1]


def logits(
    model: Model, backend: Backend, weights: Weights, hidden: Hidden, live: Int | None = None
) -> Float32[Array, "tokens padded_vocab"]:
    head = weights["embedding" if model.tied_head else "head"]
    scores = kernels.matmul(hidden, head, dtype=jnp.float32, live=live, backend=backend)
    scores = mesh.side_by_side(scores, model.devices)[:, : model.padded_vocab]
    if model.padded_vocab == model.vocab_size:
        return scores
    return jnp.where(arange(model.padded_vocab) < model.vocab_size, scores, -jnp.inf)


def ropes(model: Model) -> tuple[Rope, ...]:
    """The model's distinct rotations, in the order that `embed` takes their tables."""
    return tuple(dict.fromkeys(x.rope for x in _attentions(model) if x.rope))


def _look_up(model: Model, embedding: Array, ids: Int32[Array, " tokens"]) -> Hidden:
    if model.devices == 1:
        return embedding[ids]
    own = ids - mesh.index(model.devices) * len(embedding)
    held = (own >= 0) & (own < len(embedding))
    return mesh.total(jnp.where(held[:, None], embedding[own], 0), model.devices)


def _pattern(spec: Attention | LatentAttention) -> Pattern:
    return Pattern(spec.heads, spec.window, spec.causal)


def _patterns(model: Model) -> tuple[Pattern, ...]:
    return tuple(dict.fromkeys(map(_pattern, _attentions(model))))


def _attentions(model: Model) -> list[Attention | LatentAttention]:
    blocks = (x for own in model.layers for x in (own.mixer, own.cross))
    return [x for x in blocks if isinstance(x, Attention | LatentAttention)]
