"""The form and size of `structured_outputs`. Whether it compiles is the Engine's to say."""

import json
from collections.abc import Mapping
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.validation import JsonObject, instance_of, one_of, show

MAX_CONSTRAINT_BYTES = 2**16
# Far enough below Python's recursion limit that any other process can read what this one accepts.
MAX_SCHEMA_DEPTH = 256

_COMPACT = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


class Constraint(JsonObject):
    """A checked copy of the user's mapping, which a request's `n` choices share."""


def check(name: str, value: Any) -> Constraint:
    if isinstance(value, Constraint):
        return value
    if not isinstance(value, Mapping) or len(value) != 1 or not value.keys() <= _KINDS.keys():
        raise InputError(f"{name} must have exactly one of {', '.join(_KINDS)}, not {show(value)}")
    [(kind, form)] = value.items()
    return Constraint({kind: _KINDS[kind](f"{name}.{kind}", form)})


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else _COMPACT.encode(value)


def _text(name: str, value: Any) -> str:
    instance_of(str)(name, value)
    with error_context(f"{name} is not valid text"):
        size = len(value[: MAX_CONSTRAINT_BYTES + 1].encode())
    if size > MAX_CONSTRAINT_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_CONSTRAINT_BYTES} bytes")
    return value


def _serialised(name: str, value: Any) -> str:
    """Reads no further than the limit, however large the value is."""
    pieces, length = [], 0
    with error_context(f"{name} is not JSON"):
        for piece in _COMPACT.iterencode(value):
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_CONSTRAINT_BYTES:
                break
    return _text(name, "".join(pieces))


def _schema(name: str, value: Any) -> str | JsonObject:
    text = _text(name, value) if isinstance(value, str) else _serialised(name, value)
    with error_context(f"{name} is not JSON"):
        schema = json.loads(text)
    if not isinstance(schema, dict):
        raise InputError(f"{name} must be a JSON Schema object, not {show(value)}")
    if _depth(schema) > MAX_SCHEMA_DEPTH:
        raise InputError(f"{name} is nested more deeply than the limit of {MAX_SCHEMA_DEPTH}")
    return value if isinstance(value, str) else schema


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [x for x in level if isinstance(x, dict | list)]:
        level = [y for x in level for y in (x.values() if isinstance(x, dict) else x)]
        depth += 1
    return depth


def _choices(name: str, value: Any) -> list[str]:
    listed = json.loads(_serialised(name, value)) if isinstance(value, list | tuple) else None
    if not listed or not all(isinstance(x, str) for x in listed):
        raise InputError(f"{name} must be a list of one or more strings, not {show(value)}")
    return listed


_KINDS = {
    "json": _schema,
    "json_object": one_of(True),
    "regex": _text,
    "choice": _choices,
    "grammar": _text,
}
