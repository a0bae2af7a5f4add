"""A decode worker's connection to one prefill worker."""

import collections
import secrets
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import zmq

from fnllm import identity
from fnllm.disagg import protocol, transport
from fnllm.disagg.protocol import Failed, Hello, Message, Ready, Send, Welcome

GONE = "it has gone"
# Seconds for which jobs wait for a worker with a problem to answer, before they fail at once.
GRACE_IF_CUT, GRACE_IF_LATE = 1, 10


class Pull(NamedTuple):
    request: Send
    pages: list[Any]
    connection: Any  # It must last as long.


class Connection:
    """It connects again by itself, to whatever worker next listens at its address.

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
        self.socket.send(protocol.encode(message))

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

    def replies(self) -> Iterator[Ready | Failed]:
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

    def arrivals(self) -> Iterator[tuple[Send, list[jax.Array] | str]]:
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
