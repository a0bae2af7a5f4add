"""What comes in: a JSON object, each field of which is either used or refused."""

import json
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.fields import Check, show

_NOUNS: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}


def a(kind: type) -> Check:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise InputError(f"{name} must be {_NOUNS[kind]}, not {show(value)}")
        return value

    return check


class RequestBody:
    """A field that is null counts as absent."""

    def __init__(self, fields: Any, path: str = "") -> None:
        given = a(dict)(path or "the body", fields)
        self._left = {name: value for name, value in given.items() if value is not None}
        self._prefix = path and f"{path}."

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, check: Check | None = None, default: Any = None) -> Any:
        if (value := self._left.pop(name, None)) is None:
            return default
        return check(self._prefix + name, value) if check else value

    def need(self, name: str, check: Check | None = None) -> Any:
        if name not in self:
            raise InputError(f"{self._prefix}{name} is required")
        return self.take(name, check)

    def inner(self, name: str) -> "RequestBody":
        return RequestBody(self.take(name, default={}), self._prefix + name)

    def close(self, **neutral: Any) -> None:
        """Refuses the fields that were not taken, but for those with a value that asks nothing."""
        for name, value in self._left.items():
            if name not in neutral:
                raise InputError(f"the field {show(self._prefix + name)} is not supported")
            if value != neutral[name]:
                only = json.dumps(neutral[name])
                raise InputError(f"{self._prefix}{name} can only be {only}, not {show(value)}")


def parse(raw: bytes) -> RequestBody:
    with error_context("the body is not valid JSON"):
        fields = json.loads(raw)
        # Python reads NaN and lone surrogates, which JSON and UTF-8 cannot write.
        json.dumps(fields, allow_nan=False, ensure_ascii=False).encode()
    return RequestBody(fields)
