"""The one thread that calls the Engine, and the queues that bring its updates to the event loop."""

import asyncio
import collections
import concurrent.futures
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeVar

from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.outputs import Completion, Update
from fnllm.server.protocol import ApiError
from fnllm.structured_output import token_masker

log = logging.getLogger("fnllm")
T = TypeVar("T")

IDLE_WAIT_SECONDS = 0.002  # A step's wait for prefill workers, for which new requests wait too.
READING_SECONDS = 0.5  # Between readings of the cache's usage.
ENGINE_FAILED = ApiError(503, "the engine has failed; the server's log says why", "engine_failed")
SHUTTING_DOWN = ApiError(503, "the server is shutting down", "shutting_down")


class OutputQueue:
    """Never makes the engine wait. For a slow reader it holds at most the request's own output."""

    def __init__(
        self, prompts: Mapping[Hashable, int], n: int = 1, eager: bool = False, reuse_unit: int = 1
    ) -> None:
        """`prompts` has the index of each request's prompt, and each request has `n` choices.

        If not `eager`, the queue gives out nothing until every choice has finished.
        `cached_tokens` counts only whole multiples of `reuse_unit` in each prompt.
        """
        self.prompts, self._n, self._eager, self._reuse_unit = prompts, n, eager, reuse_unit
        self._pending = collections.defaultdict[int, list[Update]](list)
        self._ready = asyncio.Event()
        self._failure: ApiError | None = None
        self.finished: dict[int, Completion] = {}
        self.tokens = 0
        self.first_token_time: float | None = None

    def put(self, update: Update) -> None:
        index = self.prompts[update.request_id] * self._n + update.index
        self._pending[index].append(update)
        self.tokens += len(update.token_ids)
        self.first_token_time = self.first_token_time or time.monotonic()
        if completion := update.completion:
            self.finished[index] = completion
            if completion.finish_reason == "error":
                why = str(completion.stop_reason)
                self.fail(ApiError(422 if why.startswith(token_masker.FAILED) else 500, why))
        if self._eager or self.all_finished:
            self._ready.set()

    def fail(self, failure: ApiError) -> None:
        self._failure = self._failure or failure
        self._ready.set()

    @property
    def all_finished(self) -> bool:
        return len(self.finished) == len(self.prompts) * self._n

    @property
    def is_drained(self) -> bool:
        return self.all_finished and not (self._pending or self._failure)

    @property
    def cached_tokens(self) -> int:
        """Of each prompt's first choice. The others reuse its pages."""
        counts = (x.cached_tokens for x in self.finished.values() if x.index == 0)
        return sum(x - x % self._reuse_unit for x in counts)

    async def take(self) -> dict[int, Update]:
        """By choice, all that is pending as one update."""
        if not self.is_drained:
            await self._ready.wait()
        if self._failure:
            raise self._failure.copy()
        taken = {index: _joined(updates) for index, updates in sorted(self._pending.items())}
        self._pending.clear()
        self._ready.clear()
        return taken


def _joined(updates: list[Update]) -> Update:
    last = updates[-1]
    if len(updates) == 1:
        return last
    return dataclasses.replace(
        last,
        token_ids=[x for update in updates for x in update.token_ids],
        logprobs=[x for update in updates for x in update.logprobs],
        top_logprobs=[x for update in updates for x in update.top_logprobs],
        weight_versions=[x for update in updates for x in update.weight_versions],
        text="".join([x.text for x in updates]),
    )


class EngineThread:
    """Calls and steps take turns in one queue, and a step never waits for the event loop.

    Attributes:
      failure: What every request gets from now on, if anything.
      crashed: Whether the engine itself has failed.
      is_paused: Whether steps have stopped. Calls go on.
      kv_cache_usage: A recent reading of the engine's.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "engine")
        self._queues: dict[Hashable, OutputQueue] = {}  # By request id.
        self._stepping, self._read_at = False, 0.0  # These two are the thread's.
        self._accepting = asyncio.Event()
        self._accepting.set()
        self.failure: ApiError | None = None
        self.is_paused = self._is_shutting_down = False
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

    async def pause(self, drain: bool) -> None:
        """Holds new requests back. With `drain`, running requests finish first."""
        self.check()
        if self._is_shutting_down:
            raise SHUTTING_DOWN.copy()
        self._accepting.clear()
        if drain:
            self._go_on_stepping()
            while await self.call(lambda engine: engine.busy):  # Each call waits for a step.
                pass
        await self.call(lambda _: setattr(self, "is_paused", not self._is_shutting_down))

    def resume(self) -> None:
        self._go_on_stepping()
        self._accepting.set()

    def resume_for_shutdown(self) -> None:
        """Also refuses later pauses, since no client could end them."""
        self._is_shutting_down = True
        self.resume()

    async def until_accepting(self) -> None:
        await self._accepting.wait()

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
        self._accepting.set()  # So that the requests which are held back fail too.

    async def close(self) -> None:
        """Returns once the engine is the caller's again."""
        self.fail(SHUTTING_DOWN)
        await asyncio.to_thread(self._thread.shutdown)

    def _go_on_stepping(self) -> None:
        if self.is_paused:
            self.is_paused = False
            self._thread.submit(self._call, lambda _: None)  # Steps follow any call.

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
        self._stepping = self._engine.busy and not (self.is_paused or self.failure or self.crashed)
        if self._stepping:
            self._thread.submit(self._step_while_busy)

    def _step(self) -> None:
        if self.crashed:
            return
        try:
            if not self.is_paused and (updates := self._engine.step(IDLE_WAIT_SECONDS)):
                self._loop.call_soon_threadsafe(self._deliver, updates)
            is_resting = self.is_paused or not self._engine.busy
            if is_resting or time.monotonic() > self._read_at + READING_SECONDS:
                self.kv_cache_usage, self._read_at = self._engine.kv_cache_usage, time.monotonic()
        except Exception:
            log.exception("the engine has failed")
            self.crashed = True
            self._loop.call_soon_threadsafe(self.fail, ENGINE_FAILED)
