"""The forward pass over a ragged batch and the paged arena."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

import fnllm_kernels as kernels
from fnllm.arrays import Int, arange, count, locate
from fnllm.cache.layout import Layout
from fnllm.models.spec import Layer, Model, Rope, Weights
from fnllm_kernels import Backend, Ragged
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
    units: tuple[Int32[Array, " tokens"], ...]  # For each lane.
    offset: Int32[Array, " tokens"]
    work: dict[int, Any]  # For each number of heads.


class Stream(NamedTuple):
    """What passes from layer to layer. The last update is kept apart, for the next norm to add."""

    arena: Arena
    residual: Float32[Array, "tokens width"]
    update: Hidden


@dataclasses.dataclass(frozen=True)
class Kind:
    """All that is static in a layer. Layers of one kind are traced and lowered once."""

    spec: Layer
    eps: float
    rope: int
    lane: int
    backend: Backend


def spread(runs: Ragged, size: int) -> Tokens:
    run, place = locate(runs.size, size)
    live = count(runs.size)
    position = jnp.where(arange(size) < live, runs.first[run] + place, 0)
    return Tokens(live, run, runs.row[run], position)


def embed(
    model: Model,
    layout: Layout,
    backend: Backend,
    weights: Weights,
    arena: Arena,
    tables: tuple[Tables, ...],
    rope_tables: tuple[Float32[Array, "length 2 pairs"], ...],
    runs: Ragged,
    ids: Int32[Array, " tokens"],
) -> tuple[Stream, Context]:
    live, _, row, position = spread(runs, len(ids))
    cos_sin = tuple(table[position] for table in rope_tables)
    page, offset = jnp.divmod(position, layout.page_size)
    units = tuple(table[row, page] for table in tables)
    plan = functools.partial(kernels.plan_attention, tokens=len(ids), arena=arena, backend=backend)
    work = {heads: plan(runs, heads=heads) for heads in {x.mixer.heads for x in model.layers}}
    update = weights["embedding"][ids]
    stream = Stream(arena, jnp.zeros(update.shape, jnp.float32), update)
    return stream, Context(live, cos_sin, units, offset, work)


def stack(model: Model, layout: Layout, backend: Backend) -> list[tuple[Kind, np.int32]]:
    """Each layer's kind, and its place in the units of its lane."""
    rotations, homes = ropes(model), map(layout.home, range(len(model.layers)))
    return [
        (Kind(x, model.norm_eps, rotations.index(x.mixer.rope), lane, backend), np.int32(place))
        for x, (lane, place) in zip(model.layers, homes, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=0)
def layer(
    kind: Kind, weights: Weights, place: Int, table: Tables, context: Context, stream: Stream
) -> Stream:
    live, backend = context.live, kind.backend
    norm = functools.partial(kernels.add_rms_norm, eps=kind.eps, live=live, backend=backend)
    residual, x = norm(stream.residual, stream.update, weights["mixer_norm"])
    arena, update = _attention(kind, weights, place, table, context, stream.arena, x)
    residual, x = norm(residual, update, weights["mlp_norm"])
    x = kernels.gated_matmul(x, **weights["gate_up"], live=live, backend=backend)
    update = kernels.matmul(x, **weights["down"], dtype=x.dtype, backend=backend)
    return Stream(arena, residual, update)


def final_norm(model: Model, backend: Backend, weights: Weights, live: Int, x: Stream) -> Hidden:
    scale, eps = weights["final_norm"], model.norm_eps
    return kernels.add_rms_norm(x.residual, x.update, scale, eps=eps, live=live, backend=backend)[1]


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
        context.units[kind.lane],
        context.offset,
        eps=kind.eps,
        live=context.live,
        backend=backend,
    )
    work, scale = context.work[spec.heads], spec.head_dim**-0.5
    mixed = kernels.paged_attention(q, arena, place, table, work, scale=scale, backend=backend)
    return arena, linear(mixed.reshape(len(x), -1), **weights["out"])
