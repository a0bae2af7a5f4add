"""Mends the JSON Schemas that llguidance would accept, and then not enforce."""

import json
import math
from typing import Any

from fnllm.errors import InputError

_BOUNDS = {
    "exclusiveMinimum": (1, "maximum", "exclusiveMaximum"),
    "exclusiveMaximum": (-1, "minimum", "exclusiveMinimum"),
}


def enforceable(text: str) -> dict[str, Any]:
    """The schema that the text is, or one a little narrower."""
    return json.loads(text, object_hook=_mended)


def _mended(schema: dict[str, Any]) -> dict[str, Any]:
    listed = schema.get("enum")
    for x in schema.get("const"), *(listed if isinstance(listed, list) else ()):
        if isinstance(x, int) and abs(x) > 2**53:
            raise InputError(f"{x} would be rounded, as it is beyond 2**53; make it a string")
    return schema | _moved_bounds(schema)


def _moved_bounds(schema: dict[str, Any]) -> dict[str, float]:
    """llguidance lets a whole exclusive bound through if the other bound is less than 1 away."""
    numbers, moved = {k: x for k, x in schema.items() if isinstance(x, int | float)}, {}
    for key, (inward, *others) in _BOUNDS.items():
        if key in numbers and numbers[key] % 1 == 0:
            gaps = [inward * (numbers[x] - numbers[key]) for x in others if x in numbers]
            if 0 < (gap := min(gaps, default=1)) < 1:
                digits = 6 - math.floor(math.log10(gap))
                moved[key] = round(numbers[key] + inward * 10.0**-digits, digits)
    return moved
