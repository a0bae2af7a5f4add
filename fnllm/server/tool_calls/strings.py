"""Lark for a string without quotes or escapes, which llguidance's `%json` cannot write."""

import re
from collections.abc import Iterator
from typing import Any

from fnllm.sampling.string_formats import STANDARD
from fnllm.server.tool_calls.alternatives import Alternative
from fnllm.server.tool_calls.lark import ANY, literal
from fnllm.server.tool_calls.values import Schema
from fnllm.validation import integer, show

_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)


def expression(alternative: Alternative) -> str:
    """Part of a terminal, for the strings that fit. Raises ValueError for a bad keyword."""
    options = [x for part in alternative.parts for x in _terms(part)]
    if alternative.values is not None:
        listed = (literal(x) for x in alternative.values if isinstance(x, str))
        options.append(f"({' | '.join(listed)})")
    return " & ".join(options) or ANY


def _terms(schema: Schema) -> Iterator[str]:
    if "minLength" in schema:
        yield f"/(?s:.{{{integer(0)('minLength', schema['minLength'])},}})/"
    if "maxLength" in schema:
        yield f"/(?s:.{{0,{integer(0)('maxLength', schema['maxLength'])}}})/"
    if "pattern" in schema:
        yield _regex(_searching(schema["pattern"]))
    if "format" in schema:
        yield _regex(STANDARD[schema["format"]])


def _searching(pattern: Any) -> str:
    """A schema's pattern may match anywhere, and Lark's must match the whole."""
    if not isinstance(pattern, str):
        raise ValueError(f"pattern must be a string, not {show(pattern)}")
    operators = _ESCAPE_OR_CLASS.sub(lambda x: {r"\A": "^", r"\z": "$"}.get(x[0], ""), pattern)
    before, after = ("" if anchor in operators else "(?s:.*)" for anchor in "^$")
    return f"{before}(?:{pattern}){after}"


def _regex(pattern: str) -> str:
    import llguidance

    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"  # JSON Schema's \d and \w are ASCII.
