"""The one thread that calls the Engine, and the event loop's way to it."""

import asyncio
import concurrent.futures
import contextlib
import logging
import time
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.outputs import Update
from fnllm.server.output_queue import OutputQueue
from fnllm.server.serialization import ApiError

log = logging.getLogger("fnllm")
T = TypeVar("T")

IDLE_WAIT_SECONDS = 0.002  # A step's wait for prefill workers, for which new requests wait too.
READING_SECONDS = 0.5  # Between readings of the cache's usage.
ENGINE_FAILED = ApiError(503, "the engine has failed; the server's log says why", "engine_failed")
SHUTTING_DOWN = ApiError(503, "the server is shutting down", "shutting_down")


class EngineThread:
    """Calls and steps take turns in one queue, and a step never waits for the event loop.

    Attributes:
      failure: What every request gets from now on, if anything.
      crashed: Whether the engine itself has failed.
      kv_cache_usage: A recent reading of the engine's.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "engine")
        self._queues: dict[Hashable, OutputQueue] = {}  # By request id.
        self._stepping, self._read_at = False, 0.0  # These two are the thread's.
        self.failure: ApiError | None = None
        self.crashed, self.kv_cache_usage = False, engine.kv_cache_usage

    def check(self) -> None:
        if self.failure:
            raise self.failure.copy()

    async def call(self, fn: Callable[[Engine], T]) -> T:
        """Runs `fn` between two steps."""
        self.check()
        try:
            return await self._loop.run_in_executor(self._thread, self._call, fn)
        finally:
            self.check()  # A failed engine calls itself closed, as if the client were at fault.

    @contextlib.contextmanager
    def delivering_to(self, *queues: OutputQueue) -> Iterator[None]:
        """Fills the queues with their requests' updates. Leaving cancels whatever is unfinished."""
        routes = {request_id: queue for queue in queues for request_id in queue.prompts}
        self._queues |= routes
        try:
            yield
        finally:
            for request_id in routes:
                del self._queues[request_id]
            if not self.failure and not all(queue.all_finished for queue in queues):
                self._thread.submit(self._call, lambda engine: [engine.cancel(x) for x in routes])

    def fail(self, failure: ApiError) -> None:
        self.failure = self.failure or failure
        for queue in self._queues.values():
            queue.fail(self.failure)

    async def close(self) -> None:
        """Returns once the engine is the caller's again."""
        self.fail(SHUTTING_DOWN)
        await asyncio.to_thread(self._thread.shutdown)

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if queue := self._queues.get(update.request_id):
                queue.put(update)

    # The rest runs on the thread.

    def _call(self, fn: Callable[[Engine], T]) -> T:
        try:
            return fn(self._engine)
        except InputError:
            raise
        except Exception:
            self._step()  # Which finds out whether the engine survived.
            raise
        finally:
            if not self._stepping:
                self._stepping = True
                self._thread.submit(self._step_while_busy)

    def _step_while_busy(self) -> None:
        self._step()
        self._stepping = self._engine.busy and not self.failure and not self.crashed
        if self._stepping:
            self._thread.submit(self._step_while_busy)

    def _step(self) -> None:
        if self.crashed:
            return
        try:
            if updates := self._engine.step(IDLE_WAIT_SECONDS):
                self._loop.call_soon_threadsafe(self._deliver, updates)
            if not self._engine.busy or time.monotonic() > self._read_at + READING_SECONDS:
                self.kv_cache_usage, self._read_at = self._engine.kv_cache_usage, time.monotonic()
        except Exception:
            log.exception("the engine has failed")
            self.crashed = True
            self._loop.call_soon_threadsafe(self.fail, ENGINE_FAILED)
