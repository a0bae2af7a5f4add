"""What the core remembers of the scheduler's latest decisions: by step, and by request."""

import collections
import copy
import functools
import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import PyTree

from fnllm.arrays import OUT_OF_RANGE
from fnllm.cache.snapshots import Why
from fnllm.errors import InputError
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.outputs import Decision
from fnllm.requests.explanation import COLUMNS, Explanation, RequestTimeline
from fnllm.requests.sequence import Sequence
from fnllm.runtime.model_runner import StepResult
from fnllm.scheduler.decisions import GIVEN_UP, Decisions, Ledger, Reason
from fnllm.validation import JsonObject, show

if TYPE_CHECKING:  # Only a trace needs pyarrow.
    from fnllm.tracing.recorder import Recorder

TIMELINES_KEPT = 10_000  # Of requests that have ended.
MOST_SPANS = 256  # In each timeline. A trace has them all.
DECISIONS_KEPT = 10_000
_LOGGED = ["reason", "ledger", "pool", "need", "free", "matched", "allowed", "reused", "restored"]
_LOGGED += ["tokens", "in_flight", "fetched", "encoded"]


class DecisionLog:
    """Records that name requests. It leaves out plain decodes, and waits and bursts that go on."""

    def __init__(self, rows: int) -> None:
        self.records: collections.deque[Decision] = collections.deque(maxlen=DECISIONS_KEPT)
        self._step, self._was_blocked = 0, False
        self._last = np.full(rows, -1)

    def reset(self, row: int) -> None:
        self._last[row] = -1

    def add(self, decisions: PyTree[np.ndarray], sequences: Mapping[int, Sequence]) -> None:
        reason, ledger, tokens = decisions.reason, decisions.ledger, decisions.tokens
        steps = int(decisions.steps)
        code = (steps * (tokens > 0) * len(Reason) + reason) * len(Ledger) + ledger
        routine = (reason == Reason.CONTINUED) & (steps == 1)
        changed = np.where(routine, tokens > 1, code != self._last)
        self._last = code
        for row, fields in _by_row(decisions, changed, _LOGGED):
            why = sequences[row].transfer_error if GIVEN_UP[fields["reason"]] else "none"
            fields["reason"] = Reason(fields["reason"]).name.lower()
            fields["ledger"] = Ledger(fields["ledger"]).name.lower()
            self._record_request(sequences[row], steps=steps, why=why, **fields)
        for row in np.flatnonzero(decisions.loaded).tolist():
            slot = int(decisions.slot[row])
            self._record_request(sequences[row], reason="loaded", ledger="adapters", slot=slot)
        if decisions.blocked and not self._was_blocked:
            self._record(request_id=None, reason="blocked", ledger="transfers")
        self._was_blocked = bool(decisions.blocked)
        for row in np.flatnonzero(decisions.branch_why > Why.FINAL).tolist():
            self.add_snapshot(sequences[row], decisions.branch[row], decisions.branch_why[row])
        for row in np.flatnonzero(decisions.snapshot).tolist():
            self.add_snapshot(sequences[row], decisions.snapshot[row], decisions.snapshot_why[row])
        if folded := int(decisions.folded.sum()):
            self._record(request_id=None, reason="folded", accepted=folded)
        for pool in range(len(decisions.evicted)):
            self._add_pool(decisions, pool)
        self._step += 1

    def add_snapshot(self, sequence: Sequence, position: int, why: int) -> None:
        self._record_request(
            sequence,
            reason="snapshot" if why <= Why.FINAL else "no_snapshot",
            position=int(position),
            why=Why(why).name.lower(),
        )

    def add_verdicts(self, result: StepResult, sequences: Mapping[int, Sequence]) -> None:
        progress = result.sampled.progress
        drafts = progress.drafted.sum(axis=0)
        for run in sorted(result.rows.keys() & np.flatnonzero(drafts).tolist()):
            row = result.rows[run]
            self._record_request(
                sequences[row],
                reason="verified",
                in_flight=int(result.decisions.in_flight[row]),
                drafts=int(drafts[run]),
                accepted=int(progress.size[1:, run].sum()),
            )

    def _add_pool(self, decisions: Decisions, pool: int) -> None:
        record = functools.partial(self._record, request_id=None, ledger="kv", pool=pool)
        evicted, (length, *resizing) = decisions.evicted[pool], decisions.resizing
        if pages := tuple(evicted[evicted != OUT_OF_RANGE].tolist()):
            record(reason="evicted", need=len(pages), pages=pages)
        if stored := int(decisions.stored[pool]):
            record(reason="offloaded", need=stored)
        goal, size, moved = (int(column[pool]) for column in resizing)
        if goal:
            record(reason="resized", need=goal, free=size, moved=moved, tokens=int(length))

    def _record_request(self, sequence: Sequence, **fields: Any) -> None:
        self._record(request_id=sequence.request_id, index=sequence.index, **fields)

    def _record(self, **fields: Any) -> None:
        self.records.append(Decision(step=self._step, **fields))


class RequestHistory:
    """Keeps each request's timeline, and passes the core's events on to a trace.

    Times are seconds since the engine started. `step` counts the steps scheduled so far.
    """

    def __init__(self, rows: int, trace: "Recorder | None") -> None:
        self.step, self.failed, self._time, self._trace = 0, 0, 0.0, trace
        self._requests, self._events = itertools.count(), itertools.count()
        self._request_of_row, self._last_codes = np.full((2, rows), -1)
        self._open: dict[int, RequestTimeline] = {}
        self._ended = collections.deque[RequestTimeline](maxlen=TIMELINES_KEPT)

    @property
    def unfinished(self) -> int:
        return len(self._open)

    def explain(self, request_id: Hashable, index: int) -> Explanation:
        for timeline in itertools.chain(self._open.values(), reversed(self._ended)):
            if timeline.key == (request_id, index):
                return timeline.explain(self.step, self._time)
        which = show(request_id) + f" with index {index}" * bool(index)
        raise InputError(f"no request {which} is running or among the latest {TIMELINES_KEPT}")

    def submit(self, time: float, sequence: Sequence) -> None:
        sequence.number, self._time = next(self._requests), time
        about = sequence.request_id, sequence.index, len(sequence.source or sequence.prompt)
        sequence.timeline = RequestTimeline(*about, self.step, time, MOST_SPANS)
        sequence.timeline.output_tokens = sequence.given_output
        self._open[sequence.number] = sequence.timeline
        if self._trace:  # An update may change the sequence before the trace has written it.
            self._trace.note(requests=(self.step, time, copy.copy(sequence)))

    def assign_row(self, time: float, sequence: Sequence, row: int) -> None:
        # The trace may not have written the old array yet.
        self._request_of_row = self._request_of_row.copy()
        self._request_of_row[row], self._last_codes[row] = sequence.number, -1
        self.event(time, "seated", [row])

    def event(self, time: float, event: str, rows: list[int], **more: Any) -> None:
        self._time = time
        if self._trace:
            self._trace.note(events=self._event(event, rows) | more)

    def update(
        self,
        time: float,
        event: str,
        version: int,
        sequences: list[Sequence],
        adapter: LoraRequest | None,
    ) -> None:
        """`sequences` go on under the new weights. Those that have rows come first."""
        more: JsonObject = {"weight_version": version, "requests": [x.number for x in sequences]}
        if adapter:
            more |= {"adapter_number": adapter.number, "adapter_digest": adapter.digest}
        self.event(time, event, [x.row for x in sequences if x.row is not None], **more)

    def decide(
        self, time: float, clock: int, decisions: Decisions, sequences: Mapping[int, Sequence]
    ) -> None:
        codes = decisions.reason * len(Ledger) + decisions.ledger
        for row, figures in _by_row(decisions, codes != self._last_codes, COLUMNS):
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
            vector = [] if sequence.vector is None else sequence.vector.tolist()
            row["scores"] = sequence.scores + vector  # A copy, as the caller gets the list first.
            self._trace.note(outcomes=row)

    def _event(self, event: str, rows: list[int]) -> JsonObject:
        when = {"number": next(self._events), "step": self.step, "time": self._time}
        requests = self._request_of_row[rows].tolist()
        return when | {"event": event, "rows": rows, "requests": requests}


def _by_row(
    decisions: Decisions, wanted: PyTree[np.ndarray], columns: Collection[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each wanted row that has a decision, with those columns as Python's integers."""
    if len(rows := np.flatnonzero(wanted & (decisions.reason != Reason.NONE))):
        values = (getattr(decisions, name)[rows].tolist() for name in columns)
        for row, *own in zip(rows.tolist(), *values, strict=True):
            yield row, dict(zip(columns, own, strict=True))
