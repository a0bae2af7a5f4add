"""fnllm's own form of batch file: a row for each request in, and a row for each choice out."""

import dataclasses
import json
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fnllm import identity
from fnllm.cli.batch import columns
from fnllm.cli.batch.forms import BadRow, RowId, claim, row_id
from fnllm.cli.batch.records import Record
from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.identity import Identity
from fnllm.inputs.chat_template import with_joined_parts
from fnllm.inputs.input_processor import RenderedPrompt, is_conversation
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.option_models import declared, with_changes
from fnllm.outputs import Completion, Update
from fnllm.sampling.params import SamplingParams, choice_seed
from fnllm.validation import JsonObject, show

RowPrompt = str | list[int] | list[JsonObject]
PROMPTS = "prompt", "prompt_token_ids", "messages"
_SAMPLING = tuple(declared(SamplingParams))
_TEMPLATE = "tools", "chat_template_kwargs"
_KEYWORDS = *_TEMPLATE, "priority", "cache_salt", "adapter"
FIELDS = "id", *PROMPTS, *_SAMPLING, *_KEYWORDS


class RowRequest(NamedTuple):
    line: int  # From 1.
    id: RowId
    number: int  # From 0, not counting blank lines.
    size: int
    metadata: JsonObject
    prompt: RowPrompt
    params: SamplingParams
    keywords: JsonObject

    @property
    def adapter(self) -> str | None:
        return self.keywords.get("adapter")

    @property
    def results(self) -> int:
        return self.params.n

    @property
    def template_inputs(self) -> list[object]:
        return [self.keywords.get(name) for name in _TEMPLATE]

    def digest(self, computation: Identity, results: int) -> str:
        in_order = json.dumps([self.prompt, *self.template_inputs])  # A template keeps the order.
        params = with_changes(self.params, n=results)
        return digest([without_platform(computation), in_order], params)

    @property
    def joined_prompt(self) -> Any:
        """With the text parts of each message as one text."""
        prompt: Any = self.prompt
        if not is_conversation(prompt):
            return prompt
        return [with_joined_parts(x, f"messages[{i}]") for i, x in enumerate(prompt)]

    def render(self, engine: Engine, adapter: LoraRequest | str | None) -> RenderedPrompt:
        keywords = {k: x for k, x in self.keywords.items() if k in _TEMPLATE}
        return engine.render(self.joined_prompt, params=self.params, adapter=adapter, **keywords)


@dataclasses.dataclass
class RowForm:
    id_field: ClassVar[str] = "id"
    sampling: JsonObject  # From the flags.
    chat: bool
    adapter: str | None

    def read(self, records: Iterable[Record]) -> Iterator[RowRequest | BadRow]:
        taken: dict[RowId, int] = {}
        for number, (line, size, row, error) in enumerate(records):
            id, metadata = None, None
            try:
                if error:
                    raise InputError(error)
                stated = columns.from_pandas(row.get("id"))
                claim(taken, id := number if stated is None else row_id(stated), line)
                fields, metadata = columns.split(row, FIELDS)
                yield RowRequest(line, id, number, size, metadata, *self._request(fields))
            except InputError as problem:
                yield BadRow(line, id, str(problem), metadata)

    def _request(self, fields: JsonObject) -> tuple[RowPrompt, SamplingParams, JsonObject]:
        given: JsonObject = fields if self.adapter is None else {"adapter": self.adapter} | fields
        if len(forms := [name for name in PROMPTS if name in given]) != 1:
            raise InputError(f"the row needs exactly one of {', '.join(PROMPTS)}")
        prompt = _prompt(forms[0], given[forms[0]], self.chat)
        params = SamplingParams(**self.sampling | {x: given[x] for x in _SAMPLING if x in given})
        keywords: JsonObject = {name: given[name] for name in _KEYWORDS if name in given}
        if not isinstance(adapter := keywords.get("adapter", ""), str):
            raise InputError(f"adapter must be a Hub name or a folder, not {show(adapter)}")
        return prompt, params, keywords

    def start(self, engine: Engine) -> None:
        self._engine = engine

    def prompt_digest(self, request: RowRequest, adapter: LoraRequest | None) -> str:
        return identity.digest(request.render(self._engine, adapter).token_ids)

    def submit(
        self,
        request: RowRequest,
        missing: Collection[int],
        adapter: LoraRequest | None,
        parts: Identity,
    ) -> "_RowJob":
        return _RowJob(self._engine, request, missing, adapter, parts)

    def failure(self, row: RowRequest | BadRow, error: Exception) -> JsonObject:
        return _head(row) | {"error": str(error)}


class _RowJob:
    """If some choices are stored, each of the others is a request of its own, with its seed."""

    def __init__(
        self,
        engine: Engine,
        request: RowRequest,
        missing: Collection[int],
        adapter: LoraRequest | None,
        parts: Identity,
    ) -> None:
        self._request, self._parts, self.choices = request, parts, len(missing)
        self._model = engine.max_model_len, engine.is_encoder_decoder
        params, prompt = request.params, request.joined_prompt
        keywords: Any = request.keywords | {"adapter": adapter, "coalesce": True}
        self._first_index: dict[Hashable, int] = {request.line: 0}
        if len(missing) < params.n:
            self._first_index = {f"{request.line}.{i}": i for i in sorted(missing)}
            params = with_changes(params, n=1)
        for name, i in self._first_index.items():
            seed = None if params.seed is None else choice_seed(params.seed, i)
            engine.submit(prompt, with_changes(params, seed=seed), request_id=name, **keywords)
        self.request_ids: Collection[Hashable] = self._first_index.keys()

    def take(self, update: Update) -> JsonObject | None:
        if not (completion := update.completion):
            return None
        if completion.finish_reason == "error":
            raise InputError(str(completion.stop_reason))
        request, parts = self._request, self._parts
        if len(completion.token_ids) != request.params.max_tokens:
            parts = parts | identity.of_limit(completion, *self._model)
        index = self._first_index[update.request_id] + completion.index
        fields = result(completion) | {"prompt_index": request.number, "index": index}
        checks = {"request_digest": request.digest(parts, request.results), "identity": parts}
        return _head(request) | fields | checks


def _head(row: RowRequest | BadRow) -> JsonObject:
    metadata = {columns.METADATA: row.metadata} if row.metadata else {}
    return {"line": row.line, "id": row.id, **metadata}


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


def without_platform(computation: Identity) -> Identity:
    return {name: x for name, x in computation.items() if name not in identity.PLATFORM}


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
