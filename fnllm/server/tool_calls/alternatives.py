"""A JSON Schema as a flat list of alternatives, with its unions and references expanded."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from fnllm.sampling import schema_tree
from fnllm.server.tool_calls.values import Schema

MOST_STEPS = 100_000  # Unions multiply, so a short schema can have very many alternatives.

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


@dataclasses.dataclass(frozen=True)
class Alternative:
    """One choice in each union. A value must fit the own keywords of all of its `parts`."""

    parts: tuple[Schema, ...]

    @functools.cached_property
    def values(self) -> list[Any] | None:
        """Those that its `enum` and `const` leave, if it has any."""
        lists = [x["enum"] if isinstance(x["enum"], list) else [] for x in self._with("enum")]
        lists += [[x["const"]] for x in self._with("const")]
        if not lists:
            return None
        return [x for x in lists[0] if all(_is_among(x, other) for other in lists[1:])]

    @functools.cached_property
    def types(self) -> set[str]:
        types = set(_TYPES.values() if self.values is None else map(_type_of, self.values))
        for part in self._with("type"):
            named = set(map(str, schema_tree.types(part)))
            types &= named | {"integer"} if "number" in named else named
        return types

    @property
    def is_nullable(self) -> bool:
        return any(x.get("nullable") is True for x in self.parts)

    def admits(self, value: Any) -> bool:
        """Going by types and listed values alone."""
        is_listed = self.values is None or _is_among(value, self.values)
        return is_listed and _type_of(value) in self.types

    def _with(self, keyword: str) -> list[Schema]:
        return [x for x in self.parts if keyword in x]


def alternatives(schema: Any, root: Schema) -> list[Alternative]:
    """Raises ValueError if there are too many."""
    expanded: list[Alternative] = []
    # The parts so far, and the schemas still to add, each with the references that led to it.
    stack: list[tuple[tuple[Schema, ...], list[tuple[Any, tuple[Any, ...]]]]]
    stack, steps = [((), [(schema, ())])], 0
    while stack:
        parts, pending = stack.pop()
        if not pending:
            expanded.append(Alternative(parts))
            continue
        (part, path), *pending = pending
        if part is False or (isinstance(part, Mapping) and part.get("$ref") in path):
            continue
        part = part if isinstance(part, Mapping) else {}
        pending += [(x, path) for x in schema_tree.as_list(part.get("allOf"))]
        if reference := part.get("$ref"):
            # One that leads nowhere stays as a keyword, so that it is not taken for no constraint.
            target = schema_tree.resolve(root, reference)
            target = {"$dynamicRef": reference} if target is None else target
            pending.append((target, (*path, reference)))
        pending += [({"anyOf": part["oneOf"]}, path)] if "oneOf" in part else []
        union = [[(x, path)] for x in schema_tree.as_list(part.get("anyOf"))]
        branches = union if "anyOf" in part else [[]]
        if (steps := steps + len(branches) * (1 + len(parts) + len(pending))) > MOST_STEPS:
            raise ValueError("its schema has too many alternatives")
        stack += [((*parts, part), x + pending) for x in reversed(branches)]
    return expanded


def _type_of(value: Any) -> str:
    return _TYPES[type(value)]


def _is_among(value: Any, values: list[Any]) -> bool:
    """In Python, True equals 1."""
    return any(x == value and isinstance(x, bool) == isinstance(value, bool) for x in values)
