"""Opens a trace. Nothing in it is imported, unpickled or evaluated."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from fnllm.config import validators
from fnllm.errors import InputError, error_context
from fnllm.tracing import trace_format
from fnllm.tracing.header import Header

Folder = str | os.PathLike[str]


class Trace:
    """The parts that were whole when it was opened, so the run may still be going on.

    Attributes:
      header: The `run` table.
      parts: Their numbers. Reading a part at a time keeps memory bounded.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = Path(validators.folder("trace", folder))
        if not (run := self.folder / trace_format.RUN).is_file():
            cause = f"it has no {run.name}" if self.folder.is_dir() else "it is not a folder"
            raise InputError(f"{folder} is not a trace: {cause}")
        with self.blaming(run):
            self.header = _read_header(run)
            self.config = self.header.config()
        whole = len(list((self.folder / trace_format.LAST).glob("part-*.parquet")))
        self.parts = range(self.header.parts or max(whole, 1))

    def read(self, table: str, part: int, columns: Sequence[str] | None = None) -> pa.Table:
        schema = trace_format.SCHEMAS[table]
        wanted = pa.schema(map(schema.field, columns or schema.names))
        added_later = trace_format.added_after(self.header.format, table)
        # With no column at all, there would be no rows.
        stored = pa.schema([x for x in wanted if x.name not in added_later] or [schema.field(0)])
        with self.blaming(path := trace_format.path(self.folder, table, part)):
            rows = _read(path, stored)
        for name, value in added_later.items():
            filler = pa.scalar(value, schema.field(name).type)
            rows = rows.append_column(name, pa.repeat(filler, len(rows)))
        return rows.select(wanted.names)

    def arrays(
        self, table: str, part: int, columns: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Columns of numbers, with the scheduler's codes for names and nulls."""
        read = self.read(table, part, columns)
        with self.blaming(trace_format.path(self.folder, table, part)):
            return trace_format.decode(read)

    def whole(self, table: str, columns: Sequence[str] | None = None) -> pa.Table:
        return pa.concat_tables(self.read(table, part, columns) for part in self.parts)

    @contextlib.contextmanager
    def blaming(self, path: Path | None = None) -> Iterator[None]:
        """For code that takes a trace at its word."""
        with error_context(f"cannot read {path or f'the trace in {self.folder}'}"):
            try:
                yield
            except LookupError as error:
                raise InputError(f"it lacks something that it refers to: {error}") from error


def _read_header(path: Path) -> Header:
    """The format comes first, as a later format may have other columns."""
    format_alone = pa.schema([trace_format.RUN_SCHEMA.field("format")])
    formats = _read(path, format_alone)["format"].to_pylist()
    if len(formats) != 1:
        raise InputError(f"it has {len(formats)} rows, and a trace's has one")
    if formats[0] not in range(trace_format.OLDEST, trace_format.VERSION + 1):
        both = f"{formats[0]}, and this fnllm reads {trace_format.OLDEST} to {trace_format.VERSION}"
        remedy = "upgrade fnllm" if formats[0] > trace_format.VERSION else "record it again"
        raise InputError(f"its format is {both}; {remedy}")
    return Header.from_row(_read(path, trace_format.RUN_SCHEMA).to_pylist()[0])


def _read(path: Path, wanted: pa.Schema) -> pa.Table:
    if not path.exists():
        raise InputError("it is missing")
    # Given a name, pyarrow might take it for the address of a remote file system. Given a
    # Python file, its threads might release that after Python has ended, which aborts the process.
    with pa.OSFile(os.fsencode(path)) as file:
        table = parquet.ParquetFile(file, page_checksum_verification=True).read(wanted.names)
    if lacking := [name for name in wanted.names if name not in table.column_names]:
        raise InputError(f"it is not from a trace, as it has no column {lacking[0]!r}")
    return table.select(wanted.names).cast(wanted)
