"""Checks of what users give, each of which fails with one line that names the value.

First come the checks of single values, and then the pydantic models of options that use them. An
option is declared once, with `option`. That makes its keyword, its check and its flag.
"""

import contextlib
import dataclasses
import functools
import json
import numbers
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar, dataclass_transform

import numpy as np
import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import core_schema

from fnllm.errors import InputError

T = TypeVar("T")
Given = TypeVar("Given")

_CONFIG = pydantic.ConfigDict(extra="forbid", validate_default=True)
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


class Requirement(NamedTuple):
    """What the other options must be for an option to have an effect."""

    holds: Callable[[Any], object]
    otherwise: str


@dataclasses.dataclass(frozen=True)
class Checked:
    """Validates a field by a check, in place of its annotation. None stands for the default."""

    check: Check
    default: object = None
    needs: Requirement | None = None

    def __get_pydantic_core_schema__(self, *_: object) -> core_schema.CoreSchema:
        def validate(value: object, info: core_schema.ValidationInfo) -> object:
            value = self.default if value is None else value
            return None if value is None else self.check(info.field_name or "", value)

        return core_schema.with_info_plain_validator_function(validate)


class Converted(Generic[Given, T]):
    """Tells editors that an option is `Given` in one form, and then read in another."""

    if TYPE_CHECKING:

        def __get__(self, options: object, owner: object = None) -> T: ...
        def __set__(self, options: object, value: Given) -> None: ...


def option(default: object, check: Check, help: str, needs: Requirement | None = None) -> Any:
    field = FieldInfo(default=default, description=help)
    field.metadata.append(Checked(check, default, needs))
    return field


def declared(options: type) -> dict[str, FieldInfo]:
    """The fields of an `Options` class or of an `options_dataclass`."""
    return vars(options)["__pydantic_fields__"]


def check_of(field: FieldInfo) -> Checked:
    return field.metadata[-1]


class Options(pydantic.BaseModel, frozen=True):
    """Knows which options were given, and refuses those that would be ignored."""

    model_config = _CONFIG | pydantic.ConfigDict(defer_build=True)  # For a quicker import.

    if not TYPE_CHECKING:  # Where editors show the fields.

        def __init__(self, /, **given: object) -> None:
            known = declared(type(self))
            stated = {k: x for k, x in given.items() if x is not None or k not in known}
            _with_one_line_errors(super().__init__, known, stated)

    def model_post_init(self, context: object, /) -> None:
        for name, field in declared(type(self)).items():
            needs = check_of(field).needs
            if needs and self.given().get(name, "") != "" and not needs.holds(self):
                raise InputError(f"{name} has no effect with {needs.otherwise}")

    def given(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name in self.model_fields_set}

    def replace(self, **changes: object) -> Self:
        return type(self)(**self.given() | changes)


@dataclass_transform(kw_only_default=True, frozen_default=True)
def options_dataclass(cls: type[T]) -> type[T]:
    """For public classes of options, on which users call `dataclasses.replace` and `asdict`."""
    made = pydantic.dataclasses.dataclass(cls, config=_CONFIG, frozen=True, kw_only=True)
    validate = made.__init__

    @functools.wraps(validate)
    def init(self: T, **given: object) -> None:
        _with_one_line_errors(functools.partial(validate, self), declared(made), given)

    made.__init__ = init  # type: ignore[method-assign,assignment]
    return made  # type: ignore[return-value]


def one_line(
    error: pydantic.ValidationError, whole: str, within: tuple[str, ...] = ()
) -> InputError:
    """The first thing that is wrong. `whole` names the input, and `within` is the path to it."""
    first = error.errors()[0]
    *parents, name = *within, *map(str, first["loc"] or [""] * (not within))
    path, cause = ".".join([*parents, name]), first.get("ctx", {}).get("error")
    if isinstance(cause, InputError):  # A check knows its field's name, and not the path.
        return InputError(".".join([*parents, str(cause)]))
    messages = {
        "missing": f"{path} is required",
        "extra_forbidden": f"the field {show(path)} is not supported",
        "model_type": f"{path or whole} must be an object, not {show(first['input'])}",
    }
    return InputError(messages.get(first["type"], f"{path or whole}: {first['msg']}"))


def refuse_unknown(given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"unknown option {show(name)}; the options are: {', '.join(known)}")


def _with_one_line_errors(
    init: Callable[..., None], known: Collection[str], given: dict[str, object]
) -> None:
    refuse_unknown(given, known)
    try:
        init(**given)
    except pydantic.ValidationError as error:
        raise one_line(error, "the options") from None
