"""The forward pass over a ragged batch and the paged arena."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

import fnllm_kernels as kernels
from fnllm.arrays import Int, arange, count, locate
from fnllm.models.placement import Placement
from fnllm.models.spec import Layer, Model, Rope, Weights
from fnllm_kernels import AttentionPlan, Backend, Ragged
from fnllm_kernels.paging import Arena, Tables

Hidden = Float[Array, "tokens width"]


class Tokens(NamedTuple):
    """A ragged batch token by token. The first `live` are real."""

    live: Int
    run: Int32[Array, " tokens"]
    row: Int32[Array, " tokens"]
    position: Int32[Array, " tokens"]


class Context(NamedTuple):
    """What the layers need to know about the batch."""

    live: Int
    cos_sin: tuple[Float32[Array, "tokens 2 pairs"], ...]  # For each of `ropes`.
    sheets: tuple[Int32[Array, " tokens"], ...]  # Where its page begins, for each pool.
    offset: Int32[Array, " tokens"]
    plans: tuple[AttentionPlan, ...]  # For each of `_patterns`.


class Stream(NamedTuple):
    """What passes from layer to layer. The last update is kept apart, for the next norm to add."""

    arena: Arena
    residual: Float32[Array, "tokens width"]
    update: Hidden
    update_scale: Float[Array, " width"] | None  # Of the update's own norm, if it has one.


@dataclasses.dataclass(frozen=True)
class Kind:
    """All that is static in a layer. Layers of one kind are traced and lowered once."""

    spec: Layer
    eps: float
    norm_offset: float
    rope: int
    plan: int
    pool: int
    backend: Backend


def spread(runs: Ragged, size: int) -> Tokens:
    run, place = locate(runs.size, size)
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
) -> tuple[Stream, Context]:
    """`replay` and `keep` are for recurrent layers, as in `Turns`."""
    live, _, row, position = spread(runs, len(ids))
    cos_sin = tuple(table[position] for table in rope_tables)
    page, offset = jnp.divmod(position, arena.shape[3])
    sheets = tuple(table[row, page] for table in tables)
    plan = functools.partial(kernels.plan_attention, tokens=len(ids), arena=arena, backend=backend)
    plans = tuple(plan(runs, heads=heads, window=window) for heads, window in _patterns(model))
    rows = weights["embedding"][ids]
    # An update of zero stays zero when normed, so the first layer is like any other.
    update_scale = jnp.zeros_like(weights["final_norm"]) if model.post_norms else None
    residual = rows.astype(jnp.float32) * model.embedding_scale
    stream = Stream(arena, residual, jnp.zeros_like(rows), update_scale)
    return stream, Context(live, cos_sin, sheets, offset, plans)


def stack(placement: Placement, backend: Backend) -> list[tuple[Kind, np.int32]]:
    """Each layer's kind, and its place in the pages of its pool."""
    model = placement.model
    rotations, patterns = ropes(model), _patterns(model)

    def describe(index: int, spec: Layer) -> tuple[Kind, np.int32]:
        pool, place = placement.homes[index]
        rope = rotations.index(spec.mixer.rope)
        plan = patterns.index((spec.mixer.heads, spec.mixer.window))
        kind = Kind(spec, model.norm_eps, model.norm_offset, rope, plan, pool, backend)
        return kind, np.int32(place)

    return [describe(index, spec) for index, spec in enumerate(model.layers)]


@functools.partial(jax.jit, static_argnums=0)
def layer(
    kind: Kind, weights: Weights, place: Int, table: Tables, context: Context, stream: Stream
) -> Stream:
    live, backend = context.live, kind.backend
    norm = functools.partial(
        kernels.add_rms_norm,
        eps=kind.eps,
        scale_offset=kind.norm_offset,
        live=live,
        backend=backend,
    )
    residual, x = norm(stream.residual, stream.update, weights["mixer_norm"], stream.update_scale)
    arena, update = _attention(kind, weights, place, table, context, stream.arena, x)
    residual, x = norm(residual, update, weights["mlp_norm"], weights.get("mixer_post_norm"))
    activation = kind.spec.feed_forward.activation
    x = kernels.gated_matmul(
        x, **weights["gate_up"], activation=activation, live=live, backend=backend
    )
    update = kernels.matmul(x, **weights["down"], dtype=x.dtype, backend=backend)
    return Stream(arena, residual, update, weights.get("mlp_post_norm"))


def final_norm(model: Model, backend: Backend, weights: Weights, live: Int, x: Stream) -> Hidden:
    args = x.residual, x.update, weights["final_norm"], x.update_scale
    eps, offset = model.norm_eps, model.norm_offset
    return kernels.add_rms_norm(*args, eps=eps, scale_offset=offset, live=live, backend=backend)[1]


def logits(
    model: Model, backend: Backend, weights: Weights, hidden: Hidden
) -> Float32[Array, "tokens padded_vocab"]:
    head = weights["embedding" if model.tied_head else "head"]
    scores = kernels.matmul(hidden, head, dtype=jnp.float32, backend=backend)
    if model.padded_vocab == model.vocab_size:
        return scores
    return jnp.where(arange(model.padded_vocab) < model.vocab_size, scores, -jnp.inf)


def ropes(model: Model) -> tuple[Rope, ...]:
    """The model's distinct rotations, in the order that `embed` takes their tables."""
    return tuple(dict.fromkeys(layer.mixer.rope for layer in model.layers))


def _patterns(model: Model) -> tuple[tuple[int, int | None], ...]:
    """The distinct pairs of heads and window. Layers that agree in both share a plan."""
    return tuple(dict.fromkeys((x.mixer.heads, x.mixer.window) for x in model.layers))


def _attention(
    kind: Kind,
    weights: Weights,
    place: Int,
    table: Tables,
    context: Context,
    arena: Arena,
    x: Hidden,
) -> tuple[Arena, Hidden]:
    spec, backend = kind.spec.mixer, kind.backend
    linear = functools.partial(kernels.matmul, dtype=x.dtype, backend=backend)
    q, arena = kernels.rotate_and_store(
        linear(x, **weights["qkv"]).reshape(len(x), -1, spec.head_dim),
        weights.get("qk_norm"),
        context.cos_sin[kind.rope],
        arena,
        place,
        context.sheets[kind.pool],
        context.offset,
        eps=kind.eps,
        scale_offset=kind.norm_offset,
        live=context.live,
        backend=backend,
    )
    plan, scale = context.plans[kind.plan], spec.score_scale or spec.head_dim**-0.5
    mixed = kernels.paged_attention(q, arena, place, table, plan, scale=scale, backend=backend)
    return arena, linear(mixed.reshape(len(x), -1), **weights["out"])
