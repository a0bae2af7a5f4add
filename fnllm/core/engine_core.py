"""The engine's loop. Each step receives events, schedules, executes and commits."""

import collections
import functools
import operator
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from fnllm.cache.snapshots import Why
from fnllm.core.output_processor import process_outputs, read_scores, read_states
from fnllm.core.starvation import StarvationCheck
from fnllm.identity import Identity, of_model
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.inputs.weight_version import WeightVersion
from fnllm.models.weight_spec import Weights
from fnllm.outputs import Update
from fnllm.requests.score_cache import ScoreCache
from fnllm.requests.sequence import Sequence
from fnllm.runtime import weight_update
from fnllm.runtime.model_runner import ModelRunner, PendingStep, StepResult
from fnllm.runtime.multihost import SingleHost
from fnllm.runtime.pipeline.runner import PipelineRunner
from fnllm.runtime.request_table import RequestTable
from fnllm.runtime.scheduler_runner import SchedulerOutput, SchedulerRunner
from fnllm.scheduler.decisions import GIVEN_UP, SENT_BACK, Reason, among
from fnllm.scheduler.events import Arrivals
from fnllm.scheduler.plan import Finish
from fnllm.scheduler.state import Route
from fnllm.tracing.history import DecisionLog, RequestHistory

T = TypeVar("T")

BLOCKED_SECONDS = 0.05
MASK_WAIT_SECONDS = 0.02  # Of a step with nothing to compute. New requests wait as long.
# By reason: whether a row has moved on, though it may have computed nothing.
_MOVES_ON = GIVEN_UP | SENT_BACK | among(Reason.STARTED, Reason.IN_TRANSFER)


class KvConnector(Protocol):
    """Fetches the KV of prompts from prefill workers."""

    def poll(self) -> bool:
        """Does what can be done without waiting, and says whether any transfer ended."""

    def wait(self, seconds: float) -> None:
        """Polls until a transfer ends, if any is active, but no longer than that."""

    def follow(self, reasons: np.ndarray, sequences: Mapping[int, Sequence]) -> None:
        """Begins and ends transfers as the scheduler has decided for each row."""

    def end(self, sequence: Sequence) -> None:
        """Drops the sequence's transfer, if it has one."""

    def take_events(self) -> list[tuple[str, Sequence]]:
        """The transfers that were "received" or have "failed" since the last call."""


class CoreOutputs(NamedTuple):
    updates: list[Update]  # Of the sequences that are streamed.
    finished: list[Sequence]


class EngineCore:
    def __init__(
        self,
        scheduler: SchedulerRunner,
        model_runner: ModelRunner | PipelineRunner,
        lag: int,
        history: RequestHistory,
        hosts: SingleHost,
        weight_version: int,
    ) -> None:
        """A step is committed `lag` steps after it is dispatched."""
        self.scheduler, self.model_runner, self.hosts = scheduler, model_runner, hosts
        self.kv_connector: KvConnector | None = None
        self.table = RequestTable[Sequence](scheduler.config)
        self.decision_log = DecisionLog(scheduler.config.rows)
        self.history = history
        self.idle = False  # Whether the last step left nothing to do but to wait for others.
        self.known_identity: Identity | None = None
        # How many batches were dispatched while so many earlier ones were in flight.
        self.batches_by_lead = collections.Counter[int]()
        self._sequences = self.table.by_row
        self._starvation = StarvationCheck(scheduler.config.policy)
        self._score_cache = ScoreCache(scheduler.config.page_size)
        self._masks = model_runner.mask_runner
        self._late_rows: set[int] = set()  # Those that the scheduler takes for late.
        # The last `lag` steps, oldest first, with None for one that computed nothing.
        self._in_flight = collections.deque[PendingStep | None]([None] * lag)
        self._weight_version = WeightVersion(number=weight_version)  # Of the model's own weights.
        self._updated_adapters: dict[str, LoraRequest] = {}  # The latest under each name.
        self._began = time.monotonic_ns()

    def step(self, timeout: float = 0) -> CoreOutputs:
        """With nothing to compute it waits: briefly for masks, or up to `timeout` for transfers."""
        return self.hosts.watched(lambda: self._step(timeout))

    def _step(self, timeout: float) -> CoreOutputs:
        outputs = CoreOutputs([], [])
        arrived = self._receive()
        in_flight = {row for x in self._in_flight if x for row in x.rows.tolist()}
        late = self._masks.prepare(in_flight)
        clock, late_anywhere = self.hosts.meet(self._milliseconds(), late)
        self._send_mask_events(late_anywhere)
        began = self.seconds()
        scheduled = self.scheduler.schedule(clock, lambda: self.model_runner.add_requests(*arrived))
        pending = self.model_runner.execute(self.history.step, scheduled, self._sequences)
        # The host's bookkeeping comes after the dispatch, so that the device does not wait for it.
        self._record(scheduled, clock, began)
        self._fail_stuck(scheduled, clock, outputs)
        self._wait_if_idle(scheduled, pending, timeout)
        if pending:
            self.batches_by_lead[sum(map(bool, self._in_flight))] += 1
        if self._in_flight:  # Commit an earlier step, while this one runs.
            self._in_flight.append(pending)
            earlier, pending = self._in_flight.popleft(), None
            if earlier:
                self._commit(earlier, outputs)
        if missed := self._masks.take_missed():  # Their results of this step will not count.
            self._send_event("mask_missed", missed)
        if pending:
            self._commit(pending, outputs)
        return outputs

    def commit_in_flight(self) -> CoreOutputs:
        """Waits for the steps that overlap or a pipeline has left running, and schedules none."""
        outputs, running = CoreOutputs([], []), self._in_flight
        self._in_flight = collections.deque([None] * len(running))
        for pending in filter(None, running):
            self.hosts.watched(functools.partial(self._commit, pending, outputs))
        return outputs

    def weight_version(self, adapter: LoraRequest | None) -> int:
        """That of the latest update to the model or to the adapter."""
        return max(self._weight_version, adapter.version if adapter else WeightVersion()).number

    def add(self, sequences: Iterable[Sequence], share_scores: bool = True) -> None:
        for seq in sequences:
            if seq.adapter and seq.adapter.version.updates:
                # Another thread may have updated it since the request named it.
                seq.adapter = self._updated_adapters.get(seq.adapter.name, seq.adapter)
            seq.weight_version = self.weight_version(seq.adapter)
            if seq.scored and share_scores and self.scheduler.config.prefix_caching:
                seq.share_scores(self._score_cache)
            self.history.submit(self.seconds(), seq)
            # Each process numbers the adapters in the order in which it read them.
            self.hosts.note(seq.arrival(row=0)._replace(adapter=0))
            ranked_by = seq.start_length, seq.limit, seq.priority, seq.deadline, seq.choices
            self.table.add(seq, seq.number, *ranked_by)

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        rows = []
        # In order, so that every process frees the same rows for the same requests.
        for sequence in sorted(sequences, key=operator.attrgetter("number")):
            if not (sequence.cancelled or sequence.completion):
                self.hosts.note("cancelled", sequence.number)
                self.history.end(self.seconds(), sequence)
            sequence.cancelled = True
            if sequence.row is not None:
                rows.append(self._free_row(sequence))
            self.table.remove(sequence.number)
        if rows:
            self._send_event("cancelled", rows)

    def rebalance(self, ratio: tuple[float, ...]) -> None:
        self.hosts.note(ratio)
        self.scheduler.rebalance(ratio)
        self.history.event(self.seconds(), "rebalanced", [], ratio=ratio)

    def update_weights(self, weights: Weights, version: WeightVersion) -> None:
        """The sequences that are left go on under these weights. None may have a step in flight.

        They also get the latest adapter of their name, so that a version means one set of weights.
        """
        for adapter in list(self._updated_adapters.values()):
            if self._with_earlier(adapter):
                self.update_adapter(adapter, continues=True)
        self.hosts.note(version)
        self._flush()
        self._record_update("updated", version, self.table.requests)
        weight_update.require_same(self.hosts, self.model_runner.config.device.model, weights)
        self.collective(self.model_runner.update_weights, weights)
        self._weight_version, self.known_identity = version, None

    def update_adapter(self, adapter: LoraRequest, continues: bool) -> None:
        """If `continues`, sequences go on under it in place of an earlier one of its name."""
        self.hosts.note(adapter.digest, adapter.version, continues)
        self._updated_adapters[adapter.name] = adapter
        sequences = self._with_earlier(adapter) if continues else []
        for sequence in sequences:
            sequence.adapter = adapter
        self.scheduler.change_adapters([x.arrival(x.row) for x in sequences if x.row is not None])
        self._record_update("adapter_updated", adapter.version, sequences, adapter)

    def sleep(self) -> None:
        """No sequence may be left."""
        if self.model_runner.device is not None:
            self._flush()
            self.history.event(self.seconds(), "slept", [])
            self.collective(self.model_runner.sleep)

    def warm_up(self, prefill_only: bool = False) -> None:
        self.model_runner.warm_up(self.scheduler.rarely_needed, prefill_only)

    def identity(self) -> Identity:
        """The model's identity. The weights are read once for each version."""
        if self.known_identity is None:
            weights = self.collective(self.model_runner.checksum)
            self.known_identity = of_model(self.model_runner.config.device, weights)
        return self.known_identity

    def now(self) -> int:
        """Milliseconds since the start. Several processes meet here, to agree on it."""
        return self.hosts.meet(self._milliseconds())[0]

    def seconds(self) -> float:
        return (time.monotonic_ns() - self._began) / 1e9

    def collective(self, fn: Callable[..., T], *args: object) -> T:
        """Work of all the devices, between steps. It starts once every process has asked for it."""
        self.hosts.note(fn.__name__)
        self.now()
        return self.hosts.watched(lambda: fn(*args))

    def _milliseconds(self) -> int:
        return (time.monotonic_ns() - self._began) // 1_000_000

    def _receive(self) -> tuple[dict[int, Sequence], list[Arrivals]]:
        """Gives rows to queued requests, and tells the scheduler of transfers that have ended.

        Returns the requests that got a row, and their events, which the device has yet to take.
        """
        requeued, assigned = self.table.assign(self.scheduler.order, self._cached_tokens)
        if requeued:
            self.history.event(self.seconds(), "requeued", list(requeued))
        for row, sequence in requeued.items():
            sequence.row = None
            self._drop_masks(row)
        for row, sequence in assigned.items():
            sequence.row = row
            if sequence.constrained:
                self._masks.add(row, sequence)
            self.decision_log.reset(row)
            self.history.assign_row(self.seconds(), sequence, row)
        arrivals = [x.arrival(row) for row, x in assigned.items()]  # Each resets its row.
        names = [x.request_id for x in assigned.values()]
        events = self.scheduler.add_requests(arrivals, names, self.model_runner.eos_ids)
        if self.kv_connector:
            self.kv_connector.poll()
            self._send_transfer_events(self.kv_connector)
        return assigned, events

    def _cached_tokens(self, queued: list[Sequence]) -> np.ndarray:
        scheduler = self.scheduler
        return scheduler.queued_prefixes.cached(scheduler.state, queued, lambda x: x.arrival(0))

    def _record(self, scheduled: SchedulerOutput, clock: int, began: float) -> None:
        decisions = scheduled.decisions
        self.history.decide(began, clock, decisions, self._sequences)
        if self.kv_connector:
            self.kv_connector.follow(np.asarray(decisions.reason), self._sequences)
            self._send_transfer_events(self.kv_connector)
        self.decision_log.add(decisions, self._sequences)
        for row in np.flatnonzero(decisions.reason == Reason.STARTED).tolist():
            sequence = self._sequences[row]
            sequence.restart_scores(int(decisions.reused[row]))
            if sequence.cached_tokens is None:
                sequence.cached_tokens = int(decisions.reused[row])

    def _fail_stuck(self, scheduled: SchedulerOutput, clock: int, outputs: CoreOutputs) -> None:
        """Ends sequences that lost a transfer which they need, or that the policy never admits."""
        reasons = np.asarray(scheduled.decisions.reason)
        given_up = (self._sequences[row] for row in np.flatnonzero(GIVEN_UP[reasons]).tolist())
        errors = {x: x.transfer_error for x in given_up if not x.recomputes}
        if self._starvation.is_starved(reasons, clock, self.table):
            for x in self._sequences.values():
                x.never_admitted, errors[x] = True, self._starvation.error
        for x, error in errors.items():
            outputs.updates.extend(x.fail(error))
            outputs.finished.append(x)
            self.history.end(self.seconds(), x)
        self.cancel(errors)

    def _wait_if_idle(
        self, scheduled: SchedulerOutput, pending: PendingStep | None, timeout: float
    ) -> None:
        decisions = scheduled.decisions
        self.idle = not (pending or any(self._in_flight) or _MOVES_ON[decisions.reason].any())
        if self.idle and self._masks.is_busy:
            self._masks.wait(MASK_WAIT_SECONDS)
        elif self.idle and self.kv_connector and not self._late_rows:
            self.kv_connector.wait(max(timeout, BLOCKED_SECONDS * int(decisions.blocked)))
            self._send_transfer_events(self.kv_connector)

    def _commit(self, pending: PendingStep, outputs: CoreOutputs) -> None:
        """Waits for a step's results, and gives them to the scheduler and to the sequences."""
        sampled, scores, states = self.model_runner.collect(pending)
        runs = self.scheduler.commit(pending.scheduled.batch, sampled.progress)
        rows = dict(zip(runs, pending.batch.row[runs].tolist(), strict=True))
        result = StepResult(pending.step, rows, pending.decisions, sampled, scores, states)
        self.model_runner.commit(result)
        if states:
            read_states(result, self._sequences, self.model_runner.pool)
        now, stopped = self.seconds(), []
        self.decision_log.add_verdicts(result, self._sequences)
        self.history.commit(now, result)
        if scores is not None:
            self._score_again(read_scores(result, self._sequences))
        finished = process_outputs(
            result, self._sequences, self._masks.failure, now, outputs.updates
        )
        for sequence, finish in finished:
            self.history.end(now, sequence)
            outputs.finished.append(sequence)
            if sequence.route == Route.SEND and finish != Finish.ERROR:
                continue  # It keeps its row until it is cancelled.
            row = self._free_finished(sequence, finish)
            if not finish:
                stopped.append(row)
        if stopped:
            self._send_event("stopped", stopped)

    def _score_again(self, sequences: list[Sequence]) -> None:
        """Each is cancelled and submitted anew, to compute the scores that it had borrowed too."""
        self.cancel(sequences)
        for x in sequences:
            x.forget_scores()
        self.add(sequences, share_scores=False)

    def _free_finished(self, sequence: Sequence, finish: int) -> int:
        """`finish` is the device's, which knows nothing of stop strings."""
        row = self._free_row(sequence)
        if self.scheduler.config.snapshots and finish < Finish.ERROR:
            end = len(sequence.prompt) + len(sequence.token_ids) - 1
            final = self.scheduler.final_state(row) if finish else (end, Why.STOP_STRING)
            self.decision_log.add_snapshot(sequence, *final)
        return row

    def _free_row(self, sequence: Sequence) -> int:
        if self.kv_connector:
            self.kv_connector.end(sequence)
        row, sequence.row = sequence.row, None
        assert row is not None
        self.table.free(row)
        self._drop_masks(row)
        return row

    def _drop_masks(self, row: int) -> None:
        self._masks.remove(row)
        self._late_rows.discard(row)  # The row's next arrival tells the scheduler so.

    def _send_mask_events(self, late: set[int]) -> None:
        was, self._late_rows = self._late_rows, late
        for event, rows in ("mask_late", late - was), ("mask_ready", was - late):
            if rows:
                self._send_event(event, sorted(rows))

    def _send_event(self, event: str, rows: list[int]) -> None:
        self.scheduler.send_event(event, rows)
        self.history.event(self.seconds(), event, rows)

    def _send_transfer_events(self, connector: KvConnector) -> None:
        for event, sequence in connector.take_events():
            if sequence.row is not None:
                self._send_event(event, [sequence.row])

    def _flush(self) -> None:
        """Forgets all KV and recurrent states, in both tiers, and all scores."""
        self._score_cache.clear()
        self.collective(self.model_runner.clear_host_tier)
        self.scheduler.flush(outdated=list(self._sequences))

    def _with_earlier(self, adapter: LoraRequest) -> list[Sequence]:
        """The sequences that have an earlier adapter of that name."""
        own = ((x, x.adapter) for x in self.table.requests if x.adapter)
        return [x for x, old in own if old.name == adapter.name and old.version < adapter.version]

    def _record_update(
        self,
        event: str,
        version: WeightVersion,
        sequences: list[Sequence],
        adapter: LoraRequest | None = None,
    ) -> None:
        for sequence in sequences:
            sequence.weight_version, sequence.weights_replaced = version.number, True
        self.history.update(self.seconds(), event, version.number, sequences, adapter)
