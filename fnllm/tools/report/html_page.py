"""Fills the page's templates. Every value is escaped, and none is ever marked as safe."""

import collections
import dataclasses
from collections.abc import Sequence

import jinja2

from fnllm.requests.explanation import RUNNING, Explanation
from fnllm.tools.report import charts, data
from fnllm.tools.report.charts import COLUMNS, MOST_PHASES
from fnllm.tools.report.data import RequestData, RunData
from fnllm.tracing import trace_format

# A browser would drop control characters, or show nothing for them.
_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"}

COMPLETED = "stop", "length"
_COUNTS = (
    *("prompt_tokens", "output_tokens", "preemptions", "recomputed", "lost_to_updates"),
    *("restored", "fetched"),
)


@dataclasses.dataclass
class Wait:
    name: str
    kind: str
    seconds: float = 0.0
    steps: int = 0
    requests: set[int] = dataclasses.field(default_factory=set)


def render(run: RunData) -> str:
    time = charts.axis(run.start, run.end, most_strides=8)
    explanations = [x.explanation for x in run.requests]
    outcomes = ("completed" if x.outcome in COMPLETED else x.outcome for x in explanations)
    page = _environment().get_template("page.html")
    text = page.render(
        run=run,
        name=run.trace.folder.resolve().name,
        time=time,
        counts={name: sum(getattr(x, name) for x in explanations) for name in _COUNTS},
        outcomes=collections.Counter(outcomes),
        lanes=charts.lanes(run.requests),
        load=charts.load(run, time),
        pools=charts.occupancies(run, time),
        waits=_waits(run.requests),
        reuse=_reuse(explanations),
        latencies={name: x and charts.histogram(x) for name, x in _latencies(run.requests).items()},
    )
    return trace_format.text(text).translate(_PICTURES)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fnllm.tools.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": "{:,}".format,
        "duration": _duration,
        "ends": _ends,
        "abridged": _abridged,
    }
    environment.globals |= {
        "KINDS": data.KINDS,
        "COMPLETED": COMPLETED,
        "COLUMNS": COLUMNS,
        "MOST_PHASES": MOST_PHASES,
    }
    return environment


def _duration(seconds: float) -> str:
    value, unit = (1000 * seconds, "ms") if 0 < seconds < 0.9995 else (seconds, "s")
    return f"{value:.3g} {unit}" if value < 100 else f"{value:,.0f} {unit}"


def _ends(prompt: str) -> str:
    """Chats begin alike, so the start alone would not tell them apart."""
    words = prompt.split()
    return " ".join(words if len(words) <= 20 else [*words[:7], "…", *words[-12:]])


def _abridged(explanation: Explanation) -> str:
    kept, rest = explanation.spans[:MOST_PHASES], explanation.spans[MOST_PHASES:]
    more = f"\n  {len(rest):,} later spans are left out; fnllm replay --explain prints them all"
    return str(dataclasses.replace(explanation, spans=kept)) + more * bool(rest)


def _waits(requests: Sequence[RequestData]) -> list[Wait]:
    """By reason, the longest first."""
    by_name: dict[str, Wait] = {}
    for request in requests:
        for phase in (x for x in request.phases if x.waits):
            wait = by_name.setdefault(phase.name, Wait(phase.name, phase.kind))
            wait.seconds += phase.span.seconds
            wait.steps += phase.span.steps
            wait.requests.add(request.number)
    return sorted(by_name.values(), key=lambda x: -x.seconds)


def _reuse(explanations: Sequence[Explanation]) -> dict[str, int]:
    """What became of the prompt tokens of the requests that ran."""
    ran = [x for x in explanations if any(span.reason == RUNNING for span in x.spans)]
    cached = {
        name: sum(getattr(x, name) for x in ran)
        for name in ("reused", "lost_to_pages", "lost_to_snapshots")
    }
    # An encoder-decoder's prompt is its source, but what it reuses is its decoder's.
    return cached | {"new": max(sum(x.prompt_tokens for x in ran) - sum(cached.values()), 0)}


def _latencies(requests: Sequence[RequestData]) -> dict[str, list[float]]:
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
