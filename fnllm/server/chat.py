"""`/v1/chat/completions`: its request, and its choices."""

import dataclasses
import secrets
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.fields import boolean, integer, one_of
from fnllm.outputs import Update
from fnllm.sampling.params import MAX_LOGPROBS
from fnllm.server import conversations, protocol, tools
from fnllm.server.request_body import RequestBody
from fnllm.server.serialization import Json
from fnllm.server.served_models import ServedModels

NEUTRAL = protocol.NEUTRAL | {
    "store": False,
    "modalities": ["text"],
    "echo": False,
    "add_special_tokens": False,
}


def read(served: ServedModels, api_key: int, body: RequestBody) -> protocol.GenerationRequest:
    model = served.model_of(body)
    offered, choice = body.take("tools"), body.take("tool_choice")
    parallel = body.take("parallel_tool_calls", boolean, True)
    forced = tools.constraint(model.tool_format, offered, choice, parallel, served.tokenizer)
    most = [body.take(name, integer(1)) for name in ("max_completion_tokens", "max_tokens")]
    if None not in most and len(set(most)) > 1:
        raise InputError("max_completion_tokens and max_tokens differ; give only one")
    sampling = {"max_tokens": most[0] or most[1], "structured_outputs": forced}
    terms = protocol.read_options(served, model, api_key, body, 1, _logprobs(body), **sampling)
    prompt = conversations.render(served, model, body, offered, may_call=choice != "none")
    body.take("service_tier", one_of("auto", "default"))
    body.close(**NEUTRAL)
    format = model.tool_format if offered and choice != "none" else None
    answer, either = terms.params.structured_outputs, None
    if format and not forced:
        either = tools.calls_or(answer, format, offered, parallel, served.tokenizer)
    if either:
        with error_context("the tools need a grammar"):
            params = dataclasses.replace(terms.params, structured_outputs=either)
        terms = dataclasses.replace(terms, params=params)

    def writer(*_: Any) -> protocol.Writer:
        reader = tools.StreamParser(format, offered) if format else None
        return _ChatChoice(served, terms, reader, parallel).write

    head: Json = {"object": "chat.completion.chunk" if terms.stream else "chat.completion"}
    head |= {"prompt_token_ids": prompt.token_ids} if terms.return_token_ids else {}
    head |= {"chat_template_date": date} if (date := prompt.chat_template_date) else {}
    return protocol.GenerationRequest(
        terms=terms,
        prompts=[prompt.token_ids],
        id_prefix="chatcmpl",
        head=head,
        writer=writer,
        continues=prompt.continues,
        chat_template_date=date,
        enforces_tools=bool(forced or either),
    )


def _logprobs(body: RequestBody) -> int | None:
    top = body.take("top_logprobs", integer(0, MAX_LOGPROBS), 0)
    if body.take("logprobs", boolean):
        return top
    if top:
        raise InputError("top_logprobs needs logprobs to be true")
    return None


class _ChatChoice:
    def __init__(
        self,
        served: ServedModels,
        terms: protocol.RequestOptions,
        reader: tools.StreamParser | None,
        parallel: bool,
    ) -> None:
        self._bytes, self._spell, self._stream = served.spelling.bytes, terms.spell, terms.stream
        self._shows_tokens = bool(terms.spell or terms.return_token_ids)
        self._reader, self._parallel, self._calls = reader, parallel, 0

    def write(self, update: Update) -> Json | None:
        text, calls = self._read(update)
        if not (text or calls or update.completion or self._shows_tokens):
            return None
        message: Json = {} if self._stream else {"role": "assistant"}  # A stream opens with it.
        if text or not self._stream:
            message["content"] = None if calls and not text else text
        if calls:
            message["tool_calls"] = calls
        choice = {"delta" if self._stream else "message": message, "logprobs": self._rate(update)}
        if self._calls and update.completion and update.completion.finish_reason == "stop":
            return choice | {"finish_reason": "tool_calls"}
        return choice

    def _read(self, update: Update) -> tuple[str, list[Json]]:
        if self._reader is None:
            return update.text, []
        text, calls = "", []
        for piece in self._reader.feed(update.text, update.completion is not None):
            if isinstance(piece, str):
                text += piece
            elif self._parallel or not self._calls:
                function = {"name": piece.name, "arguments": piece.arguments}
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                calls.append(call | {"index": self._calls, "function": function})
                self._calls += 1
        return text, calls

    def _rate(self, update: Update) -> Json | None:
        if (spell := self._spell) is None:
            return None

        def entry(token: int, logprob: float) -> Json:
            return {"token": spell(token), "logprob": logprob, "bytes": list(self._bytes(token))}

        steps = zip(update.token_ids, update.logprobs, update.top_logprobs, strict=True)
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*x) for x in top.items()]}
            for token, logprob, top in steps
        ]
        return {"content": content}
