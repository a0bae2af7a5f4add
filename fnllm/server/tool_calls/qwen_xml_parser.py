"""Qwen3.5's form of a call: a `<function=NAME>` element with a `<parameter=NAME>` per argument.

Strings stand in it without quotes, so only the schema tells the string 12 from the number.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.server.tool_calls import strings
from fnllm.server.tool_calls.alternatives import Alternative, alternatives
from fnllm.server.tool_calls.values import Schema, literal, load, matching
from fnllm.validation import show

OPEN, CLOSE = "<parameter=", "</parameter>"

_FUNCTION = re.compile(r"<function=([^>\n]*)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(rf"\s*{OPEN}([^>\n]*)>\n?(.*)", re.DOTALL)
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # As the template prints them.
_ANY_TEXT = f"text[lazy]: {strings.ANY} {literal(CLOSE)}"
# The texts that would be read as a value of each type, or that llguidance would lex as its start.
_LOOKALIKES = {
    "null": "/None|null/",
    "boolean": "/[Tt]rue|[Ff]alse/",
    "integer": r"/-?(0|[1-9][0-9]*)(\n(?s:.*))?/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?(\n(?s:.*))?/",
    "array": r"/\[(?s:.*)/",
    "object": r"/\{(?s:.*)/",
}
_DEFINITIONS = "$defs", "definitions"
_NOTES = {"title", "description", "default", "examples", "$schema", "$comment", "x-guidance"}
_FORCEABLE = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_NOTES}
_UNCONSTRAINED = {"type", "nullable", "anyOf", "allOf", "$ref", *_NOTES}


def parse(body: str, functions: Mapping[str, Schema]) -> tuple[str, str]:
    """A call's name and JSON arguments. Raises ValueError or KeyError if it is none."""
    name, inside = _groups(_FUNCTION, body.strip())
    schema = functions[name]
    *elements, rest = inside.split(CLOSE)
    texts = dict(_groups(_PARAMETER, element) for element in elements)
    if rest.strip() or len(texts) < len(elements):
        raise ValueError("a parameter is unfinished or repeated")
    values = {
        key: _json(text.removesuffix("\n"), alternatives(_property(schema, key), schema))
        for key, text in texts.items()
    }
    return name, "{" + ", ".join(f"{_quoted(k)}: {v}" for k, v in values.items()) + "}"


def expression(name: str, schema: Schema) -> tuple[str, list[str]]:
    """The Lark expression for a call, and the rules that it refers to."""
    required = schema.get("required", [])
    properties, rest = dict(schema.get("properties", {})), schema.get("additionalProperties", {})
    properties |= {key: rest for key in required if key not in properties}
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
    parts, rules = [literal(f"<function={name}>\n")], []
    for key, value in properties.items():
        with error_context(f"{name}'s parameter {show(key)} cannot be enforced"):
            body, body_rules = _value_expression(value, schema)
        opening = literal(f"{OPEN}{key}>\n")
        parts.append(f'({opening} {body} "\\n"){"" if key in required else "?"}')
        rules += body_rules
    return " ".join([*parts, literal("</function>")]), rules


def _property(root: Schema, key: str) -> Any:
    """The schema of an argument, which may be listed behind the root's `$ref` or in its unions."""
    parts = [part for x in alternatives(root, root) for part in x.parts]
    tables = [x["properties"] for x in parts if isinstance(x.get("properties"), Mapping)]
    listed = [x[key] for x in tables if key in x] or [root.get("additionalProperties", {})]
    return listed[0] if len(listed) == 1 else {"anyOf": listed}


def _json(text: str, options: list[Alternative]) -> str:
    """A string is always the text as written, since the template neither quotes nor escapes one."""
    if any(text in (x.values or ()) for x in options):
        return _quoted(text)
    may_be_string = any("string" in x.types for x in options)
    written = text if may_be_string else text.strip()
    written = _PYTHON.get(written, written)
    try:
        value = load(written)
    except ValueError:
        return _quoted(text)
    fits = any(x.admits(value) or (value is None and x.is_nullable) for x in options)
    is_string = may_be_string and not (fits and text == text.strip())
    return _quoted(text) if is_string or isinstance(value, str) else written


def _value_expression(schema: Any, root: Schema) -> tuple[str, list[str]]:
    """For a value and its closing tag: only texts that `_json` reads as a value that fits."""
    options = alternatives(schema, root)
    parts = [part for x in options for part in x.parts]
    textual = [x for x in options if "string" in x.types]
    others = [name for name in _LOOKALIKES if any(name in x.types for x in options)]
    if textual and all(x.keys() <= _UNCONSTRAINED for x in parts):
        return "text", [_ANY_TEXT]

    barred = [f"({strings.ANY} {literal(CLOSE)} {strings.ANY})", *(_LOOKALIKES[x] for x in others)]
    texts = [
        strings.expression(x) + ("" if x.values else f" & ~({' | '.join(barred)})") for x in textual
    ]
    texts += [literal(k) for k, v in _PYTHON.items() if any(x.admits(load(v)) for x in options)]
    closing, choices, rules = literal(f"\n{CLOSE}"), [], []
    if texts:
        # With the tag in it, as llguidance's lexer would otherwise read on through the newline.
        terminal = f"({' | '.join(f'({x})' for x in texts)}) {closing}"
        name = f"VALUE_{hashlib.blake2b(terminal.encode(), digest_size=8).hexdigest().upper()}"
        choices, rules = [name], [f"{name}: {terminal}"]
    definitions = {key: root[key] for key in _DEFINITIONS if key in root}
    if others:
        choices.append(f"{matching({'allOf': [schema], 'type': others, **definitions})} {closing}")
    keywords = {key for x in parts for key in x} - _UNCONSTRAINED - {"enum"}
    if not choices or "oneOf" in keywords or (keywords and not others):
        # No text gets this far. It shows llguidance the strings' keywords, so that it refuses what
        # it does in the other formats, such as a `oneOf` whose branches overlap.
        choices.append(f"{strings.NOTHING} {matching({'allOf': [schema], **definitions})}")
    return f"({' | '.join(choices)})", rules


def _groups(pattern: re.Pattern[str], text: str) -> tuple[str, str]:
    if not (match := pattern.fullmatch(text)):
        raise ValueError("an element is malformed")
    return match[1], match[2]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
