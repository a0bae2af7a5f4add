"""OpenAI's form of batch file. A row holds an HTTP request, which the server's code answers."""

import asyncio
import dataclasses
import json
import secrets
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

from fnllm import identity
from fnllm.cli.batch import columns, rows
from fnllm.cli.batch.forms import BadRow, RowId, claim, row_id
from fnllm.cli.batch.records import Record
from fnllm.engine import submission
from fnllm.engine.engine import Engine
from fnllm.errors import ContextLengthError, InputError, error_context
from fnllm.identity import Identity
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.outputs import Update
from fnllm.server import chat, completions, pooling, protocol
from fnllm.server.generation import GenerationRequest, ResponseWriter
from fnllm.server.options import ServerOptions
from fnllm.server.pooling import PoolingRequest
from fnllm.server.protocol import ApiError
from fnllm.server.served_models import ServedModel, ServedModels
from fnllm.validation import JsonObject, instance_of, one_of, show

ID = "custom_id"
FIELDS = ID, "method", "url", "body"
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_READERS: dict[str, Callable[..., GenerationRequest | PoolingRequest]] = {
    _CHAT: chat.read,
    _COMPLETIONS: completions.read,
    "/v1/embeddings": pooling.read_embedding,
    "/classify": pooling.read_classification,
}
# A flag gives way to a body that has its field under another name.
_OVERRIDDEN_BY = {"max_tokens": "max_completion_tokens", "structured_outputs": "response_format"}


def is_openai(row: JsonObject) -> bool:
    """A data set of prompts may have columns such as `url` and `body` too."""
    return row.keys().isdisjoint(rows.PROMPTS) and len(row.keys() & FIELDS) > 1


class OpenAiRequest(NamedTuple):
    line: int
    id: RowId
    size: int
    metadata: JsonObject
    adapter: str | None
    url: str
    body: JsonObject
    tool_call_parser: str
    results: int = 1  # One reply holds all the choices.

    def digest(self, computation: Identity, results: int) -> str:
        # Within a field, the order of keys can change the prompt or the grammar.
        body = {name: json.dumps(x) for name, x in self.body.items()}
        parts = rows.without_platform(computation)
        return identity.digest([parts, self.url, body, self.tool_call_parser])


class _OneModel(ServedModels):
    """The command's model answers to any name, with the adapter as the run first read it."""

    def __init__(self, engine: Engine, options: ServerOptions, adapter: Any) -> None:
        super().__init__(engine, options)
        self.adapters[self.name] = adapter

    def model(self, name: str | None) -> ServedModel:
        return super().model(None)


@dataclasses.dataclass
class OpenAiForm:
    id_field: ClassVar[str] = ID
    sampling: JsonObject  # From the flags.
    adapter: str | None
    options: ServerOptions
    loop: asyncio.Runner  # For the server's coroutines. None has anything to wait for here.

    def read(self, records: Iterable[Record]) -> Iterator[OpenAiRequest | BadRow]:
        taken: dict[RowId, int] = {}
        models: list[object] = []
        for line, size, row, error in records:
            id, metadata = None, None
            try:
                if error:
                    raise InputError(error)
                claim(taken, id := row_id(columns.from_pandas(row.get(ID)), ID), line, ID)
                fields, metadata = columns.split(row, (*FIELDS, *rows.FIELDS[1:]))
                url, body = self._request(fields)
                self._check_model(body.get("model"), models)
                parser = self.options.tool_call_parser
                yield OpenAiRequest(line, id, size, metadata, self.adapter, url, body, parser)
            except InputError as problem:
                yield BadRow(line, id, str(problem), metadata)

    def _request(self, fields: JsonObject) -> tuple[str, JsonObject]:
        for name in fields.keys() - FIELDS:
            raise InputError(f"the file is in OpenAI's batch form, so {name} belongs in body")
        one_of("POST")("method", fields.get("method", "POST"))
        url = one_of(*_READERS)("url", fields.get("url"))
        stated = instance_of(dict)("body", fields.get("body"))
        body = {k: x for k in stated if (x := columns.from_pandas(stated[k])) is not None}
        with error_context("body"):
            body = protocol.parse(json.dumps(body).encode())
        if body.get("stream"):
            raise InputError("stream can only be false in a batch")
        if url not in (_CHAT, _COMPLETIONS):
            return url, body
        flags = {k: x for k, x in self.sampling.items() if _OVERRIDDEN_BY.get(k) not in body}
        if url == _CHAT and (top := flags.pop("logprobs", None)) is not None:
            flags |= {} if "logprobs" in body else {"logprobs": True, "top_logprobs": top}
        return url, flags | body

    def _check_model(self, name: object, models: list[object]) -> None:
        """Rows that were written for two models must not get one model's replies."""
        if name is not None and not models:
            models.append(name)
        if name is not None and name != models[0]:
            cause = f"model is {show(name)}, but earlier rows have {show(models[0])}"
            raise InputError(f"{cause}; --model answers the whole file, so split it by model")

    def start(self, engine: Engine) -> None:
        if engine.tokenizer is None:
            raise InputError("OpenAI's batch form needs a tokenizer; give no --skip_tokenizer_init")
        self._engine = engine
        self._served: ServedModels | None = None

    def prompt_digest(self, request: OpenAiRequest, adapter: LoraRequest | None) -> str:
        return identity.digest(self._parse(request, adapter).prompts)

    def submit(
        self,
        request: OpenAiRequest,
        missing: Collection[int],
        adapter: LoraRequest | None,
        parts: Identity,
    ) -> "_ReplyJob":
        parsed = self._parse(request, adapter)
        return _ReplyJob(self._engine, self._models(adapter), self.loop, request, parsed, parts)

    def failure(self, row: OpenAiRequest | BadRow, error: Exception) -> JsonObject:
        if isinstance(error, ContextLengthError) and isinstance(row, OpenAiRequest):
            error = protocol.context_length_exceeded(error, row.url, self._engine.max_model_len)
        failed = error if isinstance(error, ApiError) else ApiError(400, str(error))
        about = failed.json["error"]
        summary = {"code": about["code"] or about["type"], "message": about["message"]}
        return _reply(row, failed.status, failed.json) | {"error": summary}

    def _parse(
        self, request: OpenAiRequest, adapter: LoraRequest | None
    ) -> GenerationRequest | PoolingRequest:
        return _READERS[request.url](self._models(adapter), 0, dict(request.body))

    def _models(self, adapter: LoraRequest | None) -> ServedModels:
        """Made for the first row, since every row has the same adapter."""
        self._served = self._served or _OneModel(self._engine, self.options, adapter)
        return self._served


class _ReplyJob:
    def __init__(
        self,
        engine: Engine,
        served: ServedModels,
        loop: asyncio.Runner,
        row: OpenAiRequest,
        request: GenerationRequest | PoolingRequest,
        parts: Identity,
    ) -> None:
        self._served, self._loop, self._row, self._request = served, loop, row, request
        self._parts, self.choices = parts, request.num_choices
        if isinstance(request, PoolingRequest):
            self._queues: tuple[Any, ...] = (request.output_queue(served.page_size),)
        else:
            self._queues = request.output_queues(served.page_size)
        self._queue_of = {name: x for x in self._queues for name in x.prompts}
        self.request_ids: Collection[Hashable] = self._queue_of.keys()
        submission.submit(request.sequences(engine, *self._queues), engine)
        self._submitted_under = request.identity(engine)

    def take(self, update: Update) -> JsonObject | None:
        self._queue_of[update.request_id].put(update)
        if not all(x.all_finished for x in self._queues):
            return None
        body = json.loads(self._loop.run(self._body()))
        return _reply(self._row, 200, body) | self._for_resuming()

    def _for_resuming(self) -> JsonObject:
        request, parts, has_encoder = self._request, self._parts, self._served.is_encoder_decoder
        finished = self._queues[0].finished
        for x in finished:
            if (
                isinstance(request, GenerationRequest)
                and len(x.token_ids) != request.params.max_tokens
            ):
                parts = parts | identity.of_limit(x, self._served.max_model_len, has_encoder)
        lengths = [(len(x.prompt_token_ids), len(x.token_ids)) for x in finished]
        longest = max(lengths, key=lambda x: identity.sequence_length(x[0], x[1], has_encoder))
        return {
            "request_digest": self._row.digest(parts, 1),
            "identity": parts,
            "prompt_digest": identity.digest(request.prompts),
            "longest_choice": longest,
        }

    async def _body(self) -> bytes:
        request, (choices, *others) = self._request, self._queues
        taken = await (others[0] if others else choices).take_by_choice()
        if isinstance(request, PoolingRequest):
            return request.reply(self._submitted_under, taken, choices.cached_tokens)
        writer = ResponseWriter(self._served, request, self._submitted_under, choices, taken)
        return await writer.whole()


def _reply(row: OpenAiRequest | BadRow, status: int, body: JsonObject) -> JsonObject:
    response = {"status_code": status, "request_id": body.get("id", ""), "body": body}
    fields = {"line": row.line, "id": f"batch_req_{secrets.token_hex(16)}", ID: row.id}
    metadata = {columns.METADATA: row.metadata} if row.metadata else {}
    return fields | metadata | {"response": response, "error": None}
