"""Runs a plan's batch through the model and the sampler."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

import fnllm_kernels as kernels
from fnllm.arrays import NOWHERE, Int, arange, assign, ceil_div, count, only, pick
from fnllm.device.state import Device, DeviceConfig, Sequences
from fnllm.models import forward as model
from fnllm.models.spec import Weights
from fnllm.sampling import sampler
from fnllm.sampling.rules import Rules
from fnllm.scheduler.plan import NO_TOKEN, Batch, Finish, Progress
from fnllm_kernels import Backend, Ragged
from fnllm_kernels.paging import Tables

Out = TypeVar("Out")

HEAD_ROWS = 256  # Scoring holds the logits of this many tokens at a time.


class Hidden(NamedTuple):
    """Final hidden states, and the runs that they came from."""

    runs: Ragged
    states: Float[Array, "n width"]


class Sampled(NamedTuple):
    """A batch's results, by run. Logprobs mean something only where a token was sampled."""

    progress: Progress
    logprob: Float32[Array, " runs"]
    top_ids: Int32[Array, "runs top"]
    top_logprobs: Float32[Array, "runs top"]


def forward(
    config: DeviceConfig, weights: Weights, device: Device, batch: Batch, tokens: int
) -> tuple[Device, Hidden, Hidden]:
    """Computes the batch, padded to `tokens`. A row that has finished meanwhile is left out.

    Returns the states of each run's last token, for `sample`, and of every token, for `score`.
    """
    tables, runs, stream, context = begin(config, weights, device, batch, tokens)
    layers = model.stack(config.placements[0], config.backend)
    for (kind, place), own in zip(layers, weights["layers"], strict=True):
        stream = model.layer(kind, own, place, tables[kind.pool], context, stream)
    return device._replace(arena=stream.arena, tables=tables), *end(config, weights, runs, stream)


def begin(
    config: DeviceConfig, weights: Weights, device: Device, batch: Batch, tokens: int
) -> tuple[tuple[Tables, ...], Ragged, model.Stream, model.Context]:
    """`forward` up to the first layer: adds the batch's new pages, and finds its tokens."""
    tables = tuple(
        table.at[batch.page_row, batch.page_place].set(sheets, mode="drop")
        for table, sheets in zip(device.tables, batch.page_sheets, strict=True)
    )
    sequences, row = device.sequences, batch.row[:tokens]
    row = jnp.where(row == NOWHERE, 0, row)
    size = jnp.where(sequences.done[row], 0, batch.size[:tokens])
    runs = Ragged(row, sequences.computed[row], size)
    flat = model.spread(runs, tokens)
    ids = sequences.tokens[flat.row, flat.position]
    static = config.model, config.backend
    return (
        tables,
        runs,
        *model.embed(
            *static, weights, device.arena, tables, device.rope_tables, runs, ids, 0 * size, size
        ),
    )


def end(
    config: DeviceConfig, weights: Weights, runs: Ragged, stream: model.Stream
) -> tuple[Hidden, Hidden]:
    """`forward` from the last layer on."""
    every = model.final_norm(config.model, config.backend, weights, count(runs.size), stream)
    return Hidden(runs, every[jnp.cumsum(runs.size) - 1]), Hidden(runs, every)


def sample(
    config: DeviceConfig, weights: Weights, device: Device, hidden: Hidden, plain: bool = False
) -> tuple[Device, Sampled]:
    """Appends a token to each row that is computed to its end, and finds those that finish.

    `plain` promises that every row's options pass `rules.is_plain`. It changes no bit.
    """
    sequences, runs = device.sequences, hidden.runs

    def choose(logits: sampler.Logits, row: Int32[Array, " n"]) -> sampler.Choice:
        if plain:
            return sampler.best(config.backend, logits)
        rules, seen = pick(device.rules, row), sequences.seen[row]
        return sampler.choose(config.backend, logits, rules, seen, sequences.length[row])

    logits = model.logits(config.model, config.backend, weights, hidden.states)
    live = jnp.max(jnp.where(runs.size > 0, jnp.arange(1, len(logits) + 1), 0))
    choice = _by_row(config.backend, choose, live, logits, runs.row)
    sequences, progress = _advance(sequences, device.rules, runs, choice)
    sampled = Sampled(progress, choice.logprob, choice.top_ids, choice.top_logprobs)
    return device._replace(sequences=sequences), sampled


def burst(
    config: DeviceConfig,
    weights: Weights,
    device: Device,
    batch: Batch,
    *,
    runs: int,
    steps: int,
    plain: bool,
) -> tuple[Device, Sampled]:
    """Decodes a plan of several steps, a token per row at a time. The results are stacked."""

    def one(device: Device, step: Int) -> tuple[Device, Sampled]:
        due = batch._replace(size=(batch.size > step).astype(jnp.int32))
        device, last, _ = forward(config, weights, device, due, runs)
        return sample(config, weights, device, last, plain)

    return lax.scan(one, device, arange(steps))


def score(
    config: DeviceConfig, weights: Weights, device: Device, hidden: Hidden
) -> Float32[Array, " tokens"]:
    """For each token of the batch, the raw logprob of the one after it, where that is known."""
    tokens = len(hidden.states)
    flat = model.spread(hidden.runs, tokens)
    following = device.sequences.tokens[flat.row, flat.position + 1]

    def tile(args: tuple[Array, Array]) -> Float32[Array, " n"]:
        logits = model.logits(config.model, config.backend, weights, args[0])
        return sampler.logprob_of(config.backend, logits, args[1])

    size = min(tokens, HEAD_ROWS)
    tiles = jnp.arange(ceil_div(tokens, size) * size).reshape(-1, size)
    return lax.map(tile, (hidden.states[tiles], following[tiles])).reshape(-1)[:tokens]


def _by_row(backend: Backend, fn: Callable[..., Out], live: Int, *args: Any) -> Out:
    """On a CPU, XLA rounds even elementwise functions differently as shapes change."""
    return kernels.map_rows(fn, live, *args) if backend is Backend.PORTABLE else fn(*args)


def _advance(
    sequences: Sequences, rules: Rules, runs: Ragged, choice: sampler.Choice
) -> tuple[Sequences, Progress]:
    row, ran, computed = runs.row, runs.size > 0, runs.first + runs.size
    length = sequences.length[row]
    failed = ran & ~choice.finite
    emits = ran & ~failed & (computed == length)
    stops = emits & jnp.any(rules.stop_ids[row] == choice.token[:, None], axis=1)
    at_limit = ran & (computed + 1 == sequences.limit[row])
    finish = jnp.select([failed, stops, at_limit], [Finish.ERROR, Finish.STOP, Finish.LENGTH])

    writer = only(emits, row)
    sequences = assign(sequences, only(ran, row), computed=computed, done=finish != Finish.NOT_YET)
    sequences = assign(sequences, (writer, length), tokens=choice.token)
    sequences = assign(sequences, writer, length=length + 1)
    seen = sequences.seen.at[writer, choice.token].add(2, mode="drop")
    token = jnp.where(emits, choice.token, NO_TOKEN)
    return sequences._replace(seen=seen), Progress(runs.size, token, finish.astype(jnp.int32))
