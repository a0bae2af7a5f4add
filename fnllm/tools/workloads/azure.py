"""Azure's LLM inference traces: CSV, with dates and times, and nothing about prefixes."""

import csv
import datetime
import itertools
import re
from collections.abc import Iterator, Sequence

from fnllm.errors import InputError
from fnllm.fields import show
from fnllm.tools.workloads.rows import WorkloadRow, indices_of, required, to_length

TICKS_PER_SECOND = 1_000_000
MAX_TITLE_LINES = 20

_COLUMNS = _TIME, _INPUT, _OUTPUT = "TIMESTAMP", "ContextTokens", "GeneratedTokens"
_DELIMITERS = ",;\t|"
# Spreadsheets drop the seconds, or put the day or the month first. Neither can be undone.
_DATE = re.compile(r"\d{4}([-/])\d\d\1\d\d[ T]\d\d:\d\d:\d\d")
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_TICK = datetime.timedelta(seconds=1 / TICKS_PER_SECOND)


def rows(lines: Sequence[str]) -> Iterator[WorkloadRow]:
    start, delimiter, header = _header(lines)
    columns, zoned = indices_of(header, _COLUMNS), None
    for line, cells in _records(lines, start, delimiter):
        if not any(cells) or tuple(cells) == header:  # Files that were joined repeat the header.
            continue
        try:
            if any(cells[len(header) :]):
                raise InputError(f"the row has {len(cells)} cells, and the header {len(header)}")
            cells += [""] * (len(header) - len(cells))
            time = _time(required(_TIME, cells[columns[_TIME]]))
            zoned = bool(time.tzinfo) if zoned is None else zoned
            if zoned != bool(time.tzinfo):
                raise InputError(f"{_TIME} must have a UTC offset in every row or in none")
            ticks = ((time if zoned else time.replace(tzinfo=datetime.UTC)) - _EPOCH) // _TICK
            inputs, outputs = (to_length(x, cells[columns[x]]) for x in (_INPUT, _OUTPUT))
            yield WorkloadRow(line, ticks, inputs, outputs)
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
            columns = indices_of(cells, _COLUMNS)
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
