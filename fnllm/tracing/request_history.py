"""Keeps each request's timeline from the core's events, and passes those on to a trace."""

import collections
import itertools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from fnllm.errors import InputError
from fnllm.fields import JsonObject, show
from fnllm.requests.explanation import COLUMNS, Explanation, RequestTimeline
from fnllm.requests.sequence import Sequence
from fnllm.runtime.model_runner import StepResult
from fnllm.scheduler.decisions import Decisions, Ledger, Reason
from fnllm.tracing.recorder import Recorder

KEPT = 10_000  # Timelines of requests that have ended.
MOST_SPANS = 256  # In each timeline. A trace has them all.


class RequestHistory:
    """Times are seconds since the engine started. `step` counts the steps scheduled so far."""

    def __init__(self, rows: int, trace: Recorder | None) -> None:
        self.step, self.failed, self._time, self._trace = 0, 0, 0.0, trace
        self._requests, self._events = itertools.count(), itertools.count()
        self._request_of_row, self._last_codes = np.full((2, rows), -1)
        self._open: dict[int, RequestTimeline] = {}
        self._ended = collections.deque[RequestTimeline](maxlen=KEPT)

    @property
    def unfinished(self) -> int:
        return len(self._open)

    def explain(self, request_id: Hashable, index: int) -> Explanation:
        for timeline in itertools.chain(self._open.values(), reversed(self._ended)):
            if timeline.key == (request_id, index):
                return timeline.explain(self.step, self._time)
        which = show(request_id) + f" with index {index}" * bool(index)
        raise InputError(f"no request {which} is running or among the latest {KEPT}")

    def submit(self, time: float, sequence: Sequence) -> None:
        sequence.number, self._time = next(self._requests), time
        about = sequence.request_id, sequence.index, len(sequence.source or sequence.prompt)
        sequence.timeline = RequestTimeline(*about, self.step, time, MOST_SPANS)
        sequence.timeline.output_tokens = sequence.given_output
        self._open[sequence.number] = sequence.timeline
        if self._trace:
            self._trace.note(requests=(self.step, time, sequence))

    def assign_row(self, time: float, sequence: Sequence, row: int) -> None:
        # The trace may not have written the old array yet.
        self._request_of_row = self._request_of_row.copy()
        self._request_of_row[row], self._last_codes[row] = sequence.number, -1
        self.event(time, "seated", [row])

    def event(self, time: float, event: str, rows: list[int], **more: Any) -> None:
        self._time = time
        if self._trace:
            self._trace.note(events=self._event(event, rows) | more)

    def decide(
        self, time: float, clock: int, decisions: Decisions, sequences: Mapping[int, Sequence]
    ) -> None:
        codes = decisions.reason * len(Ledger) + decisions.ledger
        changed = (codes != self._last_codes) & (decisions.reason != Reason.NONE)
        for row in np.flatnonzero(changed).tolist():
            figures = {name: int(getattr(decisions, name)[row]) for name in COLUMNS}
            sequences[row].timeline.decide(self.step, time, figures)
        if self._trace:
            noted = self.step, time, clock, decisions, self._request_of_row
            self._trace.note(steps=noted, decisions=noted)
        self._last_codes, self._time, self.step = codes, time, self.step + 1

    def commit(self, time: float, result: StepResult) -> None:
        self._time = time
        if self._trace:
            event = self._event("committed", []) | {"plan": result.step}
            self._trace.note(events=event, tokens=(result, self._request_of_row))

    def end(self, time: float, sequence: Sequence) -> None:
        """A prefill worker's request may fail after it has finished. The first end counts."""
        if sequence.number not in self._open:
            return
        done = sequence.completion
        outcome, self._time = done.finish_reason if done else "cancelled", time
        sequence.timeline.end(self.step, time, outcome)
        self.failed += outcome == "error"
        self._ended.append(self._open.pop(sequence.number))
        if self._trace:
            detail = None if done is None or done.stop_reason is None else repr(done.stop_reason)
            row = {"request": sequence.number, "step": self.step, "time": time, "outcome": outcome}
            row |= {"detail": detail, "first_token": sequence.timeline.first_token}
            row["output_tokens"] = len(sequence.token_ids)
            row["cached_tokens"] = sequence.cached_tokens
            row["scores"] = sequence.scores.copy()  # The caller gets the list before it is written.
            self._trace.note(outcomes=row)

    def _event(self, event: str, rows: list[int]) -> JsonObject:
        when = {"number": next(self._events), "step": self.step, "time": self._time}
        requests = self._request_of_row[rows].tolist()
        return when | {"event": event, "rows": rows, "requests": requests}
