"""What the Engine remembers of its replicas' requests: where each went and why, and its end."""

import collections
import dataclasses
import json
import time
from collections.abc import Hashable
from typing import IO, Any

from fnllm.errors import InputError
from fnllm.outputs import Decision
from fnllm.requests.explanation import Explanation, Routing
from fnllm.requests.routing import RoutingDecision
from fnllm.requests.sequence import Sequence
from fnllm.tracing.history import DECISIONS_KEPT, TIMELINES_KEPT
from fnllm.validation import show

FILE = "routing.jsonl"


@dataclasses.dataclass(eq=False, slots=True)
class RoutingRecord:
    """Of one sequence."""

    request_id: Hashable
    index: int
    prompt_tokens: int
    submitted: float
    routes: tuple[Routing, ...] = ()
    outcome: str = "unfinished"
    output_tokens: int = 0
    explanation: Explanation | None = None  # Its last replica's.

    def explain(self, from_replica: Explanation | None) -> Explanation:
        """With no replica to ask, it has no spans."""
        known = from_replica or Explanation(
            request_id=self.request_id,
            index=self.index,
            outcome=self.outcome,
            prompt_tokens=self.prompt_tokens,
            output_tokens=self.output_tokens,
            submitted=self.submitted,
            first_token=None,
            ended=None,
            spans=(),
        )
        return dataclasses.replace(known, request_id=self.request_id, routes=self.routes)


class RoutingLog:
    def __init__(self, replicas: int, trace: IO[str] | None) -> None:
        self.decisions = collections.deque[Decision](maxlen=DECISIONS_KEPT * (replicas + 1))
        self._trace, self._began = trace, time.monotonic()
        self._open: dict[RoutingRecord, None] = {}
        self._ended = collections.deque[RoutingRecord](maxlen=TIMELINES_KEPT)

    def submit(self, sequence: Sequence) -> RoutingRecord:
        about = sequence.request_id, sequence.index, len(sequence.source or sequence.prompt)
        self._open[record := RoutingRecord(*about, self._seconds())] = None
        return record

    def route(
        self, record: RoutingRecord, decision: RoutingDecision, session: str, output_tokens: int
    ) -> None:
        record.routes += (Routing(decision=decision, trace=session, output_tokens=output_tokens),)
        record.output_tokens, replica = output_tokens, decision.replica
        self._decide(
            record,
            reason="routed",
            replica=replica,
            why=decision.reason,
            matched=decision.matched[replica],
            need=decision.loads[replica],
            position=output_tokens,
        )
        if self._trace:
            own = {"trace": session, "output_tokens": output_tokens, "text": str(decision)}
            self._write(record, "routed", vars(decision) | own)

    def lose(self, record: RoutingRecord, replica: int, output_tokens: int) -> None:
        *earlier, last = record.routes
        record.routes = *earlier, dataclasses.replace(last, lost=True)
        record.output_tokens = output_tokens
        self._decide(record, reason="replica_lost", replica=replica, position=output_tokens)
        own = {"replica": replica, "trace": last.trace, "output_tokens": output_tokens}
        self._write(record, "replica_lost", own)

    def end(self, record: RoutingRecord, sequence: Sequence) -> None:
        done = sequence.completion
        record.outcome = done.finish_reason if done else "cancelled"
        record.output_tokens = len(sequence.token_ids)
        del self._open[record]
        self._ended.append(record)

    def find(self, request_id: Hashable, index: int) -> RoutingRecord:
        for record in *self._open, *reversed(self._ended):
            if (record.request_id, record.index) == (request_id, index):
                return record
        which = show(request_id) + f" with index {index}" * bool(index)
        raise InputError(f"no request {which} is running or among the latest {TIMELINES_KEPT}")

    def keep(self, unfinished: list[Explanation]) -> None:
        """From a replica that closes."""
        records = {(portable(x.request_id), x.index): x for x in self._open}
        for x in unfinished:
            if record := records.get((portable(x.request_id), x.index)):
                record.explanation = x

    def add_decisions(self, replica: int, decisions: list[Decision]) -> None:
        """Those of a replica's scheduler."""
        ids: dict[Hashable, Hashable] = {
            portable(x.request_id): x.request_id for x in (*self._ended, *self._open)
        }
        for x in decisions:
            request_id = ids.get(x.request_id, x.request_id)
            self.decisions.append(dataclasses.replace(x, replica=replica, request_id=request_id))

    def _decide(self, record: RoutingRecord, **fields: Any) -> None:
        own: Any = {"request_id": record.request_id, "index": record.index}
        self.decisions.append(Decision(step=0, steps=0, **own, **fields))

    def _write(self, record: RoutingRecord, event: str, fields: dict[str, Any]) -> None:
        if self._trace:
            own = {"time": self._seconds(), "event": event, "request_id": str(record.request_id)}
            print(json.dumps(own | {"index": record.index} | fields), file=self._trace)

    def _seconds(self) -> float:
        return time.monotonic() - self._began


def portable(request_id: Hashable) -> str | int:
    """What a replica calls the request. Another object might not pickle, or not equal its copy."""
    return request_id if isinstance(request_id, int) or type(request_id) is str else str(request_id)
