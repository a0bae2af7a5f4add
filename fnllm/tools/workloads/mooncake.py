"""Mooncake's traces: JSON Lines, with times in milliseconds and ids for the prompts' blocks."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.fields import JsonObject, integer, show
from fnllm.tools.workloads.rows import WorkloadRow, indices_of, required, to_integer, to_length

TICKS_PER_SECOND = 1000
BLOCK_TOKENS = 512

_FIELDS = "timestamp", "input_length", "output_length", "hash_ids"
_ID = integer(-(2**63), 2**64 - 1)  # Some tools write hashes with a sign.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)  # A dict would hide a repeated key.


def rows(lines: Sequence[str]) -> Iterator[WorkloadRow]:
    for line, text in enumerate(lines, 1):
        # Files that were joined have byte-order marks in the middle.
        if text := text.strip().strip(",\ufeff \t"):
            try:
                yield _row(line, _fields(text))
            except InputError as error:
                raise InputError(f"line {line}: {error}") from error


def _fields(text: str) -> JsonObject:
    with error_context("each line must be one whole JSON object"):
        try:
            pairs = _DECODER.decode(text)
        except json.JSONDecodeError as error:  # Its own message always says "line 1".
            raise ValueError(f"{error.msg}: column {error.colno} of {show(text)}") from error
    if not isinstance(pairs, tuple):
        raise InputError(f"each line must be one JSON object, not {show(text)}")
    columns = indices_of(tuple(name for name, _ in pairs), _FIELDS)
    return {name: pairs[place][1] for name, place in columns.items()}


def _row(line: int, fields: JsonObject) -> WorkloadRow:
    time = _milliseconds(required("timestamp", fields.get("timestamp")))
    inputs, outputs = (to_length(x, fields.get(x)) for x in ("input_length", "output_length"))
    return WorkloadRow(line, time, inputs, outputs, _block_ids(fields.get("hash_ids"), inputs))


def _milliseconds(value: Any) -> float:
    try:
        time = float(value)
    except (TypeError, ValueError, OverflowError):
        time = math.nan
    if isinstance(value, bool) or not math.isfinite(time):
        raise InputError(f"timestamp must be a finite number of milliseconds, not {show(value)}")
    return time


def _block_ids(ids: Any, tokens: int) -> list[int]:
    if ids is None or ids == []:
        return []
    if not isinstance(ids, list):
        raise InputError(f"hash_ids must be a list of integers, not {show(ids)}")
    # Too many are refused as well: they mean smaller blocks, and would overstate what is shared.
    if len(ids) != (needed := -(-tokens // BLOCK_TOKENS)):
        raise InputError(
            f"hash_ids has {len(ids)} ids, but an input_length of {tokens} needs {needed}, "
            f"one for each {BLOCK_TOKENS} tokens"
        )
    return [x if type(x) is int and 0 <= x < 2**64 else _block_id(x) for x in ids]


def _block_id(value: Any) -> int:
    return _ID("each of hash_ids", to_integer("each of hash_ids", value)) % 2**64
