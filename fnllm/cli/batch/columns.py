"""Tells a request's fields from a data set's own columns, and refuses what may be meant as one."""

import functools
import json
import math
import re
from collections.abc import Collection

import pydantic_core

from fnllm.errors import InputError, error_context
from fnllm.validation import JsonObject, show

METADATA = "metadata"
# What OpenAI, vLLM and transformers call a field of a row,
_OTHER_NAMES = {
    "max_tokens": "max_completion_tokens max_new_tokens max_output_tokens max_length",
    "min_tokens": "min_new_tokens min_length",
    "n": "num_return_sequences",
    "stop": "stop_sequences stop_strings",
    "stop_token_ids": "eos_token_id",
    "logprobs": "top_logprobs",
    "temperature": "do_sample",
    "thinking_token_budget": "thinking_budget reasoning_budget max_thinking_tokens budget_tokens",
    "adapter": "lora_request",
    "structured_outputs": "response_format guided_json guided_regex guided_choice guided_grammar",
    "chat_template_kwargs": (
        "add_generation_prompt continue_final_message enable_thinking reasoning_effort"
    ),
}
# and their options that change an output, and that a row has no field for.
_UNSUPPORTED = (
    *("best_of", "use_beam_search", "num_beams", "length_penalty", "no_repeat_ngram_size"),
    *("typical_p", "prompt_logprobs", "tool_choice", "parallel_tool_calls", "chat_template"),
    *("add_special_tokens", "skip_special_tokens", "sampling_params", "generation_config"),
    *("extra_body", "truncation_side", "logits_processors", "structural_tag"),
)
_ORDINARY_WORDS = "step", "speed"  # Each is one letter from a field.


def split(row: JsonObject, known: tuple[str, ...]) -> tuple[JsonObject, JsonObject]:
    """The `known` fields that have a value, and the metadata."""
    own = {name: x for name, x in row.items() if name not in known}
    for name in own:
        if problem := _problem(name, known):
            remedy = f"if it is a column of your own, rename it or put it inside {METADATA}"
            raise InputError(f"unknown field {show(name)}: {problem}; {remedy}")
    if isinstance(given := own.get(METADATA), dict) and given.keys().isdisjoint(own):
        own = own.pop(METADATA) | own
    with error_context("a column cannot be written as JSON"):
        as_text = json.dumps(own, default=_jsonable)
    fields = {name: from_pandas(x) for name, x in row.items() if name in known}
    metadata = json.loads(as_text, parse_constant=lambda _: None)
    return {name: x for name, x in fields.items() if x is not None}, metadata


def from_pandas(value: object) -> object:
    """In a column with gaps, pandas has NaN for each gap, and floats for the integers."""
    if not isinstance(value, float):
        return value
    if value.is_integer() and abs(value) < 2**53:  # A larger one may have lost digits.
        return int(value)
    return None if math.isnan(value) else value


def _jsonable(value: object) -> object:
    return pydantic_core.to_jsonable_python(value, bytes_mode="base64")


@functools.lru_cache(1024)
def _problem(name: str, known: Collection[str]) -> str | None:
    letters = _letters(name)
    for field in sorted(known, key=lambda x: _letters(x) != letters):
        if _is_near(name, field) or letters in map(_letters, _OTHER_NAMES.get(field, "").split()):
            return f"a row takes {field}"
    return "a row does not take that option" if letters in map(_letters, _UNSUPPORTED) else None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _is_near(name: str, field: str) -> bool:
    """Many columns are one letter from a short name, as `idx` and `_id` are from `id`."""
    if len(field) < 4:
        return name.strip().lower() == field
    typed, meant = _letters(name), _letters(field)
    return typed not in _ORDINARY_WORDS and _within(typed, meant, 1 if len(meant) < 11 else 2)


def _within(a: str, b: str, edits: int) -> bool:
    """An edit adds, drops or changes a letter, or swaps two neighbours."""
    if a == b or not edits or abs(len(a) - len(b)) > edits:
        return a == b
    if a[:1] == b[:1]:
        return _within(a[1:], b[1:], edits)
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:]), (a[1:2] + a[:1] + a[2:], b)]
    return any(_within(*x, edits - 1) for x in rests)
