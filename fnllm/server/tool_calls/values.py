"""JSON as tool calls need it: read strictly, kept as written, and forced by a schema."""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from fnllm.errors import error_context
from fnllm.sampling.schemas import enforceable

Schema = Mapping[str, Any]

_PUNCTUATION = re.compile(r"\s*[{:,]?\s*")
# The spacing of the templates' `tojson`. It also replaces any that a user's schema asks for.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def load(text: str) -> Any:
    """Raises ValueError for all that is not strict JSON."""
    try:
        return json.loads(text, parse_constant=_refuse)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def members(text: str) -> dict[str, str]:
    """An object's values as they were written, so that no number is rounded on its way through."""
    if not isinstance(load(text), dict):
        raise ValueError("the JSON is not an object")
    decoder, parts, end = json.JSONDecoder(), [], text.index("{")
    while text[start := _next_value(text, end)] != "}":
        _, end = decoder.raw_decode(text, start)
        parts.append(text[start:end])
    return dict(zip(map(json.loads, parts[::2]), parts[1::2], strict=True))


def literal(text: str) -> str:
    """The Lark expression for just this text. Lark's strings are JSON's."""
    return json.dumps(text)


def matching(schema: Schema) -> str:
    """The Lark expression for the JSON that fits a schema."""
    with error_context("a schema cannot be enforced"):
        return "%json " + json.dumps(enforceable(json.dumps(schema)) | {"x-guidance": _SPACING})


def _next_value(text: str, position: int) -> int:
    return next(_PUNCTUATION.finditer(text, position)).end()


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
