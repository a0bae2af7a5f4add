"""Sends a workload to ranks, and carries their transfers, in the order of simulated time."""

import collections
import dataclasses
import functools
import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fnllm.disagg.affinity import PROMPT_START, affinity
from fnllm.scheduler.decisions import Reason
from fnllm.scheduler.state import Route
from fnllm.tools.simulate.state import UNKNOWN
from fnllm.tools.simulate.timeline import NEVER, SECOND
from fnllm.tools.simulate.worker import SimRequest, Worker, WorkerOutputs
from fnllm.tools.workloads.results import Table, blank_table
from fnllm.tools.workloads.traffic import TrafficOptions
from fnllm.tools.workloads.workload import Workload
from fnllm.tracing.decision_log import GIVEN_UP, among

_OF_TRANSFERS = GIVEN_UP | among(Reason.IN_TRANSFER, Reason.PREEMPTED)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    load: TrafficOptions
    routing: str
    link_bandwidth: float
    recomputes: bool  # A request whose transfer is given up.


@dataclasses.dataclass(eq=False)
class SimTransfer:
    receiver: SimRequest
    sender: SimRequest
    size: int  # In bytes.
    cached: int = 0  # The tokens that the sender reused.


class Cluster:
    """A worker's turn is taken whole when it begins. Its commit is an event of its own."""

    def __init__(
        self,
        workload: Workload,
        ranks: Sequence[Worker],
        prefill: Sequence[Worker],
        rules: ClusterConfig,
    ) -> None:
        self._workload, self._ranks, self._prefill, self._rules = workload, ranks, prefill, rules
        self.table: Table = blank_table(workload)
        self.transfers = {"completed": 0, "given_up": 0, "bytes": 0}
        self._now, self._order, self._sent = 0, itertools.count(), itertools.count()
        self._events: list[tuple[int, int, Callable[[], None]]] = []
        self._wakes = dict.fromkeys([*ranks, *prefill], NEVER)
        self._free = dict.fromkeys(self._wakes, 0)  # When each worker's last turn committed.
        self._load = dict.fromkeys(ranks, 0)  # Unfinished requests.
        self._asked = collections.Counter[tuple[Worker, Worker]]()  # Tokens, by rank and sender.
        self._links: dict[Worker, list[SimTransfer]] = {
            x: [] for x in prefill
        }  # The first is moving.
        self._active: dict[SimRequest, SimTransfer] = {}  # By either of its jobs.
        self._due = np.round(workload.time / rules.load.rate_scale * SECOND).astype(np.int64)
        fits = workload.input_length + workload.output_length <= ranks[0].plan.config.max_model_len
        self.table["status"][~fits] = "refused"
        self.table["sent"][~fits] = self._due[~fits] / SECOND
        self._unsent = collections.deque(np.flatnonzero(fits).tolist())
        self._places, self._expects = rules.load.concurrency or len(workload), False

    def run(self, ended: Callable[[int], None]) -> None:
        """Calls `ended` with how many more requests have."""
        self._ended = ended
        ended(len(self._workload) - len(self._unsent))
        self._send()
        eager = self._rules.load.concurrency is not None  # Then a finish sends a request.
        while True:
            worker = min(self._wakes, key=self._wakes.__getitem__)
            wake, event = self._wakes[worker], self._events[0][0] if self._events else NEVER
            if min(wake, event) == NEVER:
                return
            if event <= wake:
                self._now, _, happen = heapq.heappop(self._events)
                happen()
                continue
            self._wakes[worker] = NEVER
            end = max(min(event, *self._wakes.values()), wake + 1)
            outputs = worker.advance(wake, end, eager=eager or worker in self._links)
            self._wakes[worker], self._free[worker] = outputs.wake, outputs.committed
            self._hear(worker, outputs)

    def _at(self, time: int, happen: Callable[..., None], *args: Any) -> None:
        call: Callable[[], None] = functools.partial(happen, *args)
        heapq.heappush(self._events, (time, next(self._order), call))

    def _rouse(self, worker: Worker) -> None:
        self._wakes[worker] = min(self._wakes[worker], max(self._now, self._free[worker]))

    def _send(self, expected: bool = False) -> None:
        self._expects &= not expected
        while self._unsent and self._places and self._due[self._unsent[0]] <= self._now:
            request, rank = self._unsent.popleft(), next(self._sent) % len(self._ranks)
            if self._rules.routing == "least_loaded":
                rank = min(range(len(self._ranks)), key=lambda i: self._load[self._ranks[i]])
            self.table["sent"][request], self.table["rank"][request] = self._now / SECOND, rank
            worker, self._places = self._ranks[rank], self._places - 1
            worker.add(request, Route.RECEIVE if self._prefill else Route.LOCAL)
            self._load[worker] += 1
            self._rouse(worker)
        if self._unsent and self._places and not self._expects:
            self._expects = True
            self._at(int(self._due[self._unsent[0]]), self._send, True)

    def _hear(self, worker: Worker, outputs: WorkerOutputs) -> None:
        for row in np.flatnonzero(_OF_TRANSFERS[outputs.reason]).tolist() if self._prefill else ():
            job, reason = worker.by_row[row], outputs.reason[row]
            if reason == Reason.IN_TRANSFER:
                sheet = worker.plan.config.layout.sheet_bytes(worker.plan.sizing.dtype)
                self._at(outputs.began + 1, self._ask, job, int(outputs.fetched[row]) * sheet)
            elif job.route == Route.RECEIVE:
                self._at(outputs.began + 1, self._abandon, job, bool(GIVEN_UP[reason]))
            elif GIVEN_UP[reason]:
                self._at(outputs.began + 1, self._expire, job)
        for row in np.flatnonzero(outputs.finished != UNKNOWN).tolist():
            job, time, cached = worker.by_row[row], int(outputs.finished[row]), outputs.cached[row]
            if job.route == Route.SEND:
                self._at(time, self._offer, job, cached)
            else:
                figures = outputs.first_token[row] / SECOND, cached, outputs.preemptions[row]
                self._at(time, self._finish, job, *figures)

    def _finish(self, job: SimRequest, first_token: float, cached: int, preemptions: int) -> None:
        table, i = self.table, job.request
        table["first_token"][i], table["preemptions"][i] = first_token, preemptions
        table["output_tokens"][i] = self._workload.output_length[i]
        # Like the Engine, a request that came by transfer reports what its prefill worker reused.
        table["cached_tokens"][i] = table["cached_tokens"][i] if job.received else cached
        self._end(job, "completed")

    def _end(self, job: SimRequest, status: str) -> None:
        self.table["status"][job.request] = status
        self.table["finished"][job.request] = self._now / SECOND
        if job.worker.end(job):
            self._rouse(job.worker)
        self._load[job.worker] -= 1
        self._places += 1
        self._ended(1)
        self._send()

    def _ask(self, job: SimRequest, size: int) -> None:
        """Like an Engine, a rank knows only what it has asked for itself."""
        prompt = self._workload.prompt(job.request, job.worker.plan.profile.model.vocab_size)
        start = prompt[:PROMPT_START].tolist()
        _, worker = min(
            enumerate(self._prefill),
            key=lambda x: (self._asked[job.worker, x[1]], affinity(start, x[0])),
        )
        transfer = SimTransfer(job, worker.add(job.request, Route.SEND), size)
        self._active[job] = self._active[transfer.sender] = transfer
        self._asked[job.worker, worker] += len(prompt)
        self._rouse(worker)

    def _offer(self, job: SimRequest, cached: int) -> None:
        """A prefill worker's link carries one request's pages at a time."""
        if transfer := self._active.get(job):
            transfer.cached = cached
            (link := self._links[job.worker]).append(transfer)
            if len(link) == 1:
                self._carry(transfer)

    def _carry(self, transfer: SimTransfer) -> None:
        seconds = transfer.size / self._rules.link_bandwidth
        self._at(self._now + round(seconds * SECOND), self._deliver, transfer)

    def _deliver(self, transfer: SimTransfer) -> None:
        if transfer.sender in self._active:
            self._close(transfer, "received")
            self.transfers["completed"] += 1
            self.transfers["bytes"] += transfer.size
            self.table["cached_tokens"][transfer.receiver.request] = transfer.cached
            transfer.receiver.received = True

    def _expire(self, job: SimRequest) -> None:
        """A prefill worker has held the pages for as long as it will."""
        if transfer := self._active.get(job):
            self._close(transfer, "failed")

    def _abandon(self, job: SimRequest, given_up: bool) -> None:
        if transfer := self._active.get(job):
            self._close(transfer, None)
        self.transfers["given_up"] += given_up
        if given_up and not self._rules.recomputes:
            job.worker.send_event("cancelled", job)
            self._rouse(job.worker)
            self._end(job, "failed")

    def _close(self, transfer: SimTransfer, event: str | None) -> None:
        receiver, sender = transfer.receiver, transfer.sender
        del self._active[receiver], self._active[sender]
        tokens = int(self._workload.input_length[sender.request])
        self._asked[receiver.worker, sender.worker] -= tokens
        if transfer in (link := self._links[sender.worker]):
            was_moving = link[0] is transfer
            link.remove(transfer)
            if was_moving and link:
                self._carry(link[0])
        sender.worker.send_event("cancelled", sender)
        sender.worker.end(sender)
        self._rouse(sender.worker)
        if event:
            receiver.worker.send_event(event, receiver)
            self._rouse(receiver.worker)
