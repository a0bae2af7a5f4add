"""The processes that share a mesh: what they tell each other, and the watch that each keeps.

They talk through the key-value store of `jax.distributed`, which leaves the devices' queues alone.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.sharding import Mesh

from fnllm.config.options import EngineOptions
from fnllm.errors import InputError
from fnllm.threads import in_background
from fnllm.validation import show

T = TypeVar("T")

_FOREVER_MS = 2**40  # A server may be idle for months.
_STOP = " stop"  # It ends the heartbeats of a process that has asked to stop.
# Processes start their engines in the same order, so a count names the same one in all.
_ENGINES: Mapping[tuple[int, ...], Iterator[int]] = collections.defaultdict(itertools.count)


class SingleHost:
    """For a process that is alone."""

    def gather(self, value: Any) -> list[Any]:
        """What each process gives at this point, in their order. It must be JSON's to carry."""
        return [value]

    def watched(self, fn: Callable[[], T]) -> T:
        """`fn()`, which may wait for the others. It raises `ConnectionError` if one is lost."""
        return fn()

    def note(self, *events: Any) -> None:
        """Has `meet` check that all the processes have had the same events."""

    def meet(self, clock: int, late: Sequence[int] = ()) -> tuple[int, set[int]]:
        """The first process's clock, and the rows whose masks are late in any process."""
        return clock, set(late)

    def fail(self, error: BaseException) -> None:
        """Spares the others their time-out, once this process has closed."""

    def require_equal(self, facts: Mapping[str, Any]) -> None:
        first, *others = self.gather(facts)
        for other, name in itertools.product(others, facts):
            if other.get(name) != first.get(name):
                values = f"{show(first.get(name))} and {show(other.get(name))}"
                raise InputError(f"the processes must agree on {name}, but have {values}")


class _Shutdown(NamedTuple):
    """A process's last heartbeat."""

    how: str
    rounds: int  # How many it has taken part in. The others may still finish those.


class MultiHost(SingleHost):
    """For one of several processes. Each `gather` is a round, in which all of them take part.

    Attributes:
      is_first: Whether this is the process that the others can follow.
      should_stop: Whether any process has called `ask_to_stop`.
    """

    def __init__(self, processes: tuple[int, ...], timeout: float) -> None:
        from jax._src.distributed import global_state  # JAX has no public way to the store.

        self._store: Any = global_state.client
        self.coordinator_address = str(global_state.coordinator_address)
        self._processes, self._index, self.timeout = processes, jax.process_index(), timeout
        self._prefix = f"fnllm/{'-'.join(map(str, processes))}/{next(_ENGINES[processes])}"
        self._round, self._events = 0, hashlib.blake2b(digest_size=16)
        self.is_first, self.should_stop = self._index == processes[0], False
        self._posted: list[Any] = []
        self._read_ahead: dict[str, Any] = {}  # By key.
        self._last_beats = {x: ("", time.monotonic()) for x in processes if x != self._index}
        self._closed, self._watching = threading.Event(), threading.Lock()
        self._shutdown: _Shutdown | None = None
        self._period = min(timeout / 8, 1)
        self._heartbeat = threading.Thread(target=self._exchange_heartbeats, daemon=True)
        self._heartbeat.start()

    def gather(self, value: Any) -> list[Any]:
        def exchange() -> list[Any]:
            round, self._round = self._round, self._round + 1
            own, self._posted = _encode([value, self._posted]), []
            self._store.key_value_set_bytes(self._key(round, self._index), own)
            values = [
                json.loads(own) if process == self._index else self._read(self._key(round, process))
                for process in self._processes
            ]
            if round:  # All have come to this round, so all have read the one before.
                self._store.key_value_delete(self._key(round - 1, self._index))
            return [value for value, _ in values]

        return self.watched(exchange)

    def post(self, message: Any) -> None:
        """In the first process, sends JSON to the others with its part in the next round."""
        self._posted.append(message)

    def receive(self) -> list[Any]:
        """Waits for the first process to come to the next round, and returns what it has posted."""
        key = self._key(self._round, self._processes[0])
        self._read_ahead[key] = part = self.watched(lambda: self._read(key), rounds_ahead=1)
        return part[1]

    def ask_to_stop(self) -> None:
        """The others hear of it with the next heartbeat."""
        self.should_stop = True

    def check(self) -> None:
        """Raises `ConnectionError` if a process could not take part in the next round."""
        self._check(began=0, rounds_ahead=1)

    def watched(self, fn: Callable[[], T], rounds_ahead: int = 0) -> T:
        """A collective cannot be interrupted, so `fn` gets a thread that can be left behind."""
        if not self._watching.acquire(blocking=False):
            return fn()
        try:
            result, began = in_background(fn), time.monotonic()
            while not concurrent.futures.wait([result], 0.05).done:
                self._check(began, rounds_ahead)
            if isinstance(result.exception(), jax.errors.JaxRuntimeError):
                self._await_heartbeats()
            return result.result()
        finally:
            self._watching.release()

    def note(self, *events: Any) -> None:
        self._events.update(as_noted(events))

    def meet(self, clock: int, late: Sequence[int] = ()) -> tuple[int, set[int]]:
        own = [clock, late, self._events.hexdigest()]
        clocks, rows, digests = zip(*self.gather(own), strict=True)
        if len(set(digests)) > 1:
            raise InputError(
                "every process must make the same calls to its Engine, but they differ"
            )
        return clocks[0], set().union(*rows)

    def fail(self, error: BaseException) -> None:
        self._shutdown = _Shutdown(f"has failed with {type(error).__name__}: {error}", rounds=0)

    def close(self) -> None:
        self._shutdown = self._shutdown or _Shutdown("has closed its Engine", self._round)
        self._closed.set()
        self._heartbeat.join(1)

    def _key(self, round: int, process: int) -> str:
        return f"{self._prefix}/rounds/{round}/{process}"

    def _read(self, key: str) -> Any:
        known = self._read_ahead.pop(key, None)
        return known or json.loads(self._store.blocking_key_value_get_bytes(key, _FOREVER_MS))

    def _check(self, began: float, rounds_ahead: int = 0) -> None:
        for process, (beat, when) in list(self._last_beats.items()):
            shutdown = _Shutdown(*json.loads(beat)) if beat.startswith("[") else None
            if shutdown and shutdown.rounds < self._round + rounds_ahead:
                raise ConnectionError(f"process {process} {shutdown.how}")
            if time.monotonic() > max(when, began) + self.timeout:
                silence = f"it has been silent for {self.timeout:g} s (peer_timeout)"
                raise ConnectionError(f"process {process} is lost: {silence}")

    def _await_heartbeats(self) -> None:
        """A collective may fail as soon as a process dies. Only its silence tells that apart."""
        failed = time.monotonic()
        while min(when for _, when in self._last_beats.values()) < failed + 2 * self._period:
            self._check(failed)
            time.sleep(0.05)

    def _exchange_heartbeats(self) -> None:
        beats = f"{self._prefix}/beats/"
        publish = functools.partial(self._store.key_value_set, allow_overwrite=True)
        # If the store is gone, then so are the others' beats, and `_check` says so.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            for count in itertools.count():
                publish(f"{beats}{self._index}", f"{count}{_STOP * self.should_stop}")
                for key, beat in self._store.key_value_dir_get(beats):
                    process = int(key.rpartition("/")[2])
                    if process != self._index and beat != self._last_beats[process][0]:
                        self._last_beats[process] = beat, time.monotonic()
                    if beat.endswith(_STOP):
                        self.should_stop = True
                if self._closed.wait(self._period):
                    break
            publish(f"{beats}{self._index}", json.dumps(self._shutdown))


def as_noted(events: Any) -> bytes:
    """Values without their Python types, since a follower has `str` where a user gave `np.str_`."""
    return _encode(events, lambda x: [getattr(x, field.name) for field in dataclasses.fields(x)])


def _encode(value: Any, default: Callable[[Any], Any] | None = None) -> bytes:
    """Escapes would turn two lone surrogates into one character. `json.loads` reads this form."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=default)
    return text.encode(errors="surrogatepass")


@contextlib.contextmanager
def joined(mesh: Mesh | None, options: EngineOptions) -> Iterator[SingleHost]:
    if mesh is None or not mesh.is_multi_process:
        if "peer_timeout" in options.given():
            raise InputError("peer_timeout has no effect with a single process")
        yield SingleHost()
        return
    processes = tuple(sorted({x.process_index for x in mesh.devices.flat}))
    with among(processes, options.peer_timeout) as hosts:
        yield hosts


@contextlib.contextmanager
def among(processes: tuple[int, ...], timeout: float) -> Iterator[MultiHost]:
    hosts = MultiHost(processes, timeout)
    try:
        yield hosts
    except BaseException as error:
        hosts.fail(error)
        raise
    finally:
        hosts.close()
