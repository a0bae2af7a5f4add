"""A request's spans as they are drawn: in a few kinds, and cut at its first token."""

from collections.abc import Iterator
from typing import NamedTuple

from fnllm.requests.explanation import RUNNING, Explanation, Span

# The legend. There are more reasons than colours that a reader can tell apart.
KINDS = {
    "prompt": "computing the prompt",
    "output": "generating",
    "queued": "queued",
    "short": "short of a resource",
    "prefix": "waiting for a prefix",
    "preempted": "preempted",
    "transfer": "waiting for a transfer",
}
_KIND_OF_REASON = {
    **dict.fromkeys(["short", "stalled", "skipped", "refused"], "short"),
    "awaits_prefix": "prefix",
    **dict.fromkeys(["preempted", "suspended", "awaits_results"], "preempted"),
    **dict.fromkeys(["deferred", "in_transfer", "timed_out", "transfer_failed"], "transfer"),
}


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


def phases(explanation: Explanation) -> Iterator[Phase]:
    first_token = explanation.first_token
    for span in explanation.spans:
        start, end = span.time, span.time + span.seconds
        if span.reason != RUNNING:
            yield Phase(_KIND_OF_REASON.get(span.reason, "queued"), start, end, span)
            continue
        cut = end if first_token is None else min(max(first_token, start), end)
        parts = Phase("prompt", start, cut, span), Phase("output", cut, end, span)
        # A request that ends at its first token may have a rounding error left after it.
        yield from (x for x in parts if x.end - x.start > 1e-9)
