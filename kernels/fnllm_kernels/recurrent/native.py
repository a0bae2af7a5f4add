"""Two launches: the convolution, by run and columns, and then the recurrence, by run and head.

A head's state is stored as blocks of columns, each of which fits in the L1 cache.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int32, PyTree

from fnllm_kernels.native.builder import builder
from fnllm_kernels.native.control import Variable, loop, parallel, when
from fnllm_kernels.native.functions import exp, sigmoid, silu, softplus, square, sum_of
from fnllm_kernels.native.launch import launch, shaped
from fnllm_kernels.native.refs import Ref, Slice, choose, copy, fill, scratch, vectors
from fnllm_kernels.native.values import Value, ceil_div, clip, fma, full, minimum, sqrt
from fnllm_kernels.paging import Arena
from fnllm_kernels.recurrent.portable import LiveRuns, plan
from fnllm_kernels.recurrent.spec import L2_EPS, Recurrence, Rule, Weights
from fnllm_kernels.recurrent.state_layout import matrix_sheets, state_sheets

__all__ = ["plan", "recur"]

CONV_COLUMNS = 512  # Of a task.
STATE_COLUMNS = 32  # Of a block.


def recur(
    spec: Recurrence,
    x: Float[Array, "tokens columns"],
    weights: Weights,
    arena: Arena,
    place: Int32[Array, ""],
    runs: LiveRuns,
    *,
    max_drafts: int,
) -> tuple[Float[Array, "tokens heads*value_dim"], Arena]:
    sheets = state_sheets(spec, max_drafts, arena.shape[1:], x.dtype)
    if arena.itemsize != x.itemsize or len(arena) < sheets:
        raise ValueError(f"An arena of {arena.dtype}{list(arena.shape)} cannot hold this state.")
    # A run's inputs, replayed ones first, begin at row `token + run * max_drafts`.
    convolved = shaped(np.float32, len(x) + len(runs.token) * max_drafts, spec.inputs)
    out = shaped(x.dtype, len(x), spec.heads * spec.value_dim)
    call = functools.partial(launch, spec=spec, max_drafts=max_drafts)
    convolved, arena = call(_convolve, (x, weights, place, runs), (convolved, arena))
    y, arena = call(_scan, (convolved, weights, place, runs), (out, arena))
    return y, arena


class _Run(NamedTuple):
    """One of `RecurrentRuns`, clipped to the arrays."""

    token: Value
    first_row: Value  # In the convolution's output.
    fresh: Value
    replay: Value
    size: Value
    keep: Value
    state: Ref  # [heads, key_dim * value_dim]
    window: Ref  # [history + max_drafts, inputs]


def _clipped_run(
    spec: Recurrence,
    max_drafts: int,
    runs: PyTree[Ref],
    index: Value,
    tokens: Ref,
    arena: Ref,
    place: Ref,
) -> _Run:
    sheet_shape = tuple(map(arena.size, range(1, 5)))
    sheet, fresh, replay, size, keep = (x[index] for x in runs.given)
    token, replay = clip(runs.token[index], 0, tokens.length), clip(replay, 0, max_drafts)
    size = clip(size, 0, tokens.length - token)
    sheets = state_sheets(spec, max_drafts, sheet_shape, tokens.dtype)
    sheet = clip(sheet + place[()], 0, arena.length - sheets)
    state = arena.at(sheet).view(np.float32, spec.heads, spec.key_dim * spec.value_dim)
    window = arena.at(sheet + matrix_sheets(spec, sheet_shape, tokens.dtype))
    window = window.view(tokens.dtype, spec.history + max_drafts, spec.inputs)
    keep, first_row = clip(keep, 0, replay + size), token + index * max_drafts
    return _Run(token, first_row, fresh, replay, size, keep, state, window)


def _convolve(
    x: Ref,
    weights: dict[str, Ref],
    place: Ref,
    runs: PyTree[Ref],
    out: Ref,
    arena: Ref,
    *,
    spec: Recurrence,
    max_drafts: int,
) -> None:
    """Columns past the convolution's are copied. Then the window moves on by `keep`."""
    live = minimum(runs.live[()], runs.token.length)
    index, block = parallel(live, ceil_div(spec.inputs, CONV_COLUMNS))
    run = _clipped_run(spec, max_drafts, runs, index, x, arena, place)
    first = block * CONV_COLUMNS
    own = Slice(first, minimum(spec.inputs - first, CONV_COLUMNS))
    convolved, stored = clip(spec.conv_channels - first, 0, own.size), spec.history + run.replay
    zeros = scratch(CONV_COLUMNS, dtype=x.dtype)
    fill(zeros, 0.0)

    def input_row(i: Value) -> Ref:
        """Of the history, the replayed inputs and the run's tokens, end to end."""
        old = choose(run.fresh, zeros, run.window.at(i, own))
        new = choose(i < stored + run.size, x.at(run.token + i - stored, own), zeros)
        return choose(i < stored, old, new)

    for i in loop(run.replay + run.size):
        taps = [input_row(i + tap) for tap in range(spec.conv_width)]
        row, rest = out.at(run.first_row + i, own), Slice(convolved, own.size - convolved)
        for j in vectors(convolved):
            channel = j.shifted(first)
            total = weights["conv_bias"][channel] if "conv_bias" in weights else full(1, 0.0)
            for tap, source in enumerate(taps):
                total = fma(weights["conv"][tap, channel], source[j], total)
            row[j] = silu(total)
        copy(row.at(rest), taps[-1].at(rest))
    for i in loop(run.window.length):
        copy(run.window.at(i, own), input_row(run.keep + i))


class _Token(NamedTuple):
    """One head's inputs."""

    q: Ref
    k: Ref
    v: Ref
    decay: Ref  # For each key channel, or one for all.
    gain: Value  # Mamba-2's step, or a delta rule's beta.


def _scan(
    convolved: Ref,
    weights: dict[str, Ref],
    place: Ref,
    runs: PyTree[Ref],
    out: Ref,
    arena: Ref,
    *,
    spec: Recurrence,
    max_drafts: int,
) -> None:
    live = minimum(runs.live[()], runs.token.length)
    index, head = parallel(live, spec.heads)
    run = _clipped_run(spec, max_drafts, runs, index, out, arena, place)
    width = math.gcd(spec.value_dim, STATE_COLUMNS)
    with when(run.fresh):
        fill(run.state.at(head), 0.0)
    shape = spec.value_dim // width, spec.key_dim, width
    stored, unverified = run.state.at(head).view(np.float32, *shape), scratch(*shape)
    y = scratch(spec.value_dim)
    for i in loop(run.replay + run.size):
        token = _prepare(spec, weights, convolved.at(run.first_row + i), head)
        old, new = (
            choose(i <= run.keep, stored, unverified),
            choose(i < run.keep, stored, unverified),
        )
        for block in loop(shape[0]):
            columns = Slice(block * width, width)
            token_block = token._replace(v=token.v.at(columns))
            _advance(spec, token_block, old.at(block), new.at(block), y.at(columns))
        with when(i >= run.replay):
            row = out.at(run.token + i - run.replay, Slice(head * spec.value_dim, spec.value_dim))
            for j in vectors(spec.value_dim):
                if spec.rule is Rule.MAMBA2:
                    row[j] = fma(weights["skip"][head], token.v[j], y[j])
                else:
                    row[j] = y[j] * spec.key_dim**-0.5


def _prepare(spec: Recurrence, weights: dict[str, Ref], row: Ref, head: Value) -> _Token:
    group, channels = head // (spec.heads // spec.groups), spec.decay_channels // spec.heads
    q, k = (row.at(Slice(x * spec.key_dim, spec.key_dim)) for x in (group, spec.groups + group))
    v = row.at(Slice(2 * spec.groups * spec.key_dim + head * spec.value_dim, spec.value_dim))

    def step(channel: Slice) -> Value:
        own = channel.shifted(head * channels)
        return softplus(row[own.shifted(spec.conv_channels)] + weights["step_bias"][own])

    decay, rate = scratch(channels), exp(weights["log_rate"][head])
    for i in vectors(channels):
        decay[i] = exp(-rate * step(i))
    if spec.rule is Rule.MAMBA2:
        return _Token(q, k, v, decay, step(Slice(0, 1)))
    beta = sigmoid(row[spec.conv_channels + spec.decay_channels + head])
    return _Token(_unit_vector(q), _unit_vector(k), v, decay, beta)


def _unit_vector(x: Ref) -> Ref:
    unit, factor = scratch(x.size(0)), 1 / sqrt(sum_of(x.length, lambda i: square(x[i])) + L2_EPS)
    for i in vectors(x.length):
        unit[i] = x[i] * factor
    return unit


def _advance(spec: Recurrence, token: _Token, old: Ref, new: Ref, y: Ref) -> None:
    """One token's update of a block of the state's columns, and its output `q S`."""
    lanes = math.gcd(y.size(0), builder().target.lanes)
    columns = [Slice(j, lanes) for j in range(0, y.size(0), lanes)]

    def decayed() -> Iterator[tuple[Value, Slice, Value]]:
        for key in loop(spec.key_dim):
            decay = token.decay[key if spec.rule is Rule.CHANNEL_DELTA else 0]
            yield from ((key, j, old[key, j] * decay) for j in columns)

    change = {j: token.v[j] for j in columns}
    if spec.rule is not Rule.MAMBA2:
        recalled = {j: Variable(full(lanes, 0.0)) for j in columns}
        for key, j, state in decayed():
            recalled[j].value = fma(token.k[key], state, recalled[j].value)
        change = {j: change[j] - recalled[j].value for j in columns}
    change = {j: token.gain * x for j, x in change.items()}
    output = {j: Variable(full(lanes, 0.0)) for j in columns}
    for key, j, state in decayed():
        new[key, j] = state = fma(token.k[key], change[j], state)
        output[j].value = fma(token.q[key], state, output[j].value)
    for j, x in output.items():
        y[j] = x.value
