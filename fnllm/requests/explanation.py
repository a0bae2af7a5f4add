"""One request's way through the scheduler, from its decisions, live or from a trace."""

import collections
import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from fnllm.requests.routing import RoutingDecision
from fnllm.scheduler.decisions import Ledger, Reason

# The columns of `Decisions` that a timeline reads.
COLUMNS = (
    *("reason", "ledger", "pool", "need", "free", "position"),
    *("matched", "allowed", "reused", "restored", "fetched"),
)
RUNNING, NO_ROW, OMITTED = "running", "no_row", "omitted"
_RUNS = Reason.STARTED, Reason.CONTINUED, Reason.RECEIVED
_WAITS = {
    NO_ROW: "waiting for a row in the scheduler's table, which was full",
    OMITTED: "too many changes to keep",
    "short": "short of {ledger}: needed {need}, {free} free",
    "queued": "queued behind a request that was short of {ledger}",
    "held_by_policy": "held by the policy",
    "awaits_prefix": "waiting for a prefix that another request was computing",
    "awaits_mask": "waiting for the mask of its next token",
    "mask_missed": "sent back to be computed again, since a mask missed its step",
    "preempted": "preempted for {ledger}: all needed {need}, {free} free",
    "suspended": "suspended to the host tier for {ledger}: all needed {need}, {free} free",
    "outdated": "sent back to be computed again under new weights",
    "awaits_results": "waiting for its results, to be suspended",
    "skipped": "passed over for want of an adapter slot",
    "deferred": "deferred by the transfer gate: needed {need} pages, {free} free",
    "in_transfer": "waiting for its pages from a prefill worker",
    "stalled": "received, but short of {ledger}: needed {need}, {free} free",
    "timed_out": "its transfer timed out",
    "transfer_failed": "its transfer failed",
    "refused": "refused for {ledger}: needed {need}, {free} in all",
}


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Span:
    """Steps in which a request ran, or waited for one reason. The figures are the first step's."""

    reason: str  # That of a `Decision`; or `RUNNING`, `NO_ROW` or `OMITTED`.
    ledger: str = "none"
    pool: int = 0
    need: int = 0
    free: int = 0
    step: int
    time: float
    steps: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        if self.reason == RUNNING:
            return RUNNING
        if (self.reason, self.ledger) == ("queued", "none"):
            return "queued behind another request"
        ledger = f"kv (pool {self.pool})" if self.ledger == "kv" else self.ledger
        return _WAITS[self.reason].format(ledger=ledger, need=self.need, free=self.free)


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Routing:
    """A request's stay on one replica."""

    decision: RoutingDecision
    trace: str  # The subfolder of the Engine's trace that has this stay.
    output_tokens: int  # Those that it came with.
    lost: bool = False  # Whether the replica was lost before the request ended.

    def __str__(self) -> str:
        carried = f" It carried on from {self.output_tokens} tokens." * bool(self.output_tokens)
        return f"{self.decision}{carried}{' That replica was lost.' * self.lost}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Explanation:
    """Where a request waited, what it reused and what it lost. See docs/tracing.md."""

    request_id: Hashable
    index: int
    outcome: str
    prompt_tokens: int
    output_tokens: int
    submitted: float
    first_token: float | None
    ended: float | None
    spans: tuple[Span, ...]
    matched: int = 0
    reused: int = 0
    lost_to_pages: int = 0
    lost_to_snapshots: int = 0
    restored: int = 0
    fetched: int = 0
    preemptions: int = 0
    recomputed: int = 0
    lost_to_updates: int = 0
    routes: tuple[Routing, ...] = ()  # With replicas. The spans, times and counts are of the last.

    @property
    def waits(self) -> tuple[Span, ...]:
        return tuple(x for x in self.spans if x.reason != RUNNING)

    def __str__(self) -> str:
        sizes = f"{self.prompt_tokens} tokens in, {self.output_tokens} out"
        choice = f"[{self.index}]" if self.index else ""
        lines = [f"{self.request_id!r}{choice}: {sizes}; {self.outcome}"]
        lines += map(str, self.routes)
        lines += [f"{_when(x)} ({x.seconds:.3f} s): {x}" for x in self.spans]
        if self.first_token is not None:
            lines.append(f"first token after {self.first_token - self.submitted:.3f} s")
        if self.matched:
            lines.append(f"reused {self.reused} of the {self.matched} tokens that were cached")
        counts = {
            "computed {} of them again for want of a page": self.lost_to_pages,
            "computed {} of them again for want of a snapshot": self.lost_to_snapshots,
            "restored {} pages from the host tier": self.restored,
            "fetched {} pages from a prefill worker": self.fetched,
            "lost {} computed tokens to preemption": self.recomputed,
            "lost {} computed tokens to new weights": self.lost_to_updates,
        }
        return "\n  ".join(lines + [text.format(n) for text, n in counts.items() if n])


class RequestTimeline:
    """Builds an `Explanation`. It need only hear of steps where the reason or ledger changes."""

    def __init__(
        self,
        request_id: Hashable,
        index: int,
        prompt_tokens: int,
        step: int,
        time: float,
        most_spans: int | None = None,
    ) -> None:
        """Beyond `most_spans`, those in the middle become one."""
        self.key, self._prompt_tokens = (request_id, index), prompt_tokens
        self._most_spans = most_spans
        self._submitted, self._spans = time, [Span(reason=NO_ROW, step=step, time=time)]
        self._counts: collections.Counter[str] = collections.Counter()
        self._preempted_at = 0  # The tokens that it had computed by then,
        self._lost_to = "recomputed"  # and the count for those that it must compute again.
        self._pages_in_transfer = 0
        self._end: tuple[int, float, str] | None = None
        self.first_token: float | None = None
        self.output_tokens = 0

    def on_tokens(self, time: float, output_tokens: int) -> None:
        if output_tokens > self.output_tokens and self.first_token is None:
            self.first_token = time
        self.output_tokens = output_tokens

    def decide(self, step: int, time: float, decision: Mapping[str, int]) -> None:
        if self._end and step >= self._end[0]:
            return  # A prefill worker's request keeps its row after its end.
        reason, last = Reason(decision["reason"]), self._spans[-1]
        self._count(reason, decision)
        name = RUNNING if reason in _RUNS else reason.name.lower()
        has_ledger = name != RUNNING and reason != Reason.IN_TRANSFER
        ledger = Ledger(decision["ledger"]).name.lower() if has_ledger else "none"
        if (name, ledger) != (last.reason, last.ledger):
            figures = {x: decision[x] for x in ("pool", "need", "free") if has_ledger}
            self._add(Span(reason=name, ledger=ledger, step=step, time=time, **figures))

    def end(self, step: int, time: float, outcome: str) -> None:
        self._end = step, time, outcome

    def explain(self, step: int, time: float) -> Explanation:
        """As of then, if it has not ended."""
        step, time, outcome = self._end or (step, time, "unfinished")
        ends = [*((x.step, x.time) for x in self._spans[1:]), (step, time)]
        spans = (
            dataclasses.replace(x, steps=step - x.step, seconds=time - x.time)
            for x, (step, time) in zip(self._spans, ends, strict=True)
        )
        counts: Any = self._counts
        return Explanation(
            request_id=self.key[0],
            index=self.key[1],
            prompt_tokens=self._prompt_tokens,
            **counts,
            outcome=outcome,
            output_tokens=self.output_tokens,
            submitted=self._submitted,
            first_token=self.first_token,
            ended=time if self._end else None,
            spans=tuple(x for x in spans if x.steps),
        )

    def _add(self, span: Span) -> None:
        spans = self._spans
        spans.append(span)
        if self._most_spans and len(spans) > self._most_spans:
            i = self._most_spans // 2
            spans[i : i + 2] = [Span(reason=OMITTED, step=spans[i].step, time=spans[i].time)]

    def _count(self, reason: Reason, decision: Mapping[str, int]) -> None:
        if reason in (Reason.PREEMPTED, Reason.SUSPENDED, Reason.MASK_MISSED):
            self._preempted_at = decision["position"] or self._preempted_at
            self._counts.update(preemptions=1)
        elif reason == Reason.OUTDATED:
            self._preempted_at, self._lost_to = decision["position"], "lost_to_updates"
        elif reason == Reason.IN_TRANSFER:
            self._pages_in_transfer = decision["fetched"]
        elif reason in (Reason.RECEIVED, Reason.STALLED):
            self._counts["fetched"] = self._pages_in_transfer
        elif reason == Reason.STARTED:
            matched, allowed, reused = decision["matched"], decision["allowed"], decision["reused"]
            if "reused" not in self._counts and not self._preempted_at:
                self._counts.update(matched=matched, reused=reused)
                self._counts.update(lost_to_pages=max(matched - allowed, 0))
                self._counts.update(lost_to_snapshots=allowed - reused)
            self._counts.update(restored=decision["restored"])
            self._counts[self._lost_to] += max(self._preempted_at - reused, 0)
            self._preempted_at, self._lost_to = 0, "recomputed"


def _when(span: Span) -> str:
    last = span.step + span.steps - 1
    return f"step {last}" if span.steps == 1 else f"steps {span.step} to {last}"
