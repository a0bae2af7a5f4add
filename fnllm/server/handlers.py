"""A POST's life: its body is read, it is admitted, and it is answered while its client stays."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from fnllm.errors import InputError, error_context
from fnllm.fields import JsonObject
from fnllm.server import request_body, serialization
from fnllm.server.engine_thread import EngineThread
from fnllm.server.generation_request import GenerationRequest
from fnllm.server.metrics import Metrics
from fnllm.server.options import ServerOptions
from fnllm.server.request_handle import RequestHandle
from fnllm.server.responses import ResponseWriter
from fnllm.server.serialization import ApiError
from fnllm.server.served_models import ServedModels

T = TypeVar("T")
RequestParser = Callable[
    [ServedModels, int, JsonObject], GenerationRequest
]  # The int is the API key's.

JSON, SLICE_BYTES = "application/json", 2**16
_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Handlers:
    def __init__(
        self,
        served: ServedModels,
        engine_thread: EngineThread,
        metrics: Metrics,
        options: ServerOptions,
    ) -> None:
        self._served, self._engine_thread, self._metrics, self._options = (
            served,
            engine_thread,
            metrics,
            options,
        )
        self._pending = 0
        # Work that can take seconds queues apart, and holds up no other kind of request.
        self._counting, self._compiling = ThreadPoolExecutor(1), ThreadPoolExecutor(2)
        metrics.pending.set_function(lambda: self._pending)

    async def compute(
        self, fn: Callable[[ServedModels, JsonObject], JsonObject], request: Request
    ) -> Response:
        """Answers a request that does not need the engine."""
        with self._places(1):
            raw = await self._body(request)
            answer = await _on(
                self._counting,
                lambda: serialization.encode(fn(self._served, request_body.parse(raw))),
            )
        return Response(answer, media_type=JSON)

    async def generate(self, read: RequestParser, request: Request) -> Response:
        with self._places(1):
            raw = await self._body(request)
        return _WhileConnected(functools.partial(self._answer, read, request.state.api_key, raw))

    async def _answer(self, read: RequestParser, api_key: int, raw: bytes, send: Send) -> None:
        arrived, served = time.monotonic(), self._served
        with contextlib.ExitStack() as held:
            with self._places(1):
                generation = await asyncio.to_thread(
                    lambda: read(served, api_key, request_body.parse(raw))
                )
                if generation.options.params.structured_outputs:
                    # For as long as it is held, the engine finds it compiled.
                    _grammar = await _on(self._compiling, lambda: _compile(served, generation))
            held.enter_context(self._places(generation.choices))
            handle = RequestHandle(self._engine_thread, served, generation)
            await held.enter_context(handle).submit()
            held.callback(self._metrics.record, generation, handle.choices, arrived)
            reply = ResponseWriter(generation, handle, await handle.scores())
            if generation.options.stream:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM})
                async with contextlib.aclosing(reply.stream()) as pieces:
                    async for piece in pieces:
                        await _send(send, piece)
            else:
                whole = Response(await reply.whole(), media_type=JSON)
                await send(
                    {"type": "http.response.start", "status": 200, "headers": whole.raw_headers}
                )
                await _send(send, bytes(whole.body))
            await send({"type": "http.response.body"})

    async def _body(self, request: Request) -> bytes:
        most, raw, pieces = self._options.max_body_bytes, bytearray(), request.stream()
        stated = int(request.headers.get("content-length", 0))
        while max(stated, len(raw)) <= most:
            try:
                async with asyncio.timeout(self._options.client_timeout):
                    raw += await anext(pieces)
            except StopAsyncIteration:
                return bytes(raw)
            except TimeoutError:
                raise ApiError(408, "the rest of the body did not come") from None
        raise ApiError(413, f"the body has more than {most} bytes")

    @contextlib.contextmanager
    def _places(self, wanted: int) -> Iterator[None]:
        """Holds places in the queue."""
        if wanted > (most := self._options.max_pending_choices):
            raise InputError(f"the request has {wanted} choices, and the queue holds {most}")
        if self._pending + wanted > most:
            raise ApiError(429, "the queue is full; try again later", "queue_full")
        self._pending += wanted
        try:
            yield
        finally:
            self._pending -= wanted


def _compile(served: ServedModels, generation: GenerationRequest) -> object:
    with (
        error_context("the tools cannot be enforced")
        if generation.enforces_tools
        else contextlib.nullcontext()
    ):
        return served.compile_grammar(generation.options.params)


async def _send(send: Send, data: bytes) -> None:
    """In slices, or the connection's buffer would take all of it, uncounted."""
    for start in range(0, len(data), SLICE_BYTES):
        piece = data[start : start + SLICE_BYTES]
        await send({"type": "http.response.body", "body": piece, "more_body": True})


async def _on(threads: ThreadPoolExecutor, fn: Callable[[], T]) -> T:
    return await asyncio.wrap_future(threads.submit(fn))


class _WhileConnected(Response):
    """Cancels its work when the client leaves, whether or not anything has been sent."""

    def __init__(self, work: Callable[[Send], Coroutine[object, object, None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        working = asyncio.create_task(self._work(send))
        leaving = asyncio.ensure_future(receive())  # After the body, nothing else can come.
        leaving.add_done_callback(lambda _: working.cancel())
        try:
            await asyncio.wait([working])
        finally:
            leaving.cancel()
        if not working.cancelled():
            working.result()
