"""What the readers of traces share: a row, and its names and numbers as people write them."""

import decimal
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from fnllm.errors import InputError
from fnllm.fields import integer
from fnllm.tools.workloads.workload import MAX_LENGTH

_NUMBER = re.compile(r"[+-]?\d{1,20}(\.\d{0,20})?([eE][+-]?\d\d?)?")
_MAYBE_THOUSANDS = re.compile(r"\+?\d{1,3}[.,]\d{3}")
# An output of 0 tokens is refused too, as the engine cannot run it and it has no first token.
# The conversation traces of Mooncake and of Azure (2023) have none.
_LENGTH = integer(1, MAX_LENGTH)


class WorkloadRow(NamedTuple):
    line: int  # From 1.
    ticks: float  # In the format's own unit, so that differences are exact.
    input_length: int
    output_length: int
    block_ids: Sequence[int] = ()


@functools.lru_cache(256)
def indices_of(names: tuple[str, ...], wanted: tuple[str, ...]) -> dict[str, int]:
    """Where each of `wanted` is among `names`, if at all, ignoring case, spaces and underscores."""
    plain = [_plain(name) for name in names]
    if twice := [name for name in wanted if plain.count(_plain(name)) > 1]:
        raise InputError(f"{twice[0]} is given twice")
    return {name: plain.index(_plain(name)) for name in wanted if _plain(name) in plain}


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def required(name: str, value: Any) -> Any:
    if value is None or value == "":
        raise InputError(f"{name} is missing")
    return value


def to_length(name: str, value: Any) -> int:
    number = to_integer(name, required(name, value))
    return number if type(number) is int and 0 < number <= MAX_LENGTH else _LENGTH(name, number)


def to_integer(name: str, value: Any) -> Any:
    """The integer that 374.0, "374" or "3.74E+02" stands for. Anything else is left as it is."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if not isinstance(value, str):
        return value
    if _MAYBE_THOUSANDS.fullmatch(text := value.strip()):
        raise InputError(f"{name} is {text}, which may or may not mean thousands; use only digits")
    if _NUMBER.fullmatch(text) and (exact := decimal.Decimal(text)) == int(exact):
        return int(exact)
    return value
