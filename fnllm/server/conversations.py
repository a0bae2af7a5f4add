"""From OpenAI's messages to token ids, through the checkpoint's chat template."""

import inspect
import re

from fnllm.errors import InputError
from fnllm.fields import JsonObject, instance_of, show
from fnllm.inputs.chat_template import SWITCHES, IgnoredToolsError
from fnllm.inputs.input_processor import RenderedPrompt
from fnllm.server import tools
from fnllm.server.protocol import Conversation, TemplateSwitches
from fnllm.server.served_models import ServedModel, ServedModels

# OpenAI's fields of a message. Its client adds `parsed`, which repeats the content.
_FIELDS = {
    *("role", "content", "name", "tool_calls", "tool_call_id"),
    *("refusal", "annotations", "audio", "function_call", "parsed"),
}
_TEMPLATE_FIELD = re.compile(r"""(?<=\.)\w+|(?<=['"])\w+(?=\\?['"])""")  # m.x or m["x"]


def render(
    served: ServedModels,
    model: ServedModel,
    body: Conversation,
    *,
    may_call: bool = True,
) -> RenderedPrompt:
    listed = body.messages
    if not listed:
        raise InputError("messages is empty")
    known = _FIELDS.union(_TEMPLATE_FIELD.findall(str(model.template.chat_template)))
    messages = tools.for_template(
        [_message(f"messages[{i}]", x, known) for i, x in enumerate(listed)]
    )
    keywords: JsonObject = {
        "chat_template_kwargs": _keywords(served, body),
        "adapter": model.adapter,
    }
    try:
        return served.render(messages, tools=body.tools or None, **keywords)
    except IgnoredToolsError:
        if may_call:
            raise
    return served.render(messages, **keywords)


def _keywords(served: ServedModels, body: Conversation) -> JsonObject:
    keywords = dict(body.chat_template_kwargs or {})
    # These are not the template's variables. `chat_template` would run the client's own program.
    reserved = inspect.signature(served.tokenizer.apply_chat_template).parameters
    for name in keywords.keys() & reserved.keys() - {*SWITCHES, "documents"}:
        raise InputError(f"chat_template_kwargs cannot set {name}")
    inner = TemplateSwitches.read(
        {x: keywords.pop(x, None) for x in SWITCHES}, "chat_template_kwargs"
    )
    for source in inner, body:
        keywords |= {x: getattr(source, x) for x in SWITCHES if x in source.model_fields_set}
    return keywords


def _message(where: str, given: object, known: set[str]) -> JsonObject:
    """Clients send a reply back as they got it, with every field that was null."""
    message = {name: x for name, x in instance_of(dict)(where, given).items() if x is not None}
    for name, value in message.items():
        if name not in known or (value and name in ("audio", "function_call")):
            raise InputError(f"the field {show(f'{where}.{name}')} is not supported")
    if message.get("role") == "assistant":
        message.setdefault("content", "")
    if message.get("role") == "developer":
        message["role"] = "system"
    if isinstance(parts := message.get("content"), list):
        message["content"] = "\n".join(_text(f"{where}.content", x) for x in parts)
    return message


def _text(where: str, part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise InputError(f"{where} can only have parts of type text, not {show(part)}")
