"""Lets the Engine's own methods check and tokenise a call, while their caller runs the sequences.

So `AsyncEngine` has no copy of their arguments, their checks or their results.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import copy
import queue
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from fnllm.engine.core_client import EngineCoreClient
from fnllm.engine.engine import Engine
from fnllm.errors import error_context
from fnllm.requests.sequence import Sequence

T = TypeVar("T")
Batch = tuple[list[Sequence], bool | None]  # And whether to show progress.


class _DeferringClient:
    """An `EngineCoreClient` that gives sequences to `take`, and none to the core."""

    lock = contextlib.nullcontext()  # So it need not wait for a step.

    def __init__(self, client: EngineCoreClient, take: Callable[[Batch], None]) -> None:
        self._client, self._take = client, take

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def run(self, sequences: list[Sequence], progress: bool | None) -> None:
        self._take((sequences, progress))

    def queue(self, request_id: Hashable, choices: list[Sequence]) -> Hashable:
        self._take((choices, False))
        return request_id

    def free_id(self, request_id: Hashable | None) -> Hashable:
        """`submit` checks that it is free. Its last user may be cancelled until then."""
        with error_context("request_id"):
            hash(request_id)
        return next(self._client.ids) if request_id is None else request_id


def _deferring(engine: Engine, take: Callable[[Batch], None]) -> Engine:
    view: Any = copy.copy(engine)
    view._client = _DeferringClient(engine._client, take)
    return view


def sequences_of(engine: Engine, call: Callable[[Engine], object]) -> list[Sequence]:
    """What `call` would queue, by `Engine.submit` and its like. It waits for no step."""
    batches: list[Batch] = []
    call(_deferring(engine, batches.append))
    return [x for sequences, _ in batches for x in sequences]


def as_one_request(sequences: list[Sequence], choices: int) -> list[Sequence]:
    """The scheduler will take them for a request with so many choices, which may be large."""
    for sequence in sequences:
        sequence.choices = choices
    return sequences


def submit(sequences: list[Sequence], engine: Engine) -> None:
    """Queues them for `step`."""
    requests = collections.defaultdict[Hashable, list[Sequence]](list)
    for sequence in sequences:
        if not sequence.streamed:  # Only an update tells that it has finished.
            sequence.streamed = sequence.coalesced = True
        requests[sequence.request_id].append(sequence)
    for request_id, choices in requests.items():
        engine._client.queue(request_id, choices)


async def result_of(
    engine: Engine,
    call: Callable[[Engine], T],
    run: Callable[[list[Sequence], bool | None], Awaitable[None]],
    threads: concurrent.futures.Executor,
) -> T:
    """Makes a blocking call on one of `threads`. That waits while `run` finishes its sequences."""
    loop = asyncio.get_running_loop()
    batches, has_finished = asyncio.Queue[Batch | None](), queue.SimpleQueue[bool]()

    def wait_for(batch: Batch) -> None:
        loop.call_soon_threadsafe(batches.put_nowait, batch)
        if not has_finished.get():
            raise concurrent.futures.CancelledError

    result = loop.run_in_executor(threads, lambda: call(_deferring(engine, wait_for)))
    result.add_done_callback(lambda _: batches.put_nowait(None))
    try:
        while batch := await batches.get():
            await run(*batch)
            has_finished.put(True)
        return result.result()
    finally:
        result.cancel()
        has_finished.put(False)
