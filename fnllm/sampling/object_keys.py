"""Which keys the objects of a JSON Schema may have, in keywords that llguidance enforces."""

import collections
import re
from typing import Any

from fnllm.sampling.schema_tree import as_list, in_place, resolve, subschemas
from fnllm.sampling.string_formats import PATTERNS
from fnllm.validation import JsonObject

_REPEATED_CLASS = re.compile(r"\^(\[(?:\\.|[^\]\\])*\]|\\[dw]|\.)([*+])\$")
_OF_KEYS = {"enum", "const", "pattern", "format", "minLength", "maxLength"}


def replace_property_names(schema: JsonObject, root: JsonObject) -> None:
    """A `propertyNames` that no other keywords can express stays, and llguidance refuses it."""
    if (names := schema.get("propertyNames", False)) is False:
        return
    parts = in_place(names, root)
    found = [x for part in parts for x in part.items() if x[0] not in ("type", "$ref", "allOf")]
    rules, values = dict(found), schema.get("additionalProperties", True)
    if rules.get("format") not in PATTERNS:
        rules.pop("format", None)
    patterns = schema.get("patternProperties", {})
    if len(dict(found)) < len(found) or not rules.keys() <= _OF_KEYS:
        return
    if rules:
        if schema.get("properties") or len(patterns) + ("pattern" in rules) > 1:
            return
        if patterns:
            [(rules["pattern"], values)] = patterns.items()
        if rules.keys() in ({"enum"}, {"const"}):
            listed = as_list(rules.get("enum", rules.get("const")))
            schema["properties"] = {x: values for x in listed if isinstance(x, str)}
        elif pattern := _as_pattern(rules):
            schema["patternProperties"] = {pattern: values}
        else:
            return
        schema["additionalProperties"] = False
    del schema["propertyNames"]


def _as_pattern(rules: JsonObject) -> str | None:
    least, most = rules.get("minLength", 0), rules.get("maxLength", "")
    others = rules.keys() - {"minLength", "maxLength"}
    if not others:
        return f"^(?s:.{{{least},{most}}})$"
    if others == {"pattern"} and (match := _REPEATED_CLASS.fullmatch(rules["pattern"])):
        return f"^{match[1]}{{{max(least, int(match[2] == '+'))},{most}}}$"
    if rules.keys() == {"format"}:
        return f"^({PATTERNS[rules['format']]})$"
    return rules["pattern"] if rules.keys() in ({"pattern"}, {"pattern", "format"}) else None


def close_objects(root: JsonObject) -> None:
    """An object that lists its keys, and says nothing of others, gets no others.

    Where several schemas apply to one object, as under `allOf`, the outermost gets all their keys.
    """
    schemas = list(subschemas(root, root))
    combining = {id(x) for x in schemas if _combines(x, root)}
    inner = {id(y) for x in schemas if id(x) in combining for y in _inner(x, root)}
    closings = []
    for schema in schemas:
        is_outermost = id(schema) in combining or id(resolve(root, schema.get("$ref"))) in inner
        parts = in_place(schema, root) if is_outermost else [schema]
        if id(schema) not in inner and _lists_its_keys(parts):
            keys = [key for x in parts for key in _members(x) if isinstance(key, str)]
            closings.append((schema, keys))
    for schema, keys in closings:
        schema["properties"] = dict.fromkeys(keys, True) | schema.get("properties", {})
        schema["additionalProperties"] = False


def _lists_its_keys(parts: list[JsonObject]) -> bool:
    outermost, *rest = parts
    if any(x.keys() & {"additionalProperties", "propertyNames"} for x in parts):
        return False
    if any("patternProperties" in x for x in rest):
        return False
    if "patternProperties" in outermost:  # llguidance wants no listed key to match a pattern.
        return not rest and "required" not in outermost
    keys = {key for x in parts for key in _members(x)}
    is_enough = all(x.get("minProperties", 0) <= len(keys) for x in parts)
    return is_enough and any(isinstance(x.get("properties"), dict) for x in parts)


def _members(schema: JsonObject) -> dict[Any, Any]:
    """The schemas of its keys, and under the key None, those of its items."""
    properties = schema.get("properties")
    members: dict[Any, Any] = dict(properties) if isinstance(properties, dict) else {}
    required = [x for x in as_list(schema.get("required")) if isinstance(x, str)]
    members |= {x: True for x in required if x not in members}
    items = [*as_list(schema.get("items")), *as_list(schema.get("prefixItems"))]
    return members | ({None: {"anyOf": items}} if items else {})


def _conjuncts(schema: JsonObject, root: JsonObject) -> list[list[dict[Any, Any]]]:
    """For each thing that a value must fit, the members that its parts describe, if any."""
    nested = [*as_list(schema.get("allOf")), resolve(root, schema.get("$ref"))]
    nested += [{key: schema[key]} for key in ("anyOf", "oneOf") if key in schema]
    groups = [[schema], *(in_place(x, root) for x in nested)]
    described = ([x for x in map(_members, parts) if x] for parts in groups)
    return [x for x in described if x]


def _combines(schema: JsonObject, root: JsonObject) -> bool:
    return schema.keys() != {"$ref"} and len(_conjuncts(schema, root)) > 1


def _inner(schema: JsonObject, root: JsonObject) -> list[JsonObject]:
    """The schemas that describe only a part of some object, and so must stay open."""
    described = collections.defaultdict[Any, dict[int, list[Any]]](dict)
    for i, conjunct in enumerate(_conjuncts(schema, root)):
        for key, value in (x for members in conjunct for x in members.items()):
            if isinstance(value, dict):
                described[key].setdefault(i, []).append(value)
    twice = [{"allOf": x} for each in described.values() if len(each) > 1 for x in each.values()]
    return [*in_place(schema, root)[1:], *subschemas({"allOf": twice}, root)]
