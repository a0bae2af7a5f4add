"""Reads a workload from a trace or from a description."""

import array
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fnllm.errors import InputError
from fnllm.tools.workloads import azure, mooncake, synthetic
from fnllm.tools.workloads.rows import WorkloadRow
from fnllm.tools.workloads.workload import MAX_DAYS, MAX_REQUESTS, MAX_SECONDS, Workload

MAX_FILE_BYTES = 2**30

_FORMATS = {".jsonl": mooncake, ".json": mooncake, ".csv": azure}


def read(source: str | os.PathLike[str]) -> Workload:
    """A Mooncake trace (.jsonl, .json), an Azure trace (.csv), or `synthetic:...`."""
    name = os.fspath(source)
    scheme, _, description = name.partition(":")
    try:
        if scheme.strip().lower() == synthetic.SCHEME:
            return synthetic.make(description)
        return _trace(Path(name))
    except InputError as error:
        raise InputError(" ".join(f"{name or repr(name)}: {error}".splitlines())) from error


def _trace(path: Path) -> Workload:
    if (format := _FORMATS.get(path.suffix.lower())) is None:
        raise InputError(
            "a workload is a Mooncake trace (.jsonl), an Azure trace (.csv) "
            f"or text such as {synthetic.EXAMPLE}"
        )
    return _collect(format.rows(_lines(path)), format.TICKS_PER_SECOND)


def _lines(path: Path) -> list[str]:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise InputError(f"the file has {size} bytes; the limit is {MAX_FILE_BYTES}")
        text = path.read_text(encoding="utf-8-sig").rstrip()
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: the text is not UTF-8; save the file as UTF-8") from error
    if not text:
        raise InputError("the file is empty")
    # Counting lines takes a moment, where reading that many rows would take a minute.
    if (lines := text.count("\n") + 1) > MAX_REQUESTS + 1:
        raise InputError(f"the file has {lines} lines; the limit is {MAX_REQUESTS} and a header")
    return text.split("\n")


def _collect(rows: Iterable[WorkloadRow], ticks_per_second: int) -> Workload:
    # As Python objects, millions of rows would take several times the memory.
    times, counts, ids = array.array("d"), array.array("q"), array.array("Q")
    for row in rows:
        times.append(row.ticks)
        counts.extend((row.line, row.input_length, row.output_length, len(ids), len(row.block_ids)))
        ids.extend(row.block_ids)
    if not times:
        raise InputError("the file has no requests")
    if len(times) > MAX_REQUESTS:
        raise InputError(f"the file has {len(times)} requests; the limit is {MAX_REQUESTS}")
    order = np.argsort(times, kind="stable")
    line, inputs, outputs, first, count = np.reshape(counts, (-1, 5))[order].T.copy()
    start, end = times[order[0]], times[order[-1]]
    if end - start > MAX_SECONDS * ticks_per_second:
        raise InputError(
            f"line {line[-1]}: its time is over {MAX_DAYS} days after line {line[0]}'s"
        )
    return Workload(
        time=(np.asarray(times)[order] - start) / ticks_per_second,
        input_length=inputs,
        output_length=outputs,
        line=line,
        first_block=first,
        block_count=count,
        block_ids=np.asarray(ids, np.uint64),
        block_tokens=mooncake.BLOCK_TOKENS,
    )
