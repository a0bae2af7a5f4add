"""Runs a file of requests: streamed in, written as they finish, and resumable."""

import dataclasses
import datetime
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fnllm import identity
from fnllm.cli.batch import openai_rows, records, resuming, rows
from fnllm.cli.batch.forms import BadRow, BatchRequest, Form, Job
from fnllm.cli.batch.records import Record
from fnllm.cli.batch.results import ResultsFile, locked
from fnllm.cli.batch.resuming import FormatOneChecker
from fnllm.engine import console
from fnllm.engine.core_client import IDLE_WAIT_SECONDS
from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.inputs import lora_registry
from fnllm.outputs import Update
from fnllm.server.protocol import ApiError
from fnllm.tools.paths import check_writable
from fnllm.validation import JsonObject, show

READ_AHEAD = 4096  # Choices in the engine at once: the most that `max_num_seqs` can be.
READ_AHEAD_BYTES = 2**25
ADAPTERS_KEPT = 16
FORM_WITHIN = 1000  # The first object among so many records tells the file's form.
_REQUEST_FIELDS = {*rows.FIELDS, *openai_rows.FIELDS}


def run(
    start: Callable[[int, str], AbstractContextManager[Engine]],
    choose_form: Callable[[JsonObject], Form[Any]],
    source: Path,
    output: Path,
    format_one: FormatOneChecker,
) -> dict[str, int]:
    """Returns how many rows were completed, had been already, and failed.

    `start` is told how many adapters the rows are known to name, and a date for chat templates.
    """
    if output.exists() and output.samefile(source):
        raise InputError(f"--output is the same file as --input, {source}")
    head, listed = itertools.tee(_records(source))  # A pipe can be read only once.
    objects = (x.fields for x in itertools.islice(head, FORM_WITHIN) if not x.error)
    form = choose_form(next(objects, {}))
    del head, objects  # Or they would keep every record.
    check_writable(output, f"cannot write --output {output}")
    with locked(output):
        results = ResultsFile(output)
        if results.id_fields - {form.id_field}:
            raise InputError(f"--output {output} has results in another form; name a new file")
        total, named = _survey(form, source) if source.is_file() else (None, 0)
        # One date for all the rows, however many days they take.
        date = resuming.date_of(results) or datetime.date.today().isoformat()
        with start(named, date) as engine:
            form.start(engine)
            runner = _BatchRunner(engine, form, results, format_one)
            requests = (x for x in form.read(_records(source)) if not isinstance(x, BadRow))
            runner.checker.check_file(requests if total else None)  # Before any write.
            runner.run(form.read(listed), total)
            return runner.counts


def _records(source: Path) -> Iterator[Record]:
    with source.open("rb") as file:
        yield from records.read(source, file, _REQUEST_FIELDS)


def _survey(form: Form[Any], source: Path) -> tuple[int, int]:
    """Counts rows and adapters, and names the columns that the model will not see."""
    total, unreadable, first_error, named = 0, 0, "", set()
    own: JsonObject = {}
    for row in form.read(_records(source)):
        total += 1
        own |= dict.fromkeys(row.metadata or ())
        if not isinstance(row, BadRow):
            named.add(row.adapter)
        elif row.id is None:
            unreadable += 1
            first_error = first_error or f"on line {row.line}, {row.error}"
    if total and unreadable == total:
        raise InputError(f"{source} must hold one JSON object per line, but {first_error}")
    if own:
        print(f"fnllm: these columns only come back as metadata: {show([*own])}", file=sys.stderr)
    return total, len(named - {None})


class _Adapters:
    """A name means the contents that it had when the run first read it."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._read = engine, functools.lru_cache(ADAPTERS_KEPT)(engine.read_adapter)
        self._identities: dict[str | None, identity.Identity] = {}

    def identity(self, request: BatchRequest) -> identity.Identity:
        if (name := request.adapter) not in self._identities:
            self._identities[name] = self._engine.identity(name and self._read(name))
        return self._identities[name]

    def get(self, request: BatchRequest) -> lora_registry.LoraRequest | None:
        if (name := request.adapter) is None:
            return None
        if self._engine.identity(adapter := self._read(name)) != self.identity(request):
            raise InputError(f"adapter {name} has changed since this run first read it")
        return adapter


@dataclasses.dataclass
class _RunningRow:
    row: BatchRequest
    job: Job
    missing: int  # The results that are yet to be written.


class _BatchRunner:
    def __init__(
        self, engine: Engine, form: Form[Any], results: ResultsFile, format_one: FormatOneChecker
    ) -> None:
        self._engine, self._form, self._results = engine, form, results
        self._adapters = adapters = _Adapters(engine)

        def prompt_digest(request: BatchRequest) -> str:
            return form.prompt_digest(request, adapters.get(request))

        checks = adapters.identity, prompt_digest, format_one
        self.checker = resuming.ResumeChecker(results, engine, *checks)
        self._running: dict[Hashable, _RunningRow] = {}  # By the id of each of its requests.
        self._choices = self._bytes = 0
        self.counts = {"completed": 0, "resumed": 0, "failed": 0}

    def run(self, listed: Iterator[BatchRequest | BadRow], total: int | None) -> None:
        with self._results.open() as self._sink, console.progress_bar(total, None) as self._advance:
            for row in listed:
                self._add(row)
            while self._engine.busy:
                self._step()

    def _add(self, row: BatchRequest | BadRow) -> None:
        if isinstance(row, BadRow):
            return self._fail(row, InputError(row.error))
        self.checker.check(row)
        missing = set(range(row.results)) - self._results.stored.get(row.id, {}).keys()
        try:
            parts = self._adapters.identity(row)  # Without it, the row's results were not checked.
            if not missing:
                return self._count("resumed")
            job = self._form.submit(row, missing, self._adapters.get(row), parts)
        except (InputError, ApiError) as error:
            return self._fail(row, error)
        self._running |= dict.fromkeys(job.request_ids, _RunningRow(row, job, len(missing)))
        self._choices += job.choices
        self._bytes += row.size
        while self._choices >= READ_AHEAD or self._bytes >= READ_AHEAD_BYTES:
            self._step()
        return None

    def _step(self) -> None:
        for update in self._engine.step(IDLE_WAIT_SECONDS):
            if running := self._running.get(update.request_id):
                self._take(running, update)

    def _take(self, running: _RunningRow, update: Update) -> None:
        try:
            if not (result := running.job.take(update)):
                return
            self._write(result)
            running.missing -= 1
            if running.missing:
                return
            self._count("completed")
        except (InputError, ApiError) as error:
            self._fail(running.row, error)
        for request_id in running.job.request_ids:
            self._engine.cancel(request_id)
            del self._running[request_id]
        self._choices -= running.job.choices
        self._bytes -= running.row.size

    def _fail(self, row: BatchRequest | BadRow, error: Exception) -> None:
        print(f"fnllm: line {row.line}: {error}", file=sys.stderr)
        self._write(self._form.failure(row, error))
        self._count("failed")

    def _write(self, fields: JsonObject) -> None:
        self._results.require_in_place(self._sink)
        self._sink.write(rows.dumps(fields).encode() + b"\n")
        self._sink.flush()

    def _count(self, outcome: str) -> None:
        self.counts[outcome] += 1
        self._advance(1)
