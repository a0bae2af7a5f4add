"""Gives each sequence its part of a step's results."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from fnllm.arrays import ceil_div
from fnllm.outputs import Update
from fnllm.requests.sequence import Sequence, StepOutput, top_tokens
from fnllm.runtime.model_runner import StepResult
from fnllm.scheduler.plan import NO_TOKEN, Finish
from fnllm.structured_output.token_masker import TokenMasker

COALESCED_UPDATES = 32  # In a step. To decode and send more would keep a GPU waiting.
NOT_FINITE = "the model's logits were not finite"


def pool_states(
    result: StepResult, sequences: Mapping[int, Sequence], finish: Callable[[list[Sequence]], None]
) -> None:
    """Gives sequences the hidden states that they read, and has `finish` make their vectors."""
    assert result.states is not None
    starts, whole = _first_tokens(result), []
    for run, row in result.rows.items():
        if (sequence := sequences.get(row)) and sequence.pooling and not sequence.completion:
            states = result.states[starts[run] : starts[run + 1]]
            sequence.add_states(states, position := int(result.decisions.position[row]))
            if position + len(states) == len(sequence.prompt):
                whole.append(sequence)
    finish(whole)


def process_outputs(
    result: StepResult,
    sequences: Mapping[int, Sequence],
    maskers: Mapping[int, TokenMasker],
    now: float,
    updates: list[Update],
) -> Iterator[tuple[Sequence, int]]:
    """Appends to `updates`. Yields each sequence that finishes, with the device's `Finish`."""
    sampled, progress = result.sampled, result.sampled.progress
    # By run, and in lists, which Python reads faster than arrays.
    tokens, logprobs = progress.token.T.tolist(), sampled.logprob.T.tolist()
    counts = (progress.token != NO_TOKEN).sum(0).tolist()
    finishes = progress.finish.max(0).tolist()
    starts = _first_tokens(result)
    interval = ceil_div(len(result.rows), COALESCED_UPDATES)
    for run, row in result.rows.items():
        if (sequence := sequences.get(row)) is None or sequence.completion:
            continue  # An earlier step finished it.
        if result.scores is not None:
            span, position = slice(starts[run], starts[run + 1]), result.decisions.position[row]
            if sequence.scored:
                sequence.add_scores(result.scores, span)
            elif sequence.given_output:
                sequence.score_given_output(result.scores, span, int(position))
        n, finish, error = counts[run], finishes[run], NOT_FINITE
        if not (n or finish):
            continue
        if sequence.vector is not None:  # It stands in for the sample.
            sequence.timeline.on_tokens(now, n)
            n = 0
            if finish == Finish.ERROR or not np.isfinite(sequence.vector).all():
                finish, sequence.vector = Finish.ERROR, None
        if finish == Finish.DEAD_END:
            finish, error = Finish.ERROR, maskers[row].failure
        likeliest = sampled.top_ids[:n, run], sampled.top_logprobs[:n, run]
        tops = top_tokens(*likeliest, sequence.params.logprobs)
        output = StepOutput(tokens[run][:n], logprobs[run][:n], tops, finish, error)
        updates += sequence.append(output, interval)
        sequence.timeline.on_tokens(now, len(sequence.token_ids))
        if sequence.completion:
            yield sequence, finishes[run]


def _first_tokens(result: StepResult) -> list[int]:
    """Where each run begins among the step's tokens, and then where the last ends."""
    progress = result.sampled.progress
    return [0, *np.cumsum(progress.size[0] + progress.drafted.sum(0)).tolist()]
