"""Conversations as token ids, and vLLM's `/tokenize` and `/detokenize`."""

import inspect
import re

from fnllm.errors import InputError
from fnllm.inputs.chat_template import (
    SWITCHES,
    ChatTemplate,
    IgnoredCallsError,
    IgnoredToolsError,
    with_joined_parts,
)
from fnllm.inputs.input_processor import RenderedPrompt
from fnllm.inputs.marked_text import added_tokens
from fnllm.sampling.params import SamplingParams
from fnllm.sampling.request_checks import token_ids
from fnllm.server import protocol
from fnllm.server.served_models import ServedModel, ServedModels
from fnllm.server.tool_calls import prompts
from fnllm.server.tool_calls.definitions import functions_of
from fnllm.validation import JsonObject, instance_of, show

CHARACTERS_PER_TOKEN = 16  # Of the context. Tokenising takes hundreds of bytes for each.
# OpenAI's and vLLM's fields of a message. OpenAI's client adds `parsed`, which repeats the content.
_FIELDS = {
    *("role", "content", "name", "tool_calls", "tool_call_id"),
    *("refusal", "annotations", "audio", "function_call", "parsed"),
    *("reasoning", "reasoning_content"),
}
THINKING_SWITCHES = {"enable_thinking", "thinking"}  # Qwen's and DeepSeek's variables.
_TEMPLATE_FIELD = re.compile(r"""(?<=\.)\w+|(?<=['"])\w+(?=\\?['"])""")  # m.x or m["x"]


def tokenize(served: ServedModels, fields: JsonObject) -> JsonObject:
    """Plain text may be longer than the context, so that a client can find where to cut it."""
    if fields.get("messages") is not None:
        chat = protocol.TokenizeChatRequest.read(fields)
        ids = render_chat(served, served.model(chat.model), chat).token_ids
    else:
        body = protocol.TokenizeCompletionRequest.read(fields)
        served.model(body.model)
        if len(body.prompt) > (most := CHARACTERS_PER_TOKEN * served.max_model_len):
            raise InputError(f"prompt has {len(body.prompt)} characters; the limit is {most}")
        ids = served.tokenizer.encode(
            body.prompt, add_special_tokens=body.add_special_tokens, verbose=False
        )
    return {"count": len(ids), "max_model_len": served.max_model_len, "tokens": ids}


def detokenize(served: ServedModels, fields: JsonObject) -> JsonObject:
    body = protocol.DetokenizeRequest.read(fields)
    served.model(body.model)
    ids = body.tokens and token_ids("tokens", body.tokens, served.vocab_size, len(body.tokens))
    return {"prompt": served.decoder.decode(ids, skip_special_tokens=False)}


def render_chat(
    served: ServedModels,
    model: ServedModel,
    body: protocol.Conversation,
    *,
    may_call: bool = True,
    generates: bool = True,
    params: SamplingParams | None = None,
) -> RenderedPrompt:
    """OpenAI's messages, through the model's chat template."""
    if not body.messages:
        raise InputError("messages is empty")
    known = _FIELDS.union(_TEMPLATE_FIELD.findall(str(model.template.chat_template)))
    messages = prompts.with_parsed_calls(
        [_message(f"messages[{i}]", x, known) for i, x in enumerate(body.messages)]
    )
    tools, format = body.tools or None, model.tool_format
    if format:
        messages = prompts.with_own_ids(messages, format)
        if tools and "tools" not in model.template.variables and format.places_tools:
            functions_of(tools)  # Refuses a malformed tool.
            added = added_tokens(served.tokenizer)
            messages, tools = prompts.with_tools_as_text(messages, tools, format, added), None
    variables = _effort(body, model.template) | _kwargs(served, body)
    keywords: JsonObject = {"adapter": model.adapter, "generates": generates, "params": params}
    keywords["chat_template_kwargs"] = variables
    while True:  # Each handler removes the cause of its error, so it runs at most once.
        try:
            return served.render(messages, tools=tools, **keywords)
        except IgnoredCallsError:
            if not format:
                raise
            messages = prompts.with_calls_as_text(messages, format)
        except IgnoredToolsError:
            if may_call:
                raise
            tools = None


def _effort(body: protocol.Conversation, template: ChatTemplate) -> JsonObject:
    """`reasoning_effort` as the variables that the template reads."""
    if (effort := body.reasoning_effort) is None:
        return {}
    if (body.chat_template_kwargs or {}).get("reasoning_effort", effort) != effort:
        raise InputError("reasoning_effort differs in chat_template_kwargs; give only one")
    variables: JsonObject = dict.fromkeys(THINKING_SWITCHES & template.variables, effort != "none")
    if "reasoning_effort" in template.variables and not (variables and effort == "none"):
        variables["reasoning_effort"] = effort
    return variables


def _kwargs(served: ServedModels, body: protocol.Conversation) -> JsonObject:
    keywords = dict(body.chat_template_kwargs or {})
    # These are not the template's variables. `chat_template` would run the client's own program.
    reserved = inspect.signature(served.tokenizer.apply_chat_template).parameters
    for name in keywords.keys() & reserved.keys() - {*SWITCHES, "documents"}:
        raise InputError(f"chat_template_kwargs cannot set {name}")
    switches = {x: keywords.pop(x, None) for x in SWITCHES}
    for source in protocol.TemplateSwitches.read(switches, "chat_template_kwargs"), body:
        keywords |= {x: getattr(source, x) for x in SWITCHES if x in source.model_fields_set}
    return keywords


def _message(where: str, fields: object, known: set[str]) -> JsonObject:
    """Clients send a reply back as they got it, with every field that was null."""
    message = {name: x for name, x in instance_of(dict)(where, fields).items() if x is not None}
    for name, value in message.items():
        if name not in known or (value and name in ("audio", "function_call")):
            raise InputError(f"the field {show(f'{where}.{name}')} is not supported")
    if message.get("role") == "assistant":
        message.setdefault("content", "")
    if message.get("role") == "developer":
        message["role"] = "system"
    return with_joined_parts(message, where)
