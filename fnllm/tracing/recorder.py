"""Writes a trace from a thread of its own, in parts that are closed as the run goes on."""

import collections
import dataclasses
import functools
import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from fnllm.errors import InputError, error_context
from fnllm.fields import JsonObject
from fnllm.tracing import rows, trace_format
from fnllm.tracing.header import Header
from fnllm.tracing.trace_format import SCHEMAS

BACKLOG = 4096  # Notes. With more, the loop waits for the disk.
TICK_SECONDS = 0.25
PART_BYTES = 2**25
PART_SECONDS = 1, 60  # A part lasts a tenth of the run so far, within these bounds.


def claim(folder: str | os.PathLike[str]) -> None:
    """Makes the folder, or refuses it, before any weights are loaded. "" is no trace."""
    if not folder:
        return
    with error_context(f"cannot write a trace to {folder}"):
        os.makedirs(folder, exist_ok=True)
        if os.listdir(folder):
            raise InputError("the folder is not empty; name a new one")
        if not os.access(folder, os.W_OK):
            raise InputError("permission denied")


class Recorder:
    def __init__(self, folder: str, header: Header, decode: rows.Decode | None) -> None:
        self._folder, self._header, self._part = Path(folder).resolve(), header, 0
        self._builders: dict[str, Callable[[Any], pa.Table]] = {
            name: functools.partial(pa.Table.from_pylist, schema=schema)
            for name, schema in SCHEMAS.items()
        }
        self._builders |= {"steps": rows.steps, "decisions": rows.decisions, "tokens": rows.tokens}
        self._builders["requests"] = functools.partial(rows.requests, decode=decode)
        self._notes = queue.Queue[JsonObject](BACKLOG)
        self._unwritten = collections.defaultdict[str, list[pa.Table]](list)
        self._wake, self._closing = threading.Event(), False
        self._failure: Exception | None = None
        with error_context(f"cannot write a trace to {folder}"):
            for name in SCHEMAS:
                (self._folder / name).mkdir()  # Which fails if another engine was quicker.
            self._write_part()  # Empty, so that every table has its columns from the start.
            self._write_header(parts=None)
        self._thread = threading.Thread(target=self._serve, name="fnllm-trace", daemon=True)
        self._thread.start()

    def note(self, **by_table: Any) -> None:
        """What one call notes goes into one part."""
        self._raise_failure()
        if self._notes.full():
            self._wake.set()
        self._notes.put(by_table)

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        if threading.current_thread() is not self._thread:  # The garbage collector may call it.
            self._thread.join()
            self._raise_failure()

    def _raise_failure(self) -> None:
        if failure := self._failure:
            self._failure = None
            raise OSError(f"cannot write the trace in {self._folder}: {failure}") from failure

    def _serve(self) -> None:
        began = written = time.monotonic()
        closing = broken = False
        while not closing:
            self._wake.wait(TICK_SECONDS)
            self._wake.clear()
            closing, now = self._closing, time.monotonic()
            notes = [self._notes.get() for _ in range(self._notes.qsize())]
            if broken:  # A later part would hide the gap.
                continue
            try:
                size = self._convert(notes)
                least, most = PART_SECONDS
                is_due = now - written >= min(max((now - began) / 10, least), most)
                if self._unwritten and (closing or is_due or size >= PART_BYTES):
                    self._write_part()
                    written = now
                if closing:
                    self._write_header(self._part)
            except Exception as error:
                self._failure, broken = error, True

    def _convert(self, notes: list[JsonObject]) -> int:
        """Returns the bytes that wait for the next part."""
        for name, build in self._builders.items():
            if noted := [x[name] for x in notes if name in x]:
                self._unwritten[name].append(build(noted))
        return sum(x.nbytes for pieces in self._unwritten.values() for x in pieces)

    def _write_header(self, parts: int | None) -> None:
        header = dataclasses.replace(self._header, parts=parts)
        _write(header.to_table(), self._folder / trace_format.RUN)

    def _write_part(self) -> None:
        for name, schema in SCHEMAS.items():
            table = pa.concat_tables([schema.empty_table(), *self._unwritten.pop(name, ())])
            _write(table, trace_format.path(self._folder, name, self._part))
        self._part += 1


def _write(table: pa.Table, path: Path) -> None:
    """A file has its name only once it is whole. Readers of Parquet folders skip dotted names."""
    temporary = path.with_name(f".{path.stem}.writing")
    with open(temporary, "wb") as file:
        parquet.write_table(table, file, compression="zstd", write_page_checksum=True)
    temporary.replace(path)
