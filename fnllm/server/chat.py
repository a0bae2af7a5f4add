"""`/v1/chat/completions`: its request, and its choices."""

import dataclasses
import secrets

from fnllm.errors import InputError, error_context
from fnllm.inputs import thinking_formats
from fnllm.inputs.chat_template import DATE
from fnllm.inputs.marked_text import added_tokens
from fnllm.outputs import Update
from fnllm.server import callers, tokenization
from fnllm.server.generation import ChoiceWriter, GenerationRequest, sampling_params
from fnllm.server.protocol import ChatCompletionRequest
from fnllm.server.served_models import ServedModels
from fnllm.server.tool_calls import grammars
from fnllm.server.tool_calls.definitions import choose
from fnllm.server.tool_calls.stream_parser import StreamParser
from fnllm.validation import JsonObject


def read(served: ServedModels, api_key: int, fields: JsonObject) -> GenerationRequest:
    body = ChatCompletionRequest.read(fields)
    model = served.model(body.model)
    choice, added = choose(body.tools, body.tool_choice), added_tokens(served.tokenizer)
    if len({body.max_completion_tokens, body.max_tokens} - {None}) > 1:
        raise InputError("max_completion_tokens and max_tokens differ; give only one")
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs to be true")
    max_tokens = body.max_completion_tokens or body.max_tokens
    params = sampling_params(served, body, max_tokens, body.top_logprobs)
    format, parallel = model.tool_format, body.parallel_tool_calls
    if of_tools := grammars.constraint(format, choice, parallel, added, params.structured_outputs):
        with error_context("the tools need a grammar"):
            params = dataclasses.replace(params, structured_outputs=of_tools)
    if body.reasoning_effort == "none" and params.thinking_token_budget is None:
        is_switched = tokenization.THINKING_SWITCHES & model.template.variables
        if thinking_formats.detect(model.template) and not is_switched:
            params = dataclasses.replace(params, thinking_token_budget=0)
    caller = callers.read(api_key, body)
    may_call = bool(choice.functions)
    prompt = tokenization.render_chat(served, model, body, may_call=may_call, params=params)

    def writer(*_: object) -> ChoiceWriter:
        parser = (
            StreamParser(format, choice.functions, added) if format and choice.functions else None
        )
        return _ChatChoice(served, body, parser).write

    head: JsonObject = {"object": "chat.completion.chunk" if body.stream else "chat.completion"}
    head |= {"prompt_token_ids": prompt.token_ids} if body.return_token_ids else {}
    head |= {DATE: prompt.chat_template_date} if prompt.chat_template_date else {}
    return GenerationRequest(
        id=caller.reply_id("chatcmpl"),
        body=body,
        model=model,
        caller=caller,
        params=params,
        prompts=[prompt.token_ids],
        head=head,
        writer=writer,
        has_logprobs=body.logprobs,
        continues=prompt.continues,
        enforces_tools=bool(of_tools),
    )


class _ChatChoice:
    def __init__(
        self, served: ServedModels, body: ChatCompletionRequest, parser: StreamParser | None
    ) -> None:
        self._body, self._parser, self._num_calls = body, parser, 0
        self._bytes = served.token_text.bytes
        self._name = served.token_text.namer(body.return_tokens_as_token_ids)

    def write(self, update: Update) -> JsonObject | None:
        body, (text, calls) = self._body, self._parse(update)
        has_output = text or calls or update.reasoning or update.completion
        if not (has_output or body.logprobs or body.return_token_ids):
            return None
        # A stream has opened with the role.
        message: JsonObject = {} if body.stream else {"role": "assistant"}
        if text or not body.stream:
            message["content"] = None if calls and not text else text
        if update.reasoning:  # Under vLLM's name, and DeepSeek's.
            message |= dict.fromkeys(["reasoning", "reasoning_content"], update.reasoning)
        if calls:
            message["tool_calls"] = calls
        choice: JsonObject = {"delta" if body.stream else "message": message}
        choice["logprobs"] = {"content": self._logprobs(update)} if body.logprobs else None
        if self._num_calls and update.completion and update.completion.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def _parse(self, update: Update) -> tuple[str, list[JsonObject]]:
        if self._parser is None:
            return update.content, []
        text, calls = "", []
        for piece in self._parser.feed(update.marked_content, update.completion is not None):
            if isinstance(piece, str):
                text += piece
            elif self._body.parallel_tool_calls or not self._num_calls:
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                calls.append(call | {"index": self._num_calls, "function": vars(piece)})
                self._num_calls += 1
        return text, calls

    def _logprobs(self, update: Update) -> list[JsonObject]:
        name, bytes_of = self._name, self._bytes

        def entry(token: int, logprob: float) -> JsonObject:
            return {"token": name(token), "logprob": logprob, "bytes": list(bytes_of(token))}

        steps = zip(update.token_ids, update.logprobs, update.top_logprobs, strict=True)
        return [
            entry(token, logprob) | {"top_logprobs": [entry(*x) for x in top.items()]}
            for token, logprob, top in steps
        ]
