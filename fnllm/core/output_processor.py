"""Gives each sequence its part of a step's results."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from fnllm.arrays import ceil_div
from fnllm.outputs import Update
from fnllm.requests.readings import FINAL
from fnllm.requests.sequence import Sequence, StepOutput, top_tokens
from fnllm.runtime.model_runner import StepResult
from fnllm.scheduler.plan import NO_TOKEN, Finish

COALESCED_UPDATES = 32  # In a step. To decode and send more would keep a GPU waiting.
NOT_FINITE = "the model's logits were not finite"


def read_states(
    result: StepResult, sequences: Mapping[int, Sequence], pool: Callable[[list[Sequence]], None]
) -> None:
    """Gives sequences the states that they read, and has `pool` make the vectors that are due."""
    progress, starts, whole = result.sampled.progress, _first_tokens(result), []
    for run, row, sequence in _unfinished(result, sequences):
        position = int(result.decisions.position[row])
        if sequence.pooling and FINAL in result.states:
            states = result.states[FINAL][starts[run] : starts[run + 1]]
            sequence.add_states(states, position)
            if position + len(states) == len(sequence.prompt):
                whole.append(sequence)
        elif sequence.readings:
            known = len(sequence.prompt) + len(sequence.token_ids)
            size = int(progress.size[:, run].sum())  # Without the drafts that were rejected.
            # A plan that was made ahead counts on every draft before it.
            position = min(position, known - int(progress.size[0, run]))
            settled = known - 1 if sequence.weight_versions else 0
            span = slice(starts[run], starts[run] + size)
            sequence.readings.add(result.states, span, position, settled)
    pool(whole)


def read_scores(result: StepResult, sequences: Mapping[int, Sequence]) -> list[Sequence]:
    """Gives sequences their scores. Returns those that end, but lack some that they borrowed."""
    assert result.scores is not None
    starts, ending = _first_tokens(result), []
    for run, row, sequence in _unfinished(result, sequences):
        span, position = slice(starts[run], starts[run + 1]), int(result.decisions.position[row])
        if sequence.scored:
            sequence.add_scores(result.scores, span, position)
            ending += [sequence] * bool(result.sampled.progress.finish[0, run] == Finish.LENGTH)
        elif sequence.given_output:
            sequence.score_given_output(result.scores, span, position)
    return [x for x in ending if x.lacks_scores]


def process_outputs(
    result: StepResult,
    sequences: Mapping[int, Sequence],
    mask_failure: Callable[[int], str],
    now: float,
    updates: list[Update],
) -> Iterator[tuple[Sequence, int]]:
    """Appends to `updates`. Yields each sequence that finishes, with the device's `Finish`."""
    sampled, progress = result.sampled, result.sampled.progress
    # By run, and in lists, which Python reads faster than arrays.
    tokens, logprobs = progress.token.T.tolist(), sampled.logprob.T.tolist()
    counts = (progress.token != NO_TOKEN).sum(0).tolist()
    finishes = progress.finish.max(0).tolist()
    interval = ceil_div(len(result.rows), COALESCED_UPDATES)
    for run, row, sequence in _unfinished(result, sequences):
        n, finish, error = counts[run], finishes[run], NOT_FINITE
        if not (n or finish):
            continue
        if sequence.vector is not None:  # It stands in for the sample.
            sequence.timeline.on_tokens(now, n)
            n = 0
            if finish == Finish.ERROR or not np.isfinite(sequence.vector).all():
                finish, sequence.vector = Finish.ERROR, None
        if finish == Finish.DEAD_END:
            finish, error = Finish.ERROR, mask_failure(row)
        likeliest = sampled.top_ids[:n, run], sampled.top_logprobs[:n, run]
        tops = top_tokens(*likeliest, sequence.params.logprobs)
        output = StepOutput(tokens[run][:n], logprobs[run][:n], tops, finish, error)
        updates += sequence.append(output, interval)
        sequence.timeline.on_tokens(now, len(sequence.token_ids))
        if sequence.completion:
            yield sequence, finishes[run]


def _unfinished(
    result: StepResult, sequences: Mapping[int, Sequence]
) -> Iterator[tuple[int, int, Sequence]]:
    """Each run, its row and its sequence, unless an earlier step has finished that."""
    for run, row in result.rows.items():
        if (sequence := sequences.get(row)) and not sequence.completion:
            yield run, row, sequence


def _first_tokens(result: StepResult) -> list[int]:
    """Where each run begins among the step's tokens, and then where the last ends."""
    progress = result.sampled.progress
    return [0, *np.cumsum(progress.size[0] + progress.drafted.sum(0)).tolist()]
