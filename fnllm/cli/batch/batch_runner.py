"""Runs a file of requests: streamed in, written as they finish, and resumable."""

import datetime
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fnllm import identity
from fnllm.cli.batch import resuming, rows
from fnllm.cli.batch.results import ResultsFile, locked
from fnllm.cli.batch.resuming import FormatOneChecker
from fnllm.cli.batch.rows import BadRow, RowReader, RowRequest
from fnllm.engine import console
from fnllm.engine.core_client import IDLE_WAIT_SECONDS
from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.inputs import lora_registry
from fnllm.outputs import Completion
from fnllm.tools.paths import check_writable

READ_AHEAD = 4096  # Choices in the engine at once: the most that `max_num_seqs` can be.
READ_AHEAD_BYTES = 2**25
ADAPTERS_KEPT = 16


def run(
    start: Callable[[int, str], AbstractContextManager[Engine]],
    reader: RowReader,
    source: Path,
    output: Path,
    format_one: FormatOneChecker,
) -> dict[str, int]:
    """Returns how many rows were completed, had been already, and failed.

    `start` is told how many adapters the rows are known to name, and a date for chat templates.
    """
    if output.exists() and output.samefile(source):
        raise InputError(f"--output is the same file as --input, {source}")
    with source.open("rb") as file:
        check_writable(output, f"cannot write --output {output}")
        with locked(output):
            results = ResultsFile(output)
            # A pipe can be read only once.
            total, named = _survey(reader, source) if source.is_file() else (None, 0)
            # One date for all the rows, however many days they take.
            date = resuming.date_of(results) or datetime.date.today().isoformat()
            with start(named, date) as engine:
                runner = _BatchRunner(engine, results, format_one)
                requests = (x for x in _read(reader, source) if isinstance(x, RowRequest))
                runner.checker.check_file(requests if total else None)  # Before any write.
                runner.run(reader.read(file), total)
                return runner.counts


def _read(reader: RowReader, source: Path) -> Iterator[RowRequest | BadRow]:
    with source.open("rb") as file:
        yield from reader.read(file)


def _survey(reader: RowReader, source: Path) -> tuple[int, int]:
    """Counts rows and adapters."""
    total, unreadable, first_error, named = 0, 0, "", set()
    for row in _read(reader, source):
        total += 1
        if isinstance(row, RowRequest):
            named.add(row.keywords.get("adapter"))
        elif row.id is None:
            unreadable += 1
            first_error = first_error or row.error
    if total and unreadable == total:
        raise InputError(f"{source} must hold one JSON object per line, but {first_error}")
    return total, len(named - {None})


class _Adapters:
    """A name means the contents that it had when the run first read it."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._read = engine, functools.lru_cache(ADAPTERS_KEPT)(engine.read_adapter)
        self._identities: dict[str | None, identity.Identity] = {}

    def identity(self, request: RowRequest) -> identity.Identity:
        if (name := request.keywords.get("adapter")) not in self._identities:
            self._identities[name] = self._engine.identity(name and self._read(name))
        return self._identities[name]

    def get(self, request: RowRequest) -> lora_registry.LoraRequest | None:
        if (name := request.keywords.get("adapter")) is None:
            return None
        if self._engine.identity(adapter := self._read(name)) != self.identity(request):
            raise InputError(f"adapter {name} has changed since this run first read it")
        return adapter


class _BatchRunner:
    def __init__(self, engine: Engine, results: ResultsFile, format_one: FormatOneChecker) -> None:
        self._engine, self._results, self._adapters = engine, results, _Adapters(engine)
        self.checker = resuming.ResumeChecker(results, engine, self._adapters.identity, format_one)
        self._running: dict[Any, tuple[RowRequest, set[int]]] = {}  # With the choices to write.
        self._choices = self._bytes = 0
        self.counts = {"completed": 0, "resumed": 0, "failed": 0}

    def run(self, listed: Iterator[RowRequest | BadRow], total: int | None) -> None:
        with self._results.open() as self._sink, console.progress_bar(total, None) as self._advance:
            for row in listed:
                self._add(row)
            while self._engine.busy:
                self._step()

    def _add(self, row: RowRequest | BadRow) -> None:
        if isinstance(row, BadRow):
            return self._fail(row, row.error)
        self.checker.check(row)
        missing = set(range(row.params.n)) - self._results.stored.get(row.id, {}).keys()
        try:
            self._adapters.identity(row)  # Without it, the row's results were not checked.
            if not missing:
                return self._count("resumed")
            keywords: Any = row.keywords | {"adapter": self._adapters.get(row), "coalesce": True}
            self._engine.submit(row.prompt, row.params, request_id=row.line, **keywords)
        except InputError as error:
            return self._fail(row, str(error))
        self._running[row.line] = row, missing
        self._choices += row.params.n
        self._bytes += row.size
        while self._choices >= READ_AHEAD or self._bytes >= READ_AHEAD_BYTES:
            self._step()
        return None

    def _step(self) -> None:
        for update in self._engine.step(IDLE_WAIT_SECONDS):
            if update.completion and update.request_id in self._running:
                self._finish(*self._running[update.request_id], update.completion)

    def _finish(self, request: RowRequest, missing: set[int], completion: Completion) -> None:
        failed = completion.finish_reason == "error"
        if failed:
            self._fail(request, str(completion.stop_reason))
        elif completion.index in missing:
            missing.remove(completion.index)
            fields = rows.result(completion) | {"prompt_index": request.number}
            computation = self._adapters.identity(request)
            if len(completion.token_ids) != request.params.max_tokens:
                model = self._engine.max_model_len, self._engine.is_encoder_decoder
                computation = computation | identity.of_limit(completion, *model)
            digest = resuming.request_digest(request, computation)
            self._write(request, **fields, request_digest=digest, identity=computation)
            if not missing:
                self._count("completed")
        if failed or not missing:
            self._engine.cancel(request.line)
            del self._running[request.line]
            self._choices -= request.params.n
            self._bytes -= request.size

    def _fail(self, row: RowRequest | BadRow, error: str) -> None:
        print(f"fnllm: line {row.line}: {error}", file=sys.stderr)
        self._write(row, error=error)
        self._count("failed")

    def _write(self, row: RowRequest | BadRow, **fields: Any) -> None:
        self._results.require_in_place(self._sink)
        self._sink.write(rows.dumps({"line": row.line, "id": row.id, **fields}).encode() + b"\n")
        self._sink.flush()

    def _count(self, outcome: str) -> None:
        self.counts[outcome] += 1
        self._advance(1)
