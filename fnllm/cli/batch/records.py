"""The records of an input file: JSON Lines or a JSON array, either one gzipped, or Parquet."""

import codecs
import gzip
import io
import itertools
import json
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fnllm.errors import InputError, error_context
from fnllm.validation import JsonObject, show

if TYPE_CHECKING:  # It is slow to import.
    import pyarrow as pa

MAX_ROW_BYTES = 2**24
MAX_ARRAY_BYTES = 2**28  # An array is parsed whole.
PARQUET_ROWS_AT_ONCE = 256


class Record(NamedTuple):
    line: int  # From 1. In an array or a Parquet file, the record's place.
    size: int  # About its bytes.
    fields: JsonObject
    error: str = ""


def read(path: Path, file: io.BufferedReader, sparse: Collection[str]) -> Iterator[Record]:
    """In the Parquet columns named in `sparse`, a struct's null fields count as absent."""
    with error_context(f"cannot read {path}"):
        if file.peek().startswith(b"PAR1"):
            yield from _of_parquet(path, sparse)
        elif file.peek().startswith(b"\x1f\x8b"):
            yield from _of_json(io.BufferedReader(gzip.GzipFile(fileobj=file)))
        else:
            yield from _of_json(file)


def _of_json(file: io.BufferedReader) -> Iterator[Record]:
    if not (encoding := json.detect_encoding(file.peek())).startswith("utf-8"):
        raise InputError(f"it is in {encoding.upper()}; save it as UTF-8")
    # An array may be one long line, so the limit of a row cannot apply yet.
    blank = 0
    if file.peek().startswith(codecs.BOM_UTF8):
        file.read(len(codecs.BOM_UTF8))
    while file.peek()[:1].isspace():
        blank += file.read(1) == b"\n"
    if file.peek().startswith(b"["):
        return _of_array(b"\n" * blank + file.read(MAX_ARRAY_BYTES + 1))
    return _of_lines(file, 1 + blank)


def _of_array(content: bytes) -> Iterator[Record]:
    if len(content) > MAX_ARRAY_BYTES:
        raise InputError(f"a JSON array may have {MAX_ARRAY_BYTES} bytes; save it as JSON Lines")
    with error_context("it starts as a JSON array, but is not one in UTF-8"):
        text = content.decode()
        items, end = json.JSONDecoder().raw_decode(text, text.index("["))
    if text[end:].strip():  # The array is only the first of several lines.
        return _of_lines(io.BytesIO(content), 1)
    return (_record(i, len(content) // len(items), x) for i, x in enumerate(items, 1))


def _of_lines(file: io.BufferedIOBase, first: int) -> Iterator[Record]:
    for line, text in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), first):
        rest = text
        while len(rest) > MAX_ROW_BYTES and not rest.endswith(b"\n"):
            rest = file.readline(MAX_ROW_BYTES + 1)
        if len(text) > MAX_ROW_BYTES:
            yield Record(line, 0, {}, f"the row is longer than {MAX_ROW_BYTES} bytes")
        elif text.removeprefix(codecs.BOM_UTF8).strip():
            try:
                with error_context("the row is not JSON in UTF-8"):
                    value = json.loads(text.decode("utf-8-sig").rstrip())
            except InputError as error:
                yield Record(line, 0, {}, str(error))
            else:
                yield _record(line, len(text), value)


def _record(line: int, size: int, value: object) -> Record:
    if isinstance(value, dict):
        return Record(line, size, value)
    return Record(line, 0, {}, f"the row must be a JSON object, not {show(value)}")


def _of_parquet(path: Path, sparse: Collection[str]) -> Iterator[Record]:
    import pyarrow as pa
    from pyarrow import parquet

    if not path.is_file():
        raise InputError("Parquet cannot be read from a pipe")
    lines = itertools.count(1)
    # Given a name, pyarrow might take it for the address of a remote file system.
    with pa.OSFile(os.fsencode(path)) as file:
        for batch in parquet.ParquetFile(file).iter_batches(PARQUET_ROWS_AT_ONCE):
            for row in batch.to_pylist():
                fields = {
                    x.name: _plain(row[x.name], x.type, x.name in sparse) for x in batch.schema
                }
                yield Record(next(lines), batch.nbytes // len(batch), fields)


def _plain(value: Any, kind: "pa.DataType", is_sparse: bool) -> object:
    """As JSON would have it. A struct has the fields of every row's object, and a map is pairs."""
    from pyarrow import types

    def members(typed: Iterable[tuple[str, object, "pa.DataType"]]) -> JsonObject:
        return {k: _plain(x, t, is_sparse) for k, x, t in typed if x is not None or not is_sparse}

    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if types.is_struct(kind):
        return members((x.name, value[x.name], x.type) for x in kind)
    if types.is_map(kind):
        return members((str(k), x, kind.item_type) for k, x in value)
    if (
        isinstance(value, list)
        and types.is_nested(kind)
        and not types.is_primitive(kind.value_type)
    ):
        return [_plain(x, kind.value_type, is_sparse) for x in value]
    return value
