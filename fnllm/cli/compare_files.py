"""Reads a saved run: fnllm's results, or a server's responses, in any arrangement of JSON."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fnllm.cli.batch.rows import RowId, row_id
from fnllm.errors import InputError, error_context
from fnllm.fields import JsonObject, show
from fnllm.tools.compare import choices
from fnllm.tools.compare.choices import field
from fnllm.tools.compare.outputs import ComparedOutput

_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # Files that were joined keep their byte-order marks.


class SavedRow(NamedTuple):
    """One choice of a request, or the error that it got instead."""

    id: RowId | None
    request: int  # Sorts a file's requests into the order in which they were made.
    choice: int
    output: ComparedOutput


def read(path: Path) -> list[SavedRow]:
    rows: list[SavedRow] = []
    for place, record in records(path):
        with error_context(f"{path}, {place}"):
            rows += _rows(record, rows[-1].request if rows else -1)
    if not rows:
        raise InputError(f"{path} holds no rows")
    return rows


def records(path: Path) -> Iterator[tuple[str, Any]]:
    """The JSON documents in a file, with any array taken apart, and where each one is."""
    data = path.read_bytes()
    with error_context(f"{path} is not text in UTF-8 or UTF-16"):
        text = data.decode(json.detect_encoding(data))
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while following := _NOT_BLANK.search(text, end):
        start, line = following.start(), line + text.count("\n", start, following.start())
        with error_context(f"{path}, line {line}: not JSON"):
            document, end = decoder.raw_decode(text, start)
        if isinstance(document, list):
            yield from ((f"item {i} of line {line}", x) for i, x in enumerate(document, 1))
        else:
            yield f"line {line}", document


def _rows(record: Any, previous: int) -> list[SavedRow]:
    if not isinstance(record, dict):
        raise InputError(f"a row must be a JSON object, not {show(record)}")
    id = next((row_id(record[x]) for x in ("custom_id", "id") if record.get(x) is not None), None)
    body, error = _unwrap(record)
    # A batch's results are in the order of finishing, but each names its line of the input.
    line = field(record, "line", int, None)
    request = previous + 1 if line is None else line
    if error is not None:
        return [SavedRow(id, request, 0, ComparedOutput(error=error))]
    if "choices" in body:
        return [SavedRow(id, request, *choice) for choice in choices.of_response(body)]
    if "token_ids" in body:
        index = field(body, "index", int, 0)
        same_request = line is None and id is None and index > 0
        return [SavedRow(id, previous if same_request else request, index, choices.of_result(body))]
    raise InputError(
        "the row has neither fnllm's token_ids nor a response's choices, in lower case;"
        f" its fields are {show(list(body))}"
    )


def _unwrap(record: JsonObject) -> tuple[JsonObject, str | None]:
    """The response inside a row of a batch's output, or else the row; and its error, if any."""
    response = record["response"] if isinstance(record.get("response"), dict) else record
    body = field(response, "body", dict, response)
    error = record.get("error") or body.get("error") or (body.get("object") == "error" and body)
    if error:
        return body, str(error.get("message", error) if isinstance(error, dict) else error)
    status = field(response, "status_code", int, 200)
    return body, None if status == 200 else f"HTTP status {status}"
