"""Explanations from a trace, by the same rules as in a running Engine."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator

import numpy as np
import pyarrow as pa

from fnllm.errors import InputError
from fnllm.requests.explanation import COLUMNS, Explanation, RequestTimeline
from fnllm.scheduler.decisions import Reason
from fnllm.scheduler.plan import NO_TOKEN
from fnllm.tracing import trace_format
from fnllm.tracing.reader import Folder, Trace
from fnllm.tracing.trace_format import pooling_of
from fnllm.validation import JsonObject, integer, show

Timelines = dict[int, RequestTimeline]  # By the request's number.
Columns = dict[str, np.ndarray]


def explain(trace: Folder, request_id: Hashable, index: int = 0) -> Explanation:
    """Like `Engine.explain`. A trace has ids as text, so 7 and "7" are the same."""
    key = trace_format.text(request_id), integer(0)("index", index)
    opened = Trace(trace)
    matches = dict(explanations(opened, lambda x: (x["request_id"], x["index"]) == key))
    if not matches:
        which = show(request_id) + f" with index {index}" * bool(index)
        ids = opened.whole("requests", ["request_id"])["request_id"].unique().to_pylist()
        raise InputError(f"the trace in {trace} has no request {which}; its ids are {show(ids)}")
    return dataclasses.replace(matches[max(matches)], request_id=request_id)


def explanations(
    trace: Trace, wanted: Callable[[JsonObject], bool] = lambda row: True
) -> Iterator[tuple[int, Explanation]]:
    """With their requests' numbers, in the order that they ended. The unfinished come last."""
    timelines: Timelines = {}
    step, time = 0, 0.0
    for part in trace.parts:
        requests, outcomes = trace.read("requests", part), trace.read("outcomes", part)
        steps = trace.arrays("steps", part, ["step", "time"])
        events = trace.read("events", part, ["plan", "time"])
        decided = trace.arrays("decisions", part, ["request", "step", *COLUMNS])
        sampled = trace.arrays("tokens", part, ["request", "plan", "token"])
        with trace.blaming():
            timelines.update(_new_timelines(requests, wanted))
            ends = outcomes.drop_columns("scores").to_pylist()
            ends = [x for x in ends if x["request"] in timelines]
            for x in ends:
                timelines[x["request"]].end(x["step"], x["time"], x["outcome"])
            step_times = dict(zip(steps["step"], steps["time"].tolist(), strict=True))
            _add_decisions(timelines, decided, step_times)
            _add_tokens(timelines, sampled, dict(zip(*events.to_pydict().values(), strict=True)))
            step += len(steps["step"])
            for table in requests, outcomes, steps, events:
                time = float(np.max(np.asarray(table["time"]), initial=time))
            ended = [(x["request"], _finish(timelines.pop(x["request"]), x)) for x in ends]
        yield from ended
    yield from ((number, timeline.explain(step, time)) for number, timeline in timelines.items())


def _new_timelines(requests: pa.Table, wanted: Callable[[JsonObject], bool]) -> Timelines:
    columns = ["request", "request_id", "index", "step", "time", "given_output", "params"]
    rows = requests.select(columns).to_pylist()
    timelines: Timelines = {}
    for row, prompt, source in zip(rows, requests["prompt"], requests["source"], strict=True):
        if wanted(row):
            given = 0 if pooling_of(row) else row["given_output"]
            prompt_tokens = len(source) or len(prompt) - given
            about = row["request_id"], row["index"], prompt_tokens, row["step"], row["time"]
            timelines[row["request"]] = RequestTimeline(*about)
            timelines[row["request"]].output_tokens = given
    return timelines


def _add_decisions(timelines: Timelines, decided: Columns, step_times: dict[int, float]) -> None:
    request = decided["request"]
    kept = np.flatnonzero(np.isin(request, list(timelines)) & (decided["reason"] != Reason.NONE))
    kept = kept[np.argsort(request[kept], kind="stable")]
    state = np.array([decided[name][kept] for name in ("request", "reason", "ledger")])
    for i in kept[np.diff(state, prepend=-1).any(axis=0)]:
        row = {name: int(column[i]) for name, column in decided.items()}
        timelines[row["request"]].decide(row["step"], step_times[row["step"]], row)


def _add_tokens(timelines: Timelines, sampled: Columns, commit_times: dict[int, float]) -> None:
    real = np.isin(sampled["request"], list(timelines)) & (sampled["token"] != NO_TOKEN)
    by_request = np.unique(sampled["request"][real], return_index=True, return_counts=True)
    plans = sampled["plan"][real]
    for request, first, tokens in zip(*(x.tolist() for x in by_request), strict=True):
        timeline = timelines[request]
        timeline.on_tokens(commit_times[plans[first]], timeline.output_tokens + tokens)


def _finish(timeline: RequestTimeline, outcome: JsonObject) -> Explanation:
    # After a stop string, the output has fewer tokens than were sampled.
    timeline.output_tokens = outcome["output_tokens"]
    return timeline.explain(outcome["step"], outcome["time"])
