"""Takes an Engine's requests to the core and their results back, a whole step or none at a time.

Any thread may call it. Of those that wait in `run`, one at a time takes the steps for all.
"""

import contextlib
import dataclasses
import itertools
import threading
import time
import weakref
from collections import abc

from fnllm.core.engine_core import CoreOutputs, EngineCore
from fnllm.engine import console
from fnllm.errors import InputError, error_context
from fnllm.outputs import Update
from fnllm.requests.sequence import Sequence
from fnllm.threads import FairLock
from fnllm.validation import show

IDLE_WAIT_SECONDS = 0.05  # An idle step's wait for prefill workers, for which other calls wait too.


@dataclasses.dataclass(eq=False)
class _Call:
    """One call of `run`."""

    unfinished: set[Sequence]
    error: str = ""


class EngineCoreClient:
    def __init__(self, core: EngineCore, resources: contextlib.ExitStack) -> None:
        self._open_core: EngineCore | None = core
        self._release = weakref.finalize(self, resources.close)
        self._submitted: dict[abc.Hashable, set[Sequence]] = {}
        self._updates: list[Update] = []
        self._calls: dict[Sequence, _Call] = {}
        self._stepping: _Call | None = None  # The call that takes the steps.
        self._progress = threading.Condition()  # A sequence has finished, or no call is stepping.
        self._why_closed = ""
        self.lock = FairLock()  # For the core, and all that it owns.
        self.ids = map("request-{}".format, itertools.count())

    @property
    def core(self) -> EngineCore:
        if self._open_core is None:
            raise InputError(f"the engine is closed{self._why_closed}")
        return self._open_core

    @property
    def busy(self) -> bool:
        return bool(self._submitted or self._updates)

    def close(self, error: BaseException | None = None) -> None:
        with self.lock:
            if self._open_core and error:
                self._open_core.hosts.fail(error)
            self._open_core, self._submitted, self._updates, self._calls = None, {}, [], {}
            self._release()

    def require_awake(self) -> None:
        if self.core.model_runner.device is None:
            raise InputError("the engine is asleep; call wake_up() first")

    def free_id(self, request_id: abc.Hashable | None) -> abc.Hashable:
        self.require_awake()
        if request_id is None:
            request_id = next(x for x in self.ids if x not in self._submitted)
        with error_context("request_id"):
            hash(request_id)
        if request_id in self._submitted or any(x.request_id == request_id for x in self._updates):
            raise InputError(f"request_id {show(request_id)} is in use")
        return request_id

    def queue(self, request_id: abc.Hashable, choices: list[Sequence]) -> abc.Hashable:
        with self.lock:
            self.free_id(request_id)  # Another thread may have taken it since.
            with self.atomic_step():
                self.core.add(choices)
                self._submitted[request_id] = set(choices)
        return request_id

    def get_updates(self, timeout: float) -> list[Update]:
        end = time.monotonic() + timeout
        # Short waits let time-outs and Ctrl-C in.
        while (core := self.core) and self._submitted and not self._updates:
            self.step(min(end - time.monotonic(), IDLE_WAIT_SECONDS))
            if not (core.idle and core.kv_connector) or time.monotonic() >= end:
                break
        with self.lock:
            updates, self._updates = self._updates, []
        return updates

    def cancel(self, request_id: abc.Hashable) -> None:
        with error_context("request_id"):  # An error inside a step would close the engine.
            hash(request_id)
        with self.atomic_step():
            self.core.cancel(self._submitted.pop(request_id, ()))
            self._updates = [x for x in self._updates if x.request_id != request_id]

    def finish_requests(self) -> None:
        """Other threads' requests too. The caller holds the lock, so no new one comes."""
        while self._submitted or self._calls:
            self.step(IDLE_WAIT_SECONDS)

    def commit_in_flight(self) -> None:
        with self.atomic_step():
            self._deliver(self.core.commit_in_flight())

    def run(self, sequences: list[Sequence], progress: bool | None) -> None:
        call, left = _Call(set(sequences)), len(sequences)
        try:
            with self.lock:
                self.require_awake()
                with self.atomic_step():
                    self._calls |= dict.fromkeys(sequences, call)
                    self.core.add(sequences)
            with console.progress_bar(len(sequences), progress) as advance:
                while left:
                    self._await_fewer(call, left)
                    if call.error:
                        raise InputError(call.error)
                    advance(left - (left := len(call.unfinished)))
        finally:
            with self._progress:
                self._stepping = None if self._stepping is call else self._stepping
                self._progress.notify_all()
            if call.unfinished:
                self._abandon(call)

    @contextlib.contextmanager
    def atomic_step(self) -> abc.Iterator[None]:
        """Ctrl-C waits. Anything else closes the engine, as half a step would give wrong text."""
        with console.uninterrupted(), self.lock:
            try:
                yield
            except BaseException as error:
                if self._open_core:
                    self._why_closed = f", since {type(error).__name__} was raised in mid-step"
                    self.close(error)
                raise

    def step(self, timeout: float = 0) -> None:
        with self.atomic_step():
            self._deliver(self.core.step(timeout))

    def _deliver(self, outputs: CoreOutputs) -> None:
        updates, finished = outputs
        self._updates += updates
        for sequence in finished:
            self._finish(sequence)
        if finished:
            with self._progress:
                self._progress.notify_all()

    def _await_fewer(self, call: _Call, left: int) -> None:
        """Returns once fewer than `left` of the call's sequences are unfinished."""
        with self._progress:
            self._progress.wait_for(
                lambda: len(call.unfinished) < left or self._stepping in (None, call)
            )
            self._stepping = self._stepping or call
        while len(call.unfinished) == left:
            with self.atomic_step():
                if len(call.unfinished) == left:  # Another thread may have taken steps meanwhile.
                    self._deliver(self.core.step(IDLE_WAIT_SECONDS))

    def _finish(self, sequence: Sequence) -> None:
        if call := self._calls.pop(sequence, None):
            if sequence.never_admitted and sequence.completion:
                call.error = str(sequence.completion.stop_reason)
            call.unfinished.remove(sequence)
        else:
            self._submitted[sequence.request_id].remove(sequence)
            if not self._submitted[sequence.request_id]:
                del self._submitted[sequence.request_id]

    def _abandon(self, call: _Call) -> None:
        with self.atomic_step():
            added = [x for x in call.unfinished if self._calls.pop(x, None)]
            if self._open_core:
                self.core.cancel(added)
