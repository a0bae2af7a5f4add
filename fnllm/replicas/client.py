"""The Engine's client when its cores are replicas on Ray."""

import collections
import contextlib
import logging
import queue
import time
from collections.abc import Hashable, Iterable, Iterator
from typing import IO, Any

import jax
import numpy as np
import ray
from jaxtyping import PyTree

from fnllm import identity
from fnllm.config.options import EngineOptions
from fnllm.core.engine_core import CoreOutputs
from fnllm.engine.core_client import EngineCoreClient
from fnllm.errors import InputError
from fnllm.identity import Identity
from fnllm.inputs.chat_template import DATE
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.inputs.weight_version import WeightVersion
from fnllm.models.checkpoint import hub
from fnllm.models.weight_spec import Weights
from fnllm.outputs import Decision
from fnllm.replicas import ray_cluster, supervisor
from fnllm.replicas.dispatcher import Dispatcher
from fnllm.replicas.messages import Description, ObjectRef
from fnllm.replicas.routing_log import RoutingLog, portable
from fnllm.replicas.supervisor import (
    CaughtUp,
    Event,
    GivenUp,
    Lost,
    ReplicaLostError,
    Reported,
    Session,
    Started,
    Supervisor,
)
from fnllm.requests.explanation import Explanation
from fnllm.requests.sequence import Sequence
from fnllm.runtime import weight_update
from fnllm.runtime.shadow_runner import RankReport, ShadowReport

log = logging.getLogger("fnllm")

WAIT_SECONDS = 0.01  # A step's wait for reports, for which other threads' calls wait too.
CLOSE_SECONDS = 30  # For the replicas' last answers.
# Of a replica that was lost. Having examined nothing, it makes the verdict "censored".
_LOST_RANK = RankReport(
    rank=0,
    examined=0,
    differing=0,
    executed=0,
    failed=0,
    missing=0,
    first_difference=None,
    ordered_subset=True,
    only_actual={},
    only_shadow={},
)
_NO_SHADOW = ShadowReport((_LOST_RANK,))


class ReplicaClient(EngineCoreClient):
    """It holds the state that every replica must have, and gives it to one that starts again."""

    def __init__(
        self,
        supervisors: list[Supervisor],
        sessions: list[Session],
        events: queue.SimpleQueue[Event],
        options: EngineOptions,
        timeout: float,
        trace: IO[str] | None,
        resources: contextlib.ExitStack,
    ) -> None:
        self._first = sessions[0].description
        super().__init__(self._first.info, resources)
        self._supervisors, self._events, self._options = supervisors, events, options
        self._timeout, self._why_given_up = timeout, ""
        self._log = RoutingLog(len(sessions), trace)
        plans = [x.description.info.sizing for x in sessions]
        tokens = [(x.pages[0] + sum(x.host_pages[:1])) * x.page_size for x in plans]
        self._dispatcher = Dispatcher(
            [x * options.enable_prefix_caching for x in tokens],
            self.info.sizing.max_num_seqs,
            WeightVersion(number=supervisors[0].arguments.weight_version),
            self._log,
            _store,
        )
        self._identity: Identity | None = self._first.model_identity
        self._weights: ObjectRef | None = None  # Of the latest update.
        self._is_sleeping = self._is_paused = False
        self._warmed_up: bool | None = None  # With hidden states, or without.
        self._ratio: tuple[float, ...] | None = None
        self._shadows: list[ShadowReport] = []  # Of the sessions that have ended.
        for session in sessions:
            self._dispatcher.sessions[session.replica], session.is_ready = session, True

    @property
    def sessions(self) -> list[Session]:
        """Those that are running."""
        return [x for x in self._dispatcher.sessions if x and not x.failure]

    def _set_deadline(self, choices: list[Sequence]) -> None:
        """Each replica does, by its own clock."""

    def _add(self, sequences: list[Sequence]) -> None:
        self._deliver(self._receive(0))  # A replica may have come or gone since the last step.
        self._dispatcher.add(sequences)
        self._dispatcher.dispatch()

    def _cancel(self, sequences: Iterable[Sequence]) -> None:
        self.require_open()
        self._dispatcher.cancel(sequences)

    def _step(self, timeout: float) -> CoreOutputs:
        """It waits a little even with no `timeout`, or a caller's loop would take a whole core."""
        return self._receive(min(timeout, WAIT_SECONDS) if timeout > 0 else WAIT_SECONDS)

    def _commit_in_flight(self) -> CoreOutputs:
        """Each replica does, as it takes an update."""
        return CoreOutputs([], [])

    def _awaits_others(self) -> bool:
        return True

    def _close(self, error: BaseException | None) -> None:
        """Keeps what `explain` and `shadow_report` need."""
        end, sessions = time.monotonic() + CLOSE_SECONDS, self.sessions
        busy = [x for x in sessions if self._dispatcher.has_sequences(x.replica)]
        unfinished = [x.ask("explain_unfinished") for x in busy]
        shadows = [x.ask("shadow_report") for x in sessions if self._options.shadow is not None]
        for answer in unfinished:
            with contextlib.suppress(ReplicaLostError, TimeoutError):
                self._log.keep(answer.result(end - time.monotonic()))
        for answer in shadows:
            try:
                self._shadows.append(answer.result(end - time.monotonic()))
            except (ReplicaLostError, TimeoutError):
                self._shadows.append(_NO_SHADOW)
        self._weights = None

    def finish_requests(self) -> None:
        was_paused = self._is_paused
        self.set_paused(False)
        super().finish_requests()
        self.set_paused(was_paused)

    def require_no_workers(self, method: str) -> None:
        self.require_open()
        if self._options.transfers_kv:
            raise InputError(f"{method} cannot reach prefill_workers, which have their own copies")

    def check_weights(self, params: PyTree) -> ObjectRef:
        weights = _store(jax.device_get(weight_update.checked(self.info.model, params)))
        self._ask_all("check_stored_weights", weights)
        return weights

    def update_weights(self, weights: ObjectRef, version: WeightVersion) -> None:
        self._weights, self._identity = weights, None
        self._dispatcher.update_weights(version)
        self._tell_all("take_weights", weights, version)

    def update_adapter(self, adapter: LoraRequest, continues: bool) -> None:
        self._dispatcher.update_adapter(adapter, continues)
        self._tell_all("take_adapter", self._dispatcher.stored(adapter), continues)

    def rebalance(self, ratio: tuple[float, ...]) -> None:
        self._ratio = ratio
        self._tell_all("rebalance", ratio)

    def sleep(self) -> None:
        self._is_sleeping = True
        self._dispatcher.router.forget()
        self._tell_all("sleep")

    def wake_up(self) -> None:
        with self.lock:
            try:
                self._ask_all("wake_up")
            except Exception:
                if self._is_sleeping and not self.is_closed:
                    self._tell_all("sleep")  # Those that did find room.
                raise
            self._is_sleeping = False

    def is_sleeping(self) -> bool:
        self.require_open()
        return self._is_sleeping

    def set_paused(self, paused: bool) -> None:
        with self.lock:
            if paused != self._is_paused and not self.is_closed:
                self._is_paused = paused
                self._tell_all("set_paused", paused)

    def warm_up(self, hidden_states: bool) -> None:
        with self.lock:
            self._ask_all("warm_up", hidden_states)
            self._warmed_up = hidden_states or bool(self._warmed_up)

    def identity(self) -> Identity:
        self.require_open()
        if (known := self._identity) is not None:
            return known
        with self.lock:
            first, *others = self._ask_all("identity").values()
            for other in others:
                if difference := identity.mismatch(first, other):
                    raise InputError(f"one replica does not match another: {difference}")
            self._identity = first
        return first

    def weight_version(self, adapter: LoraRequest | None) -> int:
        self.require_open()
        return self._dispatcher.weight_version(adapter)

    def read_weights(self, model: hub.ModelName) -> Weights:
        """A replica reads them, since that would start JAX in this process."""
        self.require_open()
        if not (sessions := self.sessions):
            with self.lock:
                sessions = self._await_sessions()
        result = supervisor.get(sessions[0].actor.read_weights.remote, hub.absolute_name(model))
        if isinstance(result, InputError):
            raise result
        return result

    def decisions(self) -> collections.deque[Decision]:
        with self.lock:
            for session, taken in self._ask_running("take_decisions").items():
                self._log.add_decisions(session.replica, taken)
        return self._log.decisions

    def steps_by_kernel(self) -> collections.Counter[str]:
        with self.lock:
            return sum(self._ask_running("steps_by_kernel").values(), collections.Counter())

    def explain(self, request_id: Hashable, index: int) -> Explanation:
        with self.lock:
            record = self._log.find(request_id, index)
            names = [x.trace for x in record.routes[-1:] if not x.left]
            holders = [x for x in self.sessions if x.name in names and not self.is_closed]
            if record.explanation or not holders:
                return record.explain(record.explanation)
            try:
                return record.explain(
                    holders[0].ask("explain", portable(request_id), index).result()
                )
            except (ReplicaLostError, InputError):  # It was cancelled long ago.
                return record.explain(None)

    def shadow_report(self) -> ShadowReport:
        if self._options.shadow is None:
            raise InputError("this engine has no shadow option")
        with self.lock:
            running = [] if self.is_closed else list(self._ask_running("shadow_report").values())
            return ShadowReport.join([*running, *self._shadows])

    def kv_pool_ratio(self) -> tuple[float, ...]:
        with self.lock:
            return tuple(np.mean(list(self._ask_all("kv_pool_ratio").values()), axis=0).tolist())

    def kv_cache_usage(self) -> tuple[float, ...]:
        """From the replicas' last reports, so that it waits for no step."""
        self.require_open()
        # No step may follow a cancellation, so the report of those pages may never be read.
        is_busy, empty = self._dispatcher.has_sequences, (0.0,) * len(self.info.sizing.pages)
        usages = [x.kv_cache_usage if is_busy(x.replica) else empty for x in self.sessions]
        return tuple(np.mean(usages or [empty], axis=0).tolist())

    def _receive(self, timeout: float) -> CoreOutputs:
        self.require_open()
        outputs = CoreOutputs([], [])
        for event in self._take_events(timeout):
            match event:
                case Reported(session, report) if session in self._dispatcher.sessions:
                    session.kv_cache_usage = report.kv_cache_usage
                    for sequence_report in report.sequences:
                        self._dispatcher.receive(session, sequence_report, outputs)
                case Lost(session) if session in self._dispatcher.sessions:
                    self._dispatcher.lose(session, outputs)
                    self._shadows.append(_NO_SHADOW)
                case Started(session):
                    self._admit(session)
                case CaughtUp(session) if session in self.sessions:
                    self._dispatcher.open(session)
                case GivenUp(replica, why):
                    self._give_up(replica, why)
        self._require_a_replica()
        self._dispatcher.dispatch()
        return outputs

    def _take_events(self, timeout: float) -> Iterator[Event]:
        with contextlib.suppress(queue.Empty):
            yield self._events.get(timeout=timeout)
            for _ in range(self._events.qsize()):
                yield self._events.get()

    def _admit(self, session: Session) -> None:
        """Brings a replica that has started again up to date. Only then is it given requests."""
        if difference := mismatch(self._first, session.description, self._weights is None):
            return self._give_up(session.replica, difference)
        dispatcher = self._dispatcher
        dispatcher.sessions[session.replica], session.is_catching_up = session, True
        if self._weights is not None:
            session.tell("take_weights", self._weights, dispatcher.version)
        for adapter in dispatcher.updated_adapters.values():
            session.tell("take_adapter", dispatcher.stored(adapter), False)
        if self._ratio:
            session.tell("rebalance", self._ratio)
        if self._warmed_up is not None:
            session.tell("warm_up", self._warmed_up)
        if self._is_sleeping:
            session.tell("sleep")
        last, events = session.ask("set_paused", self._is_paused), self._events
        return last.add_done_callback(lambda _: events.put(CaughtUp(session)))

    def _give_up(self, replica: int, why: str) -> None:
        self._why_given_up = f"replica {replica} was given up: {why}"
        log.error("%s", self._why_given_up)
        self._supervisors[replica].stop()

    def _require_a_replica(self) -> None:
        """Raises if no replica is running or starting, and none is likely to."""
        if self.sessions:
            return
        if not (left := [x for x in self._supervisors if not x.is_stopped]):
            raise ConnectionError(f"no replica is left; {self._why_given_up}")
        if all(x.is_unplaced_for(self._timeout) for x in left):
            waited = f"{self._timeout:g} s (ray_timeout)"
            raise ConnectionError(f"no replica is left, and Ray has placed none in {waited}")

    def _await_sessions(self) -> list[Session]:
        self.require_open()
        while not self.sessions:
            self.step(WAIT_SECONDS)
        return self.sessions

    def _ask_running(self, method: str, *args: object) -> dict[Session, Any]:
        """The answers of the replicas that survive it."""
        self.require_open()
        answers = {}
        for session, answer in {x: x.ask(method, *args) for x in self.sessions}.items():
            with contextlib.suppress(ReplicaLostError):
                answers[session] = answer.result()
        return answers

    def _ask_all(self, method: str, *args: object) -> dict[Session, Any]:
        """If no replica is running, it waits for one."""
        while not (answers := self._ask_running(method, *args)):
            self._await_sessions()
        return answers

    def _tell_all(self, method: str, *args: object) -> None:
        """For a change that `_admit` repeats. A replica in which it fails starts again."""
        self.require_open()
        for session, answer in {x: x.ask(method, *args) for x in self.sessions}.items():
            if error := answer.exception():
                session.end(f"{method} raised {error!r}")


def mismatch(first: Description, other: Description, with_weights: bool = True) -> str | None:
    """How a replica differs from the first, in anything that a result depends on."""

    def parts(x: Description) -> Identity:
        own = x.model_identity | x.input_identity | {"max_model_len": x.info.sizing.max_model_len}
        return own | {DATE: None} | ({} if with_weights else {"weights": None})

    return identity.mismatch(parts(first), parts(other))


def _store(value: object) -> ObjectRef:
    return ray_cluster.call(ray.put, value)
