"""Arguments that hold an item for each of several prompts."""

from collections import abc
from typing import Any

from fnllm.errors import InputError
from fnllm.fields import show
from fnllm.requests.sequence import Sequence


def as_list(name: str, items: Any) -> list[Any]:
    if isinstance(items, str | bytes | abc.Mapping) or not isinstance(items, abc.Iterable):
        raise InputError(f"{name} must be a list, not {show(items)}")
    return list(items)


def one_each(name: str, value: Any, prompts: list[Any]) -> abc.Sequence[Any]:
    """Takes a single value for all the prompts, or a list with a value for each."""
    each = value if isinstance(value, list | tuple) else [value] * len(prompts)
    if len(each) != len(prompts):
        raise InputError(f"there are {len(prompts)} prompts, but {len(each)} {name}")
    return each


def prepare_each(
    prepare: abc.Callable[[int, Any], list[Sequence]], items: list[Any]
) -> list[Sequence]:
    """Says which item is at fault, where there are several."""
    sequences = []
    for i, item in enumerate(items):
        try:
            sequences += prepare(i, item)
        except InputError as error:
            raise InputError(f"item {i}: {error}" if len(items) > 1 else str(error)) from None
    return sequences
