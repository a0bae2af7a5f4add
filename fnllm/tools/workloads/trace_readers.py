"""Reads Mooncake's and Azure's traces, with names and numbers as people write them."""

import array
import csv
import datetime
import decimal
import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fnllm.errors import InputError, error_context
from fnllm.tools.workloads.workload import MAX_DAYS, MAX_LENGTH, MAX_REQUESTS, MAX_SECONDS, Workload
from fnllm.validation import JsonObject, integer, show

SUFFIXES = ".jsonl", ".json", ".csv"
MAX_FILE_BYTES = 2**30
_NUMBER = re.compile(r"[+-]?\d{1,20}(\.\d{0,20})?([eE][+-]?\d\d?)?")
_MAYBE_THOUSANDS = re.compile(r"\+?\d{1,3}[.,]\d{3}")
# An output of 0 tokens is refused too, as the engine cannot run it and it has no first token.
# The conversation traces of Mooncake and of Azure (2023) have none.
_LENGTH = integer(1, MAX_LENGTH)

# Mooncake's format.
BLOCK_TOKENS = 512
_FIELDS = "timestamp", "input_length", "output_length", "hash_ids"
_ID = integer(-(2**63), 2**64 - 1)  # Some tools write hashes with a sign.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)  # A dict would hide a repeated key.

# Azure's format.
MAX_TITLE_LINES = 20
_COLUMNS = _TIME, _INPUT, _OUTPUT = "TIMESTAMP", "ContextTokens", "GeneratedTokens"
_DELIMITERS = ",;\t|"
# Spreadsheets drop the seconds, or put the day or the month first. Neither can be undone.
_DATE = re.compile(r"\d{4}([-/])\d\d\1\d\d[ T]\d\d:\d\d:\d\d")
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)


class WorkloadRow(NamedTuple):
    line: int  # From 1.
    ticks: float  # In the format's own unit, so that differences are exact.
    input_length: int
    output_length: int
    block_ids: Sequence[int] = ()


def read(path: Path) -> Workload:
    if path.suffix.lower() == ".csv":
        return _collect(_azure_rows(_lines(path)), ticks_per_second=1_000_000)
    return _collect(_mooncake_rows(_lines(path)), ticks_per_second=1000)


def _lines(path: Path) -> list[str]:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise InputError(f"the file has {size} bytes; the limit is {MAX_FILE_BYTES}")
        text = path.read_text(encoding="utf-8-sig").rstrip()
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: the text is not UTF-8; save the file as UTF-8") from error
    if not text:
        raise InputError("the file is empty")
    # Counting lines takes a moment, where reading that many rows would take a minute.
    if (lines := text.count("\n") + 1) > MAX_REQUESTS + 1:
        raise InputError(f"the file has {lines} lines; the limit is {MAX_REQUESTS} and a header")
    return text.split("\n")


def _collect(rows: Iterable[WorkloadRow], ticks_per_second: int) -> Workload:
    # As Python objects, millions of rows would take several times the memory.
    times, counts, ids = array.array("d"), array.array("q"), array.array("Q")
    for row in rows:
        times.append(row.ticks)
        counts.extend((row.line, row.input_length, row.output_length, len(ids), len(row.block_ids)))
        ids.extend(row.block_ids)
    if not times:
        raise InputError("the file has no requests")
    if len(times) > MAX_REQUESTS:
        raise InputError(f"the file has {len(times)} requests; the limit is {MAX_REQUESTS}")
    order = np.argsort(times, kind="stable")
    line, inputs, outputs, first, count = np.reshape(counts, (-1, 5))[order].T.copy()
    start, end = times[order[0]], times[order[-1]]
    if end - start > MAX_SECONDS * ticks_per_second:
        raise InputError(
            f"line {line[-1]}: its time is over {MAX_DAYS} days after line {line[0]}'s"
        )
    return Workload(
        time=(np.asarray(times)[order] - start) / ticks_per_second,
        input_length=inputs,
        output_length=outputs,
        line=line,
        first_block=first,
        block_count=count,
        block_ids=np.asarray(ids, np.uint64),
        block_tokens=BLOCK_TOKENS,
    )


@functools.lru_cache(256)
def _indices_of(names: tuple[str, ...], wanted: tuple[str, ...]) -> dict[str, int]:
    """Where each of `wanted` is among `names`, if at all, ignoring case, spaces and underscores."""
    plain = [_plain(name) for name in names]
    if twice := [name for name in wanted if plain.count(_plain(name)) > 1]:
        raise InputError(f"{twice[0]} is given twice")
    return {name: plain.index(_plain(name)) for name in wanted if _plain(name) in plain}


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _required(name: str, value: Any) -> Any:
    if value is None or value == "":
        raise InputError(f"{name} is missing")
    return value


def to_length(name: str, value: Any) -> int:
    number = to_integer(name, _required(name, value))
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


def _mooncake_rows(lines: Sequence[str]) -> Iterator[WorkloadRow]:
    """JSON Lines, with times in milliseconds and ids for the prompts' blocks."""
    for line, text in enumerate(lines, 1):
        # Files that were joined have byte-order marks in the middle.
        if text := text.strip().strip(",\ufeff \t"):
            try:
                yield _mooncake_row(line, _fields(text))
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
    columns = _indices_of(tuple(name for name, _ in pairs), _FIELDS)
    return {name: pairs[place][1] for name, place in columns.items()}


def _mooncake_row(line: int, fields: JsonObject) -> WorkloadRow:
    time = _milliseconds(_required("timestamp", fields.get("timestamp")))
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


def _azure_rows(lines: Sequence[str]) -> Iterator[WorkloadRow]:
    """CSV, with dates and times, and nothing about prefixes."""
    start, delimiter, header = _header(lines)
    columns, zoned = _indices_of(header, _COLUMNS), None
    for line, cells in _records(lines, start, delimiter):
        if not any(cells) or tuple(cells) == header:  # Files that were joined repeat the header.
            continue
        try:
            if any(cells[len(header) :]):
                raise InputError(f"the row has {len(cells)} cells, and the header {len(header)}")
            cells += [""] * (len(header) - len(cells))
            time = _time(_required(_TIME, cells[columns[_TIME]]))
            zoned = bool(time.tzinfo) if zoned is None else zoned
            if zoned != bool(time.tzinfo):
                raise InputError(f"{_TIME} must have a UTC offset in every row or in none")
            elapsed = (time if zoned else time.replace(tzinfo=datetime.UTC)) - _EPOCH
            inputs, outputs = (to_length(x, cells[columns[x]]) for x in (_INPUT, _OUTPUT))
            yield WorkloadRow(line, elapsed // _MICROSECOND, inputs, outputs)
        except InputError as error:
            raise InputError(f"line {line}: {error}") from error


def _header(lines: Sequence[str]) -> tuple[int, str, tuple[str, ...]]:
    """Its index, its delimiter and its cells. A title may come before it, but no request."""
    first = next(i for i, text in enumerate(lines) if text.strip())
    for i, text in enumerate(lines[first : first + MAX_TITLE_LINES + 1], first):
        delimiter = max(_DELIMITERS, key=text.count)
        cells = tuple(next(_records(lines, i, delimiter))[1])
        if any(_DATE.match(x) for x in cells) and sum(map(str.isdecimal, cells)) > 1:
            break
        try:
            columns = _indices_of(cells, _COLUMNS)
        except InputError as error:
            raise InputError(f"line {i + 1}: {error}") from error
        if len(columns) == len(_COLUMNS):
            return i, delimiter, cells
        if len(columns) > 1:
            missing = next(name for name in _COLUMNS if name not in columns)
            raise InputError(f"line {i + 1}: the header has no column {missing}")
    raise InputError(
        f"line {first + 1}: expected the header {','.join(_COLUMNS)}, not {show(lines[first])}"
    )


def _records(lines: Sequence[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line, from 1, and its cells."""
    # Strict, or a quote that is left open would swallow the rows after it.
    texts = (text.strip("\ufeff ") for text in itertools.islice(lines, start, None))
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, [x.strip() for x in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line}: the row is not valid CSV: {error}") from error


def _time(text: str) -> datetime.datetime:
    cause = ""
    if _DATE.match(text):
        try:
            return datetime.datetime.fromisoformat(text.replace("/", "-"))
        except ValueError as error:
            cause = "" if "isoformat" in str(error) else f" ({error})"
    raise InputError(f"{_TIME} must be like 2024-01-31 23:59:59.25, not {show(text)}{cause}")
