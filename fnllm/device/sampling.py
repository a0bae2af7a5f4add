"""From hidden states to tokens: sampling, accepting drafts, finishing, and scoring."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

import fnllm_kernels as kernels
from fnllm.arrays import (
    arange,
    assign,
    ceil_div,
    count,
    exclusive_cumsum,
    mask_index,
    pick,
    up_to_last,
    zeros,
)
from fnllm.device import sample_history
from fnllm.device.forward import check_drafter_output, sample_positions
from fnllm.device.state import DeviceConfig, DeviceRows, DeviceState, HiddenStates
from fnllm.models import transformer
from fnllm.models.layers.base import by_row
from fnllm.models.weight_spec import Weights
from fnllm.sampling.logits_processors import (
    Masks,
    Processor,
    chain,
    mask_at,
    mask_processor,
    process,
)
from fnllm.sampling.params import MAX_LOGPROBS
from fnllm.scheduler.plan import NO_TOKEN, Finish, RunProgress
from fnllm_kernels import Backend, Logits, Ragged, SamplePositions, TokenLogprobs

HEAD_ROWS = 256  # Scoring holds the logits of this many tokens at a time.


class Sampled(NamedTuple):
    """A plan's results. Logprobs mean something only where a token was sampled."""

    progress: RunProgress
    logprob: Float32[Array, "results runs"]
    top_ids: Int32[Array, "results runs top"]
    top_logprobs: Float32[Array, "results runs top"]


@jax.named_scope("sample")
def sample(
    config: DeviceConfig,
    weights: Weights,
    device: DeviceState,
    hidden: HiddenStates,
    greedy: bool = False,
    processor: Processor | None = None,
) -> tuple[DeviceState, Sampled]:
    """Appends a token to each row that is computed to its end, and finds those that finish.

    A draft is accepted exactly when it is the token sampled, and then the next sample counts too.
    `greedy` promises that every row's options pass `tensors.is_simple_greedy`. It changes no bit.
    `processor` comes after the config's own.
    """
    runs, states = hidden
    if device.user:
        processor = chain(config.user.bound_processor(device.user), processor)
    greedy = greedy and processor is None
    drafts, run, place = sample_positions(config, device, runs, len(states))
    due = runs.size.at[run].get(mode="fill", fill_value=0) > 0
    logits = transformer.logits(config.model, config.backend, weights, states, up_to_last(due))
    choice = choose(config, device, logits, due, runs.row[run], place, greedy, processor)
    choice = pick(choice, exclusive_cumsum(1 + drafts) + arange(1 + config.drafts)[:, None])
    sequences, progress = _advance(device, runs, drafts, choice, greedy)
    if history := device.history:
        length = device.sequences.length[runs.row]
        history = sample_history.append(history, runs.row, length, progress.token)
    device = device._replace(sequences=sequences, history=history)
    if config.speculation:
        offer = config.speculation.drafter.offer(config, device, runs.row)
        offer = jnp.clip(check_drafter_output("offer", offer, runs.row.shape), 0, config.drafts)
        progress = progress._replace(offer=(progress.token != NO_TOKEN) * offer)
    return device, Sampled(progress, choice.logprob, choice.top_ids, choice.top_logprobs)


def sample_masked(
    config: DeviceConfig,
    weights: Weights,
    device: DeviceState,
    hidden: HiddenStates,
    allowed: Masks,
) -> tuple[DeviceState, Sampled]:
    """`sample`, among the tokens that each position's mask allows."""
    processor = mask_processor(allowed, device.sequences.length)
    device, sampled = sample(config, weights, device, hidden, processor=processor)
    finish = sampled.progress.finish
    barred = ~mask_at(allowed, hidden.runs.row, arange(len(finish))[:, None]).any(axis=-1)
    finish = jnp.where(barred & (finish == Finish.ERROR), int(Finish.DEAD_END), finish)
    return device, sampled._replace(progress=sampled.progress._replace(finish=finish))


def choose(
    config: DeviceConfig,
    device: DeviceState,
    logits: Logits,
    due: Bool[Array, " n"],
    row: Int32[Array, " n"],
    drafts: Int32[Array, " n"],
    greedy: bool,
    processor: Processor | None = None,
) -> TokenLogprobs:
    """Samples the token that follows each row's known ones and so many of its drafts."""
    sequences, ahead = device.sequences, arange(config.drafts)

    def sample_rows(logits: Logits, due: Array, row: Array, drafts: Array) -> TokenLogprobs:
        if greedy:
            return kernels.token_logprobs(logits, live=up_to_last(due), backend=config.backend)
        length, changed = sequences.length[row], None
        drafted = sequences.tokens[row[:, None], length[:, None] + ahead]
        position = jnp.where(due, length + drafts, -1)
        samples = SamplePositions(row, position, mask_index(ahead < drafts[:, None], drafted))
        if processor is not None:
            known = sequences.tokens[row], length + drafts, row
            changed = process(processor, config.model.vocab_size, logits, *known)
        args = logits, device.rules, sequences.seen, samples
        return kernels.sample(*args, changed=changed, top=MAX_LOGPROBS, backend=config.backend)

    if processor is None and config.backend is Backend.NATIVE:  # XLA then rounds nothing.
        return sample_rows(logits, due, row, drafts)
    return by_row(config.backend, sample_rows, up_to_last(due), logits, due, row, drafts)


@jax.named_scope("score")
def score(
    config: DeviceConfig, weights: Weights, device: DeviceState, hidden: HiddenStates
) -> TokenLogprobs:
    """For each token of the batch, the raw logprobs of the one after it, where that is known."""
    tokens = len(hidden.states)
    flat = transformer.flatten(hidden.runs, tokens)
    following = device.sequences.tokens[flat.row, flat.position + 1]

    def tile(args: tuple[Array, Array]) -> TokenLogprobs:
        logits = transformer.logits(config.model, config.backend, weights, args[0])
        return kernels.token_logprobs(logits, args[1], top=MAX_LOGPROBS, backend=config.backend)

    size = min(tokens, HEAD_ROWS)
    tiles = jnp.arange(ceil_div(tokens, size) * size).reshape(-1, size)
    scored = lax.map(tile, (hidden.states[tiles], following[tiles]))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:tokens], scored)


def _advance(
    device: DeviceState,
    runs: Ragged,
    drafts: Int32[Array, " runs"],
    choice: TokenLogprobs,
    greedy: bool,
) -> tuple[DeviceRows, RunProgress]:
    """`choice` is by result and run. A result counts if all those before it lead to its draft."""
    sequences, row, step = device.sequences, runs.row, arange(len(choice.token))[:, None]
    certain = runs.size - drafts
    computed, position = runs.first + certain + step, sequences.length[row] + step
    emits = choice.finite & (computed == position)
    stops = emits & jnp.any(device.rules.stop_ids[row] == choice.token[..., None], axis=-1)
    finish = (computed + 1 == sequences.limit[row]) * jnp.int32(Finish.LENGTH)
    finish = jnp.where(choice.finite, jnp.where(stops, int(Finish.STOP), finish), int(Finish.ERROR))
    accepts = (step < drafts) & (choice.token == sequences.tokens[row, position])
    last = ~accepts | (finish != Finish.NOT_YET)
    counts = (runs.size > 0) & (jnp.cumsum(last, axis=0) == last)
    emits, finish, size = counts & emits, counts * finish, counts * jnp.where(step, 1, certain)

    writer, runner = mask_index(emits, row), mask_index(runs.size > 0, row)
    sequences = assign(
        assign(sequences, (writer, position), tokens=choice.token),
        runner,
        length=position[0] + count(emits, axis=0),
        computed=runs.first + count(size, axis=0),
        done=jnp.any(finish != Finish.NOT_YET, axis=0),
    )
    # On a GPU each column takes a launch, so those that nothing will read are left alone.
    if len(step) > 1:
        sequences = assign(sequences, runner, accepted=count(counts[1:], axis=0), drafts=0)
    if not greedy:
        seen = sequences.seen.at[writer, choice.token].add(2, mode="drop")
        sequences = sequences._replace(seen=seen)
    token, drafted = jnp.where(emits, choice.token, NO_TOKEN), (step > 0) & (step <= drafts)
    progress = RunProgress(size, token, finish, drafted.astype(jnp.int32), zeros(*size.shape))
    return sequences, progress
