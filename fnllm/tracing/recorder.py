"""Writes a trace from a thread of its own, in parts that are closed as the run goes on."""

import collections
import dataclasses
import functools
import json
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from fnllm.errors import error_context
from fnllm.requests.sequence import Sequence
from fnllm.runtime.model_runner import StepResult
from fnllm.tracing import trace_format
from fnllm.tracing.header import Header
from fnllm.tracing.trace_format import DECIDED, NULLS, SAMPLED, SCHEMAS, UNDECIDED
from fnllm.validation import JsonObject

BACKLOG = 4096  # Notes. With more, the loop waits for the disk.
TICK_SECONDS = 0.25
PART_BYTES = 2**25
PART_SECONDS = 1, 60  # A part lasts a tenth of the run so far, within these bounds.
Decode = Callable[[list[int]], str]
# The core notes these as cheaply as it can, and the recorder's thread makes rows of them.
RequestOfRow = np.ndarray  # The request in each row.
Submitted = tuple[int, float, Sequence]  # Each begins with the step and the time.
Decided = tuple[int, float, int, Any, RequestOfRow]  # The clock, and the decisions.
Committed = tuple[StepResult, RequestOfRow]

HEAD, TAIL = 32, 96  # A long prompt's excerpt, in tokens. Chats differ most at their ends.
_UNSAMPLED = np.array([NULLS.get(name, 0) for name in SAMPLED], np.int32)[:, None, None]


class Recorder:
    def __init__(self, folder: str, header: Header, decode: Decode | None) -> None:
        self._folder, self._header, self._part = Path(folder).resolve(), header, 0
        self._builders: dict[str, Callable[[Any], pa.Table]] = {
            "requests": functools.partial(_requests_table, decode=decode),
            "events": functools.partial(pa.Table.from_pylist, schema=SCHEMAS["events"]),
            "decisions": _decisions_table,
            "tokens": _tokens_table,
            "outcomes": functools.partial(pa.Table.from_pylist, schema=SCHEMAS["outcomes"]),
            "steps": _steps_table,
        }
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


def _requests_table(noted: list[Submitted], decode: Decode | None) -> pa.Table:
    counts = collections.Counter(x.number - x.index for _, _, x in noted)

    def row(step: int, time: float, sequence: Sequence) -> JsonObject:
        arrival, ids = sequence.arrival(0), sequence.source or sequence.prompt
        pieces = [ids] if len(ids) <= HEAD + TAIL else [ids[:HEAD], ids[-TAIL:]]
        options = sequence.pooling._asdict() if sequence.pooling else vars(sequence.params)
        derived, unset = {x: getattr(arrival, x) for x in trace_format.DERIVED}, ("", None)
        if sequence.choices == counts[sequence.number - sequence.index]:  # The table shows it.
            del derived["choices"]
        return {
            "request": sequence.number,
            "request_id": trace_format.text(sequence.request_id),
            "index": sequence.index,
            "step": step,
            "time": time,
            "excerpt": decode and " … ".join(map(decode, pieces)),
            "prompt": arrival.prompt,
            "source": sequence.source,
            "params": json.dumps(options | {k: x for k, x in derived.items() if x not in unset}),
            "limit": sequence.limit,
            "priority": sequence.priority,
            "deadline": sequence.deadline,
            "cache_salt": trace_format.text(sequence.cache_salt),
            "adapter": sequence.adapter and trace_format.text(sequence.adapter.name),
            "adapter_number": arrival.adapter,
            "adapter_digest": arrival.adapter_digest,
            "route": sequence.route.name.lower(),
            "weight_version": sequence.weight_version,
            "given_output": arrival.given_output,
            "whole_pages": int(sequence.whole_pages),
        }

    return pa.Table.from_pylist([row(*x) for x in noted], SCHEMAS["requests"])


def _steps_table(noted: list[Decided]) -> pa.Table:
    rows = [
        dict(trace_format.of_step(x), step=step, time=time, clock=clock)
        for step, time, clock, x, _ in noted
    ]
    return pa.Table.from_pylist(rows, SCHEMAS["steps"])


def _decisions_table(noted: list[Decided]) -> pa.Table:
    """Leaves out the rows about which nothing was decided."""
    step, _, _, decided, request_of_row = zip(*noted, strict=True)
    every = np.array(list(map(trace_format.of_rows, decided)))
    i, row = np.nonzero((every != UNDECIDED).any(axis=1))
    columns = dict(zip(DECIDED, every[i, :, row].T, strict=True))
    keys = {"step": np.array(step)[i], "request": np.array(request_of_row)[i, row], "row": row}
    return trace_format.encode("decisions", keys | columns)


def _tokens_table(noted: list[Committed]) -> pa.Table:
    """Leaves out the results that the scheduler dropped, and a burst's unused steps."""

    def columns(result: StepResult, request_of_row: np.ndarray) -> dict[str, np.ndarray]:
        runs, rows = np.array(list(result.rows.items()), int).reshape(-1, 2).T
        progress = np.array(result.sampled.progress)[..., runs]
        place, i = np.nonzero((progress != _UNSAMPLED).any(axis=0))
        return dict(
            zip(SAMPLED, progress[:, place, i], strict=True),
            plan=np.full(len(i), result.step),
            request=request_of_row[rows[i]],
            row=rows[i],
            result=place,
            logprob=np.asarray(result.sampled.logprob)[place, runs[i]],
        )

    each = [columns(*x) for x in noted]
    return trace_format.encode("tokens", {k: np.concatenate([x[k] for x in each]) for k in each[0]})
