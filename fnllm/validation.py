"""Checks of the values that users give, each of which fails with one line that names the value."""

import contextlib
import json
import numbers
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fnllm.errors import InputError

INT_MAX = 2**31 - 1
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_MOST_BYTES = 2**52

JsonObject = dict[str, Any]
# Takes a field's name and value; returns the value in its normal form, or raises `InputError`.
Check = Callable[[str, object], Any]


def scalar(value: object) -> Any:
    """Python's value for a NumPy or JAX scalar. Anything else, a tracer too, is left as it is."""
    if getattr(value, "shape", None) == ():
        with contextlib.suppress(TypeError):
            return np.asarray(value).item()
    return value


def integer(low: int, high: int = INT_MAX) -> Check:
    return _bounded(numbers.Integral, int, "an integer", low, high)


def number(low: float, high: float) -> Check:
    return _bounded(numbers.Real, float, "a number", low, high)


def _bounded(kind: type, convert: type, noun: str, low: float, high: float) -> Check:
    def check(name: str, given: object) -> float:
        value = scalar(given)
        if isinstance(value, bool) or not issubclass(type(value), kind) or not low <= value <= high:
            raise InputError(f"{name} must be {noun} from {low} to {high}, not {show(value)}")
        return convert(value)

    return check


def size(least: int) -> Check:
    """Accepts a number of bytes, or text such as `8GiB`."""

    def check(name: str, value: object) -> int:
        amount = scalar(value)
        if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
            digits, prefix, binary = match.groups()
            power = " kmgt".index((prefix or " ").lower())
            amount = float(digits) * (1024 if binary else 1000) ** power
        # Less than a byte is more likely meant as a share of the memory than as none of it.
        if not is_number(amount) or not least <= amount <= _MOST_BYTES or 0 < amount < 1:
            forms = f"a size such as 8GiB, from {least} B to 4096TiB"
            raise InputError(f"{name} must be {forms}, not {show(value)}")
        return int(amount)

    return check


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def one_of(*choices: object) -> Check:
    def check(name: str, value: object) -> object:
        value = scalar(value)
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise InputError(f"{name} must be one of {list(choices)}, not {show(value)}")
        return value

    return check


boolean = one_of(True, False)


def instance_of(kind: type[str | list | dict]) -> Check:
    noun = {str: "a string", list: "a list", dict: "an object"}[kind]

    def check(name: str, value: object) -> object:
        if not isinstance(value, kind):
            raise InputError(f"{name} must be {noun}, not {show(value)}")
        return value

    return check


def as_list(name: str, items: Any) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError(f"{name} must be a list, not {show(items)}")
    return list(items)


def one_each(name: str, value: Any, prompts: list[Any]) -> Sequence[Any]:
    """Takes a single value for all the prompts, or a list with a value for each."""
    each = value if isinstance(value, list | tuple) else [value] * len(prompts)
    if len(each) != len(prompts):
        raise InputError(f"there are {len(prompts)} prompts, but {len(each)} {name}")
    return each


def show(value: object) -> str:
    """A user's value, short and on one line."""
    return " ".join(reprlib.repr(value).splitlines())


def literal(text: str) -> Any:
    """The value that a flag's text stands for."""
    for parse in int, float, json.loads:
        try:
            return parse({"True": "true", "False": "false"}.get(text, text))
        except (ValueError, RecursionError):
            continue
    return text  # The option's own check says what is wrong with it.
