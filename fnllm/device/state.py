"""What the accelerator keeps between steps, and how rows get there."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

import fnllm_kernels as kernels
from fnllm.arrays import Int, arange, assign, locate, only, zeros
from fnllm.cache.layout import Layout
from fnllm.device import pages
from fnllm.models import forward, rope
from fnllm.models.placement import Placement
from fnllm.models.spec import Model
from fnllm.sampling import rules
from fnllm.sampling.rules import Rules
from fnllm.sampling.sampler import Seen
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.events import Arrivals
from fnllm.scheduler.plan import Copies, Moves
from fnllm_kernels import Backend
from fnllm_kernels.paging import Arena, Tables


@dataclasses.dataclass(frozen=True)
class DeviceConfig:
    layout: Layout
    placements: tuple[Placement, ...]
    dtype: np.dtype
    backend: Backend

    @property
    def model(self) -> Model:
        return self.placements[0].model


class Sequences(NamedTuple):
    """The device's own account of each row, which may be a step ahead of the scheduler's."""

    tokens: Int32[Array, "rows max_model_len"]
    prompt_length: Int32[Array, " rows"]
    length: Int32[Array, " rows"]
    limit: Int32[Array, " rows"]
    computed: Int32[Array, " rows"]
    done: Bool[Array, " rows"]
    seen: Seen


class Device(NamedTuple):
    arena: Arena
    tables: tuple[Tables, ...]  # One for each pool.
    rope_tables: tuple[Float32[Array, "max_model_len 2 pairs"], ...]
    sequences: Sequences
    rules: Rules


def rope_tables(config: DeviceConfig, sizes: SchedulerConfig) -> tuple[np.ndarray, ...]:
    return tuple(rope.table(x, sizes.max_model_len) for x in forward.ropes(config.model))


def init(config: DeviceConfig, sizes: SchedulerConfig, rope_tables: Any) -> Device:
    rows, length = sizes.rows, sizes.max_model_len
    dtype = kernels.storage_dtype(config.dtype, config.backend)
    return Device(
        arena=jnp.zeros(
            (sizes.units * config.layout.unit_sheets, *config.layout.sheet_shape), dtype
        ),
        tables=tuple(zeros(rows, sizes.max_pages) for _ in sizes.pages),
        rope_tables=tuple(map(jnp.array, rope_tables)),
        sequences=Sequences(
            tokens=zeros(rows, length),
            prompt_length=zeros(rows),
            length=zeros(rows),
            limit=zeros(rows),
            computed=zeros(rows),
            done=jnp.zeros(rows, bool),
            seen=zeros(rows, config.model.padded_vocab),
        ),
        rules=jax.tree.map(jnp.array, rules.blank(rows)),
    )


def enrol(device: Device, new: Arrivals) -> Device:
    """Stores the prompts and sampling rules of new requests."""
    real = arange(len(new.row)) < new.total
    row = only(real, new.row)
    owner, position = locate(real * new.length, len(new.tokens))
    place = only(owner < len(row), row[owner]), position
    sequences = assign(device.sequences, place, tokens=new.tokens)
    return device._replace(
        sequences=assign(sequences, row, prompt_length=new.length, limit=new.limit),
        rules=assign(device.rules, row, **new.rules._asdict()),
    )


def move(config: DeviceConfig, device: Device, moves: Moves) -> Device:
    """Starts rows: sets their lengths and page tables, and copies partly matching pages."""

    def start(i: Int, state: tuple[Sequences, tuple[Tables, ...]]) -> tuple[Sequences, tuple]:
        sequences, tables = state
        row, length, width = moves.row[i], moves.length[i], tables[0].shape[1]
        sheets = lax.dynamic_slice_in_dim(moves.sheets, moves.at[i], width, axis=1)
        seen = _seen(sequences, row, length)
        return (
            assign(
                sequences, row, length=length, computed=moves.computed[i], done=False, seen=seen
            ),
            tuple(table.at[row].set(own) for table, own in zip(tables, sheets, strict=True)),
        )

    sequences, tables = lax.fori_loop(0, moves.total, start, (device.sequences, device.tables))
    arena = device.arena
    for i, depth in enumerate(config.layout.depths):
        copies = Copies(moves.source[:, i], moves.destination[:, i])
        arena = pages.copy(depth, arena, copies, moves.copies)
    return device._replace(arena=arena, tables=tables, sequences=sequences)


def compact(config: DeviceConfig, device: Device, copies: Copies) -> Device:
    """Moves pages out of the units that their pool is giving up."""
    arena, tables = pages.relocate(config.layout, device.arena, device.tables, copies)
    return device._replace(arena=arena, tables=tables)


def _seen(sequences: Sequences, row: Int, length: Int) -> Int32[Array, " vocab"]:
    tokens, prompt_length = sequences.tokens[row], sequences.prompt_length[row]
    position = arange(len(tokens))
    prompt = only(position < prompt_length, tokens)
    output = only((position >= prompt_length) & (position < length), tokens)
    empty = zeros(sequences.seen.shape[1])
    return empty.at[prompt].set(1, mode="drop").at[output].add(2, mode="drop")
