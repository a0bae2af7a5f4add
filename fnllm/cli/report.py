"""usage: fnllm report FOLDER --output PAGE.html [--perfetto FILE.json]

Draws a trace as one HTML page that needs no script and no network: each request's timeline, the
pools' occupancy, the reasons for waiting, reuse and latencies. It does not need the model.
"""

import os
from pathlib import Path

from absl import flags

from fnllm.errors import InputError
from fnllm.tools.paths import check_writable
from fnllm.tools.report import html_page, perfetto
from fnllm.tools.report.data import read
from fnllm.tracing import trace_format
from fnllm.tracing.reader import Trace

OPERANDS = ("FOLDER",)


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output", None, "The HTML file to write.", values)
    flags.DEFINE_string("perfetto", None, "Also write this JSON file, for ui.perfetto.dev.", values)


def run(values: flags.FlagValues, folder: str) -> int:
    if values.output is None:
        raise InputError("--output is required")
    trace = Trace(folder)
    _check(trace, "--output", values.output)
    if values.perfetto is not None:
        _check(trace, "--perfetto", values.perfetto)
        if _same(values.output, values.perfetto):
            raise InputError(f"--perfetto is the same file as --output, {values.output}")
    recorded = read(trace)
    with trace.blaming():
        text = html_page.render(recorded)
    Path(values.output).write_text(text, encoding="utf-8")
    if values.perfetto is not None:
        with open(values.perfetto, "w", encoding="utf-8") as file:
            perfetto.write(recorded, file)
    return 0


def _check(trace: Trace, flag: str, name: str) -> None:
    """Before the work, and before either file is written."""
    if not name:
        raise InputError(f"{flag} needs the name of a file")
    path, problem = Path(os.path.realpath(name)), f"cannot write {flag} {name}"
    folders = [trace.folder / x for x in trace_format.SCHEMAS]
    files = [trace.folder / trace_format.RUN, *(part for x in folders for part in x.glob("*"))]
    # Any other file in a table's folder would break the readers of Parquet folders.
    if any(_same(path, x) for x in files) or any(_same(path.parent, x) for x in folders):
        raise InputError(f"{problem}: that is among the trace's own files")
    check_writable(name, problem)


def _same(a: str | Path, b: str | Path) -> bool:
    if os.path.exists(a) and os.path.exists(b):
        return os.path.samefile(a, b)
    return os.path.realpath(a) == os.path.realpath(b)
