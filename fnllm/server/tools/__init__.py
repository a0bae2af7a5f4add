"""What the server needs of tool calls, and how earlier ones are given to a template."""

from collections.abc import Mapping, Sequence
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.fields import JsonObject, show
from fnllm.server.tools.formats import FORMATS, Format, ToolCall, detect
from fnllm.server.tools.grammars import calls_or, constraint
from fnllm.server.tools.stream_parser import StreamParser
from fnllm.server.tools.values import load

__all__ = [
    "FORMATS",
    "Format",
    "StreamParser",
    "ToolCall",
    "calls_or",
    "constraint",
    "detect",
    "for_template",
]


def for_template(messages: Sequence[Any]) -> list[Any]:
    """The messages with the arguments of earlier calls as objects, where OpenAI has JSON text."""
    return [_message(f"messages[{i}]", message) for i, message in enumerate(messages)]


def _message(where: str, message: Any) -> Any:
    if not isinstance(message, Mapping) or "tool_calls" not in message:
        return message
    calls, rest = message["tool_calls"], {k: v for k, v in message.items() if k != "tool_calls"}
    if calls in (None, []):
        return rest  # Llama's template goes by the key alone.
    if not isinstance(calls, list):
        raise InputError(f"{where}.tool_calls must be a list, not {show(calls)}")
    calls = [_call(f"{where}.tool_calls[{i}]", call) for i, call in enumerate(calls)]
    return rest | {"content": rest.get("content") or "", "tool_calls": calls}


def _call(where: str, call: Any) -> JsonObject:
    match call:
        case {"function": {"name": str(), "arguments": arguments} as function}:
            with error_context(f"{where}.function.arguments is not JSON"):
                arguments = load(arguments or "{}") if isinstance(arguments, str) else arguments
            if isinstance(arguments, Mapping):
                return {**call, "function": {**function, "arguments": arguments}}
    raise InputError(f"{where} needs a function with a name and an object of arguments")
