"""Figures about all of a run's requests."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float, Int

from fnllm.requests.explanation import RUNNING
from fnllm.tools.report.data import RequestData
from fnllm.tools.report.phases import phases

COMPLETED = "stop", "length"
_COUNTS = "prompt_tokens", "output_tokens", "preemptions", "recomputed", "restored", "fetched"


@dataclasses.dataclass
class Wait:
    name: str
    kind: str
    seconds: float = 0.0
    steps: int = 0
    requests: set[int] = dataclasses.field(default_factory=set)


def counts(requests: Sequence[RequestData]) -> dict[str, int]:
    return {name: sum(getattr(x.told, name) for x in requests) for name in _COUNTS}


def outcomes(requests: Sequence[RequestData]) -> collections.Counter[str]:
    ends = (x.told.outcome for x in requests)
    return collections.Counter("completed" if x in COMPLETED else x for x in ends)


def waits(requests: Sequence[RequestData]) -> list[Wait]:
    """By reason, the longest first."""
    found: dict[str, Wait] = {}
    for request in requests:
        for x in (x for x in phases(request.told) if x.waits):
            wait = found.setdefault(x.name, Wait(x.name, x.kind))
            wait.seconds += x.span.seconds
            wait.steps += x.span.steps
            wait.requests.add(request.number)
    return sorted(found.values(), key=lambda x: -x.seconds)


def reuse(requests: Sequence[RequestData]) -> dict[str, int]:
    """What became of the prompt tokens of the requests that ran."""
    ran = [x.told for x in requests if any(span.reason == RUNNING for span in x.told.spans)]
    cached = {
        name: sum(getattr(x, name) for x in ran)
        for name in ("reused", "lost_to_pages", "lost_to_snapshots")
    }
    # An encoder-decoder's prompt is its source, but what it reuses is its decoder's.
    return cached | {"new": max(sum(x.prompt_tokens for x in ran) - sum(cached.values()), 0)}


def latencies(requests: Sequence[RequestData]) -> dict[str, list[float]]:
    """In seconds, for each request that has one."""
    heard = [(x, x.told.first_token) for x in requests if x.told.first_token is not None]
    return {
        "Time to first token": [first - x.told.submitted for x, first in heard],
        "Time per later token": [
            (x.until - first) / (x.told.output_tokens - 1)
            for x, first in heard
            if x.told.outcome in COMPLETED and x.told.output_tokens > 1
        ],
        "End to end": [x.until - x.told.submitted for x in requests if x.told.outcome in COMPLETED],
    }


def at_once(
    intervals: Iterable[tuple[float, float]],
) -> tuple[Float[np.ndarray, " changes"], Int[np.ndarray, " changes"]]:
    """The times at which the number of open intervals changes, and that number from then on."""
    # Rounded, so that one which begins as another ends is not counted with it.
    edges = np.round(np.array(list(intervals), float).reshape(-1, 2), 9)
    starts, ends = np.sort(edges, axis=0).T
    times = np.unique(edges)
    return times, np.searchsorted(starts, times, "right") - np.searchsorted(ends, times, "right")
