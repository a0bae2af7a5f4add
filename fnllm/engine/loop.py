"""Seats sequences in the scheduler's rows, turns the steps, and hands out their results."""

import operator
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fnllm.arrays import ceil_div
from fnllm.cache.snapshots import Why
from fnllm.engine.history import History
from fnllm.engine.identity import Identity, of_model
from fnllm.engine.journal import GIVEN_UP, Journal, among
from fnllm.engine.outputs import Update
from fnllm.engine.peers import Peers
from fnllm.engine.request_table import RequestTable
from fnllm.engine.runner import Flight, Landed, Runner
from fnllm.engine.same_weights import require_same_weights
from fnllm.engine.sequence import Gain, Sequence, top_tokens
from fnllm.engine.traces.recorder import Recorder
from fnllm.models.spec import Weights
from fnllm.scheduler import policies
from fnllm.scheduler.control import Route
from fnllm.scheduler.decisions import Reason
from fnllm.scheduler.plan import NO_TOKEN, Finish

if TYPE_CHECKING:  # Only a worker imports the libraries for sockets.
    from fnllm.engine.workers.receiver import Receiver

T = TypeVar("T")

BLOCKED_SECONDS = 0.05
LATER_HELD_STEPS = 100  # For those that were queued behind requests that a policy never admitted.
COALESCED_UPDATES = 32  # In a step. To decode and send more would keep a GPU waiting.
NOT_FINITE = "the model's logits were not finite"
# By reason: whether a row has moved on, though it may have computed nothing.
_MOVES_ON = GIVEN_UP | among(Reason.STARTED, Reason.IN_TRANSFER, Reason.PREEMPTED, Reason.SUSPENDED)


class Loop:
    def __init__(self, runner: Runner, overlap: bool, trace: Recorder | None, peers: Peers) -> None:
        self.runner, self._overlap, self.peers = runner, overlap, peers
        self.receiver: Receiver | None = None
        self._weight_version = 0  # Of the model's own weights.
        self.idle = False  # Whether the last turn left nothing to do but to wait for others.
        self.journal = Journal(runner.config.scheduler.rows)
        self.history = History(runner.config.scheduler.rows, trace)
        self.table = RequestTable[Sequence](runner.config.scheduler)
        self._seated = self.table.by_row
        self._held_steps = 0  # In a row, in which the policy has held every request back.
        self.known_identity: Identity | None = None
        self._in_flight: Flight | None = None
        self._began = time.monotonic_ns()

    def now(self) -> int:
        """Milliseconds since the loop began. Several processes meet here, to agree on it."""
        return self.peers.clock((time.monotonic_ns() - self._began) // 1_000_000)

    def together(self, fn: Callable[..., T], *args: Any) -> T:
        """Work of all the devices, between steps. It starts once every process has asked for it."""
        self.peers.note(fn.__name__)
        self.now()
        return self.peers.watched(lambda: fn(*args))

    def identity(self) -> Identity:
        """That of the model. The weights are read once for each version."""
        if self.known_identity is None:
            model = self.runner.config.device, self.runner.base_weights
            self.known_identity = self.together(of_model, *model)
        return self.known_identity

    def seconds(self) -> float:
        return (time.monotonic_ns() - self._began) / 1e9

    def add(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            own = sequence.adapter.version if sequence.adapter else 0
            sequence.weight_version = max(self._weight_version, own)
            self.history.submit(self.seconds(), sequence)
            self.peers.note(*sequence.terms())
            lengths = sequence.start_length, sequence.limit
            self.table.add(
                sequence, sequence.number, *lengths, sequence.priority, sequence.deadline
            )

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        rows = []
        # In order, so that every process frees the same rows for the same requests.
        for sequence in sorted(sequences, key=operator.attrgetter("number")):
            if not (sequence.cancelled or sequence.completion):
                self.peers.note("cancelled", sequence.number)
                self.history.end(self.seconds(), sequence)
            sequence.cancelled = True
            if sequence.row is not None:
                rows.append(self._vacate(sequence))
            self.table.remove(sequence.number)
        if rows:
            self.tell("cancelled", rows)

    def tell(self, event: str, rows: list[int]) -> None:
        self.runner.scheduler.tell(event, rows)
        self.history.event(self.seconds(), event, rows)

    def rebalance(self, ratio: tuple[float, ...]) -> None:
        self.peers.note(ratio)
        self.runner.scheduler.rebalance(ratio)
        self.history.event(self.seconds(), "rebalanced", [], ratio=ratio)

    def update(self, weights: Weights, version: int) -> None:
        """No sequence may be left, here or in `sleep`."""
        self._flush("updated")
        require_same_weights(self.peers, self.runner.config.device.model, weights)
        self.together(self.runner.update, weights)
        self._weight_version, self.known_identity = version, None

    def sleep(self) -> None:
        if self.runner.device is not None:
            self._flush("slept")
            self.together(self.runner.sleep)

    def _flush(self, event: str) -> None:
        self.together(self.runner.flush)
        self.history.event(self.seconds(), event, [])

    def turn(self, patience: float = 0) -> tuple[list[Update], list[Sequence]]:
        """Launches a plan and lands one: the same one, or with overlap the one before.

        Returns the updates of streamed sequences, and the sequences that finished. With nothing
        to compute it waits for transfers: for `patience` seconds, or a little if they block it.
        """
        return self.peers.watched(lambda: self._turn(patience))

    def _turn(self, patience: float) -> tuple[list[Update], list[Sequence]]:
        self._seat()
        if self.receiver:
            self.receiver.poll()
        step, clock, began = self.history.step, self.now(), self.seconds()
        decisions, flight = self.runner.launch(step, clock, self._seated)
        self.history.decide(began, clock, decisions, self._seated)
        if self.receiver:
            self.receiver.follow(decisions.reason, self._seated)
        self.journal.add(decisions, self._seated)
        given_up = np.flatnonzero(GIVEN_UP[decisions.reason]).tolist()
        failed = [self._seated[row] for row in given_up if not self._seated[row].recomputes]
        updates = [update for x in failed for update in x.fail(x.mishap)]
        if held := self._held_for_good(decisions.reason, clock):
            updates += self._fail_held(held)
            failed += held
        for sequence in failed:
            self.history.end(self.seconds(), sequence)
        self.cancel(failed)
        for row in np.flatnonzero(decisions.reason == Reason.STARTED).tolist():
            sequence = self._seated[row]
            del sequence.scores[decisions.reused[row] :]
            if sequence.cached_tokens is None:
                sequence.cached_tokens = int(decisions.reused[row])
        self.idle = not (flight or self._in_flight or _MOVES_ON[decisions.reason].any())
        if self.idle and self.receiver:
            self.receiver.wait(max(patience, BLOCKED_SECONDS * int(decisions.blocked)))
        if self._overlap:
            flight, self._in_flight = self._in_flight, flight
        more, finished = self._hand_out(self.runner.land(flight)) if flight else ([], [])
        return updates + more, failed + finished

    def _seat(self) -> None:
        requeued, assigned = self.table.assign(self.runner.scheduler.order)
        if requeued:
            self.history.event(self.seconds(), "requeued", list(requeued))
        for row, x in requeued.items():
            x.row = None
            self.runner.guides.pop(row, None)
        for row, x in assigned.items():
            x.row = row
            self.journal.reset(row)
            self.history.seat(self.seconds(), x, row)
        self.runner.enrol(assigned)  # An arrival replaces what its row held.

    def _held_for_good(self, reasons: np.ndarray, clock: int) -> list[Sequence]:
        """The rows' sequences, once nothing has run for long and no deadline is still to come."""
        is_held = np.count_nonzero(reasons == Reason.HELD_BY_POLICY) == len(self._seated) > 0
        rows = self._seated.values()
        is_held = is_held and all(x.deadline is None or x.deadline < clock for x in rows)
        self._held_steps = is_held * (self._held_steps + 1)
        if self._held_steps < policies.MOST_IDLE_STEPS:
            return []
        self._held_steps = self.table.has_queue * (self._held_steps - LATER_HELD_STEPS)
        return list(rows)

    def _fail_held(self, held: list[Sequence]) -> list[Update]:
        name = policies.name_of(self.runner.config.scheduler.policy)
        steps = f"{policies.MOST_IDLE_STEPS} steps, while none was running"
        for x in held:
            x.never_admitted = True
        error = f"the policy admitted no request in {steps}; its admit is {name}"
        return [update for x in held for update in x.fail(error)]

    def _vacate(self, sequence: Sequence) -> int:
        if self.receiver:
            self.receiver.end(sequence)
        row, sequence.row = sequence.row, None
        assert row is not None
        self.table.free(row)
        self.runner.guides.pop(row, None)
        return row

    def _hand_out(self, landed: Landed) -> tuple[list[Update], list[Sequence]]:
        sampled, progress, now = landed.sampled, landed.sampled.progress, self.seconds()
        self.journal.add_verdicts(landed, self._seated)
        self.history.commit(now, landed)
        # By run, and in lists, which Python reads faster than arrays.
        tokens, logprobs = progress.token.T.tolist(), sampled.logprob.T.tolist()
        counts = (progress.token != NO_TOKEN).sum(0).tolist()
        endings = progress.finish.max(0).tolist()
        starts = [0, *np.cumsum(progress.size[0] + progress.drafted.sum(0)).tolist()]
        interval = ceil_div(len(landed.rows), COALESCED_UPDATES)
        updates, finished, stopped = [], [], []
        for run, row in landed.rows.items():
            if (sequence := self._seated.get(row)) is None or sequence.completion:
                continue  # An earlier plan finished it.
            if landed.scores is not None:
                own, position = slice(starts[run], starts[run + 1]), landed.decisions.position[row]
                if sequence.scored:
                    sequence.add_scores(landed.scores, own)
                elif sequence.given_output:
                    sequence.score_given_output(landed.scores, own, int(position))
            n, finish, error = counts[run], endings[run], NOT_FINITE
            if not (n or finish):
                continue
            if finish == Finish.DEAD_END:
                finish, error = Finish.ERROR, self.runner.guides[row].failure
            likeliest = sampled.top_ids[:n, run], sampled.top_logprobs[:n, run]
            tops = top_tokens(*likeliest, sequence.params.logprobs)
            gain = Gain(tokens[run][:n], logprobs[run][:n], tops, finish, error)
            updates += sequence.take(gain, interval)
            sequence.story.hear(now, len(sequence.token_ids))
            if sequence.completion:
                self.history.end(now, sequence)
                finished.append(sequence)
                if sequence.route == Route.SEND and endings[run] != Finish.ERROR:
                    continue  # It keeps its row until it is cancelled.
                self._retire(sequence, endings[run])
                if not finish:
                    stopped.append(row)
        if stopped:
            self.tell("stopped", stopped)
        return updates, finished

    def _retire(self, sequence: Sequence, ending: int) -> None:
        """`ending` is the device's, which knows nothing of stop strings."""
        row = self._vacate(sequence)
        if self.runner.config.scheduler.snapshots and ending < Finish.ERROR:
            end = len(sequence.prompt) + len(sequence.token_ids) - 1
            final = self.runner.final_state(row) if ending else (end, Why.STOP_STRING)
            self.journal.add_snapshot(sequence, *final)
