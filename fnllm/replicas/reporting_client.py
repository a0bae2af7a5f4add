"""A replica's own client. It steps on a thread of its own, and collects what it has to report."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Iterable
from typing import Any

import ray

from fnllm.arrays import ceil_div
from fnllm.core.engine_core import CoreOutputs, EngineCore
from fnllm.core.output_processor import COALESCED_UPDATES
from fnllm.engine.inproc_client import InprocClient
from fnllm.errors import InputError
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.inputs.weight_version import WeightVersion
from fnllm.memory.memory_plan import MemoryPlan
from fnllm.outputs import Completion, Decision
from fnllm.replicas.messages import (
    Assignment,
    ObjectRef,
    ReplicaReport,
    SequenceEnd,
    SequenceReport,
    StoredAdapter,
)
from fnllm.requests.explanation import Explanation
from fnllm.requests.sequence import Sequence, StepOutput
from fnllm.requests.sequence_builder import SequenceBuilder
from fnllm.scheduler.plan import Finish
from fnllm.threads import in_background

IDLE_WAIT_SECONDS = 0.002  # A step's wait for prefill workers, for which commands wait too.
# A call through Ray costs both processes a few hundred microseconds, so reports are this far apart.
REPORT_SECONDS = 0.01
READING_SECONDS = 0.5  # Between readings of the cache's usage.
UNSTREAMED_TOKENS = 32  # In a report that no one waits for. A crash loses no more than these.


class ReportingClient(InprocClient):
    """A step never waits for the Engine's process, which takes the reports when it likes."""

    def __init__(
        self, core: EngineCore, sizing: MemoryPlan, resources: contextlib.ExitStack
    ) -> None:
        super().__init__(core, sizing, resources)
        self._sequences: dict[int, Sequence] = {}
        self._keys: dict[Sequence, int] = {}
        self._is_paused, self._has_work = False, threading.Event()
        self._has_news = threading.Condition()
        self._reports: list[SequenceReport] = []
        self._usage = self._taken_usage = self.kv_cache_usage()
        self._read_at = self._taken_at = 0.0
        self._lora_weights: Any = functools.lru_cache(4 * self.info.adapter_slots)(ray.get)

    def start_stepping(self, builder: SequenceBuilder) -> None:
        self._builder = builder
        self._stepper = in_background(self._step_while_open)
        self._stepper.add_done_callback(lambda _: self._report([]))

    def take_report(self) -> ReplicaReport:
        """Waits for news. It raises what has stopped the steps."""
        if self._sequences:
            time.sleep(max(self._taken_at + REPORT_SECONDS - time.monotonic(), 0))
        with self._has_news:
            self._has_news.wait_for(
                lambda: self._reports or self._usage != self._taken_usage or self._stepper.done()
            )
            if self._stepper.done():
                self._stepper.result()
            reports, self._reports, self._taken_usage = self._reports, [], self._usage
        self._taken_at = time.monotonic()
        return ReplicaReport(reports, self._taken_usage)

    # The commands that differ from the methods of an `InprocClient`.

    def assign(self, assignments: list[Assignment]) -> None:
        requests = [(x, self._build(x)) for x in assignments]  # A grammar can take seconds.
        with self.atomic_step():
            for assignment, choices in requests:
                if choices:
                    self._set_deadline(choices)
                    self.core.add(choices)
                for key, sequence in zip(assignment.keys.values(), choices, strict=False):
                    self._sequences[key], self._keys[sequence] = sequence, key
            self._has_work.set()

    def withdraw(self, keys: list[int]) -> None:
        with self.atomic_step():
            sequences = [self._sequences.pop(x) for x in keys if x in self._sequences]
            for sequence in sequences:
                del self._keys[sequence]
            self.core.cancel(sequences)
            self._report([], reads_usage=True)

    def set_paused(self, paused: bool) -> None:
        with self.lock:
            self._is_paused = paused
            self._has_work.set()

    def check_stored_weights(self, weights: ObjectRef) -> None:
        self.check_weights(ray.get(weights))

    def take_weights(self, weights: ObjectRef, version: WeightVersion) -> None:
        checked = self.check_weights(ray.get(weights))
        with self.atomic_step():
            self._report_all()
            self.update_weights(checked, version)

    def take_adapter(self, adapter: StoredAdapter, continues: bool) -> None:
        lora = self._adapter(adapter)
        with self.atomic_step():
            self._report_all()
            self.update_adapter(lora, continues)

    def take_decisions(self) -> list[Decision]:
        with self.lock:
            taken = list(records := self.decisions())
            records.clear()
        return taken

    def explain_unfinished(self) -> list[Explanation]:
        with self.lock:
            return [self._explain(x) for x in self._keys]

    def rebalance(self, ratio: tuple[float, ...]) -> None:
        with self.lock:
            super().rebalance(ratio)

    def _build(self, assignment: Assignment) -> list[Sequence]:
        """If that fails here though it did not in the Engine's process, the choices fail."""
        adapter = self._adapter(assignment.adapter) if assignment.adapter else None
        try:
            choices = self._builder.sequences(assignment.request, adapter, assignment.keys)
        except InputError as error:
            failed = StepOutput([], [], [], Finish.ERROR, str(error))
            rest = self.weight_version(adapter), False, None, None, SequenceEnd()
            self._report([SequenceReport(x, failed, *rest) for x in assignment.keys.values()])
            return []
        for choice in choices:
            choice.streamed = False
            if not choice.params.stop:  # The Engine's process makes the text.
                choice.detokenizer = None
        return choices

    def _adapter(self, stored: StoredAdapter) -> LoraRequest:
        weights = self._lora_weights(stored.weights)
        return dataclasses.replace(stored.without_weights, weights=weights)

    def _step_while_open(self) -> None:
        while self._has_work.wait():
            with self.lock:
                self.require_open()
                if self._sequences and not self._is_paused:
                    self.step(IDLE_WAIT_SECONDS)
                else:
                    self._has_work.clear()

    def _close(self, error: BaseException | None) -> None:
        super()._close(error)
        self._has_work.set()

    def _deliver(self, outputs: CoreOutputs) -> None:
        rows = self.core.table.by_row.values()
        interval = ceil_div(min(len(rows), self.info.sizing.max_num_seqs), COALESCED_UPDATES)
        due = [x for x in rows if len(x.token_ids) > x.reported and _is_due(x, interval)]
        reports = self._reports_of([*due, *outputs.finished])
        for sequence in outputs.finished:
            del self._sequences[self._keys.pop(sequence)]
        is_late = time.monotonic() > self._read_at + READING_SECONDS
        self._report(reports, reads_usage=is_late or not self._sequences)

    def _report_all(self) -> None:
        """Before an update, so that no report has tokens of two versions."""
        self.commit_in_flight()
        self._report(self._reports_of(x for x in self._keys if len(x.token_ids) > x.reported))

    def _report(self, reports: list[SequenceReport], reads_usage: bool = False) -> None:
        if reads_usage:
            usage, self._read_at = self.kv_cache_usage(), time.monotonic()
        with self._has_news:
            self._usage = usage if reads_usage else self._usage
            self._reports += reports
            self._has_news.notify_all()

    def _reports_of(self, sequences: Iterable[Sequence]) -> list[SequenceReport]:
        reports = []
        for x in sequences:
            old, x.reported, done = x.reported, len(x.token_ids), x.completion
            error = str(done.stop_reason) if done and x.finish == Finish.ERROR else ""
            new = x.token_ids[old:], x.logprobs[old:], x.top_logprobs[old:]
            given = (x.logprobs[:old], x.top_logprobs[:old]) if 0 < old == x.given_output else None
            state = x.weight_version, x.weights_replaced, x.cached_tokens
            end = self._end_of(x, done) if done else None
            output = StepOutput(*new, x.finish, error)
            reports.append(SequenceReport(self._keys[x], output, *state, given, end))
        return reports

    def _end_of(self, sequence: Sequence, done: Completion) -> SequenceEnd:
        return SequenceEnd(
            sequence.all_scores()[1:],
            sequence.vector,
            (done.hidden_states, done.hook_outputs),
            sequence.never_admitted,
            self._explain(sequence),
        )

    def _explain(self, sequence: Sequence) -> Explanation:
        return sequence.timeline.explain(self.history.step, self.core.seconds())


def _is_due(sequence: Sequence, interval: int) -> bool:
    """A stream's first token is reported at once."""
    request, new = sequence.request, len(sequence.token_ids) - sequence.reported
    assert request
    if not request.streamed:
        return new >= UNSTREAMED_TOKENS
    return not request.coalesced or new >= interval or sequence.reported == sequence.given_output
