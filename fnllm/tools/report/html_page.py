"""Fills the page's templates. Every value is escaped, and none is ever marked as safe."""

import dataclasses

import jinja2

from fnllm.requests.explanation import Explanation
from fnllm.tools.report import charts, phases, totals
from fnllm.tools.report.charts import COLUMNS, MOST_PHASES
from fnllm.tools.report.data import RunData
from fnllm.tracing import trace_format

# A browser would drop control characters, or show nothing for them.
_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"}


def render(run: RunData) -> str:
    time = charts.axis(run.start, run.end, most_strides=8)
    latencies = totals.latencies(run.requests)
    page = _environment().get_template("page.html")
    text = page.render(
        run=run,
        name=run.trace.folder.resolve().name,
        time=time,
        counts=totals.counts(run.requests),
        outcomes=totals.outcomes(run.requests),
        lanes=charts.lanes(run.requests),
        load=charts.load(run, time),
        pools=charts.occupancies(run, time),
        waits=totals.waits(run.requests),
        reuse=totals.reuse(run.requests),
        latencies={name: charts.histogram(x) if x else None for name, x in latencies.items()},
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
        "KINDS": phases.KINDS,
        "COMPLETED": totals.COMPLETED,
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
