"""The threads that start one replica, talk to it, and start it again when Ray has restarted it.

They tell the client through a queue of events, and never wait for it.
"""

import concurrent.futures
import logging
import os
import queue
import threading
import time
from typing import Any, NamedTuple

import ray

from fnllm.errors import InputError
from fnllm.replicas import ray_cluster
from fnllm.replicas.messages import Command, Description, ReplicaReport, StartArguments
from fnllm.threads import in_background

log = logging.getLogger("fnllm")

MOST_FAILED_STARTS = 3  # In a row, after which a replica is given up.


class ReplicaLostError(ConnectionError):
    """The replica ended before it had answered."""


class Session:
    """The commands for one replica, from one start to its end. They are carried out in order.

    Attributes:
      name: "replica-1", or "replica-1.2" for its second restart. Its trace's folder has that name.
      is_catching_up: Whether it is being given the latest weights and the rest of the state.
      is_ready: Whether it has those, so that it may be given requests.
    """

    def __init__(self, replica: int, name: str, actor: Any, description: Description) -> None:
        self.replica, self.name, self.actor, self.description = replica, name, actor, description
        self.is_catching_up, self.is_ready, self.failure = False, False, ""
        self.kv_cache_usage = (0.0,) * len(description.info.sizing.pages)
        self._changed = threading.Condition()
        self._unsent: list[tuple[Command, concurrent.futures.Future[Any] | None]] = []

    def tell(self, method: str, *args: object) -> None:
        """If the command fails, the session ends."""
        self._enqueue(Command(method, args), None)

    def ask(self, method: str, *args: object) -> concurrent.futures.Future[Any]:
        self._enqueue(Command(method, args), answer := concurrent.futures.Future[Any]())
        return answer

    def end(self, why: str) -> None:
        with self._changed:
            self.failure, unsent, self._unsent = self.failure or why, self._unsent, []
            self._changed.notify()
        _fail(unsent)

    def send_until_ended(self) -> None:
        """One call at a time keeps the order, and takes all that has gathered meanwhile."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent or self.failure)
                batch, self._unsent = self._unsent, []
            if self.failure:
                return _fail(batch)
            try:
                results = get(self.actor.execute.remote, [command for command, _ in batch])
                for (_, answer), result in zip(batch, results, strict=True):
                    if answer is None and isinstance(result, Exception):
                        raise result
                    if answer is not None:
                        is_error = isinstance(result, Exception)
                        (answer.set_exception if is_error else answer.set_result)(result)
            except Exception as error:
                self.end(_cause(error))
                return _fail(batch)

    def _enqueue(self, command: Command, answer: concurrent.futures.Future[Any] | None) -> None:
        with self._changed:
            if self.failure:
                return _fail([(command, answer)])
            self._unsent.append((command, answer))
            return self._changed.notify()


class Started(NamedTuple):
    session: Session


class CaughtUp(NamedTuple):
    session: Session


class Reported(NamedTuple):
    session: Session
    report: ReplicaReport


class Lost(NamedTuple):
    session: Session


class GivenUp(NamedTuple):
    replica: int
    why: str


Event = Started | CaughtUp | Reported | Lost | GivenUp


class Supervisor:
    """Gives a replica up once several starts in a row have failed.

    Attributes:
      arguments: For the next start.
    """

    def __init__(
        self, replica: int, actor: Any, arguments: StartArguments, events: queue.SimpleQueue[Event]
    ) -> None:
        self.replica, self.arguments, self._actor, self._events = replica, arguments, actor, events
        self.is_stopped = False
        self._unplaced_since: float | None = None
        self._session: Session | None = None
        self._ended = in_background(self._supervise)

    def is_unplaced_for(self, seconds: float) -> bool:
        """Whether it has been waiting so long for Ray to restart its actor."""
        since = self._unplaced_since
        return since is not None and time.monotonic() > since + seconds

    def close_engine(self) -> list[concurrent.futures.Future[None]]:
        """Asks the replica, if it is running, to complete its trace. It will not start again."""
        self.is_stopped = True
        return [self._session.ask("close")] if self._session else []

    def stop(self) -> None:
        """Ends its actor for good."""
        self.is_stopped = True
        if self._session:
            self._session.end("it was stopped")
        if ray.is_initialized():
            ray.kill(self._actor)

    def join(self, seconds: float) -> None:
        concurrent.futures.wait([self._ended], seconds)

    def _supervise(self) -> None:
        starts = failures = 0
        while not self.is_stopped:
            name = f"replica-{self.replica}" + f".{starts}" * bool(starts)
            try:
                self._session = session = self._start(name)
            except Exception as error:
                why, has_failed, is_refused = _cause(error), True, isinstance(error, InputError)
            else:
                self._serve(session)
                why, has_failed, is_refused = session.failure, session.is_catching_up, False
            starts, failures = starts + 1, failures + 1 if has_failed else 0
            # A first start that is refused would be refused again.
            if failures == MOST_FAILED_STARTS or (is_refused and starts == 1):
                self._events.put(GivenUp(self.replica, why))
                return
            if not self.is_stopped:
                log.warning("replica %d is lost, and will start again: %s", self.replica, why)

    def _start(self, name: str) -> Session:
        self._unplaced_since = time.monotonic()
        get(self._actor.locate.options(max_task_retries=-1).remote)  # It waits for the restart.
        self._unplaced_since, arguments = None, self.arguments
        if trace := arguments.keywords.get("trace"):
            keywords = arguments.keywords | {"trace": os.path.join(trace, name)}
            arguments = arguments._replace(keywords=keywords)
        if isinstance(description := get(self._actor.start.remote, arguments), InputError):
            raise description
        return Session(self.replica, name, self._actor, description)

    def _serve(self, session: Session) -> None:
        def receive() -> None:
            try:
                while not session.failure:
                    self._events.put(Reported(session, get(self._actor.take_report.remote)))
            except Exception as error:
                session.end(_cause(error))

        self._events.put(Started(session))
        in_background(receive)
        session.send_until_ended()
        self._events.put(Lost(session))


def get(remote: Any, *args: object) -> Any:
    """The result of a call of an actor's method."""
    return ray_cluster.call(ray.get, ray_cluster.call(remote, *args))


def _fail(commands: list[tuple[Command, concurrent.futures.Future[Any] | None]]) -> None:
    for _, answer in commands:
        if answer is not None and not answer.done():
            answer.set_exception(ReplicaLostError())


def _cause(error: Exception) -> str:
    """Ray's own messages run to many lines. Those of an exception in the replica have its trace."""
    if isinstance(error, ray.exceptions.ActorUnavailableError):
        return "its process has ended, or cannot be reached"
    return str(error).strip() or type(error).__name__
