"""What the page and the export read from a trace: its requests, their phases, and its pools."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int
from pyarrow import compute

from fnllm.cache.layout import Layout
from fnllm.requests.explanation import RUNNING, Explanation, Span
from fnllm.tracing import explain
from fnllm.tracing.reader import Trace

# The legend. There are more reasons than colours that a reader can tell apart.
KINDS = {
    "prompt": "computing the prompt",
    "output": "generating",
    "queued": "queued",
    "short": "short of a resource",
    "prefix": "waiting for a prefix",
    "mask": "waiting for a token mask",
    "preempted": "preempted",
    "transfer": "waiting for a transfer",
}
_KIND_OF_REASON = {
    **dict.fromkeys(["short", "stalled", "skipped", "refused"], "short"),
    "awaits_prefix": "prefix",
    **dict.fromkeys(["awaits_mask", "mask_missed"], "mask"),
    **dict.fromkeys(["preempted", "suspended", "awaits_results", "outdated"], "preempted"),
    **dict.fromkeys(["deferred", "in_transfer", "timed_out", "transfer_failed"], "transfer"),
}

END_IDS = 32  # At each end of a long prompt that has no text.


class Phase(NamedTuple):
    kind: str
    start: float
    end: float
    span: Span  # The phase is this span, or a part of it.

    @property
    def waits(self) -> bool:
        return self.span.reason != RUNNING

    @property
    def detail(self) -> str:
        return str(self.span) if self.waits else KINDS[self.kind]

    @property
    def name(self) -> str:
        """Without the figures, so that like waits have one name."""
        return self.detail.partition(":")[0]


@dataclasses.dataclass(frozen=True, slots=True)
class RequestData:
    number: int  # In the order of submission.
    explanation: Explanation
    prompt: str  # An excerpt, as text or as token ids.
    until: float  # When it ended, or the trace did.

    @property
    def name(self) -> str:
        index = self.explanation.index
        return f"{self.explanation.request_id}" + f"[{index}]" * bool(index)

    @property
    def phases(self) -> Iterator[Phase]:
        """Its spans as they are drawn: in a few kinds, and cut at its first token."""
        first_token = self.explanation.first_token
        for span in self.explanation.spans:
            start, end = span.time, span.time + span.seconds
            if span.reason != RUNNING:
                yield Phase(_KIND_OF_REASON.get(span.reason, "queued"), start, end, span)
                continue
            cut = end if first_token is None else min(max(first_token, start), end)
            parts = Phase("prompt", start, cut, span), Phase("output", cut, end, span)
            # A request that ends at its first token may have a rounding error left after it.
            yield from (x for x in parts if x.end - x.start > 1e-9)

    @property
    def waited(self) -> float:
        return sum(x.seconds for x in self.explanation.waits)


@dataclasses.dataclass(frozen=True)
class PoolData:
    name: str
    size: Int[np.ndarray, " steps"]
    held: Int[np.ndarray, " steps"]
    cached: Int[np.ndarray, " steps"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunData:
    """Times are the trace's: seconds since the engine's loop began."""

    trace: Trace
    requests: list[RequestData]
    decoded: bool  # Whether the run had a tokenizer.
    times: Float[np.ndarray, " steps"]
    pools: list[PoolData]
    evicted: int  # Pages, in all pools.
    start: float
    end: float


def read(trace: Trace) -> RunData:
    explanations, prompts = dict(explain.explanations(trace)), dict(_prompts(trace))
    steps = trace.whole("steps", ["time", "pages", "held", "cached"])
    evictions = (trace.read("steps", part, ["evicted"])["evicted"] for part in trace.parts)
    evicted = sum(len(compute.list_flatten(compute.list_flatten(x))) for x in evictions)
    tables = [trace.whole(x, ["time"]) for x in ("requests", "events", "outcomes", "steps")]
    with trace.blaming():
        times = pa.concat_tables(tables)["time"].to_numpy()
        if not np.isfinite(times).all():
            raise ValueError("it has a time that is missing or not finite")
        start, end = (float(times.min()), float(times.max())) if len(times) else (0.0, 0.0)
        return RunData(
            trace=trace,
            requests=[
                RequestData(number, x, prompts[number], end if x.ended is None else x.ended)
                for number, x in sorted(explanations.items())
            ],
            decoded=not trace.header.options["skip_tokenizer_init"],
            times=steps["time"].to_numpy(),
            pools=_pools(steps, trace.config.layout),
            evicted=evicted,
            start=start,
            end=end,
        )


def _prompts(trace: Trace) -> Iterator[tuple[int, str]]:
    for part in trace.parts:
        table = trace.read("requests", part, ["request", "excerpt", "source", "prompt"])
        for number, excerpt, source, prompt in zip(*table.columns, strict=True):
            text = excerpt.as_py()
            yield number.as_py(), _ids(source or prompt) if text is None else text


def _ids(tokens: pa.ListScalar) -> str:
    ids = tokens.values
    pieces = [ids] if len(ids) <= 2 * END_IDS else [ids[:END_IDS], ids[-END_IDS:]]
    return " … ".join(" ".join(map(str, x.to_pylist())) for x in pieces)


def _pools(steps: pa.Table, layout: Layout) -> list[PoolData]:
    kinds = [f"window of {x} tokens" if x else "full attention" for x in layout.windows]
    kinds += ["recurrent states"] * layout.recurrent + ["cross attention"] * layout.cross
    size, held, cached = (
        compute.list_flatten(steps[name]).to_numpy().reshape(len(steps), len(kinds)).T
        for name in ("pages", "held", "cached")
    )
    return [PoolData(f"Pool {i}, {x}", size[i], held[i], cached[i]) for i, x in enumerate(kinds)]
