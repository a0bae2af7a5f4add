"""Qwen3.5's form of a call: a `<function=NAME>` element with a `<parameter=NAME>` per argument.

Strings stand in it without quotes, so only the schema tells the string 12 from the number.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from fnllm.errors import InputError
from fnllm.fields import show
from fnllm.server.tools.values import Schema, literal, load, matching

OPEN, CLOSE = "<parameter=", "</parameter>"
TEXT_RULE = f"text[lazy]: /(?s:.*)/ {literal(CLOSE)}"

_FUNCTION = re.compile(r"<function=([^>\n]*)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(rf"\s*{OPEN}([^>\n]*)>\n?(.*)", re.DOTALL)
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # As the template prints them.
_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_DEFINITIONS = "$defs", "definitions"
_NOTES = {"title", "description", "default", "examples", "$schema", "$comment", "x-guidance"}
_FORCEABLE = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_NOTES}


def parse(body: str, functions: Mapping[str, Schema]) -> tuple[str, str]:
    """A call's name and JSON arguments. Raises ValueError or KeyError if it is none."""
    name, inside = _groups(_FUNCTION, body.strip())
    schema = functions[name]
    *elements, rest = inside.split(CLOSE)
    texts = dict(_groups(_PARAMETER, element) for element in elements)
    if rest.strip() or len(texts) < len(elements):
        raise ValueError("a parameter is unfinished or repeated")
    values = {k: _json(v.removesuffix("\n"), k, schema) for k, v in texts.items()}
    return name, "{" + ", ".join(f"{_quoted(k)}: {v}" for k, v in values.items()) + "}"


def expression(name: str, schema: Schema) -> str:
    """The Lark expression for a call, which may refer to `TEXT_RULE`."""
    required = schema.get("required", [])
    properties = dict(schema.get("properties", {}))
    properties |= {key: _property(schema, key) for key in required}
    obstacles = [
        *(key for key in schema if key not in _FORCEABLE),
        *(key for key, value in properties.items() if value is False or re.search("[>\n]", key)),
        *(x for x in (CLOSE, '"$ref": "#"') if x in json.dumps(schema)),
    ]
    if obstacles:
        raise InputError(
            f"{name} cannot be enforced in Qwen3.5's format, "
            f"because of {show(obstacles[0])} in its parameters"
        )
    parts = [literal(f"<function={name}>\n")]
    for key, value in properties.items():
        opening, rest = literal(f"{OPEN}{key}>\n"), _value_expression(value, schema)
        parts.append(f'({opening} {rest} "\\n"){"" if key in required else "?"}')
    return " ".join([*parts, literal("</function>")])


def _property(root: Schema, key: str) -> Any:
    return root.get("properties", {}).get(key, root.get("additionalProperties", {}))


def _value_expression(schema: Any, root: Schema) -> str:
    closing = literal(f"\n{CLOSE}")
    if not _is_bare(schema):
        definitions = {key: root[key] for key in _DEFINITIONS if key in root}
        return f"{matching({'allOf': [schema], **definitions})} {closing}"
    if "enum" in schema:
        return "(" + " | ".join(literal(f"{x}\n{CLOSE}") for x in schema["enum"]) + ")"
    return "text"


def _is_bare(schema: Any) -> bool:
    """Whether a value is any string, or one of a list. Other strings are forced in quotes."""
    if not isinstance(schema, Mapping) or schema.keys() - _NOTES - {"type", "enum"}:
        return False
    if "enum" in schema and not (isinstance(schema["enum"], list) and schema["enum"]):
        return False  # If it is forced, llguidance says what is wrong.
    return _types(schema, {}) == {"string"}


def _json(text: str, key: str, root: Schema) -> str:
    schema, written = _property(root, key), _PYTHON.get(text.strip(), text.strip())
    try:
        fits = _TYPES[type(load(written))]
    except ValueError:
        return _quoted(text)
    allowed = _types(schema, root)
    is_string = _is_bare(schema) or ("string" in allowed and not allowed & fits)
    return _quoted(text) if is_string else written


def _types(schema: Any, root: Schema) -> set[str]:
    """The types that a schema names, in its alternatives and references too."""
    found: set[str] = set()
    pending = [schema]
    defined = {f"#/{key}/{k}": v for key in _DEFINITIONS for k, v in root.get(key, {}).items()}
    while pending:
        if isinstance(schema := pending.pop(), Mapping):
            values = _listed(schema.get("enum")) + ([schema["const"]] if "const" in schema else [])
            found.update(map(str, _listed(schema.get("type"))), *(_TYPES[type(x)] for x in values))
            pending += [x for key in ("anyOf", "oneOf", "allOf") for x in _listed(schema.get(key))]
            pending.append(defined.pop(str(schema.get("$ref")), None))  # Once, as it may recur.
    return found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _groups(pattern: re.Pattern[str], text: str) -> tuple[str, str]:
    if not (match := pattern.fullmatch(text)):
        raise ValueError("an element is malformed")
    return match[1], match[2]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
