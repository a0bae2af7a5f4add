"""Puts tools and earlier calls where a family's chat template will show them to the model."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.inputs.marked_text import AddedTokens
from fnllm.server.tool_calls.formats import Format
from fnllm.server.tool_calls.values import dump, load
from fnllm.validation import JsonObject, instance_of


def with_parsed_calls(messages: Sequence[JsonObject]) -> list[JsonObject]:
    """The messages with the arguments of earlier calls as objects, where OpenAI has JSON text."""
    parsed = [dict(message) for message in messages]
    for i, message in enumerate(parsed):
        # Llama's template goes by the key alone, so an empty list must not stay.
        if (calls := message.pop("tool_calls", None)) not in (None, []):
            where = f"messages[{i}].tool_calls"
            calls = instance_of(list)(where, calls)
            message["content"] = message.get("content") or ""
            message["tool_calls"] = [_call(f"{where}[{j}]", x) for j, x in enumerate(calls)]
    return parsed


def with_own_ids(messages: Sequence[JsonObject], format: Format) -> list[JsonObject]:
    """Each call and its result get an id of the form that the family was trained on."""
    renamed, ids, numbers = [dict(x) for x in messages], dict[str, str](), itertools.count()
    if not (rename := format.rename):
        return renamed

    def with_id(call: JsonObject) -> JsonObject:
        old = str(call.get("id"))
        ids[old] = rename(old, call["function"]["name"], next(numbers))
        return call | {"id": ids[old]}

    for message in renamed:
        if "tool_calls" in message:
            message["tool_calls"] = list(map(with_id, message["tool_calls"]))
        if old := message.get("tool_call_id"):
            message["tool_call_id"] = ids.get(str(old), old)
    return renamed


def with_calls_as_text(messages: Sequence[JsonObject], format: Format) -> list[JsonObject]:
    """For a template such as SmolLM3's, which takes calls only as a part of the content."""
    written = [dict(x) for x in messages]
    for message in written:
        if calls := message.pop("tool_calls", None):
            parts = [(str(x.get("id")), x["function"]) for x in calls]
            text = format.write([(id, x["name"], x["arguments"]) for id, x in parts])
            content = instance_of(str)("the content of a message", message["content"])
            message["content"] = f"{content}\n{text}" if content else text
    return written


def with_tools_as_text(
    messages: Sequence[JsonObject], tools: Sequence[JsonObject], format: Format, added: AddedTokens
) -> list[JsonObject]:
    """For a template such as DeepSeek's, which takes tools only in the system message."""
    has_system = messages[0].get("role") == "system"
    system = dict(messages[0]) if has_system else {"role": "system", "content": ""}
    # Nothing else keeps a token's name in a system message from becoming that token.
    listed = dump([x["function"] for x in tools])
    for name in (x for x in added.ids if x[0] in "<[" and x in listed):
        listed = listed.replace(name, f"\\u{ord(name[0]):04x}{name[1:]}")
    if format.tools_field:
        system[format.tools_field] = listed
    else:
        content = instance_of(str)("the content of a message", system.get("content"))
        prompt = format.tools_prompt.replace("$TOOLS", listed)
        system["content"] = f"{content}\n\n{prompt}" if content else prompt
    return [system, *messages[has_system:]]


def _call(where: str, call: Any) -> JsonObject:
    match call:
        case {"function": {"name": str(), "arguments": arguments} as function}:
            with error_context(f"{where}.function.arguments is not JSON"):
                arguments = load(arguments or "{}") if isinstance(arguments, str) else arguments
            if isinstance(arguments, Mapping):
                return {**call, "function": {**function, "arguments": arguments}}
    raise InputError(f"{where} needs a function with a name and an object of arguments")
