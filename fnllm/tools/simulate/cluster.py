"""Sends a workload to ranks, and carries their transfers, in the order of simulated time."""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int32

from fnllm.config.options import EngineOptions
from fnllm.disagg.affinity import PROMPT_START, affinity
from fnllm.models.checkpoint import hub
from fnllm.requests.routing import PrefixRouter
from fnllm.scheduler.decisions import GIVEN_UP, Reason, among
from fnllm.scheduler.state import Route
from fnllm.tools.simulate.cost_model import NEVER, SECOND
from fnllm.tools.simulate.options import SimulationOptions
from fnllm.tools.simulate.state import UNKNOWN
from fnllm.tools.simulate.worker import SimRequest, SimWorker, WorkerOutputs
from fnllm.tools.simulate.worker_config import WorkerConfig
from fnllm.tools.workloads.results import blank_table, refuse_too_long
from fnllm.tools.workloads.workload import TrafficOptions, Workload

_OF_TRANSFERS = GIVEN_UP | among(Reason.IN_TRANSFER, Reason.PREEMPTED)


@dataclasses.dataclass(frozen=True)
class Simulation:
    """Checked and sized, and ready to run."""

    model: hub.ModelName
    workload: Workload
    options: SimulationOptions
    traffic: TrafficOptions
    engine: EngineOptions
    rank: WorkerConfig
    prefill: WorkerConfig | None
    fit_error: float | None


@dataclasses.dataclass(eq=False)
class SimTransfer:
    receiver: SimRequest
    sender: SimRequest
    size: int  # In bytes.
    cached: int = 0  # The tokens that the sender reused.


class Cluster:
    """A worker's step is taken whole when it begins. Its commit is an event of its own."""

    def __init__(
        self, simulation: Simulation, ranks: Sequence[SimWorker], prefill: Sequence[SimWorker]
    ) -> None:
        self._simulation, self._ranks, self._prefill = simulation, ranks, prefill
        self._workload = workload = simulation.workload
        self.table = blank_table(workload) | {"routing_reason": np.full(len(workload), "", object)}
        self.transfers = {"completed": 0, "given_up": 0, "bytes": 0}
        self._now, self._order, self._sent = 0, itertools.count(), itertools.count()
        self._events: list[tuple[int, int, Callable[..., None], tuple[Any, ...]]] = []
        self._wakes = dict.fromkeys([*ranks, *prefill], NEVER)
        self._committed = dict.fromkeys(self._wakes, 0)  # When each worker's last step did.
        self._unfinished = dict.fromkeys(ranks, 0)
        self._asked = collections.Counter[tuple[SimWorker, SimWorker]]()  # Tokens: rank, sender.
        self._links = {x: list[SimTransfer]() for x in prefill}  # The first of each is moving.
        self._active: dict[SimRequest, SimTransfer] = {}  # By receiver, and by sender.
        due = workload.time / simulation.traffic.rate_scale
        self._due = np.round(due * SECOND).astype(np.int64)
        longest = simulation.rank.config.max_model_len
        self._unsent = refuse_too_long(self.table, workload, self._due / SECOND, longest)
        self._may_send = simulation.traffic.concurrency or len(workload)  # So many more requests.
        self._has_send_timer = False
        self._router: PrefixRouter | None = None
        if simulation.options.routing == "prefix":
            config = simulation.rank.config
            pages = config.prefix_caching * (config.pages[0] + sum(config.host_pages[:1]))
            self._router = PrefixRouter([pages * config.page_size] * len(ranks))

    def run(self, on_ended: Callable[[int], None]) -> None:
        """Calls `on_ended` with how many more requests have ended."""
        self._on_ended = on_ended
        on_ended(len(self._workload) - len(self._unsent))
        self._send()
        eager = self._simulation.traffic.concurrency is not None  # Then a finish sends a request.
        while True:
            worker = min(self._wakes, key=self._wakes.__getitem__)
            wake, event = self._wakes[worker], self._events[0][0] if self._events else NEVER
            if min(wake, event) == NEVER:
                return
            if event <= wake:
                self._now, _, handler, args = heapq.heappop(self._events)
                handler(*args)
                continue
            self._wakes[worker] = NEVER
            end = max(min(event, *self._wakes.values()), wake + 1)
            outputs = worker.advance(wake, end, eager=eager or worker in self._links)
            self._wakes[worker], self._committed[worker] = outputs.wake, outputs.committed
            self._process_outputs(worker, outputs)

    def _at(self, time: int, handler: Callable[..., None], *args: Any) -> None:
        heapq.heappush(self._events, (time, next(self._order), handler, args))

    def _wake(self, worker: SimWorker) -> None:
        self._wakes[worker] = min(self._wakes[worker], max(self._now, self._committed[worker]))

    def _notify(self, request: SimRequest, event: str) -> None:
        request.worker.send_event(self._now, event, request)
        self._wake(request.worker)

    def _send(self, by_timer: bool = False) -> None:
        self._has_send_timer &= not by_timer
        while self._unsent and self._may_send and self._due[self._unsent[0]] <= self._now:
            rank = self._route(index := self._unsent.popleft())
            self.table["sent"][index], self.table["rank"][index] = self._now / SECOND, rank
            worker, self._may_send = self._ranks[rank], self._may_send - 1
            worker.add(self._now, index, Route.RECEIVE if self._prefill else Route.LOCAL)
            self._unfinished[worker] += 1
            self._wake(worker)
        if self._unsent and self._may_send and not self._has_send_timer:
            self._has_send_timer = True
            self._at(int(self._due[self._unsent[0]]), self._send, True)

    def _route(self, index: int) -> int:
        loads = list(self._unfinished.values())
        if self._router:
            decision = self._router.route(self._prompt(index), loads)
            self.table["routing_reason"][index] = decision.reason
            return decision.replica
        if self._simulation.options.routing == "least_loaded":
            return loads.index(min(loads))
        return next(self._sent) % len(loads)

    def _prompt(self, index: int) -> Int32[np.ndarray, " tokens"]:
        return self._workload.prompt(index, self._simulation.rank.profile.model.vocab_size)

    def _process_outputs(self, worker: SimWorker, outputs: WorkerOutputs) -> None:
        log, decided = outputs.log, outputs.began + 1
        for row in np.flatnonzero(_OF_TRANSFERS[outputs.reason]).tolist() if self._prefill else ():
            request, reason = worker.by_row[row], outputs.reason[row]
            if reason == Reason.IN_TRANSFER:
                sheet = worker.role.config.layout.sheet_bytes(worker.role.sizing.dtype)
                self._at(decided, self._ask_for_prefill, request, int(log.fetched[row]) * sheet)
            elif request.route == Route.RECEIVE:
                self._at(decided, self._abandon, request, bool(GIVEN_UP[reason]))
            elif GIVEN_UP[reason]:  # A prefill worker has held the pages for as long as it will.
                self._at(decided, self._close, request, "failed")
        for row in np.flatnonzero(log.finished != UNKNOWN).tolist():
            request, time, cached = worker.by_row[row], int(log.finished[row]), log.cached[row]
            if request.route == Route.SEND:
                self._at(time, self._enqueue_transfer, request, cached)
            else:
                figures = log.first_token[row] / SECOND, cached, log.preemptions[row]
                self._at(time, self._finish, request, *figures)

    def _finish(self, request: SimRequest, first_token: float, cached: int, preempted: int) -> None:
        table, i = self.table, request.index
        table["first_token"][i], table["preemptions"][i] = first_token, preempted
        table["output_tokens"][i] = self._workload.output_length[i]
        # Like the Engine, a request that came by transfer reports what its prefill worker reused.
        table["cached_tokens"][i] = table["cached_tokens"][i] if request.received else cached
        if self._router:
            output = np.full(table["output_tokens"][i], -1 - i)  # No prompt has these tokens.
            self._router.record(table["rank"][i], np.concatenate([self._prompt(i), output]))
        self._end(request, "completed")

    def _end(self, request: SimRequest, status: str) -> None:
        self.table["status"][request.index] = status
        self.table["finished"][request.index] = self._now / SECOND
        error = "its transfer was given up" if status == "failed" else ""
        if request.worker.end(self._now, request, error):
            self._wake(request.worker)
        self._unfinished[request.worker] -= 1
        self._may_send += 1
        self._on_ended(1)
        self._send()

    def _ask_for_prefill(self, request: SimRequest, size: int) -> None:
        """Like an Engine, a rank knows only what it has asked for itself."""
        prompt = self._prompt(request.index)
        start = prompt[:PROMPT_START].tolist()
        _, worker = min(
            enumerate(self._prefill),
            key=lambda x: (self._asked[request.worker, x[1]], affinity(start, x[0])),
        )
        transfer = SimTransfer(request, worker.add(self._now, request.index, Route.SEND), size)
        self._active[request] = self._active[transfer.sender] = transfer
        self._asked[request.worker, worker] += len(prompt)
        self._wake(worker)

    def _enqueue_transfer(self, sender: SimRequest, cached: int) -> None:
        """A prefill worker's link carries one request's pages at a time."""
        if transfer := self._active.get(sender):
            transfer.cached = cached
            (link := self._links[sender.worker]).append(transfer)
            if len(link) == 1:
                self._start_transfer(transfer)

    def _start_transfer(self, transfer: SimTransfer) -> None:
        seconds = transfer.size / self._simulation.options.link_bandwidth
        self._at(self._now + round(seconds * SECOND), self._deliver, transfer)

    def _deliver(self, transfer: SimTransfer) -> None:
        if transfer.sender in self._active:
            self._close(transfer.sender, "received")
            self.transfers["completed"] += 1
            self.transfers["bytes"] += transfer.size
            self.table["cached_tokens"][transfer.receiver.index] = transfer.cached
            transfer.receiver.received = True

    def _abandon(self, receiver: SimRequest, given_up: bool) -> None:
        self._close(receiver, None)
        self.transfers["given_up"] += given_up
        if given_up and self._simulation.engine.kv_load_failure_policy == "fail":
            self._notify(receiver, "cancelled")
            self._end(receiver, "failed")

    def _close(self, request: SimRequest, event: str | None) -> None:
        """Ends the transfer that `request` is a side of, if any. Its receiver gets `event`."""
        if not (transfer := self._active.get(request)):
            return
        receiver, sender = transfer.receiver, transfer.sender
        del self._active[receiver], self._active[sender]
        tokens = int(self._workload.input_length[sender.index])
        self._asked[receiver.worker, sender.worker] -= tokens
        if transfer in (link := self._links[sender.worker]):
            was_moving = link[0] is transfer
            link.remove(transfer)
            if was_moving and link:
                self._start_transfer(link[0])
        self._notify(sender, "cancelled")
        sender.worker.end(self._now, sender)
        if event:
            self._notify(receiver, event)
