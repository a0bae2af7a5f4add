"""Gives a scheduler the recorded events and tokens, and compares each step's decisions."""

import collections
import itertools
import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from fnllm.runtime.flat_buffer import FlatBuffer
from fnllm.runtime.scheduler_runner import SchedulerRunner
from fnllm.sampling.params import MASKING_OPTIONS, SamplingParams
from fnllm.scheduler.decisions import Decisions, Reason
from fnllm.scheduler.events import MASK_EVENTS, Arrival
from fnllm.scheduler.plan import RunProgress
from fnllm.scheduler.state import Route
from fnllm.tools.replay.results import Difference
from fnllm.tracing import trace_format
from fnllm.tracing.reader import Trace
from fnllm.tracing.trace_format import CODES, DECIDED, NULLS, SAMPLED
from fnllm.validation import JsonObject

Request = tuple[JsonObject, Arrival]  # A row of `requests`, and what the scheduler gets of it.
Columns = dict[str, np.ndarray]

# Another policy gives another explanation for the same decision, and has other words for a wait.
EXPLANATORY_COLUMNS = {"ledger", "pool", "need", "free", "matched", "allowed", "blocked"}
_WAITS = [Reason.SHORT, Reason.QUEUED, Reason.HELD_BY_POLICY, Reason.AWAITS_PREFIX]
_WAITS += [Reason.SKIPPED, Reason.DEFERRED]
_ACTIONS = np.where(np.isin(list(Reason), _WAITS), Reason.QUEUED, list(Reason))
_ROW_EVENTS = "cancelled", "stopped", "received", "failed", *MASK_EVENTS
_AS_RECORDED = (
    *("limit", "priority", "deadline", "cache_salt", "source"),
    *("adapter_digest", "given_output", "whole_pages"),
)


class Replayer:
    def __init__(
        self, trace: Trace, scheduler: SchedulerRunner, compare_explanations: bool
    ) -> None:
        """`scheduler` has been started."""
        self.steps = self.decisions = 0
        self._trace, self._scheduler = trace, scheduler
        self._ignored = set() if compare_explanations else EXPLANATORY_COLUMNS
        self._without_row: dict[int, Request] = {}
        self._by_row: dict[int, Request] = {}
        self._arriving: list[Arrival] = []
        # Before format 3, requests were numbered as they got their rows.
        self._numbers = itertools.count() if trace.header.format < 3 else None
        self._choices: dict[int, int] = {}  # A request's `n`, by the number of its first choice.
        self._in_flight: dict[int, FlatBuffer] = {}

    def run(self) -> Difference | None:
        return next((x for part in self._trace.parts if (x := self._part(part))), None)

    def _part(self, part: int) -> Difference | None:
        trace = self._trace
        requests, steps = trace.read("requests", part), trace.read("steps", part).to_pylist()
        events = collections.deque(trace.read("events", part).to_pylist())
        decided, sampled = trace.arrays("decisions", part), trace.arrays("tokens", part)
        ended = trace.arrays("outcomes", part, ["request"])["request"].tolist()
        with trace.blaming():
            self._without_row |= _requests(requests)
            if not self._numbers:  # Before format 3, a request's `n` decided nothing.
                numbers = zip(
                    requests["request"].to_pylist(), requests["index"].to_pylist(), strict=True
                )
                self._choices |= {number - i: i + 1 for number, i in numbers if i}
            for step in steps:
                while events and events[0]["step"] <= step["step"]:
                    self._apply_event(events.popleft(), sampled)
                if difference := self._step(step, _where(decided, "step", step["step"])):
                    return difference
            for event in events:
                self._apply_event(event, sampled)
        for request in ended:  # It may have been cancelled before it had a row.
            self._without_row.pop(request, None)
        return None

    def _apply_event(self, event: JsonObject, sampled: Columns) -> None:
        name, scheduler = event["event"], self._scheduler
        if name == "seated":
            [row], [request] = event["rows"], event["requests"]
            record, arrival = self._without_row.pop(request)
            number = next(self._numbers) if self._numbers else request
            self._by_row[row] = record, arrival
            choices = self._choices.get(request - record["index"], 1)
            choices = max(choices, arrival.choices)
            self._arriving.append(arrival._replace(row=row, number=number, choices=choices))
            return
        self._add_requests()
        if name == "requeued":  # The scheduler hears only of the requests that take their rows.
            for row, request in zip(event["rows"], event["requests"], strict=True):
                self._without_row[request] = self._by_row[row]
        elif name == "committed":
            self._commit(event["plan"], _where(sampled, "plan", event["plan"]))
        elif name == "rebalanced":
            scheduler.rebalance(event["ratio"])
        elif name in ("updated", "slept"):
            scheduler.flush(outdated=event["rows"])
        elif name == "adapter_updated":
            self._change_adapters(event)
        elif name in _ROW_EVENTS:
            scheduler.send_event(name, event["rows"])
        else:
            raise ValueError(f"it has an unknown event, {name!r}")

    def _add_requests(self) -> None:
        names = [self._by_row[x.row][0]["request_id"] for x in self._arriving]
        self._scheduler.add_requests(self._arriving, names)
        self._arriving = []

    def _change_adapters(self, event: JsonObject) -> None:
        new = {"adapter": event["adapter_number"], "adapter_digest": event["adapter_digest"]}
        rows, queued = event["rows"], event["requests"][len(event["rows"]) :]
        for known, keys in (self._by_row, rows), (self._without_row, queued):
            for key in keys:
                record, arrival = known[key]
                known[key] = record, arrival._replace(**new)
        self._scheduler.change_adapters([self._by_row[x][1]._replace(row=x) for x in rows])

    def _commit(self, plan: int, sampled: Columns) -> None:
        packed, scheduler = self._in_flight.pop(plan), self._scheduler
        run = {row: i for i, row in enumerate(packed.on_host().unpack().row.tolist())}
        runs = np.array([run[row] for row in sampled["row"].tolist()], int)
        progress = scheduler.no_progress()
        progress[:, sampled["result"], runs] = [sampled[name] for name in SAMPLED]
        scheduler.commit(packed, RunProgress(*progress))

    def _step(self, step: JsonObject, decided: Columns) -> Difference | None:
        self._add_requests()
        planned = self._scheduler.schedule(step["clock"])
        decisions = planned.decisions
        if decisions.tokens.any():
            self._in_flight[step["step"]] = planned.batch
        replayed = trace_format.of_rows(decisions)
        recorded = np.broadcast_to(trace_format.UNDECIDED, replayed.shape).copy()
        recorded[:, decided["row"]] = [decided[name] for name in DECIDED]
        difference = self._compare_rows(step["step"], recorded, replayed)
        if difference := difference or self._compare_step(step, decisions):
            return difference
        self.steps, self.decisions = self.steps + 1, self.decisions + len(decided["row"])
        return None

    def _compare_rows(self, step: int, was: np.ndarray, now: np.ndarray) -> Difference | None:
        differs = was != now
        if self._ignored:
            differs[0] = _ACTIONS[was[0]] != _ACTIONS[now[0]]
            differs[[name in self._ignored for name in DECIDED]] = False
        if not differs.any():
            return None
        records = {x: self._by_row[x][0] for x in np.flatnonzero(differs.any(axis=0)).tolist()}
        row = min(records, key=lambda x: records[x]["request"])
        shown = [i for i in range(len(DECIDED)) if i == 0 or was[i, row] != now[i, row]]
        recorded, replayed = (
            {DECIDED[i]: _readable(DECIDED[i], int(x[i, row])) for i in shown} for x in (was, now)
        )
        who = {name: records[row][name] for name in ("request_id", "index")}
        return Difference(step=step, **who, recorded=recorded, replayed=replayed)

    def _compare_step(self, step: JsonObject, decisions: Decisions) -> Difference | None:
        now = trace_format.of_step(decisions)
        replayed = {k: x for k, x in now.items() if x != step[k] and k not in self._ignored}
        if recorded := {name: step[name] for name in replayed}:
            return Difference(step=step["step"], recorded=recorded, replayed=replayed)
        return None


def _requests(table: pa.Table) -> Iterator[tuple[int, Request]]:
    """Of the sampling options, the scheduler hears only whether they rule bursts out."""
    unread = SamplingParams(temperature=0)
    records = table.drop_columns(["prompt"]).to_pylist()
    for record, prompt in zip(records, table["prompt"], strict=True):
        fields, params = {name: record[name] for name in _AS_RECORDED}, json.loads(record["params"])
        fields |= {"adapter": record["adapter_number"], "route": Route[record["route"].upper()]}
        fields["constrained"] = any(map(params.get, ("structured_outputs", "task")))
        fields |= {name: params[name] for name in trace_format.DERIVED if name in params}
        reads_states = params.get("read_from") == 0  # Scoring begins later, or does not say.
        fields["constrained"] |= reads_states or any(map(params.get, MASKING_OPTIONS))
        fields["constrained"] |= params.get("thinking_token_budget") is not None
        yield record["request"], (record, Arrival(0, prompt.values.to_numpy(), unread, **fields))


def _where(columns: Columns, key: str, value: int) -> Columns:
    """The columns are sorted by `key`."""
    start, end = np.searchsorted(columns[key], [value, value + 1])
    return {name: x[start:end] for name, x in columns.items()}


def _readable(column: str, value: int) -> str | int | None:
    if column in CODES:
        return CODES[column](value).name.lower()
    return None if NULLS.get(column) == value else value
