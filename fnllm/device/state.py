"""What the accelerator keeps between steps, and how rows get there."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float32, Int32

import fnllm_kernels as kernels
from fnllm.arrays import Int, arange, assign, mask_index, segment_ids, zeros
from fnllm.cache.layout import Layout
from fnllm.device import pages
from fnllm.models import forward, rope
from fnllm.models.placement import Placement
from fnllm.models.spec import Model
from fnllm.sampling import rules
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.events import Arrivals
from fnllm.scheduler.plan import Copies, Moves
from fnllm_kernels import Backend, SamplingTensors, Seen
from fnllm_kernels.paging import Arena, Tables


class Drafter(NamedTuple):
    """Two pure functions.

    Attributes:
      offer: `(config, sequences, rows)`, after sampling, says how many drafts each row could have,
        for the scheduler to make room.
      propose: `(config, weights, device, batch, runs, plain)`, before `forward`, returns the device
        with up to `batch.drafts` of them behind each row's tokens.
    """

    offer: Callable[..., Int32[Array, " runs"]]
    propose: Callable[..., "DeviceState"]


class Speculation(NamedTuple):
    drafter: Drafter
    drafts: int  # As in `SchedulerConfig`.
    budget: int


@dataclasses.dataclass(frozen=True)
class DeviceConfig:
    layout: Layout
    placements: tuple[Placement, ...]  # The model's, and the draft model's if there is one.
    dtype: np.dtype
    backend: Backend
    speculation: Speculation | None = None
    adapter_slots: int = 0
    adapter_rank: int = 0
    quantized: bool = False  # Whether the matrices are FP8.

    @property
    def drafts(self) -> int:
        return self.speculation.drafts if self.speculation else 0

    def sampled_rows(self, runs: int, tokens: int) -> int:
        """The most positions that a step of this size samples at."""
        return min(tokens, max(runs, self.speculation.budget)) if self.speculation else runs

    @property
    def model(self) -> Model:
        return self.placements[0].model

    @property
    def mesh(self) -> Mesh | None:
        return self.model.mesh


class Sequences(NamedTuple):
    """The device's own account of each row, which may be a step ahead of the scheduler's."""

    tokens: Int32[Array, "rows max_model_len"]
    prompt_length: Int32[Array, " rows"]
    source_length: Int32[Array, " rows"]  # Of the encoder's input, if the model has one.
    length: Int32[Array, " rows"]
    limit: Int32[Array, " rows"]
    computed: Int32[Array, " rows"]
    drafts: Int32[Array, " rows"]  # Behind `length`, from `propose` until `sample`.
    accepted: Int32[Array, " rows"]  # Of the last ones. A stored recurrent state lacks them.
    done: Bool[Array, " rows"]
    seen: Seen


class DeviceState(NamedTuple):
    arena: Arena
    tables: tuple[Tables, ...]  # One for each pool.
    rope_tables: tuple[tuple[Float32[Array, "max_model_len 2 pairs"], ...], ...]  # By model.
    sequences: Sequences
    rules: SamplingTensors


def rope_tables(config: DeviceConfig, sizes: SchedulerConfig, make: Any = rope.table) -> Any:
    ropes = (forward.ropes(x.model) for x in config.placements)
    return tuple(tuple(make(x, sizes.max_model_len) for x in own) for own in ropes)


def init(config: DeviceConfig, sizes: SchedulerConfig, rope_tables: Any) -> DeviceState:
    rows, length = sizes.rows, sizes.max_model_len
    dtype = kernels.storage_dtype(
        kernels.FP8 if config.layout.fp8 else config.dtype, config.backend
    )
    return DeviceState(
        arena=jnp.zeros(
            (sizes.units * config.layout.unit_sheets, *config.layout.sheet_shape), dtype
        ),
        tables=tuple(zeros(rows, sizes.max_pages) for _ in sizes.pages),
        rope_tables=jax.tree.map(jnp.array, rope_tables),
        sequences=Sequences(
            tokens=zeros(rows, length),
            prompt_length=zeros(rows),
            source_length=zeros(rows),
            length=zeros(rows),
            limit=zeros(rows),
            computed=zeros(rows),
            drafts=zeros(rows),
            accepted=zeros(rows),
            done=jnp.zeros(rows, bool),
            seen=zeros(rows, config.model.padded_vocab),
        ),
        rules=jax.tree.map(jnp.array, rules.blank(rows)),
    )


def add_requests(device: DeviceState, new: Arrivals) -> DeviceState:
    """Stores the prompts and sampling rules of new requests."""
    real = arange(len(new.row)) < new.total
    row = mask_index(real, new.row)
    owner, position = segment_ids(real * new.length, len(new.tokens))
    place = mask_index(owner < len(row), row[owner]), position
    sequences = assign(device.sequences, place, tokens=new.tokens)
    lengths = {"source_length": new.source_length, "limit": new.limit}
    lengths["prompt_length"] = new.length - new.given_output
    return device._replace(
        sequences=assign(sequences, row, **lengths),
        rules=assign(device.rules, row, **new.rules._asdict()),
    )


def move(config: DeviceConfig, device: DeviceState, moves: Moves) -> DeviceState:
    """Starts rows: sets their lengths and page tables, and copies what they begin from."""

    def start(i: Int, state: tuple[Sequences, tuple[Tables, ...]]) -> tuple[Sequences, tuple]:
        sequences, tables = state
        row, length, width = moves.row[i], moves.length[i], tables[0].shape[1]
        sheets = lax.dynamic_slice_in_dim(moves.sheets, moves.at[i], width, axis=1)
        known = {
            "length": length,
            "computed": moves.computed[i],
            "seen": _seen(sequences, row, length),
        }
        return (
            assign(sequences, row, **known, accepted=0, done=False),
            tuple(table.at[row].set(own) for table, own in zip(tables, sheets, strict=True)),
        )

    sequences, tables = lax.fori_loop(0, moves.total, start, (device.sequences, device.tables))
    return copy(config, device._replace(tables=tables, sequences=sequences), moves.copies)


def copy(config: DeviceConfig, device: DeviceState, copies: Copies) -> DeviceState:
    return device._replace(arena=pages.copy(config.layout, device.arena, copies))


def compact(config: DeviceConfig, device: DeviceState, copies: Copies) -> DeviceState:
    """Moves pages out of the units that their pool is giving up."""
    arena, tables = pages.relocate(config.layout, device.arena, device.tables, copies)
    return device._replace(arena=arena, tables=tables)


def _seen(sequences: Sequences, row: Int, length: Int) -> Int32[Array, " vocab"]:
    tokens, prompt_length = sequences.tokens[row], sequences.prompt_length[row]
    position = arange(len(tokens))
    prompt = mask_index(position < prompt_length, tokens)
    output = mask_index((position >= prompt_length) & (position < length), tokens)
    empty = zeros(sequences.seen.shape[1])
    return empty.at[prompt].set(1, mode="drop").at[output].add(2, mode="drop")
