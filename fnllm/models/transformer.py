"""The forward pass: embedding, the loop over layers, the final norm and the head."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32, PyTree

import fnllm_kernels as kernels
from fnllm.arrays import Int, arange, count, segment_ids
from fnllm.models import kv_layout, mesh, persistent, rope
from fnllm.models.kv_layout import CROSS, ModelLayout
from fnllm.models.layers.base import BlockContext, ForwardBatch, Hidden, Planner, bind_kernel
from fnllm.models.layers.layer import Layer, ResidualState
from fnllm.models.layers.shared_kv import SharedKvAttention
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights, model_dtype
from fnllm_kernels import AttentionPlan, Backend, Ragged, SoftCap, TokenTree, derivatives
from fnllm_kernels.paging import Arena, Tables


class Jit(Protocol):
    """Wraps one part of the forward pass, which a caller may compile apart from the others."""

    def __call__(
        self, fn: Callable[..., PyTree], donate: tuple[int, ...] = ()
    ) -> Callable[..., PyTree]: ...


def no_jit(fn: Callable[..., PyTree], donate: tuple[int, ...] = ()) -> Callable[..., PyTree]:
    return fn


class Tokens(NamedTuple):
    """A ragged batch token by token. The first `live` are real."""

    live: Int
    run: Int32[Array, " tokens"]
    row: Int32[Array, " tokens"]
    position: Int32[Array, " tokens"]


class BatchMetadata(NamedTuple):
    """What all the layers share."""

    cos_sin: tuple[Float32[Array, "tokens 2 pairs"], ...]  # For each of `ropes`.
    live: Int
    position: Int32[Array, " tokens"]
    token_sheets: tuple[Int32[Array, " tokens"], ...]  # For each pool.
    token_offset: Int32[Array, " tokens"]
    plans: tuple[PyTree, ...]  # For each distinct planner and pool.
    lora_slot: Int32[Array, " tokens"] | None
    score_bias: Float32[Array, "distances heads"] | None
    tree: TokenTree | None = None  # As in `BlockContext`.
    layer_embeddings: tuple[Float[Array, "tokens size"], ...] = ()  # For each layer, if any.

    @property
    def decoding(self) -> bool:
        """Whether attention was planned in the decode layout."""
        return any(isinstance(x, AttentionPlan) and x.decoding for x in self.plans)


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    """All that is static in a layer. Layers with equal configs are traced and compiled once."""

    spec: Layer
    cos_sin: int | None  # These three are indices into `BatchMetadata`.
    plan: int
    cross_plan: int | None
    pool: int
    sheet_shape: tuple[int, ...]
    max_drafts: int
    devices: int
    backend: Backend


class BoundLayer(NamedTuple):
    """`apply` is `apply_layer` with the layer's config."""

    config: LayerConfig
    apply: Callable[..., tuple[Arena, ResidualState]]
    offset: np.int32


def flatten(runs: Ragged, tokens: int) -> Tokens:
    run, place = segment_ids(runs.size, tokens)
    live = count(runs.size)
    position = jnp.where(arange(tokens) < live, runs.first[run] + place, 0)
    return Tokens(live, run, runs.row[run], position)


@jax.named_scope("embed")
def embed(
    layout: ModelLayout,
    backend: Backend,
    weights: Weights,
    arena: Arena,
    tables: tuple[Tables, ...],
    rope_tables: tuple[Float32[Array, "length 2 pairs"], ...],
    batch: ForwardBatch,
    ids: Int32[Array, " tokens"],
) -> tuple[BatchMetadata, ResidualState]:
    """All that comes before the first layer."""
    metadata = batch_metadata(layout, backend, weights, arena, tables, rope_tables, batch, len(ids))
    model = layout.model
    embedded = look_up(model, backend, weights["embedding"], ids, model_dtype(weights))
    return first_state(model, backend, weights, metadata, ids, embedded)


def batch_metadata(
    layout: ModelLayout,
    backend: Backend,
    weights: Weights,
    arena: Arena,
    tables: tuple[Tables, ...],
    rope_tables: tuple[Float32[Array, "length 2 pairs"], ...],
    batch: ForwardBatch,
    tokens: int,
) -> BatchMetadata:
    def view(pool: int) -> tuple[Arena, Tables]:
        own, all_tables = kv_layout.view(layout.sheet_shapes[pool], arena, tables)
        return own, all_tables[pool]

    live, run, row, position = flatten(batch.runs, tokens)
    page, offset = jnp.divmod(position, arena.shape[3])
    bias = layout.model.position_bias
    return BatchMetadata(
        cos_sin=tuple(table[position] for table in rope_tables),
        live=live,
        position=position,
        token_sheets=tuple(view(pool)[1][row, page] for pool in range(len(tables))),
        token_offset=offset,
        plans=tuple(plan(batch, tokens, *view(pool), backend) for plan, pool in _planners(layout)),
        lora_slot=None if batch.lora_slot is None else batch.lora_slot[run],
        score_bias=weights["position_bias"][np.array(bias.table, np.int32)] if bias else None,
    )


def first_state(
    model: Model,
    backend: Backend,
    weights: Weights,
    metadata: BatchMetadata,
    ids: Int32[Array, " tokens"],
    embedded: Hidden,
) -> tuple[BatchMetadata, ResidualState]:
    """The first layer's input has the form of any other's. An update of zero stays so if normed."""
    first, residual = model.layers[0], embedded.astype(jnp.float32)
    if model.learned_positions:
        residual += weights["position_embedding"][metadata.position]
    if first.embedding:
        own, differentiable = weights["per_layer_embedding"], bool(metadata.tree)
        rows = look_up(model, backend, own["table"], ids, embedded.dtype, differentiable)
        batch = metadata.lora_slot, metadata.live, backend, differentiable
        vectors = first.embedding.embed(own, rows, embedded, *batch)
        metadata = metadata._replace(layer_embeddings=vectors)
    residual *= model.embedding_scale
    return metadata, without_update(model, residual, embedded, weights.get("final_norm"))


def without_update(
    model: Model, residual: Float32[Array, "tokens width"], update: Hidden, scale: PyTree
) -> ResidualState:
    """Of `update` and of `scale`, a norm's weight, only the types are read."""
    first, mixers = model.layers[0], (x.mixer for x in model.whole.layers)
    sharers = {x.group: x for x in mixers if isinstance(x, SharedKvAttention)}
    return ResidualState(
        residual,
        update=jnp.zeros_like(update),
        update_scale=jnp.zeros_like(scale) if first.ends_in_norm else None,
        total_gain=jnp.ones(1, jnp.float32) if first.output_gain else None,
        shared_kv=tuple(sharers[i].blank(len(update), update.dtype) for i in range(len(sharers))),
    )


def layer_configs(layout: ModelLayout, backend: Backend) -> list[LayerConfig]:
    model = layout.model
    rotations, planners = ropes(model), _planners(layout)

    def config(spec: Layer, pool: int) -> LayerConfig:
        cos_sin = None if spec.mixer.rope is None else rotations.index(spec.mixer.rope)
        plan = planners.index((spec.mixer.planner, pool))
        cross_plan = planners.index((spec.cross.planner, CROSS)) if spec.cross else None
        sizes = layout.sheet_shapes[pool], layout.max_drafts, model.devices
        return LayerConfig(spec, cos_sin, plan, cross_plan, pool, *sizes, backend)

    return [config(x, slot.pool) for x, slot in zip(model.layers, layout.layer_slots, strict=True)]


def bind_layers(layout: ModelLayout, backend: Backend, jit: Jit = no_jit) -> list[BoundLayer]:
    configs = layer_configs(layout, backend)
    distinct = {
        x: jit(functools.partial(apply_layer, x), donate=(4, 5)) for x in dict.fromkeys(configs)
    }
    slots = zip(configs, layout.layer_slots, strict=True)
    return [BoundLayer(x, distinct[x], np.int32(slot.offset)) for x, slot in slots]


def run_layers(
    layers: list[BoundLayer],
    weights: Weights,
    tables: tuple[Tables, ...],
    metadata: BatchMetadata,
    arena: Arena,
    state: ResidualState,
    after: Mapping[int, Callable[[ResidualState], ResidualState]] | None = None,
) -> tuple[Arena, ResidualState]:
    """The one loop over layers: for decoders and encoders, in inference and in training.

    `after` has a function for each layer whose output is to be read or edited.
    """
    configs, params, after = [x.config for x in layers], weights["layers"], after or {}
    for group in launch_groups(configs, params, len(state.residual), metadata.decoding, after):
        first = group[0]
        own_embedding = metadata.layer_embeddings[first : first + 1]
        rest = tables, metadata._replace(layer_embeddings=own_embedding), arena, state
        if len(group) == 1:
            with jax.named_scope(f"layer_{first}"):
                arena, state = layers[first].apply(params[first], layers[first].offset, *rest)
        else:
            own = [params[i] for i in group], [layers[i].offset for i in group]
            with jax.named_scope(f"layers_{first}_to_{group[-1]}"):
                arena, state = _apply_layers(tuple(configs[i] for i in group), *own, *rest)
        if group[-1] in after:
            state = after[group[-1]](state)
    return arena, state


def launch_groups(
    configs: list[LayerConfig],
    weights: list[Weights],
    tokens: int,
    decoding: bool,
    stops: Collection[int] = (),
) -> list[list[int]]:
    """The layers by launch, in a step of that size. Several go to the persistent kernel.

    A launch ends after each of the layers in `stops`.
    """
    has_one_view = len({x.sheet_shape for x in configs}) == 1  # Of the arena, as a launch has.

    @functools.cache
    def capacity(i: int) -> int:
        is_possible = configs[i].backend.is_pallas and decoding and configs[i].devices == 1
        is_supported = is_possible and persistent.supports(configs[i].spec, weights[i], tokens)
        return persistent.capacity(weights[i]) if is_supported and has_one_view else 1

    def groups(start: int, end: int) -> list[list[int]]:
        found = persistent.groups(kinds[start:end], lambda i: capacity(start + i))
        return [[start + i for i in group] for group in found]

    kinds, bounds = _kinds(configs, weights), sorted({0, len(configs), *(i + 1 for i in stops)})
    return [group for x in itertools.pairwise(bounds) for group in groups(*x)]


def _kinds(configs: Sequence[LayerConfig], weights: list[Weights]) -> list[Hashable]:
    """A checkpoint may quantise some layers and not others."""
    return [
        (config, jax.tree.structure(own), *((x.shape, x.dtype) for x in jax.tree.leaves(own)))
        for config, own in zip(configs, weights, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=0)
def apply_layer(
    config: LayerConfig,
    weights: Weights,
    offset: Int,
    tables: tuple[Tables, ...],
    metadata: BatchMetadata,
    arena: Arena,
    state: ResidualState,
) -> tuple[Arena, ResidualState]:
    view, tables = kv_layout.view(config.sheet_shape, arena, tables)
    context = block_context(config, offset, tables, metadata)
    view, state = config.spec.apply(weights, context, view, state)
    return view.reshape(arena.shape), state


@functools.partial(jax.jit, static_argnums=0)
def _apply_layers(
    configs: tuple[LayerConfig, ...],
    weights: list[Weights],
    offsets: list[Int],
    tables: tuple[Tables, ...],
    metadata: BatchMetadata,
    arena: Arena,
    state: ResidualState,
) -> tuple[Arena, ResidualState]:
    """`apply_layer` for several layers, in the persistent kernel."""
    period = configs[: persistent.period_of(_kinds(configs, weights))]
    view, tables = kv_layout.view(period[0].sheet_shape, arena, tables)
    contexts = [block_context(x, offsets[0], tables, metadata) for x in period]
    layers = [x.spec for x in period]
    view, state = persistent.apply_layers(layers, contexts, weights, offsets, view, state)
    return view.reshape(arena.shape), state


def block_context(
    config: LayerConfig, offset: Int, tables: tuple[Tables, ...], metadata: BatchMetadata
) -> BlockContext:
    def item(items: tuple[PyTree, ...], index: int | None) -> PyTree:
        return items[index] if items and index is not None else None

    return BlockContext(
        backend=config.backend,
        devices=config.devices,
        max_drafts=config.max_drafts,
        live=metadata.live,
        lora_slot=metadata.lora_slot,
        position=metadata.position,
        layer_embedding=item(metadata.layer_embeddings, 0),
        cos_sin=item(metadata.cos_sin, config.cos_sin),
        score_bias=metadata.score_bias,
        plan=item(metadata.plans, config.plan),
        table=item(tables, config.pool),
        cross_plan=item(metadata.plans, config.cross_plan),
        cross_table=item(tables, CROSS),
        layer_offset=offset,
        token_sheet=item(metadata.token_sheets, config.pool),
        token_offset=metadata.token_offset,
        tree=metadata.tree,
    )


@jax.named_scope("final_norm")
def final_norm(
    model: Model,
    backend: Backend,
    weights: Weights,
    live: Int,
    state: ResidualState,
    differentiable: bool = False,
) -> Hidden:
    """The head's input. It carries the logits' gain, which saves a pass over them."""
    last = model.layers[-1]
    if model.logit_gain != 1:
        offset = last.norm.offset
        weights = {
            name: (weights[name].astype(jnp.float32) + offset) * model.logit_gain - offset
            for name in last.norm.weights("final_norm", model.width)
        }
    norm = bind_kernel(kernels.add_rms_norm, live, backend, differentiable)
    return last.add_and_norm(norm, weights, "final_norm", state)[1]


@jax.named_scope("head")
def logits(
    model: Model,
    backend: Backend,
    weights: Weights,
    hidden: Hidden,
    live: Int | None = None,
    differentiable: bool = False,
) -> Float32[Array, "tokens padded_vocab"]:
    matmul = bind_kernel(kernels.matmul, live, backend, differentiable)
    cap = SoftCap(model.logit_cap) if model.logit_cap else None
    scores = matmul(hidden, weights[model.head_name], dtype=jnp.float32, activation=cap)
    scores = mesh.all_gather(scores, model.devices)[:, : model.padded_vocab]
    if model.padded_vocab == model.vocab_size:
        return scores
    return jnp.where(arange(model.padded_vocab) < model.vocab_size, scores, -jnp.inf)


def ropes(model: Model) -> tuple[rope.Rope, ...]:
    """The model's distinct rotations, in the order that `embed` takes their tables."""
    return tuple(dict.fromkeys(x.mixer.rope for x in model.layers if x.mixer.rope))


def look_up(
    model: Model,
    backend: Backend,
    embedding: Float[Array, "vocab width"],
    ids: Int32[Array, " tokens"],
    dtype: DTypeLike,
    differentiable: bool = False,
) -> Hidden:
    if differentiable:
        exact = derivatives.constant(look_up, model, backend, embedding, ids, dtype)
        plain = look_up(model, Backend.DIFFERENTIABLE, embedding, ids, dtype)
        return derivatives.with_gradient_of(exact, plain)
    if model.devices == 1:
        return kernels.embed(embedding, ids, dtype=dtype, backend=backend)
    local_ids = ids - mesh.axis_index(model.devices) * len(embedding)
    is_local = (local_ids >= 0) & (local_ids < len(embedding))
    rows = kernels.embed(embedding, local_ids, dtype=dtype, backend=backend)
    return mesh.all_reduce(jnp.where(is_local[:, None], rows, 0), model.devices)


def _planners(layout: ModelLayout) -> tuple[tuple[Planner, int], ...]:
    """The distinct planners, each with the pool whose page tables it reads."""
    layers = layout.model.layers
    own = ((x.mixer.planner, slot.pool) for x, slot in zip(layers, layout.layer_slots, strict=True))
    return tuple(dict.fromkeys([*own, *((x.cross.planner, CROSS) for x in layers if x.cross)]))
