"""Brings requests into the device's state: their prompts, and then their pages when they start."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    assign,
    count,
    mask_index,
    segment_ids,
    when,
    zeros,
)
from fnllm.device import page_copies
from fnllm.device.state import DeviceConfig, DeviceRows, DeviceState
from fnllm.scheduler.events import Arrivals
from fnllm.scheduler.plan import Copies, NewRows
from fnllm_kernels.paging import Arena, Tables


def add_requests(config: DeviceConfig, device: DeviceState, new: Arrivals) -> DeviceState:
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


def start_rows(config: DeviceConfig, device: DeviceState, new_rows: NewRows) -> DeviceState:
    """Sets the rows' lengths and page tables, and copies what they begin from."""

    def start(i: Int, state: tuple[DeviceRows, tuple[Tables, ...]]) -> tuple[DeviceRows, tuple]:
        sequences, tables = state
        row, length, width = new_rows.row[i], new_rows.length[i], tables[0].shape[1]
        sheets = lax.dynamic_slice_in_dim(new_rows.sheets, new_rows.at[i], width, axis=1)
        computed, seen = new_rows.computed[i], _token_counts(sequences, row, length)
        known = {"length": length, "computed": computed, "seen": seen}
        sequences = assign(sequences, row, **known, accepted=0, done=False)
        return sequences, tuple(x.at[row].set(new) for x, new in zip(tables, sheets, strict=True))

    sequences, tables = lax.fori_loop(0, new_rows.total, start, (device.sequences, device.tables))
    return copy_pages(config, device._replace(tables=tables, sequences=sequences), new_rows.copies)


def copy_pages(config: DeviceConfig, device: DeviceState, copies: Copies) -> DeviceState:
    def copy_page(pool: int, i: Int, arena: Arena) -> Arena:
        source, destination = (sheets[pool, i, None] for sheets in copies)
        pages = page_copies.read(config.layout.depths[pool], arena, source)
        return page_copies.write(arena, destination, pages)

    arena = device.arena
    for pool, total in enumerate(count(copies.source != OUT_OF_RANGE, axis=1)):
        arena = lax.fori_loop(0, total, functools.partial(copy_page, pool), arena)
    return device._replace(arena=arena)


def compact(config: DeviceConfig, device: DeviceState, copies: Copies) -> DeviceState:
    """Moves pages out of the units that their pool is giving up. The tables follow them."""

    def follow(table: Tables, source: Array, destination: Array) -> Tables:
        moved = arange(len(device.arena)).at[source].set(destination, mode="drop")
        return when(jnp.any(source != OUT_OF_RANGE), lambda table: moved[table], table)

    copied = copy_pages(config, device, copies)
    return copied._replace(tables=tuple(map(follow, device.tables, *copies)))


def _token_counts(sequences: DeviceRows, row: Int, length: Int) -> Int32[Array, " vocab"]:
    tokens, prompt_length = sequences.tokens[row], sequences.prompt_length[row]
    position = arange(len(tokens))
    prompt = mask_index(position < prompt_length, tokens)
    output = mask_index((position >= prompt_length) & (position < length), tokens)
    empty = zeros(sequences.seen.shape[1])
    return empty.at[prompt].set(1, mode="drop").at[output].add(2, mode="drop")
