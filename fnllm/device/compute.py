"""Runs a plan's batch through the model, and through the draft model if there is one."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int32

from fnllm.arrays import OUT_OF_RANGE, arange, count, segment_ids, zeros
from fnllm.device.state import DeviceConfig, DeviceState
from fnllm.models import forward as model
from fnllm.models.placement import Placement
from fnllm.models.spec import Weights
from fnllm.scheduler.plan import Batch
from fnllm_kernels import Ragged, Turns
from fnllm_kernels.paging import Tables

TARGET, DRAFT = 0, 1  # The models, in the order of their placements.


class Hidden(NamedTuple):
    """Final hidden states, and the runs that they came from."""

    runs: Ragged
    states: Float[Array, "n width"]


class ForwardInputs(NamedTuple):
    """Runs, and what recurrent layers do with each besides, as `Turns` explains."""

    runs: Ragged
    replay: Int32[Array, " runs"]
    keep: Int32[Array, " runs"]
    slot: Int32[Array, " runs"] | None = None  # Of each one's adapter. A draft model has none.
    decoding: bool = False  # Whether to favour runs of one token. It changes no bit.


def forward(
    config: DeviceConfig,
    weights: Weights,
    device: DeviceState,
    batch: Batch,
    tokens: int,
    decoding: bool = False,
) -> tuple[DeviceState, Hidden, Hidden]:
    """Computes the batch, padded to `tokens`. A row that has finished meanwhile is left out.

    Returns the states to `sample` from, of each run's last certain token and then its drafts, and
    those of every token, for `score`.
    """
    device = add_pages(device, batch)
    for which in reversed(range(len(config.placements))):
        work = work_for(which, device, batch, tokens)._replace(decoding=decoding)
        device, stream = through(config, which, weights, device, work, tokens)
    return device, *end(config, weights, device, work.runs, stream)


def add_pages(device: DeviceState, batch: Batch) -> DeviceState:
    grown = [
        table.at[batch.page_row, batch.page_place].set(sheets, mode="drop")
        for table, sheets in zip(device.tables, batch.page_sheets, strict=False)
    ]
    return device._replace(tables=(*grown, *device.tables[len(grown) :]))


def live_rows(device: DeviceState, batch: Batch, runs: int) -> tuple[Int32[Array, " runs"], Array]:
    """The rows of the first `runs` runs, with 0 for padding, and which have work."""
    row = jnp.where(batch.row == OUT_OF_RANGE, 0, batch.row)[:runs]
    return row, (batch.size[:runs] > 0) & ~device.sequences.done[row]


def work_for(which: int, device: DeviceState, batch: Batch, tokens: int) -> ForwardInputs:
    sequences, (row, live) = device.sequences, live_rows(device, batch, tokens)
    certain, drafts = live * (batch.size - batch.drafts)[:tokens], live * sequences.drafts[row]
    # A draft model that has just drafted has replayed already.
    replay = live * sequences.accepted[row] * ((which == TARGET) | (drafts == 0))
    runs = Ragged(row, sequences.computed[row], certain + drafts)
    return ForwardInputs(
        runs, replay, replay + certain, batch.slot[:tokens] if which == TARGET else None
    )


def through(
    config: DeviceConfig,
    which: int,
    weights: Weights,
    device: DeviceState,
    work: ForwardInputs,
    tokens: int,
) -> tuple[DeviceState, model.ResidualState]:
    """One model's layers."""
    placement = config.placements[which]
    stream, context = begin(config, which, weights, device, work, tokens)
    layers = zip(
        model.stack(placement, config.backend), weights_of(which, weights)["layers"], strict=True
    )
    for (kind, place), own in layers:
        stream = layer(placement, kind, own, place, device.tables[kind.pool], context, stream)
    return device._replace(arena=stream.arena), stream


def begin(
    config: DeviceConfig,
    which: int,
    weights: Weights,
    device: DeviceState,
    work: ForwardInputs,
    tokens: int,
) -> tuple[model.ResidualState, model.Context]:
    """`through` up to the first layer."""
    placement, flat = config.placements[which], model.spread(work.runs, tokens)
    stream, context = model.embed(
        placement.model,
        config.backend,
        weights_of(which, weights),
        *placement.view(device.arena, device.tables),
        device.rope_tables[which],
        work.runs,
        device.sequences.tokens[flat.row, flat.position],
        work.replay,
        work.keep,
        work.slot,
        device.sequences.source_length[work.runs.row],
        work.decoding,
    )
    return stream._replace(arena=device.arena), context


def layer(
    placement: Placement,
    kind: model.LayerConfig,
    weights: Weights,
    place: ArrayLike,
    table: Tables,
    context: model.Context,
    stream: model.ResidualState,
) -> model.ResidualState:
    """A layer, on its own model's view of the arena."""
    arena, (table,) = placement.view(stream.arena, (table,))
    new = model.layer(kind, weights, place, table, context, stream._replace(arena=arena))
    return new._replace(arena=new.arena.reshape(stream.arena.shape))


def end(
    config: DeviceConfig,
    weights: Weights,
    device: DeviceState,
    runs: Ragged,
    stream: model.ResidualState,
) -> tuple[Hidden, Hidden]:
    """`forward` from the last layer on."""
    every = model.final_norm(config.model, config.backend, weights, count(runs.size), stream)
    rows = config.sampled_rows(len(runs.row), len(every))
    drafts, run, place = spread_samples(config, device, runs, rows)
    last_certain = jnp.cumsum(runs.size) - drafts - 1
    return Hidden(runs, every[last_certain[run] + place]), Hidden(runs, every)


def spread_samples(
    config: DeviceConfig, device: DeviceState, runs: Ragged, n: int
) -> tuple[Int32[Array, " runs"], Int32[Array, " n"], Int32[Array, " n"]]:
    """Each run's drafts, and for `n` samples their run and the drafts that come before them."""
    if not config.speculation:
        return zeros(n), arange(n), zeros(n)
    drafts = (runs.size > 0) * device.sequences.drafts[runs.row]
    run, place = segment_ids(1 + drafts, n)
    return drafts, run, place * (run < len(drafts))


def fold(
    config: DeviceConfig, weights: Weights, device: DeviceState, accepted: Int32[Array, " rows"]
) -> DeviceState:
    """Advances each row's stored recurrent state by so many of its last drafts."""
    arena = device.arena
    for which, placement in enumerate(config.placements):
        view, tables = placement.view(arena, device.tables)
        turns = Turns(
            tables[-1][:, 0], jnp.zeros(len(accepted), bool), accepted, 0 * accepted, accepted
        )
        view = model.fold(placement, config.backend, weights_of(which, weights), view, turns)
        arena = view.reshape(arena.shape)
    return device._replace(arena=arena)


def weights_of(which: int, weights: Weights) -> Weights:
    return weights["draft"] if which == DRAFT else weights


def without_draft(weights: Weights) -> Weights:
    return {name: x for name, x in weights.items() if name != "draft"}
