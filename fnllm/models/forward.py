"""The forward pass over a ragged batch and the paged arena."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

import fnllm_kernels as kernels
from fnllm.arrays import Int, arange, count, locate
from fnllm.cache.layout import Layout
from fnllm.models.spec import Attention, Layer, Model, Rope, Weights
from fnllm_kernels import Backend, Ragged
from fnllm_kernels.paging import Arena, Tables

Hidden = Float[Array, "tokens width"]


class Tokens(NamedTuple):
    """A ragged batch token by token. The first `live` are real."""

    live: Int
    run: Int32[Array, " tokens"]
    row: Int32[Array, " tokens"]
    position: Int32[Array, " tokens"]


class _Context(NamedTuple):
    """What a layer needs to know about the batch."""

    live: Int
    cos_sin: Float32[Array, "tokens 2 pairs"]
    table: Tables
    unit: Int32[Array, " tokens"]
    offset: Int32[Array, " tokens"]
    work: Any


def spread(runs: Ragged, size: int) -> Tokens:
    run, place = locate(runs.size, size)
    live = count(runs.size)
    position = jnp.where(arange(size) < live, runs.first[run] + place, 0)
    return Tokens(live, run, runs.row[run], position)


def decoder(
    model: Model,
    layout: Layout,
    backend: Backend,
    weights: Weights,
    arena: Arena,
    tables: tuple[Tables, ...],
    rope_tables: tuple[Float32[Array, "length 2 pairs"], ...],
    runs: Ragged,
    ids: Int32[Array, " tokens"],
) -> tuple[Arena, Hidden]:
    """Runs `ids` through every layer, storing their keys and values, and through the final norm."""
    live, _, row, position = spread(runs, len(ids))
    cos_sin = {rope: table[position] for rope, table in zip(ropes(model), rope_tables, strict=True)}
    page, offset = jnp.divmod(position, layout.page_size)
    units = [table[row, page] for table in tables]
    work = {
        heads: kernels.plan_attention(
            runs, tokens=len(ids), heads=heads, arena=arena, backend=backend
        )
        for heads in {layer.mixer.heads for layer in model.layers}
    }

    update = weights["embedding"][ids]
    residual = jnp.zeros(update.shape, jnp.float32)
    for i, (spec, own) in enumerate(zip(model.layers, weights["layers"], strict=True)):
        lane, place = layout.home(i)
        mixer = spec.mixer
        context = _Context(
            live, cos_sin[mixer.rope], tables[lane], units[lane], offset, work[mixer.heads]
        )
        arena, residual, update = _layer(
            spec, model.norm_eps, backend, own, arena, jnp.int32(place), context, residual, update
        )
    _, hidden = kernels.add_rms_norm(
        residual, update, weights["final_norm"], eps=model.norm_eps, live=live, backend=backend
    )
    return arena, hidden


def logits(
    model: Model, backend: Backend, weights: Weights, hidden: Hidden
) -> Float32[Array, "tokens padded_vocab"]:
    head = weights["embedding" if model.tied_head else "head"]
    scores = kernels.matmul(hidden, head, dtype=jnp.float32, backend=backend)
    if model.padded_vocab == model.vocab_size:
        return scores
    return jnp.where(arange(model.padded_vocab) < model.vocab_size, scores, -jnp.inf)


def ropes(model: Model) -> tuple[Rope, ...]:
    """The model's distinct rotations, in the order that `decoder` takes their tables."""
    return tuple(dict.fromkeys(layer.mixer.rope for layer in model.layers))


# Jitted so that layers of one spec are traced and lowered once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _layer(
    spec: Layer,
    eps: float,
    backend: Backend,
    weights: Weights,
    arena: Arena,
    place: Int,
    context: _Context,
    residual: Float32[Array, "tokens width"],
    update: Hidden,
) -> tuple[Arena, Float32[Array, "tokens width"], Hidden]:
    """The residual comes and goes with its last update apart, for the next norm to add."""
    norm = functools.partial(kernels.add_rms_norm, eps=eps, live=context.live, backend=backend)
    residual, x = norm(residual, update, weights["mixer_norm"])
    arena, update = _attention(spec.mixer, eps, backend, weights, arena, place, context, x)
    residual, x = norm(residual, update, weights["mlp_norm"])
    x = kernels.gated_matmul(x, **weights["gate_up"], live=context.live, backend=backend)
    return arena, residual, kernels.matmul(x, **weights["down"], dtype=x.dtype, backend=backend)


def _attention(
    spec: Attention,
    eps: float,
    backend: Backend,
    weights: Weights,
    arena: Arena,
    place: Int,
    context: _Context,
    x: Hidden,
) -> tuple[Arena, Hidden]:
    linear = functools.partial(kernels.matmul, dtype=x.dtype, backend=backend)
    q, arena = kernels.rotate_and_store(
        linear(x, **weights["qkv"]).reshape(len(x), -1, spec.head_dim),
        weights.get("qk_norm"),
        context.cos_sin,
        arena,
        place,
        context.unit,
        context.offset,
        eps=eps,
        live=context.live,
        backend=backend,
    )
    mixed = kernels.paged_attention(
        q, arena, place, context.table, context.work, scale=spec.head_dim**-0.5, backend=backend
    )
    return arena, linear(mixed.reshape(len(x), -1), **weights["out"])
