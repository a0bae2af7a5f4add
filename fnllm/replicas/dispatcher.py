"""Sends each sequence to a replica, and to another if that one is lost.

The Engine's own copy of a sequence takes the replicas' tokens, and makes the text and the updates.
So what a caller has seen never depends on a replica, and a sequence can carry on from that copy.
"""

import collections
import dataclasses
import itertools
import time
import weakref
from collections.abc import Callable, Iterable

from fnllm.arrays import ceil_div
from fnllm.core.engine_core import CoreOutputs
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.inputs.weight_version import WeightVersion
from fnllm.models.lora.lora_slots import LoraWeights
from fnllm.replicas.messages import Assignment, ObjectRef, SequenceReport, StoredAdapter
from fnllm.replicas.routing_log import RoutingLog, RoutingRecord, portable
from fnllm.replicas.supervisor import Session
from fnllm.requests.routing import PrefixRouter
from fnllm.requests.sequence import Sequence

# A request may be what kills its replicas. One that has lost so many fails.
MOST_LOSSES = 4
ASSIGNMENTS_AT_ONCE = 256  # So that a replica starts on the first while it builds the rest.


@dataclasses.dataclass(eq=False, slots=True)
class _Tracked:
    sequence: Sequence
    record: RoutingRecord
    deadline: float | None  # By `time.monotonic`.
    key: int = -1  # A new one for each assignment, so that a late report counts for nothing.
    session: Session | None = None
    losses: int = 0
    was_updated: bool = False  # Whether its weights have been replaced since its submission.
    has_old_adapter: bool = False  # Whether its replica knows the adapter by another name.


class Dispatcher:
    """Its caller holds the client's lock.

    Attributes:
      sessions: For each replica, the one that is running, if any.
      version: Of the model's own weights.
      updated_adapters: The latest under each name.
    """

    def __init__(
        self,
        capacities: list[int],
        slots: int,
        version: WeightVersion,
        log: RoutingLog,
        store: Callable[[object], ObjectRef],
    ) -> None:
        """`capacities` has the tokens that each replica caches, and `slots` its `max_num_seqs`."""
        self.sessions: list[Session | None] = [None] * len(capacities)
        self.version, self.updated_adapters = version, dict[str, LoraRequest]()
        self.router, self._log, self._store = PrefixRouter(capacities), log, store
        self._stored = weakref.WeakKeyDictionary[LoraWeights, ObjectRef]()
        self._tracked: dict[Sequence, _Tracked] = {}
        self._assigned: list[dict[int, _Tracked]] = [{} for _ in capacities]
        self._keys = itertools.count()
        # By their losses. Each item has some choices of one request, which go to one replica.
        self._waiting = [collections.deque[list[_Tracked]]() for _ in range(MOST_LOSSES)]
        # After two losses, a replica takes only a batch of such sequences at a time, and after
        # three only one. So those that were merely beside a deadly request get away from it.
        self._slots, self._limits = slots, {2: slots, 3: 1}
        self._counts = [collections.Counter[int]() for _ in capacities]  # By their losses.

    def has_sequences(self, replica: int) -> bool:
        return bool(self._assigned[replica])

    def add(self, sequences: list[Sequence]) -> None:
        for _, choices in itertools.groupby(sequences, lambda x: id(x.request)):
            self._waiting[0].append([self._track(x) for x in choices])

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        own = [self._tracked[x] for x in sequences if x in self._tracked]
        self._withdraw(own)
        for tracked in own:
            tracked.sequence.cancelled = True
            self._forget(tracked)

    def dispatch(self) -> None:
        """Sends off what is waiting, as far as there are replicas for it."""
        unsent = collections.defaultdict[Session, list[Assignment]](list)
        for losses, waiting in reversed(list(enumerate(self._waiting))):
            while waiting and set(loads := self._loads(losses)) != {None}:
                if choices := [x for x in waiting.popleft() if not x.sequence.cancelled]:
                    session, assignment = self._assign(choices, loads)
                    unsent[session].append(assignment)
                    if len(unsent[session]) == ASSIGNMENTS_AT_ONCE:
                        session.tell("assign", unsent.pop(session))
        for session, assignments in unsent.items():
            session.tell("assign", assignments)

    def receive(self, session: Session, report: SequenceReport, outputs: CoreOutputs) -> None:
        if not (tracked := self._assigned[session.replica].get(report.key)):
            return
        sequence, end = tracked.sequence, report.end
        if report.given_scores and not sequence.weight_versions:
            sequence.logprobs, sequence.top_logprobs = report.given_scores
        if sequence.cached_tokens is None:
            sequence.cached_tokens = report.cached_tokens
        sequence.weight_version = report.weight_version
        sequence.weights_replaced |= report.weights_replaced
        if end:
            sequence.scores, sequence.top_scores = end.scores
            sequence.vector, sequence.never_admitted = end.vector, end.never_admitted
        outputs.updates.extend(sequence.append(report.output))
        assert bool(end) == bool(sequence.completion)
        if end and sequence.completion:
            sequence.completion.hidden_states.update(end.readings[0])
            sequence.completion.hook_outputs.update(end.readings[1])
            tracked.record.explanation = end.explanation
            tokens = sequence.prompt + sequence.token_ids
            self.router.record(session.replica, tokens, sequence.arrival(0).scope)
            self._release(tracked)
            self._forget(tracked)
            outputs.finished.append(sequence)

    def open(self, session: Session) -> None:
        """A replica is back. What is queued at the others, beyond their shares, is routed anew."""
        session.is_catching_up, session.is_ready = False, True
        loads = [x for x in self._loads(0) if x is not None]
        share = max(ceil_div(sum(loads), len(loads) or 1), self._slots)
        for assigned in self._assigned:
            self._reroute([x for x in list(assigned.values())[share:] if not x.sequence.token_ids])

    def lose(self, session: Session, outputs: CoreOutputs) -> None:
        """Its sequences wait for another replica, unless they have lost too many."""
        self.sessions[session.replica] = None
        self.router.forget(session.replica)
        for tracked in list(self._assigned[session.replica].values()):
            self._release(tracked)
            sequence, tracked.losses = tracked.sequence, tracked.losses + 1
            self._log.leave(tracked.record, "replica_lost", len(sequence.token_ids))
            if tracked.losses < MOST_LOSSES:
                self._waiting[tracked.losses].append([tracked])
            else:
                why = f"{MOST_LOSSES} replicas were lost while they ran this request"
                outputs.updates.extend(sequence.fail(why))
                self._forget(tracked)
                outputs.finished.append(sequence)

    def update_weights(self, version: WeightVersion) -> None:
        """As in the core, the sequences also get the latest adapter of their name."""
        self.version = version
        self.router.forget()
        for adapter in self.updated_adapters.values():
            self.update_adapter(adapter, continues=True)
        for tracked in self._tracked.values():
            tracked.was_updated = True

    def update_adapter(self, adapter: LoraRequest, continues: bool) -> None:
        self.updated_adapters[adapter.name] = adapter
        for tracked in self._tracked.values() if continues else ():
            old = tracked.sequence.adapter
            if old and old.name == adapter.name and old.version < adapter.version:
                tracked.sequence.adapter, tracked.was_updated = adapter, True
                if tracked.has_old_adapter and tracked.session:
                    self._reroute([tracked])

    def weight_version(self, adapter: LoraRequest | None) -> int:
        return max(self.version, adapter.version if adapter else WeightVersion()).number

    def stored(self, adapter: LoraRequest) -> StoredAdapter:
        if (weights := self._stored.get(adapter.weights)) is None:
            weights = self._stored[adapter.weights] = self._store(adapter.weights)
        return StoredAdapter(dataclasses.replace(adapter, weights=None), weights)  # type: ignore[arg-type]

    def _track(self, sequence: Sequence) -> _Tracked:
        assert sequence.request
        if (adapter := sequence.adapter) and adapter.version.updates:
            # Another thread may have updated it since the request named it.
            sequence.adapter = self.updated_adapters.get(adapter.name, adapter)
        sequence.weight_version = self.weight_version(sequence.adapter)
        sequence.readings = None  # Its last report has them.
        seconds = sequence.request.deadline
        deadline = None if seconds is None else time.monotonic() + seconds
        self._tracked[sequence] = tracked = _Tracked(sequence, self._log.submit(sequence), deadline)
        return tracked

    def _loads(self, losses: int) -> list[int | None]:
        """None for a replica that cannot take a sequence with so many losses."""
        limit = self._limits.get(losses)
        return [
            len(assigned)
            if x and x.is_ready and not x.failure and (limit is None or counts[losses] < limit)
            else None
            for x, assigned, counts in zip(self.sessions, self._assigned, self._counts, strict=True)
        ]

    def _assign(
        self, choices: list[_Tracked], loads: list[int | None]
    ) -> tuple[Session, Assignment]:
        first, sequence = choices[0], choices[0].sequence
        output, request, adapter = list(sequence.token_ids), sequence.request, sequence.adapter
        decision = self.router.route(sequence.prompt + output, loads, sequence.arrival(0).scope)
        session = self.sessions[decision.replica]
        assert session and request
        # A replica would give it the latest adapter of that name.
        latest = self.updated_adapters.get(adapter.name, adapter) if adapter else None
        is_old = bool(adapter and latest and adapter.version < latest.version)
        if adapter and is_old:
            adapter = dataclasses.replace(adapter, name=f"{adapter.name}@{adapter.version.number}")
        for x in choices:
            x.key, x.session, x.has_old_adapter = next(self._keys), session, is_old
            x.sequence.weights_replaced |= x.was_updated
            self._assigned[session.replica][x.key] = x
            self._counts[session.replica][x.losses] += 1
            self._log.route(x.record, decision, session.name, len(output))
        request = dataclasses.replace(
            request,
            request_id=portable(request.request_id),
            output_token_ids=output,
            deadline=first.deadline and first.deadline - time.monotonic(),
        )
        keys = {x.sequence.index: x.key for x in choices}
        return session, Assignment(request, self.stored(adapter) if adapter else None, keys)

    def _reroute(self, sequences: list[_Tracked]) -> None:
        self._withdraw(sequences)
        for x in sequences:
            self._log.leave(x.record, "withdrawn", len(x.sequence.token_ids))
            self._waiting[x.losses].append([x])

    def _withdraw(self, sequences: list[_Tracked]) -> None:
        keys = collections.defaultdict[Session, list[int]](list)
        for tracked in sequences:
            if tracked.session:
                keys[tracked.session].append(tracked.key)
                self._release(tracked)
        for session, own in keys.items():
            session.tell("withdraw", own)

    def _release(self, tracked: _Tracked) -> None:
        """From its replica."""
        assert tracked.session
        replica, tracked.session = tracked.session.replica, None
        del self._assigned[replica][tracked.key]
        self._counts[replica][tracked.losses] -= 1

    def _forget(self, tracked: _Tracked) -> None:
        del self._tracked[tracked.sequence]
        self._log.end(tracked.record, tracked.sequence)
