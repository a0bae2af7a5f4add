"""What comes in: a JSON object, each field of which is either used or refused."""

import json
from typing import Annotated, Self

import pydantic

from fnllm.errors import InputError, error_context
from fnllm.fields import JsonObject, boolean, instance_of, show
from fnllm.validation import Checked, one_line, option

Flag = Annotated[bool, Checked(boolean)]
Text = Annotated[str, Checked(instance_of(str))]
JsonList = Annotated[list, Checked(instance_of(list))]
JsonDict = Annotated[JsonObject, Checked(instance_of(dict))]


def only(allowed: object) -> object:
    """A field of OpenAI's or vLLM's that the server lacks, and the value that asks for nothing."""

    def check(name: str, value: object) -> object:
        if value != allowed:
            raise InputError(f"{name} can only be {json.dumps(allowed)}, not {show(value)}")
        return value

    return option(allowed, check, "")


class RequestBody(pydantic.BaseModel, extra="forbid", defer_build=True):
    @classmethod
    def read(cls, fields: object, *within: str) -> Self:
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            raise one_line(error, "the body", within) from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: object) -> object:
        if isinstance(fields, dict):
            return {name: x for name, x in fields.items() if x is not None}
        return fields


def parse(raw: bytes) -> JsonObject:
    with error_context("the body is not valid JSON"):
        fields = json.loads(raw)
        # Python reads NaN and lone surrogates, which JSON and UTF-8 cannot write.
        json.dumps(fields, allow_nan=False, ensure_ascii=False).encode()
    return instance_of(dict)("the body", fields)
