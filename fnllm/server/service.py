"""A POST's life: its body is read, it is admitted, and it is answered while its client stays."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from fnllm.errors import InputError
from fnllm.server import body, wire
from fnllm.server.asks import Ask
from fnllm.server.body import Body
from fnllm.server.driver import Driver
from fnllm.server.jobs import Job
from fnllm.server.metrics import Metrics
from fnllm.server.options import ServerOptions
from fnllm.server.replies import Reply
from fnllm.server.served import Served
from fnllm.server.wire import ApiError, Json

JSON = "application/json"
_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Service:
    def __init__(
        self, served: Served, driver: Driver, metrics: Metrics, options: ServerOptions
    ) -> None:
        self._served, self._driver, self._metrics, self._options = served, driver, metrics, options
        self._pending = 0
        metrics.pending.set_function(lambda: self._pending)

    async def compute(self, fn: Callable[[Served, Body], Json], request: Request) -> Response:
        """Answers a request that does not need the engine."""
        raw = await self._body(request)
        with self._places(1):
            answer = await asyncio.to_thread(lambda: wire.encode(fn(self._served, body.parse(raw))))
        return Response(answer, media_type=JSON)

    async def generate(self, read: Callable[[Served, Body], Ask], request: Request) -> Response:
        raw = await self._body(request)
        return _WhileConnected(lambda *connection: self._answer(read, raw, *connection))

    async def _answer(
        self,
        read: Callable[[Served, Body], Ask],
        raw: bytes,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        arrived = time.monotonic()
        with contextlib.ExitStack() as held:
            with self._places(1):
                ask = await asyncio.to_thread(self._prepare, read, raw)
            held.enter_context(self._places(ask.choices))
            job = Job(self._driver, ask, self._served.adapters[ask.terms.model])
            await held.enter_context(job).submit()
            held.callback(self._metrics.record, ask, job.choices, arrived)
            reply = Reply(ask, job, await job.scores())
            if not ask.terms.stream:
                return await Response(await reply.whole(), media_type=JSON)(scope, receive, send)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM})
            async with contextlib.aclosing(reply.stream()) as pieces:
                async for piece in pieces:
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            return await send({"type": "http.response.body"})

    def _prepare(self, read: Callable[[Served, Body], Ask], raw: bytes) -> Ask:
        """All that can take long, and needs neither the event loop nor the engine's thread."""
        ask = read(self._served, body.parse(raw))
        self._served.compile_grammar(ask.terms.params)
        return ask

    async def _body(self, request: Request) -> bytes:
        most, raw = self._options.max_body_bytes, bytearray()
        if int(request.headers.get("content-length", 0)) <= most:
            async for piece in request.stream():
                raw += piece
                if len(raw) > most:
                    break
            else:
                return bytes(raw)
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


class _WhileConnected(Response):
    """Cancels its work when the client leaves, whether or not anything has been sent."""

    def __init__(self, work: Callable[[Scope, Receive, Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        working = asyncio.create_task(self._work(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # After the body, nothing else can come.
        leaving.add_done_callback(lambda _: working.cancel())
        try:
            await asyncio.wait([working])
        finally:
            leaving.cancel()
        if not working.cancelled():
            working.result()
