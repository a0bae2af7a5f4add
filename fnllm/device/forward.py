"""Runs a plan's batch through the model, and through the draft model if there is one."""

import functools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, PyTree

from fnllm.arrays import OUT_OF_RANGE, arange, count, segment_ids, zeros
from fnllm.device import pipeline
from fnllm.device.cascade import page_ids
from fnllm.device.pipeline import Activations, BatchTokens
from fnllm.device.state import DeviceConfig, DeviceState, HiddenStates
from fnllm.errors import InputError, error_context
from fnllm.models import kv_layout, mtp, transformer
from fnllm.models.hooked_layers import HookedLayers, LayerReadings, with_hooks
from fnllm.models.kv_layout import ModelLayout
from fnllm.models.layers import recurrent
from fnllm.models.layers.base import ForwardBatch, Hidden, StateCacheSpec
from fnllm.models.layers.layer import ResidualState
from fnllm.models.transformer import BatchMetadata, Jit, no_jit
from fnllm.models.weight_spec import Weights
from fnllm.scheduler.plan import Batch
from fnllm_kernels import Ragged, RecurrentRuns
from fnllm_kernels.persistent import MAX_TOKENS as MAX_PERSISTENT_TOKENS

TARGET, DRAFT = 0, 1  # The models, in the order of their layouts.

Forward = Callable[..., tuple[DeviceState, PyTree, PyTree, LayerReadings]]


def build_forward(
    config: DeviceConfig,
    tokens: int,
    decoding: bool = False,
    jit: Jit = no_jit,
    cascade: bool = False,
    readable: Collection[int] = (),
) -> Forward:
    """A function that computes a batch, padded to `tokens`, without the rows that have finished.

    It returns the states to `sample` from, of each run's last certain token and then its drafts,
    and those of every token, for `score`. Last come the hooks' outputs, and the residual stream
    after the `readable` layers, or after those of them that a call wants.

    In a pipeline, every stage but the first also takes the `Activations` that it has `received`.
    Every stage but the last returns the next one's, and None, in place of the two kinds of states.
    """
    decoding |= tokens <= MAX_PERSISTENT_TOKENS  # That kernel has only the decode layout.
    own_hooks = config.own_hooks

    def bind(which: int, layout: ModelLayout) -> tuple[int, Callable[..., PyTree], HookedLayers]:
        begin = functools.partial(_begin, config, which, tokens, decoding, cascade)
        layers = transformer.bind_layers(layout, config.backend, jit)
        hooks, read = (tuple(own_hooks.values()), readable) if which == TARGET else ((), ())
        hooked = with_hooks(layout.model, config.backend, layers, hooks, read, jit)
        return which, jit(begin, donate=(1,)), hooked

    models = [bind(*x) for x in reversed(list(enumerate(_run_together(config))))]
    end = jit(functools.partial(_end, config)) if config.model.is_last else None

    def forward(
        weights: Weights,
        device: DeviceState,
        batch: Batch,
        received: Activations | None = None,
        wanted: Collection[int] = readable,
        keep: Callable[[Array], PyTree] = lambda x: x,
    ) -> tuple[DeviceState, PyTree, PyTree, LayerReadings]:
        for which, begin, layers in models:
            device, computed, row, metadata, state = begin(weights, device, batch, received)
            args = weights_of(which, weights), device.tables, metadata, device.arena, state
            of_all = device.user.hook_arrays if device.user and which == TARGET else ()
            arrays = tuple(x for i, x in enumerate(of_all) if i in own_hooks)
            read = wanted if which == TARGET else ()
            arena, state, readings = layers(*args, arrays, row, read, keep)
            device = device._replace(arena=arena)
        if end is None:
            later = metadata.layer_embeddings[len(config.model.layers) :]
            return device, Activations(computed, state, later), None, readings
        last, every = end(weights, device, computed, state)
        return device, last, every, readings

    return forward


def is_persistent(config: DeviceConfig, weights: Weights, tokens: int) -> bool:
    """Whether `build_forward` puts some of the model's layers in the persistent kernel."""
    layers = transformer.layer_configs(config.model_layouts[TARGET], config.backend)
    stops = [x.layer for x in config.own_hooks.values()]
    groups = transformer.launch_groups(layers, weights["layers"], tokens, True, stops)
    return len(groups) < len(layers)


def run_model(
    config: DeviceConfig,
    which: int,
    weights: Weights,
    device: DeviceState,
    batch: ForwardBatch,
    tokens: int,
    hidden: Hidden | None = None,
) -> tuple[DeviceState, Hidden]:
    """One model alone, on runs of the caller's choice. It returns every token's hidden state.

    A head for multi-token prediction also takes each token's `hidden` state, and the next token.
    """
    layout, params = config.model_layouts[which], weights_of(which, weights)
    metadata, state = _embed(config, which, weights, device, batch, tokens, hidden is not None)
    if hidden is not None:
        state = mtp.first_state(layout.model, config.backend, params, metadata.live, state, hidden)
    layers = transformer.bind_layers(layout, config.backend)
    args = params, device.tables, metadata, device.arena, state
    arena, state = transformer.run_layers(layers, *args)
    hidden = transformer.final_norm(layout.model, config.backend, params, metadata.live, state)
    return device._replace(arena=arena), hidden


def observe(
    config: DeviceConfig, weights: Weights, device: DeviceState, every: HiddenStates
) -> DeviceState:
    """Shows the drafter a step that has been sampled."""
    if config.speculation and (own := config.speculation.drafter.observe):
        return with_drafters_part(config, "observe", device, own(config, weights, device, every))
    return device


def with_drafters_part(
    config: DeviceConfig, function: str, old: DeviceState, new: object
) -> DeviceState:
    """A drafter may change its own state, and the KV of its draft model."""
    if not isinstance(new, DeviceState):
        raise InputError(f"the drafter's {function} must return all of device, not a part")
    before, after = (jax.tree.map(_type_of, x.drafter) for x in (old, new))
    if before != after:
        raise InputError(f"the drafter's {function} turns its state from {before} into {after}")
    arena = new.arena if len(config.model_layouts) > 1 else old.arena
    return old._replace(arena=arena, drafter=new.drafter)


def check_drafter_output(function: str, value: Array, shape: tuple[int, ...]) -> Int32[Array, "*n"]:
    """A drafter function's result as int32. Anything but integers of `shape` is refused."""
    with error_context(f"the drafter's {function} must return integers of shape {shape}"):
        value = jnp.asarray(value)
        if value.shape != shape or not jnp.issubdtype(value.dtype, jnp.integer):
            raise ValueError(f"it gave {_type_of(value)}")
    return value.astype(jnp.int32)


def add_pages(device: DeviceState, batch: Batch) -> DeviceState:
    grown = [
        table.at[batch.page_row, batch.page_place].set(sheets, mode="drop")
        for table, sheets in zip(device.tables, batch.page_sheets, strict=False)
    ]
    return device._replace(tables=(*grown, *device.tables[len(grown) :]))


def live_rows(
    device: DeviceState, batch: Batch, runs: int
) -> tuple[Int32[Array, " runs"], Bool[Array, " runs"]]:
    """The rows of the first `runs` runs, with 0 for padding, and which have work."""
    row = jnp.where(batch.row == OUT_OF_RANGE, 0, batch.row)[:runs]
    return row, (batch.size[:runs] > 0) & ~device.sequences.done[row]


def sample_positions(
    config: DeviceConfig, device: DeviceState, runs: Ragged, n: int
) -> tuple[Int32[Array, " runs"], Int32[Array, " n"], Int32[Array, " n"]]:
    """Each run's drafts, and for `n` samples their run and the drafts that come before them."""
    if not config.speculation:
        return zeros(n), arange(n), zeros(n)
    drafts = (runs.size > 0) * device.sequences.drafts[runs.row]
    run, place = segment_ids(1 + drafts, n)
    return drafts, run, place * (run < len(drafts))


def commit_drafts(
    config: DeviceConfig, weights: Weights, device: DeviceState, accepted: Int32[Array, " rows"]
) -> DeviceState:
    """Advances each row's stored recurrent state by so many of its last drafts."""
    arena = device.arena
    for which, layout in enumerate(config.model_layouts):
        view, tables = kv_layout.view(layout.sheet_shape, arena, device.tables)
        sheet, fresh = tables[-1][:, 0], jnp.zeros(len(accepted), bool)
        runs = RecurrentRuns(sheet, fresh, accepted, 0 * accepted, accepted)
        caches = (x.mixer.cache for x in layout.model.layers)
        layers = zip(caches, weights_of(which, weights)["layers"], layout.layer_slots, strict=True)
        states = [
            (x.recurrence, own, at.offset) for x, own, at in layers if isinstance(x, StateCacheSpec)
        ]
        view = recurrent.commit_drafts(states, view, runs, layout.max_drafts, config.backend)
        arena = view.reshape(arena.shape)
    return device._replace(arena=arena)


def weights_of(which: int, weights: Weights) -> Weights:
    """A draft model with no embedding has the model's."""
    return {"embedding": weights["embedding"]} | weights["draft"] if which == DRAFT else weights


def without_draft(weights: Weights) -> Weights:
    return {name: x for name, x in weights.items() if name != "draft"}


def _type_of(x: Array) -> str:
    return f"{jnp.result_type(x)}{list(jnp.shape(x))}"


def _run_together(config: DeviceConfig) -> list[ModelLayout]:
    """A head for multi-token prediction has to wait for the sampler."""
    return [x for x in config.model_layouts if not isinstance(x.model, mtp.MtpHead)]


def _begin(
    config: DeviceConfig,
    which: int,
    tokens: int,
    decoding: bool,
    cascade: bool,
    weights: Weights,
    device: DeviceState,
    batch: Batch,
    received: Activations | None,
) -> tuple[
    DeviceState, Ragged | BatchTokens, Int32[Array, " tokens"] | None, BatchMetadata, ResidualState
]:
    """With the runs, or all that a later pipeline stage needs, and each token's row for hooks."""
    if which == len(_run_together(config)) - 1:  # The first to run.
        device = add_pages(device, batch)
    if received:
        device, (runs, replay, keep, _) = pipeline.follow(device, received.tokens), received.tokens
    else:
        runs, replay, keep = _runs(which, device, batch, tokens)
    lora_slot = batch.slot[:tokens] if which == TARGET else None
    source_length = device.sequences.source_length[runs.row]
    pages = page_ids(config.layout, device, runs) if cascade else None
    forward_batch = ForwardBatch(runs, replay, keep, lora_slot, source_length, decoding, pages)
    token_row = transformer.flatten(runs, tokens).row if config.user.hooks else None
    if received:
        tables = device.arena, device.tables, device.rope_tables[which]
        args = config.model_layouts[which], config.backend, weights, *tables, forward_batch, tokens
        metadata = transformer.batch_metadata(*args)
        inputs = metadata._replace(layer_embeddings=received.layer_embeddings), received.state
    else:
        inputs = _embed(config, which, weights, device, forward_batch, tokens)
    if config.model.is_last:
        return device, runs, token_row, *inputs
    if received:
        return device, received.tokens, token_row, *inputs
    computed = BatchTokens(runs, replay, keep, _token_ids(device, runs, tokens))
    return pipeline.advance(device, computed), computed, token_row, *inputs


def _runs(
    which: int, device: DeviceState, batch: Batch, tokens: int
) -> tuple[Ragged, Int32[Array, " runs"], Int32[Array, " runs"]]:
    """With their `replay` and `keep`."""
    sequences, (row, live) = device.sequences, live_rows(device, batch, tokens)
    certain, drafts = live * (batch.size - batch.drafts)[:tokens], live * sequences.drafts[row]
    # A draft model that has just drafted has replayed already.
    replay = live * sequences.accepted[row] * ((which == TARGET) | (drafts == 0))
    return Ragged(row, sequences.computed[row], certain + drafts), replay, replay + certain


def _token_ids(
    device: DeviceState, runs: Ragged, tokens: int, following: bool = False
) -> Int32[Array, " tokens"]:
    flat = transformer.flatten(runs, tokens)
    return device.sequences.tokens[flat.row, flat.position + 1 if following else flat.position]


def _embed(
    config: DeviceConfig,
    which: int,
    weights: Weights,
    device: DeviceState,
    batch: ForwardBatch,
    tokens: int,
    following: bool = False,
) -> tuple[BatchMetadata, ResidualState]:
    model = config.model_layouts[which], config.backend, weights_of(which, weights)
    ids = _token_ids(device, batch.runs, tokens, following)
    return transformer.embed(
        *model, device.arena, device.tables, device.rope_tables[which], batch, ids
    )


def _end(
    config: DeviceConfig, weights: Weights, device: DeviceState, runs: Ragged, state: ResidualState
) -> tuple[HiddenStates, HiddenStates]:
    states = transformer.final_norm(config.model, config.backend, weights, count(runs.size), state)
    rows, every = config.sampled_rows(len(runs.row), len(states)), HiddenStates(runs, states)
    drafts, run, place = sample_positions(config, device, runs, rows)
    last_certain = jnp.cumsum(runs.size) - drafts - 1
    return HiddenStates(runs, states[last_certain[run] + place]), every
