"""The rows of batch files: requests in, results out."""

import codecs
import dataclasses
import json
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from fnllm import identity
from fnllm.engine.engine import Engine
from fnllm.errors import InputError, error_context
from fnllm.inputs.input_processor import RenderedPrompt
from fnllm.option_models import declared
from fnllm.outputs import Completion
from fnllm.sampling.params import SamplingParams
from fnllm.validation import JsonObject, show

MAX_ROW_BYTES = 2**24

RowId = str | int
RowPrompt = str | list[int] | list[JsonObject]
_PROMPTS = "prompt", "prompt_token_ids", "messages"
_SAMPLING = tuple(declared(SamplingParams))
_TEMPLATE = "tools", "chat_template_kwargs"
_KEYWORDS = *_TEMPLATE, "priority", "cache_salt", "adapter"
_FIELDS = "id", *_PROMPTS, *_SAMPLING, *_KEYWORDS


class RowRequest(NamedTuple):
    line: int  # From 1.
    id: RowId
    number: int  # From 0, not counting blank lines.
    size: int
    prompt: RowPrompt
    params: SamplingParams
    keywords: JsonObject

    @property
    def template_inputs(self) -> list[object]:
        return [self.keywords.get(name) for name in _TEMPLATE]

    def render(self, engine: Engine) -> RenderedPrompt:
        keywords = {k: x for k, x in self.keywords.items() if k in (*_TEMPLATE, "adapter")}
        return engine.render(self.prompt, params=self.params, **keywords)


class BadRow(NamedTuple):
    line: int
    id: RowId | None
    error: str


@dataclasses.dataclass(frozen=True)
class RowReader:
    sampling: JsonObject  # From the flags.
    chat: bool
    adapter: str | None

    def read(self, file: BinaryIO) -> Iterator[RowRequest | BadRow]:
        taken: dict[RowId, int] = {}
        for number, (line, text) in enumerate(_lines(file)):
            id = None
            try:
                fields = _fields(text)
                id = number if fields.get("id") is None else row_id(fields["id"])
                if taken.setdefault(id, line) != line:
                    raise InputError(f"id {show(id)} is also that of line {taken[id]}")
                yield RowRequest(line, id, number, len(text), *self._request(fields))
            except InputError as error:
                yield BadRow(line, id, str(error))

    def _request(self, fields: JsonObject) -> tuple[RowPrompt, SamplingParams, JsonObject]:
        if unknown := [show(name) for name in fields if name not in _FIELDS]:
            known = f"{', '.join(_PROMPTS)}, id, {', '.join(_KEYWORDS)} and the sampling fields"
            raise InputError(f"unknown field {unknown[0]}; a row takes {known}, in lower case")
        stated = ("adapter", self.adapter), *fields.items()
        given: JsonObject = {name: value for name, value in stated if value is not None}
        if len(forms := [name for name in _PROMPTS if name in given]) != 1:
            raise InputError(f"the row needs exactly one of {', '.join(_PROMPTS)}")
        prompt = _prompt(forms[0], given[forms[0]], self.chat)
        params = SamplingParams(**self.sampling | {x: given[x] for x in _SAMPLING if x in given})
        keywords: JsonObject = {name: given[name] for name in _KEYWORDS if name in given}
        if not isinstance(adapter := keywords.get("adapter", ""), str):
            raise InputError(f"adapter must be a Hub name or a folder, not {show(adapter)}")
        return prompt, params, keywords


def _lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank. Of one past the limit, only the start is kept."""
    for line, text in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), 1):
        rest = text
        while len(rest) > MAX_ROW_BYTES and not rest.endswith(b"\n"):
            rest = file.readline(MAX_ROW_BYTES + 1)
        if len(text) > MAX_ROW_BYTES or text.removeprefix(codecs.BOM_UTF8).strip():
            yield line, text


def _fields(text: bytes) -> JsonObject:
    if len(text) > MAX_ROW_BYTES:
        raise InputError(f"the row is longer than {MAX_ROW_BYTES} bytes")
    with error_context("the row is not JSON in UTF-8"):
        fields = json.loads(text.decode("utf-8-sig").rstrip())
    if not isinstance(fields, dict):
        raise InputError(f"the row must be a JSON object, not {show(fields)}")
    return fields


def row_id(value: object) -> RowId:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InputError(f"id must be a string or an integer, not {show(value)}")
    return value


def _prompt(form: str, value: object, chat: bool) -> RowPrompt:
    if form == "prompt":
        if not isinstance(value, str):
            raise InputError(f"prompt must be text, not {show(value)}")
        return as_prompt(value, chat)
    kind, noun = (dict, "objects") if form == "messages" else (int, "integers")
    if not isinstance(value, list) or not value or not all(isinstance(x, kind) for x in value):
        raise InputError(f"{form} must be a list of one or more {noun}, not {show(value)}")
    return value


def digest(asked: list[object], params: SamplingParams) -> str:
    """Covers only fields that are set, so that a new field leaves old digests as they are."""
    fields = declared(SamplingParams)
    chosen = {name: x for name, x in vars(params).items() if x != fields[name].default}
    if params.structured_outputs:  # The order of a schema's properties is that of the output.
        chosen["structured_outputs"] = json.dumps(params.structured_outputs)
    return identity.digest([*asked, chosen])


def as_prompt(text: str, chat: bool) -> RowPrompt:
    return [{"role": "user", "content": text}] if chat else text


def result(completion: Completion) -> JsonObject:
    fields = vars(completion) | {"params": vars(completion.params)}
    for name in "hidden_states", "hook_outputs":
        if arrays := fields.pop(name):  # JSON has no NaN.
            fields[name] = {k: np.ma.masked_invalid(x).tolist() for k, x in arrays.items()}
    return {k: x for k, x in fields.items() if k not in ("request_id", "weight_versions")}


def dumps(fields: JsonObject) -> str:
    return json.dumps(fields, allow_nan=False)
