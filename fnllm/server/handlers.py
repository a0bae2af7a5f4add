"""A POST's life: its body is read, it is admitted, and it is answered while its client stays."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from fnllm.errors import InputError, error_context
from fnllm.fields import JsonObject
from fnllm.server import protocol, serialization
from fnllm.server.engine_thread import EngineThread
from fnllm.server.generation_request import GenerationRequest
from fnllm.server.metrics import Metrics
from fnllm.server.responses import ResponseWriter
from fnllm.server.serialization import ApiError
from fnllm.server.served_models import ServedModels

# Takes the index of the caller's API key, and the body's fields.
RequestReader = Callable[[ServedModels, int, JsonObject], GenerationRequest]

JSON, SLICE_BYTES = "application/json", 2**16
_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Handlers:
    def __init__(self, served: ServedModels, engine_thread: EngineThread, metrics: Metrics) -> None:
        self._served, self._engine_thread, self._metrics = served, engine_thread, metrics
        self._options, self._pending = served.options, 0
        # Work that can take seconds queues apart, and holds up no other kind of request.
        self._tokenizing, self._compiling = ThreadPoolExecutor(1), ThreadPoolExecutor(2)
        metrics.pending.set_function(lambda: self._pending)

    async def compute(
        self, fn: Callable[[ServedModels, JsonObject], JsonObject], request: Request
    ) -> Response:
        """Answers a request that does not need the engine."""
        with self._reserve(1):
            raw = await self._body(request)
            answer = await asyncio.get_running_loop().run_in_executor(
                self._tokenizing,
                lambda: serialization.encode(fn(self._served, protocol.parse(raw))),
            )
        return Response(answer, media_type=JSON)

    async def generate(self, read: RequestReader, request: Request) -> Response:
        with self._reserve(1):
            raw = await self._body(request)
        return _WhileConnected(functools.partial(self._answer, read, request.state.api_key, raw))

    async def _answer(self, read: RequestReader, api_key: int, raw: bytes, send: Send) -> None:
        arrived, served, engine_thread = time.monotonic(), self._served, self._engine_thread
        with self._reserve(1):
            request = await asyncio.to_thread(lambda: read(served, api_key, protocol.parse(raw)))
            if request.params.structured_outputs:
                # For as long as the grammar is held, the engine finds it compiled.
                _grammar = await asyncio.wrap_future(self._compiling.submit(self._compile, request))
        choices, scores = request.output_queues(served.page_size)
        with self._reserve(request.num_choices), engine_thread.delivering_to(choices, scores):
            identity = await engine_thread.call(functools.partial(request.submit, choices, scores))
            try:
                scored = await scores.take()
                if not all(math.isfinite(x) for update in scored.values() for x in update.logprobs):
                    raise ApiError(500, "the prompt's logprobs were not finite")
                writer = ResponseWriter(served, request, identity, choices, scored)
                await _respond(send, writer, request.body.stream)
            finally:
                self._metrics.record(request, choices, arrived)

    def _compile(self, request: GenerationRequest) -> object:
        blame_tools = error_context("the tools cannot be enforced")
        with blame_tools if request.enforces_tools else contextlib.nullcontext():
            return self._served.compile_grammar(request.params)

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
    def _reserve(self, wanted: int) -> Iterator[None]:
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


async def _respond(send: Send, writer: ResponseWriter, stream: bool) -> None:
    if stream:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM})
        async with contextlib.aclosing(writer.stream()) as pieces:
            async for piece in pieces:
                await _send(send, piece)
    else:
        whole = Response(await writer.whole(), media_type=JSON)
        await send({"type": "http.response.start", "status": 200, "headers": whole.raw_headers})
        await _send(send, bytes(whole.body))
    await send({"type": "http.response.body"})


async def _send(send: Send, data: bytes) -> None:
    """In slices, or the connection's buffer would take all of it, uncounted."""
    for start in range(0, len(data), SLICE_BYTES):
        piece = data[start : start + SLICE_BYTES]
        await send({"type": "http.response.body", "body": piece, "more_body": True})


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
