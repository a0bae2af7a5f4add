"""`/v1/chat/completions`: its request, and its choices."""

import dataclasses
import secrets

from fnllm.errors import InputError, error_context
from fnllm.fields import JsonObject
from fnllm.outputs import Update
from fnllm.server import conversations, protocol, tools
from fnllm.server.generation_request import GenerationRequest, RequestOptions, Writer, read_options
from fnllm.server.served_models import ServedModels


def read(served: ServedModels, api_key: int, fields: JsonObject) -> GenerationRequest:
    body = protocol.ChatCompletionRequest.read(fields)
    model, offered, choice, parallel = (
        served.model(body.model),
        body.tools,
        body.tool_choice,
        body.parallel_tool_calls,
    )
    forced = tools.constraint(model.tool_format, offered, choice, parallel, served.tokenizer)
    if len({body.max_completion_tokens, body.max_tokens} - {None}) > 1:
        raise InputError("max_completion_tokens and max_tokens differ; give only one")
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs to be true")
    options = read_options(
        served,
        model,
        api_key,
        body,
        prompts=1,
        logprobs=body.top_logprobs if body.logprobs else None,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        forced_tool=forced,
    )
    prompt = conversations.render(served, model, body, may_call=choice != "none")
    format = model.tool_format if offered and choice != "none" else None
    answer, either = options.params.structured_outputs, None
    if format and not forced:
        either = tools.calls_or(answer, format, offered, parallel, served.tokenizer)
    if either:
        with error_context("the tools need a grammar"):
            params = dataclasses.replace(options.params, structured_outputs=either)
        options = dataclasses.replace(options, params=params)

    def writer(*_: object) -> Writer:
        reader = tools.StreamParser(format, offered) if format else None
        return _ChatChoice(served, options, reader, parallel).write

    head: JsonObject = {"object": "chat.completion.chunk" if options.stream else "chat.completion"}
    head |= {"prompt_token_ids": prompt.token_ids} if options.return_token_ids else {}
    head |= {"chat_template_date": date} if (date := prompt.chat_template_date) else {}
    return GenerationRequest(
        options=options,
        prompts=[prompt.token_ids],
        id_prefix="chatcmpl",
        head=head,
        writer=writer,
        continues=prompt.continues,
        chat_template_date=date,
        enforces_tools=bool(forced or either),
    )


class _ChatChoice:
    def __init__(
        self,
        served: ServedModels,
        options: RequestOptions,
        reader: tools.StreamParser | None,
        parallel: bool,
    ) -> None:
        self._bytes, self._spell, self._stream = (
            served.spelling.bytes,
            options.spell,
            options.stream,
        )
        self._shows_tokens = bool(options.spell or options.return_token_ids)
        self._reader, self._parallel, self._calls = reader, parallel, 0

    def write(self, update: Update) -> JsonObject | None:
        text, calls = self._read(update)
        if not (text or calls or update.completion or self._shows_tokens):
            return None
        message: JsonObject = (
            {} if self._stream else {"role": "assistant"}
        )  # A stream opens with it.
        if text or not self._stream:
            message["content"] = None if calls and not text else text
        if calls:
            message["tool_calls"] = calls
        choice = {
            "delta" if self._stream else "message": message,
            "logprobs": self._logprobs(update),
        }
        if self._calls and update.completion and update.completion.finish_reason == "stop":
            return choice | {"finish_reason": "tool_calls"}
        return choice

    def _read(self, update: Update) -> tuple[str, list[JsonObject]]:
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

    def _logprobs(self, update: Update) -> JsonObject | None:
        if (spell := self._spell) is None:
            return None

        def entry(token: int, logprob: float) -> JsonObject:
            return {"token": spell(token), "logprob": logprob, "bytes": list(self._bytes(token))}

        steps = zip(update.token_ids, update.logprobs, update.top_logprobs, strict=True)
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*x) for x in top.items()]}
            for token, logprob, top in steps
        ]
        return {"content": content}
