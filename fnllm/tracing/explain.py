"""Explanations from a trace, by the same rules as in a running Engine."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator

import numpy as np
import pyarrow as pa

from fnllm.errors import InputError
from fnllm.fields import JsonObject, integer, show
from fnllm.requests.explanation import COLUMNS, Explanation, RequestTimeline
from fnllm.scheduler.decisions import Reason
from fnllm.scheduler.plan import NO_TOKEN
from fnllm.tracing import trace_format
from fnllm.tracing.reader import Folder, Trace

Row = JsonObject


def explain(trace: Folder, request_id: Hashable, index: int = 0) -> Explanation:
    """Like `Engine.explain`. A trace has ids as text, so 7 and "7" are the same."""
    key = trace_format.text(request_id), integer(0)("index", index)
    opened = Trace(trace)
    found = dict(explanations(opened, lambda x: (x["request_id"], x["index"]) == key))
    if not found:
        which = show(request_id) + f" with index {index}" * bool(index)
        ids = opened.whole("requests", ["request_id"])["request_id"].unique().to_pylist()
        raise InputError(f"the trace in {trace} has no request {which}; its ids are {show(ids)}")
    return dataclasses.replace(found[max(found)], request_id=request_id)


def explanations(
    trace: Trace, wanted: Callable[[Row], bool] = lambda row: True
) -> Iterator[tuple[int, Explanation]]:
    """With their requests' numbers, in the order that they ended. The unfinished come last."""
    timelines: dict[int, RequestTimeline] = {}
    step, time = 0, 0.0
    for part in trace.parts:
        requests, outcomes = trace.read("requests", part), trace.read("outcomes", part)
        steps = trace.arrays("steps", part, ["step", "time"])
        events = trace.read("events", part, ["plan", "time"])
        said = trace.arrays("decisions", part, ["request", "step", *COLUMNS])
        sampled = trace.arrays("tokens", part, ["request", "plan", "token"])
        with trace.blaming():
            _begin(timelines, requests, wanted)
            ends = outcomes.drop_columns("scores").to_pylist()
            ends = [x for x in ends if x["request"] in timelines]
            for x in ends:
                timelines[x["request"]].end(x["step"], x["time"], x["outcome"])
            _decide(timelines, said, dict(zip(steps["step"], steps["time"].tolist(), strict=True)))
            _hear(timelines, sampled, dict(zip(*events.to_pydict().values(), strict=True)))
            step += len(steps["step"])
            for table in requests, outcomes, steps, events:
                time = float(np.max(np.asarray(table["time"]), initial=time))
            ended = [(x["request"], _tell(timelines.pop(x["request"]), x)) for x in ends]
        yield from ended
    yield from ((number, timeline.explain(step, time)) for number, timeline in timelines.items())


def _begin(
    timelines: dict[int, RequestTimeline], requests: pa.Table, wanted: Callable[[Row], bool]
) -> None:
    rows = requests.select(["request", "request_id", "index", "step", "time", "given_output"])
    for x, prompt, source in zip(
        rows.to_pylist(), requests["prompt"], requests["source"], strict=True
    ):
        if wanted(x):
            about = x["request_id"], x["index"], len(source) or len(prompt) - x["given_output"]
            timelines[x["request"]] = timeline = RequestTimeline(*about, x["step"], x["time"])
            timeline.output_tokens = x["given_output"]


def _decide(
    timelines: dict[int, RequestTimeline], said: dict[str, np.ndarray], times: dict[int, float]
) -> None:
    kept = np.flatnonzero(
        np.isin(said["request"], list(timelines)) & (said["reason"] != Reason.NONE)
    )
    kept = kept[np.argsort(said["request"][kept], kind="stable")]
    state = np.array([said[name][kept] for name in ("request", "reason", "ledger")])
    for i in kept[np.diff(state, prepend=-1).any(axis=0)]:
        x = {name: int(column[i]) for name, column in said.items()}
        timelines[x["request"]].decide(x["step"], times[x["step"]], x)


def _hear(
    timelines: dict[int, RequestTimeline], sampled: dict[str, np.ndarray], at: dict[int, float]
) -> None:
    real = np.isin(sampled["request"], list(timelines)) & (sampled["token"] != NO_TOKEN)
    found = np.unique(sampled["request"][real], return_index=True, return_counts=True)
    plans = sampled["plan"][real]
    for request, first, tokens in zip(*(x.tolist() for x in found), strict=True):
        timeline = timelines[request]
        timeline.on_tokens(at[plans[first]], timeline.output_tokens + tokens)


def _tell(timeline: RequestTimeline, outcome: Row) -> Explanation:
    timeline.output_tokens = outcome[
        "output_tokens"
    ]  # Fewer than were sampled, after a stop string.
    return timeline.explain(outcome["step"], outcome["time"])
