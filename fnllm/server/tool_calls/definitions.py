"""OpenAI's `tools` and `tool_choice`, checked."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import pydantic

from fnllm.errors import InputError
from fnllm.option_models import Checked
from fnllm.server.protocol import Flag, JsonList, RequestBody, Text
from fnllm.server.tool_calls.values import Schema
from fnllm.validation import one_of, show

MOST_TOOLS = 128
NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class ToolChoice(NamedTuple):
    functions: dict[str, Schema]  # Those that the reply may call.
    is_required: bool = False
    is_strict: bool = False  # Whether a grammar must hold the calls that are not required too.
    is_single: bool = False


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


def choose(tools: Any, tool_choice: Any) -> ToolChoice:
    functions = functions_of(tools)
    is_strict = any(x["function"].get("strict") for x in tools or ())
    match tool_choice:
        case "none":
            return ToolChoice({})
        case None | "auto":
            return ToolChoice(functions, is_strict=is_strict)
        case "required" if not functions:
            raise InputError("tool_choice is 'required', but there are no tools")
        case "required":
            return ToolChoice(functions, is_required=True)
        case {"type": "allowed_tools"}:
            allowed = _Allowed.read(tool_choice.get("allowed_tools"), "tool_choice.allowed_tools")
            if (is_required := allowed.mode == "required") and not allowed.tools:
                raise InputError("tool_choice.allowed_tools requires a call, but has no tools")
            some = _among(functions, "each of tool_choice.allowed_tools.tools", allowed.tools)
            return ToolChoice(some, is_required, is_strict or len(some) < len(functions))
        case {}:
            one = _among(functions, "tool_choice", [tool_choice])
            return ToolChoice(one, is_required=True, is_single=True)
    forms = "'auto', 'none', 'required', a named function or allowed_tools"
    raise InputError(f"tool_choice must be {forms}, not {show(tool_choice)}")


def _among(functions: Mapping[str, Schema], where: str, named: list[Any]) -> dict[str, Schema]:
    names = [name_of(where, x) for x in named]
    if unknown := [x for x in names if x not in functions]:
        raise InputError(f"tool_choice names {unknown[0]}, which is not among tools")
    return {name: functions[name] for name in names}


def name_of(where: str, tool: object) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} if NAME.fullmatch(name):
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
    returns: object = pydantic.Field(None, alias="return")  # From transformers' `get_json_schema`.


class _Allowed(RequestBody):
    mode: Annotated[str, Checked(one_of("auto", "required"))]
    tools: JsonList


class _Tool(RequestBody):
    type: str
    function: _Function


def _schema(where: str, schema: object) -> Schema:
    """Checks the outer level, which this code reads. llguidance checks the rest if it is forced."""
    schema = _NO_PARAMETERS if schema in (None, {}) else schema
    if isinstance(schema, Mapping):
        schema = {key: x for key, x in schema.items() if x is not None}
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
