"""The one thread that calls the Engine, and the event loop's way to it."""

import asyncio
import concurrent.futures
import logging
import time
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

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


class OutputRoute(NamedTuple):
    """Where the updates of one of the engine's requests go."""

    output_queue: OutputQueue
    first: int  # The index there of its first choice.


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
        self._addresses: dict[Hashable, OutputRoute] = {}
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

    def listen(self, addresses: Mapping[str, OutputRoute]) -> None:
        self._addresses.update(addresses.items())

    def forget(self, request_ids: list[str], *, cancel: bool) -> None:
        def cancel_all(engine: Engine) -> None:
            for request_id in request_ids:
                engine.cancel(request_id)

        for request_id in request_ids:
            del self._addresses[request_id]
        if cancel and not self.failure:
            self._thread.submit(self._call, cancel_all)

    def fail(self, failure: ApiError) -> None:
        self.failure = self.failure or failure
        for output_queue, _ in self._addresses.values():
            output_queue.fail(self.failure)

    async def close(self) -> None:
        """Returns once the engine is the caller's again."""
        self.fail(SHUTTING_DOWN)
        await asyncio.to_thread(self._thread.shutdown)

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if address := self._addresses.get(update.request_id):
                address.output_queue.put(address.first + update.index, update)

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
                self._thread.submit(self._turn)

    def _turn(self) -> None:
        self._step()
        self._stepping = self._engine.busy and not self.failure and not self.crashed
        if self._stepping:
            self._thread.submit(self._turn)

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
