"""Tool calls: forcing them with a grammar, reading them, and giving earlier ones to a template."""

from collections.abc import Mapping, Sequence
from typing import Any

from fnllm.errors import InputError, blame
from fnllm.fields import show
from fnllm.sampling import constraints
from fnllm.server import tool_elements
from fnllm.server.tool_definitions import forced, functions_of
from fnllm.server.tool_formats import FORMATS, Format, ToolCall, detect
from fnllm.server.tool_reader import Reader
from fnllm.server.tool_values import Schema, literal, load, matching

__all__ = [
    "FORMATS",
    "Format",
    "Reader",
    "ToolCall",
    "calls_or",
    "constraint",
    "detect",
    "for_template",
]


def constraint(
    format: Format | None, tools: Any, tool_choice: Any, parallel: bool, tokenizer: Any
) -> dict[str, str] | None:
    """Checks a request's tools. Returns its `structured_outputs`, if the reply must be a call."""
    functions = functions_of(tools)
    choices = forced(functions, tool_choice)
    if not functions or tool_choice == "none":
        return None
    if format is None:
        raise InputError(f"tools need a chat template in one of the formats {', '.join(FORMATS)}")
    tags = [_tag(tag, tokenizer) for tag in format.tags]
    if not choices:
        return None
    # Llama's template refuses a turn with two calls, so the conversation could not go on.
    several = parallel and tool_choice == "required" and tags
    rules = [
        'start: call ("\\n" call)*' if several else "start: call",
        'call: {} "\\n" body "\\n" {}'.format(*tags) if tags else "call: body",
        "body: " + "\n  | ".join(_body(format, *choice) for choice in choices.items()),
        *([tool_elements.TEXT_RULE] if format.key is None else []),
    ]
    return {"grammar": "\n".join(rules)}


def calls_or(
    answer: Mapping[str, Any], format: Format, tools: Any, parallel: bool, tokenizer: Any
) -> dict[str, str]:
    """`structured_outputs` that allow calls as well as the JSON that `answer` asks for."""
    [(kind, value)], calls = (
        answer.items(),
        constraint(format, tools, "required", parallel, tokenizer),
    )
    if kind not in ("json", "json_object"):
        return dict(answer)  # It spells out the whole reply, with any calls.
    assert calls
    schema = {"type": "object"} if kind == "json_object" else load(constraints.as_text(value))
    rules = calls["grammar"].removeprefix("start:")
    return {"grammar": f"start: calls | {matching(schema)}\ncalls:{rules}"}


def for_template(messages: Sequence[Any]) -> list[Any]:
    """The messages with the arguments of earlier calls as objects, where OpenAI has JSON text."""
    return [_message(f"messages[{i}]", message) for i, message in enumerate(messages)]


def _body(format: Format, name: str, schema: Schema) -> str:
    if format.key is None:
        return tool_elements.expression(name, schema)
    head = f'{{"name": {literal(name)}, "{format.key}": '
    return f'{literal(head)} {matching(schema)} "}}"'


def _tag(tag: str, tokenizer: Any) -> str:
    """In a grammar, text never matches an added token, and the token is what the model knows."""
    for token_id, token in tokenizer.added_tokens_decoder.items():
        if token.content == tag and token.special:
            raise InputError(
                f"tool calls cannot be read: {tag} is a special token, and has no text"
            )
        if token.content == tag:
            return f"<[{token_id}]>"
    return literal(tag)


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


def _call(where: str, call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(), "arguments": arguments} as function}:
            with blame(f"{where}.function.arguments is not JSON"):
                arguments = load(arguments or "{}") if isinstance(arguments, str) else arguments
            if isinstance(arguments, Mapping):
                return {**call, "function": {**function, "arguments": arguments}}
    raise InputError(f"{where} needs a function with a name and an object of arguments")
