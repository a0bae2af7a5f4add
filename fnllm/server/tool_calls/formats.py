"""How each family of models writes a tool call, and what the text of one call says."""

import dataclasses
import json
import re
from collections.abc import Mapping

from fnllm.inputs.chat_template import ChatTemplate
from fnllm.server.tool_calls import qwen_xml_parser
from fnllm.server.tool_calls.values import Schema, members


@dataclasses.dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # A JSON object.


@dataclasses.dataclass(frozen=True)
class Format:
    signs: tuple[str, ...]  # A chat template of this format holds them all.
    tags: tuple[str, ...]  # Around each call. Without them, a call is the whole reply.
    key: str | None  # Of the arguments in a call's JSON. None for a call made of XML elements.


_TAGS = "<tool_call>", "</tool_call>"
FORMATS = {
    "qwen3_5": Format((*_TAGS, "<function=", "<parameter="), _TAGS, None),
    "qwen": Format((*_TAGS, '"name"', '"arguments"'), _TAGS, "arguments"),
    "llama3": Format(("<|start_header_id|>", '"name"', '"parameters"'), (), "parameters"),
}


def detect(chat_template: ChatTemplate) -> Format | None:
    """The format that the template asks the model for."""
    template = chat_template.chat_template or ""
    if isinstance(template, Mapping):  # transformers picks among named templates in this order.
        template = template.get("tool_use") or template.get("default", "")
    template = re.sub(r'\\+"', '"', template)
    return next((x for x in FORMATS.values() if all(sign in template for sign in x.signs)), None)


def parse(format: Format, body: str, functions: Mapping[str, Schema]) -> ToolCall | None:
    """The call that the text between the tags makes, if it is a whole call of a known function."""
    try:
        if format.key is None:
            return ToolCall(*qwen_xml_parser.parse(body, functions))
        fields = members(body)
        name, arguments = json.loads(fields.pop("name")), fields.pop(format.key)
    except (KeyError, ValueError):
        return None
    # Llama sometimes repeats the type that it saw in the tool's definition.
    is_call = fields in ({}, {"type": '"function"'}) and arguments.startswith("{")
    is_known = isinstance(name, str) and name in functions
    return ToolCall(name, arguments) if is_call and is_known else None
