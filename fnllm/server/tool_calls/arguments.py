"""What a way of writing a call's arguments must do, and the commonest way, which is JSON."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any, Protocol

from fnllm.inputs.marked_text import AddedTokens, unmarked
from fnllm.server.tool_calls.lark import LarkBuilder, matching
from fnllm.server.tool_calls.values import Schema, dump, load
from fnllm.validation import show

_PLAIN = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_PLAIN |= {"$schema", "x-guidance"}


@dataclasses.dataclass(frozen=True)
class Quotes:
    """Between these, no tag ends the call."""

    opening: str
    closings: tuple[str, ...]
    escapes: tuple[str, ...] = ()

    @classmethod
    def escaped(cls, mark: str) -> "Quotes":
        """No such string spans lines, so a missing quote does not swallow the next call."""
        return cls(mark, (mark, "\n"), ("\\\\", f"\\{mark}"))


class ArgumentSyntax(Protocol):
    @property
    def quotes(self) -> tuple[Quotes, ...]: ...

    def read(self, text: str, start: int, schema: Schema, added: AddedTokens) -> tuple[str, int]:
        """The arguments as JSON, and where they end in the marked text. Raises ValueError."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        """As the family's chat template would."""

    def expression(self, schema: Schema, lark: LarkBuilder) -> str:
        """For only such text as `read` turns into arguments that fit. Raises ValueError."""


class JsonArguments:
    quotes = (Quotes.escaped('"'),)

    def read(self, text: str, start: int, schema: Schema, added: AddedTokens) -> tuple[str, int]:
        written, end = json_object(text, start)
        load(written)
        return written, end

    def write(self, arguments: Mapping[str, Any]) -> str:
        return dump(arguments)

    def expression(self, schema: Schema, lark: LarkBuilder) -> str:
        return matching(schema)


def json_object(text: str, start: int) -> tuple[str, int]:
    """The one that begins there, as it is written, and its end."""
    if not text.startswith("{", start):
        raise ValueError("no object begins here")
    _, end = json.JSONDecoder().raw_decode(text, start)
    return unmarked(text[start:end]), end


def parameters(schema: Schema, key_pattern: str) -> list[tuple[str, Any, bool]]:
    """Each one's name and schema, and whether it is required, for a syntax that lists them."""
    required, rest = schema.get("required", []), schema.get("additionalProperties", {})
    listed = dict(schema.get("properties", {}))
    listed |= {key: rest for key in required if key not in listed}
    obstacles = [key for key in schema if key not in _PLAIN]
    obstacles += [k for k, x in listed.items() if x is False or not re.fullmatch(key_pattern, k)]
    if obstacles:
        raise ValueError(f"its parameters have {show(obstacles[0])}")
    return [(key, value, key in required) for key, value in listed.items()]


def loosely(text: str, added: AddedTokens) -> str:
    """A regular expression for the marked text, with any whitespace between its words."""
    return r"\s*".join(map(re.escape, added.mark(text).split()))
