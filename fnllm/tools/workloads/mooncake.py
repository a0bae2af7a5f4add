"""Mooncake's traces: JSON Lines, with times in milliseconds and ids for the prompts' blocks."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.fields import JsonObject, integer, show
from fnllm.tools.workloads.rows import WorkloadRow, length, places, present, whole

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
    found = places(tuple(name for name, _ in pairs), _FIELDS)
    return {name: pairs[place][1] for name, place in found.items()}


def _row(line: int, fields: JsonObject) -> WorkloadRow:
    time = _milliseconds(present("timestamp", fields.get("timestamp")))
    read, written = (length(name, fields.get(name)) for name in ("input_length", "output_length"))
    return WorkloadRow(line, time, read, written, _block_ids(fields.get("hash_ids"), read))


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
    name = "each of hash_ids"
    return [
        x if type(x) is int and 0 <= x < 2**64 else _ID(name, whole(name, x)) % 2**64 for x in ids
    ]
