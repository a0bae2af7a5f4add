"""Lark for a string without quotes or escapes, which llguidance's `%json` cannot write."""

import re
from collections.abc import Iterator
from typing import Any

from fnllm.server.tool_calls.alternatives import Alternative
from fnllm.server.tool_calls.values import Schema, literal
from fnllm.validation import integer, show

ANY, NOTHING = "/(?s:.*)/", r"/[^\s\S]/"

_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"({_YEAR}-({_DAY})|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?(Z|[+-]{_MINUTE})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_BYTE, _HEX = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9a-fA-F]"
_URI_CHARACTER = rf"([\w.~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_URI_PATH, _URI_QUERY = f"(/{_URI_CHARACTER}*)*", f"({_URI_CHARACTER}|[/?])*"


def _hextets(most: int) -> str:
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


# Those that llguidance enforces in JSON, less rare forms such as a leap second.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}"
    + "".join(f"|{_hextets(n)}::{_hextets(7 - n)}" for n in range(8)),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//({_HOST}(:\d+)?)?|/?{_URI_CHARACTER}+){_URI_PATH}"
    rf"(\?{_URI_QUERY})?(#{_URI_QUERY})?",
    "unknown": "(?s:.*)",
}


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
        if (format := str(schema["format"])) not in _FORMATS:
            raise ValueError(f"the format {show(format)} is unknown")
        yield _regex(_FORMATS[format])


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
