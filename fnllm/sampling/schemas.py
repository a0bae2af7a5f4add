"""Mends the JSON Schemas that llguidance would accept, and then not enforce as they are meant."""

import decimal
import json
import math
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from fnllm.errors import InputError
from fnllm.validation import JsonObject

# The keywords whose value is a schema or a list of them, and those that map names to schemas.
_NESTING = ["items", "prefixItems", "additionalItems", "additionalProperties", "contains"]
_NESTING += ["propertyNames", "allOf", "anyOf", "oneOf"]
_NAMING = "properties", "patternProperties", "$defs", "definitions"
# Each bound's exclusive form, and the direction in which the allowed numbers lie.
_BOUNDS = {"minimum": ("exclusiveMinimum", 1), "maximum": ("exclusiveMaximum", -1)}
# llguidance reads numbers as doubles, and spells ranges with 64-bit integers.
_LARGEST_EXACT, _LARGEST_BOUND = 2**53, 2**63 - 1
# A double holds any 15 digits. The least step, away from zero, is 1e-22.
_DIGITS = decimal.Context(prec=15, Emin=-8)


def enforceable(text: str) -> JsonObject:
    """The schema that the text is, or one a little narrower."""
    root = json.loads(text)
    for schema in _subschemas(root):
        _check_constants([schema.get("const"), schema.get("enum")])
        if "type" in schema and schema.get("nullable") is True:
            schema["type"] = types(schema)
        for key in _BOUNDS:
            _mend_bound(schema, key)
    return root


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


def _subschemas(root: Any) -> Iterator[JsonObject]:
    """Each object that stands where a schema does, once. Any other is data, whatever its keys."""
    pending, seen = [root], set()
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            pending += [x for key in _NESTING for x in as_list(schema.get(key))]
            for named in map(schema.get, _NAMING):
                pending += named.values() if isinstance(named, dict) else ()
            pending.append(resolve(root, schema.get("$ref")))


def _check_constants(pending: list[Any]) -> None:
    while pending:
        match pending.pop():
            case list(values):
                pending += values
            case dict(members):
                pending += members.values()
            case int(x) if abs(x) > _LARGEST_EXACT:
                raise InputError(f"{x} would be rounded, as it is beyond 2**53; make it a string")


def _mend_bound(schema: JsonObject, key: str) -> None:
    exclusive, inward = _BOUNDS[key]
    # In draft 4 and OpenAPI 3.0, the exclusive keyword is a flag on the inclusive one.
    if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and key in schema:
        schema[exclusive] = schema.pop(key)
    bounds = [x for x in (key, exclusive) if x in schema]
    # llguidance refuses a bound that is no number.
    if bounds and all(type(schema[x]) in (int, float) for x in bounds):
        tightest = max((inward * schema.pop(x), x == exclusive) for x in bounds)
        bound, is_exclusive = _lower_bound(*tightest)
        schema[exclusive if is_exclusive else key] = inward * bound


def _lower_bound(bound: float, is_exclusive: bool) -> tuple[float, bool]:
    """A bound under which llguidance allows nothing that the given one forbids."""
    if not bound < _LARGEST_BOUND:
        raise InputError("a range that lies beyond 2**63 cannot be enforced")
    if abs(bound) >= 10 ** (_DIGITS.prec - 1):
        bound = max(bound, -_LARGEST_BOUND)
        return _double_from(math.floor(bound) + 1 if is_exclusive else math.ceil(bound)), False
    # llguidance allows such a bound itself if an upper one, in any schema, is less than 1 away.
    if is_exclusive and bound >= 0 and bound % 1 == 0:
        return float(_DIGITS.next_plus(decimal.Decimal(bound))), False
    return bound, is_exclusive


def _double_from(least: int) -> int:
    """llguidance takes a double's exact value for integers, and its shortest digits otherwise."""
    double = float(least)
    while min(int(double), int(decimal.Decimal(repr(double)))) < least:
        double = math.nextafter(double, math.inf)
    return int(double)
