"""A decode worker's side of transfers.

Pages arrive in buffers of their own, and only the core's thread writes them to the arena. So once a
transfer is dropped, nothing of it can reach pages that have been reused.
"""

import collections
import dataclasses
import itertools
import time
from collections import abc
from typing import Any

import jax
import numpy as np
import zmq

from fnllm.arrays import OUT_OF_RANGE
from fnllm.core.engine_core import EngineCore
from fnllm.disagg import handshake, transport
from fnllm.disagg.affinity import affinity
from fnllm.disagg.connection import GONE, Connection
from fnllm.disagg.protocol import Failed, Prefill, Ready, Release, Send
from fnllm.errors import InputError
from fnllm.requests.sequence import Sequence
from fnllm.scheduler.decisions import Reason
from fnllm.tracing.decision_log import among

Piece = tuple[int, list[int]]  # A pool, and some places in it.

QUIET_SECONDS = 2  # A longer wait at the start is announced.
PAUSE = 2e-4  # Seconds between looks at pulls, whose end wakes no socket.
_BEGINS_OR_ENDS = among(Reason.IN_TRANSFER, Reason.TIMED_OUT, Reason.PREEMPTED)


@dataclasses.dataclass
class Transfer:
    sequence: Sequence
    link: Connection
    sheets: np.ndarray  # By pool and place.
    unasked: collections.deque[Piece]
    missing: int  # Pieces, asked for or not.
    ready: Ready | None = None


class KvConsumer:
    """The core's `KvConnector`."""

    def __init__(
        self, core: EngineCore, addresses: abc.Sequence[str], host: str, buffer_bytes: int
    ) -> None:
        runner, self._scheduler = (
            core.model_runner,
            core.scheduler,
        )  # Not the core, which owns this.
        here, places = transport.resolve("transfer_host", host), []
        for name, port in (x.rsplit(":", 1) for x in addresses):
            there = transport.resolve("prefill worker", name)
            if here.is_loopback and not there.is_loopback:
                raise InputError(
                    f"{name} cannot reach {here}: give transfer_host an address it can"
                )
            places.append(f"{there}:{port}")
        ours, server = handshake.identity_of(core), transport.page_server(here)
        self.links = [Connection(place, ours, server) for place in places]
        self._runner, self._share = runner, buffer_bytes // len(places)
        self._transfers: dict[int, Transfer] = {}
        self._job_of: dict[Sequence, int] = {}
        self._jobs = itertools.count()
        self._events: list[tuple[str, Sequence]] = []

    def connect(self) -> None:
        """Raises unless every prefill worker answers in time, and matches."""
        gates = self._runner.config.scheduler.gates
        assert gates
        began = time.monotonic()
        for seconds in min(QUIET_SECONDS, gates.timeout / 1000), gates.timeout / 1000:
            if seconds > QUIET_SECONDS and (mute := self._mute()):
                transport.log.warning("waiting for a prefill worker at %s", ", ".join(mute))
            while self._mute() and time.monotonic() < began + seconds:
                self._sleep(0.1)
                self.poll()
        for link in self.links:
            if link.problem:
                raise InputError(f"cannot use the prefill worker at {link.address}: {link.problem}")

    def close(self) -> None:
        for link in self.links:
            link.close()

    def follow(self, reasons: np.ndarray, sequences: abc.Mapping[int, Sequence]) -> None:
        for row in np.flatnonzero(_BEGINS_OR_ENDS[reasons]).tolist():
            x = sequences[row]
            if reasons[row] == Reason.IN_TRANSFER:
                self._begin(x, row)
            elif reasons[row] == Reason.TIMED_OUT:
                link = self._transfers[self._job_of[x]].link
                x.transfer_error = link.log_failure("it exceeded transfer_timeout")
                link.doubt()
                self.end(x)
            else:
                self.end(x)

    def end(self, x: Sequence) -> None:
        if (job := self._job_of.pop(x, None)) is not None:
            self._transfers.pop(job).link.send(Release(job=job))

    def poll(self) -> bool:
        before = len(self._transfers)
        for link in self.links:
            was_disconnected = link.was_disconnected()
            for message in link.replies():
                self._hear(link, message)
            if was_disconnected or link.is_down:
                for x in [x for x in self._transfers.values() if x.link is link]:
                    self._fail(x.sequence, link, link.problem or GONE)
            for request, result in link.arrivals():
                self._take(request, result)
        for job, transfer in self._transfers.items():
            self._ask(job, transfer)
        return len(self._transfers) < before

    def wait(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while self._transfers and (left := end - time.monotonic()) > 0 and not self.poll():
            self._sleep(left)

    def take_events(self) -> list[tuple[str, Sequence]]:
        events, self._events = self._events, []
        return events

    def _mute(self) -> list[str]:
        return [x.address for x in self.links if not x.has_answered]

    def _sleep(self, seconds: float) -> None:
        if any(x.pulls for x in self.links):
            time.sleep(PAUSE)
        else:
            zmq.select([s for x in self.links for s in (x.socket, x.monitor)], [], [], seconds)

    def _begin(self, x: Sequence, row: int) -> None:
        """Has the least busy worker compute all of a prompt but its last token."""
        link, job = min(self.links, key=lambda y: self._rank(y, x)), next(self._jobs)
        if link.is_down:
            self._fail(x, link, str(link.problem))
            return
        sheets, pieces = self._scheduler.holdings(row)[1], collections.deque[Piece]()
        for pool, size in enumerate(self._runner.executables.copies_at_once):
            places = np.flatnonzero(sheets[pool] != OUT_OF_RANGE).tolist()
            pieces += [(pool, places[i : i + size]) for i in range(0, len(places), size)]
        self._transfers[job], self._job_of[x] = Transfer(x, link, sheets, pieces, len(pieces)), job
        adapter = (str(x.adapter.folder), x.adapter.digest) if x.adapter else ("", "")
        link.send(
            Prefill(
                job=job,
                tokens=x.prompt[:-1],
                cache_salt=x.cache_salt,
                priority=x.priority,
                adapter=adapter[0],
                adapter_digest=adapter[1],
                whole_pages=x.whole_pages,
            )
        )

    def _rank(self, link: Connection, x: Sequence) -> tuple[Any, ...]:
        load = sum(len(y.sequence.prompt) for y in self._transfers.values() if y.link is link)
        return link.is_down, bool(link.problem), load, affinity(x.prompt, link.address)

    def _hear(self, link: Connection, message: Ready | Failed) -> None:
        if not (transfer := self._transfers.get(message.job)):
            return
        if isinstance(message, Failed):
            self._fail(transfer.sequence, link, message.why)
        else:
            transfer.ready, link.window = message, min(message.window, self._share)

    def _ask(self, job: int, transfer: Transfer) -> None:
        while transfer.ready and transfer.unasked:
            pool, places = transfer.unasked[0]
            page = self._runner.executables.page(pool)
            if not transfer.link.has_room(len(places) * page.size * page.dtype.itemsize):
                return
            transfer.link.pull(job, *transfer.unasked.popleft(), page)

    def _take(self, request: Send, result: list[jax.Array] | str) -> None:
        if not (transfer := self._transfers.get(request.job)):
            return
        if isinstance(result, str):
            self._fail(transfer.sequence, transfer.link, result)
            return
        x = transfer.sequence
        self._runner.write(request.pool, transfer.sheets[request.pool, request.places], result)
        transfer.missing -= 1
        if transfer.ready and not transfer.missing:
            x.cached_tokens = transfer.ready.cached_tokens
            self.end(x)
            self._events.append(("received", x))

    def _fail(self, x: Sequence, link: Connection, why: str) -> None:
        x.transfer_error = link.log_failure(why)
        self.end(x)
        self._events.append(("failed", x))
