"""Rewrites the JSON Schemas that llguidance would refuse, or not enforce as they are meant."""

import decimal
import json
import math
from typing import Any

from fnllm.errors import InputError
from fnllm.sampling import constraints, object_keys, string_formats
from fnllm.sampling.schema_tree import as_list, in_place, subschemas, types
from fnllm.validation import JsonObject

# They describe a value and do not constrain it, so they need not count towards a grammar's size.
_ANNOTATIONS = "title", "description", "default", "examples", "example", "$comment"
# How zod's pattern for an email address begins. The format forbids the same.
_EMAIL_LOOKAHEAD = r"(?!\.)(?!.*\.\.)"
# Each bound's exclusive form, and the direction in which the allowed numbers lie.
_BOUNDS = {"minimum": ("exclusiveMinimum", 1), "maximum": ("exclusiveMaximum", -1)}
# llguidance reads numbers as doubles, and spells ranges with 64-bit integers.
_LARGEST_EXACT, _LARGEST_BOUND = 2**53, 2**63 - 1
# A double holds any 15 digits. The least step, away from zero, is 1e-22.
_DIGITS = decimal.Context(prec=15, Emin=-8)


def enforceable(text: str) -> JsonObject:
    """The schema that the text is, or one a little narrower."""
    root = json.loads(text)
    for schema in subschemas(root, root):
        _drop_annotations(schema)
    constraints.check("the schema", {"json": root})  # Which bounds the work below.
    for schema in list(subschemas(root, root)):
        object_keys.replace_property_names(schema, root)
    object_keys.close_objects(root)
    for schema in list(subschemas(root, root)):
        _rewrite_string(schema)
        _rewrite_array(schema)
        _rewrite_union(schema, root)
        _check_constants([schema.get("const"), schema.get("enum")])
        if "type" in schema and schema.get("nullable") is True:
            schema["type"] = types(schema)
        for key in _BOUNDS:
            _rewrite_bound(schema, key)
    return root


def _drop_annotations(schema: JsonObject) -> None:
    """Clients write null for a keyword that they did not set."""
    for key, value in list(schema.items()):
        if key in _ANNOTATIONS or (value is None and key not in ("const", "enum")):
            del schema[key]


def _rewrite_string(schema: JsonObject) -> None:
    format, pattern = schema.get("format"), schema.get("pattern")
    if format == "email" and isinstance(pattern, str):
        schema["pattern"] = pattern.replace(_EMAIL_LOOKAHEAD, "")
    if isinstance(format, str) and format not in string_formats.STANDARD:
        del schema["format"]
        if expression := string_formats.PATTERNS.get(format):
            schema["allOf"] = [*as_list(schema.get("allOf")), {"pattern": f"^({expression})$"}]


def _rewrite_array(schema: JsonObject) -> None:
    if schema.pop("uniqueItems", False) and schema.get("maxItems") not in (0, 1):
        raise InputError("no grammar can enforce uniqueItems; ask for a list in place of a set")


def _rewrite_union(schema: JsonObject, root: JsonObject) -> None:
    if isinstance(branches := schema.get("anyOf"), list):
        # zod writes "undefined" as a branch that nothing fits.
        branches = [x for x in branches if x != {"not": {}}]
        if any(isinstance(x, dict) and x.get("type") == "number" for x in branches):
            # Some releases of pydantic also allow a Decimal as text, by a pattern that looks ahead.
            branches = [x for x in branches if not _looks_ahead(x)]
        schema["anyOf"] = branches
    if isinstance(branches := schema.get("oneOf"), list) and len(branches) > 1:
        # If a tag may be left out, two branches overlap, and a reader cannot tell them apart.
        first, *others = [_tags(x, root) for x in branches]
        tags = [name for name in first if all(name in x for x in others)]
        tags = [name for name in tags if any(x[name] != first[name] for x in others)]
        if tags:
            schema["required"] = list(dict.fromkeys([*as_list(schema.get("required")), *tags]))


def _looks_ahead(schema: Any) -> bool:
    return isinstance(schema, dict) and "(?!" in str(schema.get("pattern"))


def _tags(schema: Any, root: JsonObject) -> dict[str, Any]:
    """The properties whose values are listed, with those values."""
    tables = [x.get("properties") for x in in_place(schema, root)]
    return {
        name: part.get("enum", [part.get("const")])
        for table in tables
        if isinstance(table, dict)
        for name, value in table.items()
        for part in in_place(value, root)
        if "const" in part or "enum" in part
    }


def _check_constants(pending: list[Any]) -> None:
    while pending:
        match pending.pop():
            case list(values):
                pending += values
            case dict(members):
                pending += members.values()
            case int(x) if abs(x) > _LARGEST_EXACT:
                raise InputError(f"{x} would be rounded, as it is beyond 2**53; make it a string")


def _rewrite_bound(schema: JsonObject, key: str) -> None:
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
