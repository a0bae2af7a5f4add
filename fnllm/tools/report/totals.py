"""Figures about all of a run's requests."""

import collections
import dataclasses
from collections.abc import Sequence

from fnllm.requests.explanation import RUNNING
from fnllm.tools.report.data import RequestData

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
    return {name: sum(getattr(x.explanation, name) for x in requests) for name in _COUNTS}


def outcomes(requests: Sequence[RequestData]) -> collections.Counter[str]:
    ends = (x.explanation.outcome for x in requests)
    return collections.Counter("completed" if x in COMPLETED else x for x in ends)


def waits(requests: Sequence[RequestData]) -> list[Wait]:
    """By reason, the longest first."""
    by_name: dict[str, Wait] = {}
    for request in requests:
        for phase in (x for x in request.phases if x.waits):
            wait = by_name.setdefault(phase.name, Wait(phase.name, phase.kind))
            wait.seconds += phase.span.seconds
            wait.steps += phase.span.steps
            wait.requests.add(request.number)
    return sorted(by_name.values(), key=lambda x: -x.seconds)


def reuse(requests: Sequence[RequestData]) -> dict[str, int]:
    """What became of the prompt tokens of the requests that ran."""
    explanations = (x.explanation for x in requests)
    ran = [x for x in explanations if any(span.reason == RUNNING for span in x.spans)]
    cached = {
        name: sum(getattr(x, name) for x in ran)
        for name in ("reused", "lost_to_pages", "lost_to_snapshots")
    }
    # An encoder-decoder's prompt is its source, but what it reuses is its decoder's.
    return cached | {"new": max(sum(x.prompt_tokens for x in ran) - sum(cached.values()), 0)}


def latencies(requests: Sequence[RequestData]) -> dict[str, list[float]]:
    """In seconds, for each request that has one."""
    explanations = [x.explanation for x in requests]
    completed = [(x.explanation, x.until) for x in requests if x.explanation.outcome in COMPLETED]
    return {
        "Time to first token": [
            x.first_token - x.submitted for x in explanations if x.first_token is not None
        ],
        "Time per later token": [
            (ended - x.first_token) / (x.output_tokens - 1)
            for x, ended in completed
            if x.first_token is not None and x.output_tokens > 1
        ],
        "End to end": [ended - x.submitted for x, ended in completed],
    }
