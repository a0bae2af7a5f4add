"""A decode worker's side of transfers.

Pages arrive in buffers of their own, and only the core's thread writes them to the arena. So once a
transfer is dropped, nothing of it can reach pages that have been reused.
"""

import collections
import dataclasses
import itertools
import secrets
import time
from collections import abc
from typing import Any, NamedTuple

import jax
import numpy as np
import zmq

from fnllm import identity
from fnllm.arrays import OUT_OF_RANGE
from fnllm.core.engine_core import EngineCore
from fnllm.disagg import transport
from fnllm.disagg.affinity import affinity
from fnllm.disagg.transport import Failed, Hello, Message, Prefill, Ready, Release, Send, Welcome
from fnllm.errors import InputError
from fnllm.requests.sequence import Sequence
from fnllm.runtime.pipeline import transfer_server
from fnllm.scheduler.decisions import Reason, among

Piece = tuple[int, list[int]]  # A pool, and some places in it.

QUIET_SECONDS = 2  # A longer wait at the start is announced.
PAUSE = 2e-4  # Seconds between looks at pulls, whose end wakes no socket.
_BEGINS_OR_ENDS = among(Reason.IN_TRANSFER, Reason.TIMED_OUT, Reason.PREEMPTED)
GONE = "it has gone"
# Seconds for which jobs wait for a worker with a problem to answer, before they fail at once.
GRACE_IF_CUT, GRACE_IF_LATE = 1, 10


class Pull(NamedTuple):
    request: Send
    pages: list[Any]
    connection: Any  # It must last as long.


class Connection:
    """To one prefill worker. It reconnects to whatever worker next listens at its address.

    Attributes:
      problem: What is wrong, or None.
      has_answered: Whether a worker has ever said who it is.
      window: The most bytes on their way at once, as the prefill worker last said.
    """

    def __init__(self, address: str, expected: identity.Identity, server: Any) -> None:
        self.address, self._identity, self._server = address, expected, server
        self.has_answered, self.window, self._last_failure = False, 0, ""
        self.pulls: collections.deque[Pull] = collections.deque()
        self.socket, self._connection = transport.open_socket(zmq.DEALER), None
        self.monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self.socket.connect(f"tcp://{address}")
        self._send_hello("it has not answered", 0)

    def close(self) -> None:
        self.pulls.clear()
        self.socket.disable_monitor()
        self.monitor.close(linger=0)
        self.socket.close()

    def send(self, message: Message) -> None:
        self.socket.send(transport.encode(message))

    @property
    def is_down(self) -> bool:
        """Whether there is a problem, and the time that the worker had to answer has passed."""
        return bool(self.problem) and time.monotonic() >= self._grace

    def check_alive(self) -> None:
        """If the worker is only busy, it will answer between two steps."""
        if not self.problem:
            self._send_hello("it has stopped answering", GRACE_IF_LATE)

    def was_disconnected(self) -> bool:
        """If so, all that the old worker said or owed is forgotten."""
        if cut := bool(list(transport.frames(self.monitor))):
            list(transport.frames(self.socket))
            self.pulls.clear()
            self._connection = None
            self._send_hello(GONE, GRACE_IF_CUT * (not self.is_down))
        return cut

    def log_failure(self, why: str) -> str:
        """Words a failure, and logs it unless it repeats the last."""
        failure = f"the prefill worker at {self.address} failed: {why}"
        if failure != self._last_failure:
            transport.log.warning("%s", failure)
        self._last_failure = failure
        return failure

    def _send_hello(self, problem: str, grace: float) -> None:
        self.problem: str | None = problem
        self._grace = time.monotonic() + grace
        self.send(Hello())

    def replies(self) -> abc.Iterator[Ready | Failed]:
        for _, message in transport.inbox(self.socket):
            if isinstance(message, Welcome):
                self.has_answered, self._grace = True, 0
                self.problem = identity.mismatch(self._identity, message.identity)
                if not self.problem and not self._connection:
                    self._connection = self._server.connect(message.address)
            elif isinstance(message, Ready | Failed):
                yield message

    def has_room(self, size: int) -> bool:
        pending = sum(page.nbytes for pull in self.pulls for page in pull.pages)
        return bool(self._connection) and (not pending or pending + size <= self.window)

    def pull(self, job: int, pool: int, places: list[int], page: jax.ShapeDtypeStruct) -> None:
        assert self._connection
        request = Send(job=job, ticket=secrets.randbits(62), pool=pool, places=places)
        pages = self._connection.pull(request.ticket, [page] * len(places))
        self.pulls.append(Pull(request, pages, self._connection))
        self.send(request)

    def arrivals(self) -> abc.Iterator[tuple[Send, list[jax.Array] | str]]:
        """The pulls that have ended, each with its pages or with what went wrong."""
        while self.pulls and all(page.is_ready() for page in self.pulls[0].pages):
            request, pages, connection = self.pulls.popleft()
            try:
                result = jax.block_until_ready(pages)
            except jax.errors.JaxRuntimeError as error:
                result = " ".join(str(error).split())
                if connection is self._connection:  # It may be broken for good.
                    self._connection = None
                    self.send(Hello())
            yield request, result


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
        # It must not hold the core, which holds it.
        self._runner, self._scheduler = core.model_runner, core.scheduler
        here, endpoints = transfer_server.resolve("transfer_host", host), []
        for name, port in (x.rsplit(":", 1) for x in addresses):
            there = transfer_server.resolve("prefill worker", name)
            if here.is_loopback and not there.is_loopback:
                remedy = "give transfer_host an address it can"
                raise InputError(f"{name} cannot reach {here}: {remedy}")
            endpoints.append(f"{there}:{port}")
        expected, server = transport.identity_of(core), transfer_server.start(here)
        self.links = [Connection(endpoint, expected, server) for endpoint in endpoints]
        self._bytes_per_link = buffer_bytes // len(endpoints)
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
            if seconds > QUIET_SECONDS and (silent := self._unanswered()):
                transport.log.warning("waiting for a prefill worker at %s", ", ".join(silent))
            while self._unanswered() and time.monotonic() < began + seconds:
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
            sequence = sequences[row]
            if reasons[row] == Reason.IN_TRANSFER:
                self._begin(sequence, row)
                continue
            if reasons[row] == Reason.TIMED_OUT:
                link = self._transfers[self._job_of[sequence]].link
                sequence.transfer_error = link.log_failure("it exceeded transfer_timeout")
                link.check_alive()
            self.end(sequence)

    def end(self, sequence: Sequence) -> None:
        if (job := self._job_of.pop(sequence, None)) is not None:
            self._transfers.pop(job).link.send(Release(job=job))

    def poll(self) -> bool:
        before = len(self._transfers)
        for link in self.links:
            was_disconnected = link.was_disconnected()
            for message in link.replies():
                self._handle_reply(link, message)
            if was_disconnected or link.is_down:
                for transfer in [x for x in self._transfers.values() if x.link is link]:
                    self._fail(transfer.sequence, link, link.problem or GONE)
            for request, result in link.arrivals():
                self._write_pages(request, result)
        for job, transfer in self._transfers.items():
            self._pull_pages(job, transfer)
        return len(self._transfers) < before

    def wait(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while self._transfers and (left := end - time.monotonic()) > 0 and not self.poll():
            self._sleep(left)

    def take_events(self) -> list[tuple[str, Sequence]]:
        events, self._events = self._events, []
        return events

    def _unanswered(self) -> list[str]:
        return [x.address for x in self.links if not x.has_answered]

    def _sleep(self, seconds: float) -> None:
        if any(x.pulls for x in self.links):
            time.sleep(PAUSE)
        else:
            zmq.select([s for x in self.links for s in (x.socket, x.monitor)], [], [], seconds)

    def _begin(self, sequence: Sequence, row: int) -> None:
        """Has the least busy worker compute all of a prompt but its last token."""
        link, job = self._choose_link(sequence.prompt), next(self._jobs)
        if link.is_down:
            self._fail(sequence, link, str(link.problem))
            return
        sheets, pieces = self._scheduler.holdings(row)[1], collections.deque[Piece]()
        for pool, size in enumerate(self._runner.executables.copies_at_once):
            places = np.flatnonzero(sheets[pool] != OUT_OF_RANGE).tolist()
            pieces += [(pool, places[i : i + size]) for i in range(0, len(places), size)]
        self._transfers[job] = Transfer(sequence, link, sheets, pieces, len(pieces))
        self._job_of[sequence] = job
        message = Prefill(
            job=job,
            tokens=sequence.prompt[:-1],
            cache_salt=sequence.cache_salt,
            priority=sequence.priority,
            adapter=str(sequence.adapter.folder) if sequence.adapter else "",
            adapter_digest=sequence.adapter.digest if sequence.adapter else "",
            whole_pages=sequence.whole_pages,
        )
        link.send(message)

    def _choose_link(self, prompt: list[int]) -> Connection:
        def rank(link: Connection) -> tuple[bool, bool, int, bytes]:
            load = sum(len(x.sequence.prompt) for x in self._transfers.values() if x.link is link)
            return link.is_down, bool(link.problem), load, affinity(prompt, link.address)

        return min(self.links, key=rank)

    def _handle_reply(self, link: Connection, message: Ready | Failed) -> None:
        if not (transfer := self._transfers.get(message.job)):
            return
        if isinstance(message, Failed):
            self._fail(transfer.sequence, link, message.why)
        else:
            transfer.ready, link.window = message, min(message.window, self._bytes_per_link)

    def _pull_pages(self, job: int, transfer: Transfer) -> None:
        while transfer.ready and transfer.unasked:
            pool, places = transfer.unasked[0]
            page = self._runner.executables.page(pool)
            if not transfer.link.has_room(len(places) * page.size * page.dtype.itemsize):
                return
            transfer.link.pull(job, *transfer.unasked.popleft(), page)

    def _write_pages(self, request: Send, result: list[jax.Array] | str) -> None:
        if not (transfer := self._transfers.get(request.job)):
            return
        if isinstance(result, str):
            self._fail(transfer.sequence, transfer.link, result)
            return
        sequence, sheets = transfer.sequence, transfer.sheets[request.pool, request.places]
        self._runner.write_pages(request.pool, sheets, result)
        transfer.missing -= 1
        if transfer.ready and not transfer.missing:
            sequence.cached_tokens = transfer.ready.cached_tokens
            self.end(sequence)
            self._events.append(("received", sequence))

    def _fail(self, sequence: Sequence, link: Connection, why: str) -> None:
        sequence.transfer_error = link.log_failure(why)
        self.end(sequence)
        self._events.append(("failed", sequence))
