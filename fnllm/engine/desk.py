"""Takes an Engine's requests to the loop and their results back, a whole step or none at a time."""

import contextlib
import itertools
import time
import weakref
from collections import abc

from fnllm.engine import console
from fnllm.engine.loop import Loop
from fnllm.engine.outputs import Update
from fnllm.engine.sequence import Sequence
from fnllm.errors import InputError, blame
from fnllm.fields import show

PATIENCE_SECONDS = 0.05  # Nothing can arrive during `generate`, so a wait there delays no one.


class Desk:
    def __init__(self, loop: Loop, resources: contextlib.ExitStack) -> None:
        self._open_loop: Loop | None = loop
        self._release = weakref.finalize(self, resources.close)
        self._submitted: dict[abc.Hashable, set[Sequence]] = {}
        self._outbox: list[Update] = []
        self._why_closed = ""
        self.ids = (f"request-{i}" for i in itertools.count())

    @property
    def loop(self) -> Loop:
        if self._open_loop is None:
            raise InputError(f"the engine is closed{self._why_closed}")
        return self._open_loop

    @property
    def busy(self) -> bool:
        return bool(self._submitted or self._outbox)

    def close(self, error: BaseException | None = None) -> None:
        if self._open_loop and error:
            self._open_loop.peers.fail(error)
        self._open_loop, self._submitted, self._outbox = None, {}, []
        self._release()

    def require_awake(self) -> None:
        if self.loop.runner.device is None:
            raise InputError("the engine is asleep; call wake_up() first")

    def free_id(self, request_id: abc.Hashable | None) -> abc.Hashable:
        self.require_awake()
        if request_id is None:
            request_id = next(x for x in self.ids if x not in self._submitted)
        with blame("request_id"):
            hash(request_id)
        if request_id in self._submitted or any(x.request_id == request_id for x in self._outbox):
            raise InputError(f"request_id {show(request_id)} is in use")
        return request_id

    def queue(self, request_id: abc.Hashable, choices: list[Sequence]) -> abc.Hashable:
        with self.whole_or_nothing():
            self.loop.add(choices)
            self._submitted[request_id] = set(choices)
        return request_id

    def step(self, timeout: float) -> list[Update]:
        end = time.monotonic() + timeout
        # Short waits let time-outs and Ctrl-C in.
        while self.loop and self._submitted and not self._outbox:
            self.turn(min(end - time.monotonic(), PATIENCE_SECONDS))
            if not (self.loop.idle and self.loop.receiver) or time.monotonic() >= end:
                break
        updates, self._outbox = self._outbox, []
        return updates

    def cancel(self, request_id: abc.Hashable) -> None:
        with self.whole_or_nothing():
            self.loop.cancel(self._submitted.pop(request_id, ()))
            self._outbox = [x for x in self._outbox if x.request_id != request_id]

    def finish_requests(self) -> None:
        while self._submitted:
            self.turn()

    def run(self, sequences: list[Sequence], progress: bool | None) -> None:
        self.require_awake()
        unfinished = set(sequences)
        try:
            with self.whole_or_nothing():
                self.loop.add(sequences)
            with console.progress_bar(len(sequences), progress) as advance:
                while unfinished:
                    finished = unfinished.intersection(self.turn(PATIENCE_SECONDS))
                    unfinished -= finished
                    advance(len(finished))
        finally:
            if self._open_loop:
                with self.whole_or_nothing():
                    self.loop.cancel(unfinished)

    @contextlib.contextmanager
    def whole_or_nothing(self) -> abc.Iterator[None]:
        """Ctrl-C waits. Anything else closes the engine, as half a step would give wrong text."""
        with console.uninterrupted():
            try:
                yield
            except BaseException as error:
                if self._open_loop:
                    self.close(error)
                    self._why_closed = f", since {type(error).__name__} was raised in mid-step"
                raise

    def turn(self, patience: float = 0) -> list[Sequence]:
        with self.whole_or_nothing():
            updates, finished = self.loop.turn(patience)
            self._outbox += updates
            for x in finished:
                if x.streamed:
                    self._submitted[x.request_id].remove(x)
                    if not self._submitted[x.request_id]:
                        del self._submitted[x.request_id]
        return finished
