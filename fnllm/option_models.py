"""pydantic models whose fields use the checks in `validation.py`, and whose errors are one line.

An option is declared once, with `option`. That makes its keyword, its check and its flag.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar, dataclass_transform

import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import core_schema

from fnllm.errors import InputError
from fnllm.validation import Check, show

T = TypeVar("T")
Given = TypeVar("Given")

_CONFIG = pydantic.ConfigDict(extra="forbid", validate_default=True)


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

    def validate(self, name: str, value: object) -> object:
        value = self.default if value is None else value
        return None if value is None else self.check(name, value)

    def __get_pydantic_core_schema__(self, *_: object) -> core_schema.CoreSchema:
        return core_schema.with_info_plain_validator_function(
            lambda value, info: self.validate(info.field_name or "", value)
        )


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


def with_changes(options: T, **changes: object) -> T:
    """`dataclasses.replace` for an `options_dataclass`. It checks only the changes, for speed."""
    new, fields = copy.copy(options), declared(type(options))
    vars(new).update(
        {name: check_of(fields[name]).validate(name, x) for name, x in changes.items()}
    )
    new.__post_init__()  # type: ignore[attr-defined]
    return new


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
