"""OpenAI's `tools` and `tool_choice`, checked."""

import re
from collections.abc import Mapping
from typing import Any

from fnllm.errors import InputError
from fnllm.server.protocol import Flag, RequestBody, Text
from fnllm.server.tool_calls.values import Schema
from fnllm.validation import show

MOST_TOOLS = 128
_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def functions_of(tools: Any) -> dict[str, Schema]:
    """Each function's name, and the schema of its arguments."""
    tools = [] if tools is None else tools
    if not isinstance(tools, list | tuple) or len(tools) > MOST_TOOLS:
        raise InputError(f"tools must be a list of at most {MOST_TOOLS} tools, not {show(tools)}")
    functions: dict[str, Schema] = {}
    for i, tool in enumerate(tools):
        name = name_of(f"tools[{i}]", tool)
        if name in functions:
            raise InputError(f"tools has two functions named {name}")
        _Tool.read(tool, f"tools[{i}]")
        functions[name] = _schema(f"tools[{i}]", tool["function"].get("parameters"))
    return functions


def forced(functions: Mapping[str, Schema], tool_choice: Any) -> dict[str, Schema]:
    """The functions of which the reply must call one. There are none if it is free."""
    if tool_choice in (None, "auto", "none"):
        return {}
    if tool_choice == "required":
        if not functions:
            raise InputError("tool_choice is 'required', but there are no tools")
        return dict(functions)
    if not isinstance(tool_choice, Mapping):
        forms = "'auto', 'none', 'required' or a named function"
        raise InputError(f"tool_choice must be {forms}, not {show(tool_choice)}")
    if (name := name_of("tool_choice", tool_choice)) not in functions:
        raise InputError(f"tool_choice names {name}, which is not among tools")
    return {name: functions[name]}


def name_of(where: str, tool: object) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} if _NAME.fullmatch(name):
            return name
        case {"type": "function", "function": {"name": name}}:
            rule = "1 to 64 letters, digits, dots, dashes or underscores"
            raise InputError(f"{where}.function.name must be {rule}, not {show(name)}")
    form = '{"type": "function", "function": {"name": ...}}'
    raise InputError(f"{where} must be {form}, not {show(tool)}")


class _Function(RequestBody):
    name: str
    description: Text = ""
    parameters: object = None
    strict: Flag = False


class _Tool(RequestBody):
    type: str
    function: _Function


def _schema(where: str, schema: object) -> Schema:
    """Checks the outer level, which this code reads. llguidance checks the rest if it is forced."""
    schema = _NO_PARAMETERS if schema in (None, {}) else schema
    if not (
        isinstance(schema, Mapping)
        and schema.get("type", "object") == "object"
        and all(
            isinstance(schema.get(x, {}), Mapping) for x in ("properties", "$defs", "definitions")
        )
        and isinstance(required := schema.get("required", []), list)
        and all(isinstance(x, str) for x in required)
    ):
        raise InputError(
            f"{where}.function.parameters must be the JSON schema of an object, not {show(schema)}"
        )
    return {**schema, "type": "object"}
