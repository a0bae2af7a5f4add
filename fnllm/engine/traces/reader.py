"""Opens a trace. Nothing in it is imported, unpickled or evaluated."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from fnllm.engine.traces import tables
from fnllm.engine.traces.header import Header
from fnllm.errors import InputError, blame

Folder = str | os.PathLike[str]


class Trace:
    """The parts that were whole when it was opened, so the run may still be going on.

    Attributes:
      header: The `run` table.
      parts: Their numbers. Reading a part at a time keeps memory bounded.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = Path(folder)
        if not (run := self.folder / tables.RUN).is_file():
            cause = f"it has no {tables.RUN}" if self.folder.is_dir() else "it is not a folder"
            raise InputError(f"{folder} is not a trace: {cause}")
        with self.blaming(run):
            [row] = _read(run).to_pylist()
            if row["format"] != tables.VERSION:
                formats = f"{row['format']}, and this fnllm reads {tables.VERSION}"
                raise InputError(f"its format is {formats}; upgrade fnllm")
            self.header = Header.from_row(row)
            self.config = self.header.config()
        self.parts = range(max(len(list((self.folder / tables.LAST).glob("part-*.parquet"))), 1))

    def read(self, table: str, part: int, columns: Sequence[str] | None = None) -> pa.Table:
        schema = tables.SCHEMAS[table]
        wanted = pa.schema(map(schema.field, columns or schema.names))
        with self.blaming(path := tables.path(self.folder, table, part)):
            return _read(path, wanted.names).select(wanted.names).cast(wanted)

    def arrays(
        self, table: str, part: int, columns: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Columns of numbers, with the scheduler's codes for names and nulls."""
        read = self.read(table, part, columns)
        with self.blaming(tables.path(self.folder, table, part)):
            return tables.decode(read)

    def whole(self, table: str, columns: Sequence[str] | None = None) -> pa.Table:
        return pa.concat_tables(self.read(table, part, columns) for part in self.parts)

    @contextlib.contextmanager
    def blaming(self, path: Path | None = None) -> Iterator[None]:
        """For code that takes a trace at its word."""
        with blame(f"cannot read {path or f'the trace in {self.folder}'}"):
            try:
                yield
            except LookupError as error:
                raise InputError(f"it lacks something that it refers to: {error}") from error


def _read(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    # Given a name, pyarrow might take it for the address of a remote file system.
    with open(path, "rb") as file:
        return parquet.ParquetFile(file, page_checksum_verification=True).read(columns)
