"""Brings requests into the device's state: their prompts, and then their pages when they start."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from fnllm import platforms
from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    assign,
    ceil_div,
    count,
    mask_index,
    segment_ids,
    when,
    zeros,
)
from fnllm.device import page_copies, sample_history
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
    if user := device.user:
        rows = jax.tree.map(lambda x, y: x.at[row].set(y, mode="drop"), user.rows, new.user_inputs)
        user = user._replace(rows=rows)
    return device._replace(
        user=user,
        sequences=assign(sequences, row, **lengths),
        rules=assign(device.rules, row, **new.rules._asdict()),
        history=device.history and sample_history.add_requests(device.history, new),
    )


def start_rows(config: DeviceConfig, device: DeviceState, new_rows: NewRows) -> DeviceState:
    """Starts all the rows, and copies what they begin from."""

    def start(i: Int, device: DeviceState) -> DeviceState:
        return start_some_rows(config, device, new_rows, i * at_once, at_once)

    at_once = platforms.current().rows_started_at_once
    device = lax.fori_loop(0, ceil_div(new_rows.total, at_once), start, device)
    return copy_pages(config, device, new_rows.copies)


def start_some_rows(
    config: DeviceConfig, device: DeviceState, new_rows: NewRows, first: Int, n: int
) -> DeviceState:
    """Sets the lengths and page tables of up to `n` of the rows, from the `first` on."""
    index, width = first + arange(n), device.tables[0].shape[1]
    row, length = mask_index(index < new_rows.total, new_rows.row[index]), new_rows.length[index]
    sheets = new_rows.sheets[:, new_rows.at[index][:, None] + arange(width)]
    seen = jax.vmap(functools.partial(_token_counts, device.sequences))(row, length)
    known = {"length": length, "computed": new_rows.computed[index], "seen": seen}
    tables = zip(device.tables, sheets, strict=True)
    return device._replace(
        sequences=assign(device.sequences, row, **known, accepted=0, done=False),
        tables=tuple(table.at[row].set(new, mode="drop") for table, new in tables),
    )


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
