"""The routes, the API key, and the error object that every failure becomes."""

import dataclasses
import functools
import hashlib
import hmac
from collections.abc import Mapping, Sequence

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fnllm.errors import InputError
from fnllm.fields import JsonObject, literal, show
from fnllm.server import callers, chat, completions, serialization, tokenization
from fnllm.server.engine_thread import EngineThread
from fnllm.server.generation_request import request_id
from fnllm.server.handlers import JSON, Handlers
from fnllm.server.metrics import Metrics
from fnllm.server.protocol import ExplanationQuery
from fnllm.server.serialization import ApiError
from fnllm.server.served_models import ServedModels

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def create(served: ServedModels, engine_thread: EngineThread) -> ASGIApp:
    metrics = Metrics(engine_thread)
    handlers = Handlers(served, engine_thread, metrics)
    # A redirect would put the client's path and host in a header.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in ApiError, InputError, RecursionError, HTTPException, ClientDisconnect, Exception:
        app.add_exception_handler(kind, _on_error)

    posts = {
        "/v1/completions": functools.partial(handlers.generate, completions.read),
        "/v1/chat/completions": functools.partial(handlers.generate, chat.read),
        "/tokenize": functools.partial(handlers.compute, tokenization.tokenize),
        "/detokenize": functools.partial(handlers.compute, tokenization.detokenize),
    }
    for path, handler in posts.items():
        app.add_route(path, handler, methods=["POST"])

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [served.card(x) for x in served.adapters]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return _json(served.card(name))

    @app.get("/v1/explanations/{reply_id}")
    async def explain(reply_id: str, request: Request) -> Response:
        query = ExplanationQuery.read({k: literal(x) for k, x in request.query_params.items()})
        if (is_named := callers.is_named_in(reply_id, request.state.api_key)) is None:
            raise ApiError(404, f"no request {show(reply_id)} was answered under this API key")
        name = request_id(reply_id, query.prompt)
        try:
            explanation = await engine_thread.call(lambda engine: engine.explain(name, query.index))
        except InputError as error:
            raise ApiError(404, str(error)) from None
        if not is_named:
            explanation = callers.in_whole_pages(explanation, served.page_size)
        fields = dataclasses.asdict(explanation)
        return _json({"object": "explanation", **fields, "text": str(explanation)})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        engine_thread.check()
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def show_metrics() -> Response:
        page = prometheus_client.generate_latest(metrics.registry)
        return Response(page, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return _count_responses(_require_key(app, served.options.api_key), metrics)


def _json(value: JsonObject) -> Response:
    return Response(serialization.encode(value), media_type=JSON)


async def _on_error(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return _failed(error)
        case InputError():
            return _failed(ApiError(400, str(error)))
        case RecursionError():
            return _failed(ApiError(400, "the body is nested too deeply"))
        case ClientDisconnect():
            return _failed(ApiError(400, "the body was cut short"))
        case HTTPException():
            return _failed(ApiError(error.status_code, error.detail), error.headers)
    return _failed(ApiError(500, "the request failed; the server's log says why"))


def _failed(error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    return Response(
        serialization.encode(error.json), error.status, headers or _HEADERS.get(error.status), JSON
    )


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
