"""The ASGI app: its routes, the API key, and the error object that every failure becomes."""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import hmac
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fnllm.engine import submission
from fnllm.engine.async_engine import AsyncEngine
from fnllm.engine.engine import Engine
from fnllm.errors import ContextLengthError, EngineDeadError, InputError, error_context
from fnllm.identity import Identity
from fnllm.server import callers, chat, completions, pooling, protocol, tokenization
from fnllm.server.generation import GenerationRequest, ResponseWriter, request_id
from fnllm.server.metrics import Metrics
from fnllm.server.protocol import ApiError, ExplanationQuery
from fnllm.server.reply_queue import ReplyQueue
from fnllm.server.served_models import ServedModels
from fnllm.server.weight_updates import WeightUpdateHandlers
from fnllm.validation import JsonObject, literal, show

# Takes the index of the caller's API key, and the body's fields.
RequestReader = Callable[[ServedModels, int, JsonObject], GenerationRequest]
PoolingReader = Callable[[ServedModels, int, JsonObject], pooling.PoolingRequest]

JSON, SLICE_BYTES = "application/json", 2**16
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def create(served: ServedModels, engine: AsyncEngine, updates: WeightUpdateHandlers) -> ASGIApp:
    metrics = Metrics(engine)
    handlers = _PostHandlers(served, engine, metrics)
    # A redirect would put the client's path and host in a header.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    own = ApiError, InputError, EngineDeadError
    for kind in *own, RecursionError, HTTPException, ClientDisconnect, Exception:
        app.add_exception_handler(kind, functools.partial(_on_error, served))

    posts = {
        "/v1/completions": functools.partial(handlers.generate, completions.read),
        "/v1/chat/completions": functools.partial(handlers.generate, chat.read),
        "/v1/embeddings": functools.partial(handlers.pool, pooling.read_embedding),
        "/classify": functools.partial(handlers.pool, pooling.read_classification),
        "/tokenize": functools.partial(handlers.compute, tokenization.tokenize),
        "/detokenize": functools.partial(handlers.compute, tokenization.detokenize),
    }
    for path, handler in posts.items():
        app.add_route(path, handler, methods=["POST"])
    if served.options.allowed_weights_dir:
        controls = [
            ("POST", "/pause", updates.pause),
            ("POST", "/resume", updates.resume),
            ("POST", "/update_weights", updates.update_weights),
            ("POST", "/load_lora_adapter", updates.load_lora_adapter),
            ("POST", "/v1/load_lora_adapter", updates.load_lora_adapter),
            ("GET", "/is_paused", updates.is_paused),
            ("GET", "/weight_info", updates.weight_info),
        ]
        for method, path, control in controls:
            app.add_route(path, functools.partial(handlers.control, control), methods=[method])

    @app.post("/v1/responses")
    async def responses() -> Response:
        raise ApiError(404, "the Responses API is not served; set the client to chat completions")

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [served.card(x) for x in served.adapters]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return _json(served.card(name))

    @app.get("/v1/explanations/{reply_id}")
    async def explain(reply_id: str, request: Request) -> Response:
        query = ExplanationQuery.read(_query(request))
        if (is_named := callers.is_named_in(reply_id, request.state.api_key)) is None:
            raise ApiError(404, f"no request {show(reply_id)} was answered under this API key")
        name = request_id(reply_id, query.prompt)
        try:
            explanation = await engine.explain(name, query.index)
        except InputError as error:
            raise ApiError(404, str(error)) from None
        if not is_named:
            explanation = callers.in_whole_pages(explanation, served.page_size)
        fields = dataclasses.asdict(explanation)
        return _json({"object": "explanation", **fields, "text": str(explanation)})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        await engine.check_health()
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def show_metrics() -> Response:
        page = prometheus_client.generate_latest(metrics.registry)
        return Response(page, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return _count_responses(_require_key(app, served.options.api_key), metrics)


def _json(value: JsonObject) -> Response:
    return Response(protocol.encode(value), media_type=JSON)


def _query(request: Request) -> JsonObject:
    """A folder or an adapter may be named by a number, such as a step's."""
    texts = "weight_dir", "lora_name", "lora_path"
    return {name: x if name in texts else literal(x) for name, x in request.query_params.items()}


async def _on_error(served: ServedModels, request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return _failed(error)
        case ContextLengthError():
            path = request.scope["path"]
            return _failed(protocol.context_length_exceeded(error, path, served.max_model_len))
        case InputError():
            return _failed(ApiError(400, str(error)))
        case EngineDeadError():
            return _failed(protocol.ENGINE_FAILED)
        case RecursionError():
            return _failed(ApiError(400, "the body is nested too deeply"))
        case ClientDisconnect():
            return _failed(ApiError(400, "the body was cut short"))
        case HTTPException():
            return _failed(ApiError(error.status_code, error.detail), error.headers)
    return _failed(ApiError(500, "the request failed; the server's log says why"))


def _failed(error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    headers = headers or _HEADERS.get(error.status)
    return Response(protocol.encode(error.json), error.status, headers, JSON)


def _require_key(app: ASGIApp, keys: Sequence[str]) -> ASGIApp:
    """Gives each request the place of its key among `keys`, as `state.api_key`.

    Digests are compared, so that the time taken says nothing of a key's length either.
    """
    digests = [hashlib.sha256(x.encode()).digest() for x in keys]

    async def authorized(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        offered = hashlib.sha256(token.encode()).digest()
        matches = [i for i, x in enumerate(digests) if hmac.compare_digest(offered, x)]
        if not keys or (matches and scheme.lower() == "bearer") or scope["path"] == "/health":
            scope["state"] = {"api_key": min(matches, default=0)}
            await app(scope, receive, send)
        else:
            refusal = ApiError(401, "the API key is missing or wrong", "invalid_api_key")
            await _failed(refusal)(scope, receive, send)

    return authorized


def _count_responses(app: ASGIApp, metrics: Metrics) -> ASGIApp:
    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        async def count(message: Message) -> None:
            if message["type"] == "http.response.start":
                metrics.responses.labels(message["status"]).inc()
            await send(message)

        await app(scope, receive, count)

    return counted


class _PostHandlers:
    """A body is read, its request is admitted, and that is answered while its client stays."""

    def __init__(self, served: ServedModels, engine: AsyncEngine, metrics: Metrics) -> None:
        self._served, self._engine, self._metrics = served, engine, metrics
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
                lambda: protocol.encode(fn(self._served, protocol.parse(raw))),
            )
        return Response(answer, media_type=JSON)

    async def control(
        self, fn: Callable[[JsonObject], Awaitable[JsonObject]], request: Request
    ) -> Response:
        """Takes no place in the queue, which a pause may have filled."""
        raw = await self._body(request)
        return _json(await fn(_query(request) | (protocol.parse(raw) if raw else {})))

    async def generate(self, read: RequestReader, request: Request) -> Response:
        with self._reserve(1):
            raw = await self._body(request)
        return _WhileConnected(functools.partial(self._answer, read, request.state.api_key, raw))

    async def pool(self, read: PoolingReader, request: Request) -> Response:
        with self._reserve(1):
            raw = await self._body(request)
        return _WhileConnected(functools.partial(self._pool, read, request.state.api_key, raw))

    async def _pool(self, read: PoolingReader, api_key: int, raw: bytes, send: Send) -> None:
        arrived, served = time.monotonic(), self._served
        with self._reserve(1):
            request = await asyncio.to_thread(lambda: read(served, api_key, protocol.parse(raw)))
        queue = request.output_queue(served.page_size)
        async with self._running(request, arrived, queue) as identity:
            results = await queue.take_by_choice(), queue.cached_tokens
            await _send_whole(send, await asyncio.to_thread(request.reply, identity, *results))

    async def _answer(self, read: RequestReader, api_key: int, raw: bytes, send: Send) -> None:
        arrived, served = time.monotonic(), self._served
        with self._reserve(1):
            request = await asyncio.to_thread(lambda: read(served, api_key, protocol.parse(raw)))
            if request.params.structured_outputs:
                # For as long as the grammar is held, the engine finds it compiled.
                _grammar = await asyncio.wrap_future(self._compiling.submit(self._compile, request))
        choices, scores = request.output_queues(served.page_size)
        async with self._running(request, arrived, choices, scores) as identity:
            scored = await scores.take_by_choice()
            writer = ResponseWriter(served, request, identity, choices, scored)
            await _respond(send, writer, request.body.stream)

    @contextlib.asynccontextmanager
    async def _running(
        self,
        request: GenerationRequest | pooling.PoolingRequest,
        arrived: float,
        choices: ReplyQueue,
        *others: ReplyQueue,
    ) -> AsyncIterator[Identity]:
        """The request holds its places in the queue, and is counted however it ends."""

        def submit(engine: Engine) -> Identity:
            submission.submit(sequences, engine)
            return request.identity(engine)

        places = self._reserve(request.num_choices)
        with places, self._engine.delivering_to(choices, *others) as call:
            # Making masks can take seconds, for which no step should wait.
            build = functools.partial(request.sequences, self._engine.engine, choices, *others)
            sequences = await asyncio.to_thread(build)
            identity = await call(submit)
            try:
                yield identity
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
        await send({"type": "http.response.body"})
    else:
        await _send_whole(send, await writer.whole())


async def _send_whole(send: Send, body: bytes) -> None:
    headers = Response(body, media_type=JSON).raw_headers
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await _send(send, body)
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
