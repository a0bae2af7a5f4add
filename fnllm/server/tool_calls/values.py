"""JSON as tool calls need it: read strictly, and kept as written."""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

Schema = Mapping[str, Any]

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PUNCTUATION = re.compile(r"\s*[{:,]?\s*")


def dump(value: Any) -> str:
    """As the templates' `tojson` writes it."""
    return json.dumps(value, ensure_ascii=False)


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


def _next_value(text: str, position: int) -> int:
    return next(_PUNCTUATION.finditer(text, position)).end()


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
