"""A run in Chrome's trace-event format, which Perfetto opens. Nothing is left out."""

import itertools
import json
from collections.abc import Iterator
from typing import TextIO

import numpy as np

from fnllm.tools.report.data import PoolData, RequestData, RunData
from fnllm.tracing.reader import Trace
from fnllm.validation import JsonObject

Event = JsonObject

ENGINE, REQUESTS = 1, 2  # Processes.
# Threads. One whose number is a process's would be taken for its main thread.
STEPS, FIRST_REQUEST = 3, 5


def write(run: RunData, file: TextIO) -> None:
    events = itertools.chain(
        [_name("process", f"Engine: {run.trace.header.model}", pid=ENGINE)],
        [_name("process", "Requests", pid=REQUESTS)],
        _steps(run.trace),
        *(_counters(run, pool) for pool in run.pools),
        itertools.chain.from_iterable(map(_request, run.requests)),
    )
    file.write(f'{{"traceEvents": [\n{json.dumps(next(events))}')
    file.writelines(f",\n{json.dumps(x)}" for x in events)
    file.write("\n]}\n")


def _steps(trace: Trace) -> Iterator[Event]:
    """Each lasts from its schedule until its commit. One with no commit has no length."""
    # Slices on a track must nest, and with overlap or a pipeline several steps are in flight.
    tracks = trace.header.sizing.get("pipeline_parallel_size", 1) + trace.header.overlap
    names = {1: ["Steps"], 2: ["Even steps", "Odd steps"]}.get(tracks)
    names = names or [f"Steps {i} modulo {tracks}" for i in range(tracks)]
    yield from (_name("thread", x, pid=ENGINE, tid=STEPS + i) for i, x in enumerate(names))
    commits = trace.whole("events", ["plan", "time"]).drop_null()
    committed = dict(zip(*commits.to_pydict().values(), strict=True))
    for part in trace.parts:
        steps = trace.arrays("steps", part, ["step", "time", "steps"])
        decisions = trace.arrays("decisions", part, ["step", "tokens"])
        place, computed = np.searchsorted(steps["step"], decisions["step"]), decisions["tokens"]
        work = np.zeros((len(steps["step"]), 2), int)
        with trace.blaming():
            np.add.at(work, place, np.transpose([computed > 0, computed]))
        columns = (x.tolist() for x in (*steps.values(), *work.T))
        for step, time, burst, requests, tokens in zip(*columns, strict=True):
            args = {"step": step, "burst": burst, "requests": requests, "tokens": tokens}
            track = {"pid": ENGINE, "tid": STEPS + step % len(names)}
            yield _slice("step", time, committed.get(step, time), args) | track


def _counters(run: RunData, pool: PoolData) -> Iterator[Event]:
    pages = np.array([pool.held, pool.cached, pool.size - pool.held - pool.cached])
    for i in np.flatnonzero(np.diff(pages, prepend=-1).any(axis=0)):
        args = dict(zip(("held", "cached", "free"), pages[:, i].tolist(), strict=True))
        when = _microseconds(run.times[i])
        yield {"ph": "C", "name": f"{pool.name}: pages", "ts": when, "pid": ENGINE, "args": args}


def _request(request: RequestData) -> Iterator[Event]:
    track = {"pid": REQUESTS, "tid": FIRST_REQUEST + request.number}
    outcome, submitted = request.explanation.outcome, request.explanation.submitted
    args = {"prompt": request.prompt, "outcome": outcome, "explanation": str(request.explanation)}
    yield _name("thread", request.name, **track)
    yield _slice(request.name, submitted, request.until, args) | track
    for x in request.phases:
        yield _slice(x.name, x.start, x.end, {"detail": x.detail}) | track


def _name(what: str, name: str, **track: int) -> Event:
    return {"ph": "M", "name": f"{what}_name", "args": {"name": name}, **track}


def _slice(name: str, start: float, end: float, args: JsonObject) -> Event:
    first, last = _microseconds(start), _microseconds(end)
    return {"ph": "X", "name": name, "ts": first, "dur": last - first, "args": args}


def _microseconds(seconds: float) -> int:
    """By way of the clock's nanoseconds, so that a sum of times rounds as the time itself does."""
    return round(seconds * 1e9) // 1000
