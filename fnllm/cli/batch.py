"""Runs a file of requests: streamed in, written as they finish, and resumable."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO

from fnllm.cli import rows
from fnllm.cli.results import Results
from fnllm.cli.rows import Reader, Request
from fnllm.engine import console
from fnllm.engine.desk import PATIENCE_SECONDS
from fnllm.engine.engine import Engine
from fnllm.engine.outputs import Completion
from fnllm.errors import InputError

READ_AHEAD = 4096  # Choices in the engine at once: the most that `max_num_seqs` can be.
READ_AHEAD_BYTES = 2**25


def run(
    start: Callable[[int], AbstractContextManager[Engine]],
    reader: Reader,
    source: Path,
    output: Path,
) -> dict[str, int]:
    """Returns how many rows were completed, had been already, and failed.

    `start` is told how many adapters the rows are known to name.
    """
    if output.exists() and output.samefile(source):
        raise InputError(f"--output is the same file as --input, {source}")
    results, total, adapters = Results(output), None, 0
    if source.is_file():  # A pipe can be read only once.
        total, adapters = _survey(reader, source, results)
    with source.open("rb") as file, results.open() as sink, start(adapters) as engine:
        with console.progress_bar(total, None) as advance:
            job = _Job(engine, results, sink, advance)
            for row in reader.read(file):
                job.add(row)
            while engine.busy:
                job.step()
        return job.counts


def _survey(reader: Reader, source: Path, results: Results) -> tuple[int, int]:
    """Counts rows and adapters, and finds results of another job before any work is done."""
    total, unreadable, first_error, adapters = 0, 0, "", set()
    with source.open("rb") as file:
        for row in reader.read(file):
            total += 1
            if isinstance(row, Request):
                results.check(row)
                adapters.add(row.keywords.get("adapter"))
            elif row.id is None:
                unreadable += 1
                first_error = first_error or row.error
    if total and unreadable == total:
        raise InputError(f"{source} must hold one JSON object per line, but {first_error}")
    return total, len(adapters - {None})


class _Job:
    def __init__(
        self, engine: Engine, results: Results, sink: BinaryIO, advance: Callable[[int], None]
    ) -> None:
        self._engine, self._results, self._sink, self._advance = engine, results, sink, advance
        self._running: dict[Any, tuple[Request, set[int]]] = {}  # With the choices to write.
        self._choices = self._bytes = 0
        self.counts = {"completed": 0, "resumed": 0, "failed": 0}

    def add(self, row: Request | rows.BadRow) -> None:
        if isinstance(row, rows.BadRow):
            return self._fail(row, row.error)
        self._results.check(row)
        if not (missing := self._results.missing(row)):
            return self._count("resumed")
        try:
            self._engine.submit(row.prompt, row.params, request_id=row.line, **row.keywords)
        except InputError as error:
            return self._fail(row, str(error))
        self._running[row.line] = row, missing
        self._choices += row.params.n
        self._bytes += row.size
        while self._choices >= READ_AHEAD or self._bytes >= READ_AHEAD_BYTES:
            self.step()
        return None

    def step(self) -> None:
        for update in self._engine.step(PATIENCE_SECONDS):
            if update.completion and update.request_id in self._running:
                self._finish(*self._running[update.request_id], update.completion)

    def _finish(self, request: Request, missing: set[int], completion: Completion) -> None:
        failed = completion.finish_reason == "error"
        if failed:
            self._fail(request, str(completion.stop_reason))
        elif completion.index in missing:
            missing.remove(completion.index)
            fields = rows.result(completion) | {"prompt_index": request.number}
            self._write(request, **fields, request_digest=request.digest)
            if not missing:
                self._count("completed")
        if failed or not missing:
            self._engine.cancel(request.line)
            del self._running[request.line]
            self._choices -= request.params.n
            self._bytes -= request.size

    def _fail(self, row: Request | rows.BadRow, error: str) -> None:
        print(f"fnllm: line {row.line}: {error}", file=sys.stderr)
        self._write(row, error=error)
        self._count("failed")

    def _write(self, row: Request | rows.BadRow, **fields: Any) -> None:
        self._sink.write(rows.dumps({"line": row.line, "id": row.id, **fields}).encode() + b"\n")
        self._sink.flush()

    def _count(self, outcome: str) -> None:
        self.counts[outcome] += 1
        self._advance(1)
