"""Walks a JSON Schema, and follows its references."""

import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from fnllm.errors import InputError
from fnllm.validation import JsonObject

_DEEPEST = 100
# The keywords whose value is a schema or a list of them, and those that map names to schemas.
_NESTING = ["items", "prefixItems", "additionalItems", "additionalProperties", "contains"]
_NESTING += ["propertyNames", "allOf", "anyOf", "oneOf"]
_NAMING = "properties", "patternProperties", "$defs", "definitions"


def types(schema: Mapping[str, Any]) -> list[Any]:
    """The types that a schema lists, and null if it has OpenAPI 3.0's `nullable`."""
    listed = as_list(schema["type"])
    return [*listed, "null"] if schema.get("nullable") is True and "null" not in listed else listed


def resolve(root: Any, reference: Any) -> Any:
    """What a `$ref` such as "#/$defs/name" points to, or None."""
    if not isinstance(reference, str) or not f"{reference}/".startswith("#/"):
        return None
    for part in urllib.parse.unquote(reference).split("/")[1:]:
        if isinstance(root, list):
            root = {str(i): x for i, x in enumerate(root)}
        if not isinstance(root, Mapping):
            return None
        root = root.get(part.replace("~1", "/").replace("~0", "~"))
    return root


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def subschemas(start: Any, root: Any) -> Iterator[JsonObject]:
    """Each object that stands where a schema does, once. Any other is data, whatever its keys."""
    pending, seen = [start], set()
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            pending += [x for key in _NESTING for x in as_list(schema.get(key))]
            for named in map(schema.get, _NAMING):
                pending += named.values() if isinstance(named, dict) else ()
            pending.append(resolve(root, schema.get("$ref")))


def in_place(start: Any, root: Any) -> list[JsonObject]:
    """A schema, and all those that its unions, `allOf` and `$ref` apply to the same value."""
    pending, found = [(start, 0)], dict[int, JsonObject]()
    while pending:
        schema, depth = pending.pop()
        if isinstance(schema, dict) and id(schema) not in found:
            if depth > _DEEPEST:
                raise InputError(f"it has more than {_DEEPEST} references or unions in a row")
            found[id(schema)] = schema
            nested = [x for key in ("allOf", "anyOf", "oneOf") for x in as_list(schema.get(key))]
            pending += [(x, depth + 1) for x in (*nested[::-1], resolve(root, schema.get("$ref")))]
    return list(found.values())
