"""The one thread that steps an `AsyncEngine`, and sends its updates to the event loop."""

import asyncio
import concurrent.futures
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from fnllm.engine.engine import Engine
from fnllm.engine.output_queue import OutputQueue, raise_copy
from fnllm.errors import EngineDeadError, InputError
from fnllm.outputs import Update
from fnllm.validation import show

log = logging.getLogger("fnllm")
T = TypeVar("T")
Submit = Callable[[Callable[[Engine], Any]], Awaitable[Any]]

IDLE_WAIT_SECONDS = 0.002  # A step's wait for prefill workers, for which new requests wait too.
READING_SECONDS = 0.5  # Between readings of the cache's usage.


class EngineThread:
    """Calls and steps take turns in one queue, and a step never waits for the event loop.

    Attributes:
      crashed: Whether the engine itself has failed.
      is_paused: Whether steps have stopped and new requests are held back. Calls go on.
      kv_cache_usage: A recent reading of the engine's.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self._loop = engine, asyncio.get_running_loop()
        self.crashed, self.is_paused, self.kv_cache_usage = False, False, engine.kv_cache_usage
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "engine")
        self._queues: set[OutputQueue] = set()
        self._failure: Exception | None = None
        self._draining = 0  # The number of `drained` blocks.
        self._accepting = asyncio.Event()
        self._accepting.set()
        self._closed: concurrent.futures.Future[None] | None = None
        # These are the thread's. It routes updates, so none reaches a later request of the same id.
        self._routes: dict[Hashable, OutputQueue] = {}
        self._stepping, self._read_at = False, 0.0

    def check(self) -> None:
        if self._failure:
            raise_copy(self._failure)
        if asyncio.get_running_loop() is not self._loop:
            raise InputError("an AsyncEngine works only on the event loop that started it")

    async def call(self, fn: Callable[[Engine], T]) -> T:
        """Runs `fn` between two steps."""
        self.check()
        try:
            return await self._loop.run_in_executor(self._thread, self._call, fn)
        except Exception:
            self.check()  # A failed engine calls itself closed, as if the caller were at fault.
            raise

    @contextlib.contextmanager
    def delivering_to(self, *queues: OutputQueue) -> Iterator[Submit]:
        """Fills the queues with their requests' updates. Leaving cancels whatever is unfinished.

        Yields the `call` that is to submit those requests. It waits for the end of a pause.
        """

        async def submit(fn: Callable[[Engine], T]) -> T:
            def start(engine: Engine) -> T:
                self._add_routes(queues)
                return fn(engine)

            while not self._accepting.is_set():
                await self._accepting.wait()
            return await self.call(start)

        self._queues.update(queues)
        try:
            yield submit
        finally:
            self._queues.difference_update(queues)
            if not self._failure and all(x.all_finished for x in queues):
                self._thread.submit(self._remove_routes, queues)
            elif not self._failure:
                self._thread.submit(self._call, lambda _: self._cancel(self._remove_routes(queues)))

    @contextlib.asynccontextmanager
    async def drained(self) -> AsyncIterator[None]:
        """Begins once every request has finished, paused or not. New ones wait for its end."""
        self._draining += 1
        self._update_accepting()
        try:
            while await self.call(lambda engine: engine.busy):  # Each call waits for a step.
                pass
            yield
        finally:
            self._draining -= 1
            self._update_accepting()

    def set_paused(self, paused: bool) -> None:
        self.check()
        self.is_paused = paused
        self._update_accepting()
        self._thread.submit(self._call, lambda _: None)  # Steps follow any call.

    def fail(self, failure: Exception) -> None:
        """Every request and call raises this from now on."""
        self._failure = self._failure or failure
        for queue in self._queues:
            queue.fail(self._failure)
        self._update_accepting()

    async def close(self, closes_engine: bool) -> None:
        """It is carried through even if the caller is cancelled."""
        if not self._closed:
            self.fail(InputError("the engine is closed"))
            last = self.engine.close if closes_engine else self._hand_back
            self._closed = self._thread.submit(last)
            self._thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(self._closed))

    def _update_accepting(self) -> None:
        # After a failure, the requests that are held back must go on, to fail too.
        if self._failure or not (self.is_paused or self._draining):
            self._accepting.set()
        else:
            self._accepting.clear()

    # The rest runs on the thread.

    def _add_routes(self, queues: Iterable[OutputQueue]) -> None:
        for queue in queues:
            for request_id in queue.request_ids:
                if self._routes.setdefault(request_id, queue) is not queue:
                    raise InputError(f"request_id {show(request_id)} is in use")

    def _remove_routes(self, queues: Iterable[OutputQueue]) -> list[Hashable]:
        own = [x for queue in queues for x in queue.request_ids if self._routes.get(x) is queue]
        for request_id in own:
            del self._routes[request_id]
        return own

    def _cancel(self, request_ids: Iterable[Hashable]) -> None:
        if not self.crashed:
            for request_id in request_ids:
                self.engine.cancel(request_id)

    def _hand_back(self) -> None:
        self._cancel(self._routes)
        self._pause_replicas(False)

    def _call(self, fn: Callable[[Engine], T]) -> T:
        if self._failure:
            raise_copy(self._failure)
        try:
            self._pause_replicas(not self._may_step)
            return fn(self.engine)
        except InputError:
            raise
        except Exception:
            self._step()  # Which finds out whether the engine survived.
            raise
        finally:
            if not (self._stepping or self._failure):
                self._stepping = True
                self._thread.submit(self._step_while_busy)

    @property
    def _may_step(self) -> bool:
        return not (self.crashed or self._failure) and (not self.is_paused or self._draining > 0)

    def _step_while_busy(self) -> None:
        self._step()
        self._stepping = self.engine.busy and self._may_step
        if self._stepping:
            self._thread.submit(self._step_while_busy)

    def _step(self) -> None:
        if self.crashed or self._failure:
            return
        try:
            self._pause_replicas(not self._may_step)
            updates = self.engine.step(IDLE_WAIT_SECONDS) if self._may_step else []
            if updates:
                self._post(_deliver, [(self._routes.get(x.request_id), x) for x in updates])
            is_resting = not (self._may_step and self.engine.busy)
            if is_resting or time.monotonic() > self._read_at + READING_SECONDS:
                self.kv_cache_usage, self._read_at = self.engine.kv_cache_usage, time.monotonic()
        except Exception as error:
            log.exception("the engine has failed")
            self.crashed = True
            failure = EngineDeadError(f"the engine has failed with {type(error).__name__}: {error}")
            failure.__cause__ = error
            self._post(self.fail, failure)

    def _pause_replicas(self, paused: bool) -> None:
        self.engine._client.set_paused(paused)

    def _post(self, callback: Callable[[T], None], argument: T) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            self._loop.call_soon_threadsafe(callback, argument)


def _deliver(routed: list[tuple[OutputQueue | None, Update]]) -> None:
    for queue, update in routed:
        if queue:
            queue.put(update)
