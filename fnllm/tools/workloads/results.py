"""What became of each request of a workload, simulated or measured, and the summary of it."""

import collections
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from fnllm.errors import InputError, error_context
from fnllm.tools.paths import check_writable
from fnllm.tools.workloads.workload import Workload
from fnllm.validation import JsonObject

Table = dict[str, np.ndarray]

_STATISTICS = "mean", "p50", "p90", "p99"
_STATUSES = "completed", "refused", "failed", "missing"
_SUFFIXES = ".csv", ".parquet"


def blank_table(workload: Workload) -> Table:
    """An entry for each request, in the workload's order. Times are seconds from the start."""
    n = len(workload)
    return {
        "line": workload.line.copy(),
        "input_tokens": workload.input_length.copy(),
        "rank": np.full(n, -1),
        "status": np.full(n, "missing", object),  # Then "completed", "refused" or "failed".
        **{name: np.full(n, np.nan) for name in ("sent", "first_token", "finished")},
        **{name: np.zeros(n, int) for name in ("output_tokens", "cached_tokens", "preemptions")},
    }


def refuse_too_long(
    table: Table, workload: Workload, due: np.ndarray, max_model_len: int
) -> collections.deque[int]:
    """Marks them as refused when they were `due`, and returns the other requests in order."""
    fits = workload.input_length + workload.output_length <= max_model_len
    table["status"][~fits], table["sent"][~fits] = "refused", due[~fits]
    return collections.deque(np.flatnonzero(fits).tolist())


@dataclasses.dataclass(frozen=True, eq=False)
class Results:
    """One run of a workload.

    Attributes:
      table: The columns of `blank_table`.
      latency_target: Seconds to the first token, and for each later one. None is no bound.
      details: Merged into the summary as it is.
      shadow: If set, it has `to_dict` and `__str__`.
    """

    simulated: bool
    table: Table
    latency_target: tuple[float | None, float | None]
    details: JsonObject = dataclasses.field(default_factory=dict)
    shadow: Any = None

    def summary(self) -> JsonObject:
        """Fit for strict JSON: a figure that does not exist is None."""
        shadow = {} if self.shadow is None else {"shadow": self.shadow.to_dict()}
        return self._figures() | self.details | shadow

    def __str__(self) -> str:
        text = _text(self._figures())
        return text if self.shadow is None else f"{text}\n\n{self.shadow}"

    def _figures(self) -> JsonObject:
        table, completed = self.table, self.table["status"] == "completed"
        done = {name: column[completed] for name, column in table.items()}
        requests, seconds, (ttft, tpot) = len(completed), _duration(table), _latencies(done)
        read, written = int(done["input_tokens"].sum()), int(done["output_tokens"].sum())
        bounds = [math.inf if x is None else x for x in self.latency_target]
        # A single token has no time per token, and NaN is past no bound.
        good = int(np.sum(~(ttft > bounds[0]) & ~(tpot > bounds[1])))
        return {
            "simulated": bool(self.simulated),
            "requests": requests,
            **{x: int(np.sum(table["status"] == x)) for x in _STATUSES},
            "input_tokens": read,
            "output_tokens": written,
            "duration_seconds": _finite(seconds),
            "throughput": {
                "requests_per_second": _ratio(len(ttft), seconds),
                "output_tokens_per_second": _ratio(written, seconds),
                "total_tokens_per_second": _ratio(read + written, seconds),
            },
            "latency_seconds": {
                "time_to_first_token": _statistics(ttft),
                "time_per_output_token": _statistics(tpot),
                "end_to_end": _statistics(done["finished"] - done["sent"]),
            },
            "goodput": {
                "ttft_target": _finite(bounds[0]),
                "tpot_target": _finite(bounds[1]),
                "requests_per_second": _ratio(good, seconds),
                "share": _ratio(good, requests),
            },
            "prefix_hit_rate": _ratio(done["cached_tokens"].sum(), read),
            "preemptions": int(table["preemptions"].sum()),
        }


def _latencies(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Seconds to the first token and for each later one, or NaN."""
    later = np.where(table["output_tokens"] > 1, table["output_tokens"] - 1, np.nan)
    return table["first_token"] - table["sent"], (table["finished"] - table["first_token"]) / later


def _duration(table: Table) -> float:
    first = np.fmin.reduce(table["sent"], initial=np.nan)
    return float(np.fmax.reduce(table["finished"], initial=np.nan) - first)


def _statistics(seconds: np.ndarray) -> dict[str, float | None]:
    if not len(known := seconds[np.isfinite(seconds)]):
        return dict.fromkeys(_STATISTICS)
    values = known.mean(), *np.percentile(known, [50, 90, 99])
    return dict(zip(_STATISTICS, map(float, values), strict=True))


def _ratio(part: float, whole: float) -> float | None:
    return _finite(part / whole) if whole > 0 else None


def _finite(x: float) -> float | None:
    return float(x) if math.isfinite(x) else None


def _text(figures: Mapping[str, Any]) -> str:
    rates, good = figures["throughput"], figures["goodput"]
    targets = {"to the first token": good["ttft_target"], "a token": good["tpot_target"]}
    within = " and ".join(f"{x:g} s {what}" for what, x in targets.items() if x is not None)
    missing = f", {figures['missing']:,} missing, as they never finished" * bool(figures["missing"])
    lines = [
        "Simulated figures, from a cost model."
        if figures["simulated"]
        else "Measured figures, from a real engine.",
        f"requests     {figures['completed']:,} of {figures['requests']:,} completed in "
        f"{_shown(figures['duration_seconds'])} s; "
        f"{figures['refused']:,} refused, {figures['failed']:,} failed{missing}",
        f"tokens       {figures['input_tokens']:,} in, {figures['output_tokens']:,} out",
        f"throughput   {_shown(rates['requests_per_second'])} requests/s, "
        f"{_shown(rates['output_tokens_per_second'], ',.1f')} output tokens/s, "
        f"{_shown(rates['total_tokens_per_second'], ',.1f')} total tokens/s",
        f"goodput      {_shown(good['requests_per_second'])} requests/s, "
        f"{_shown(good['share'], '.1%')} of all, "
        + (f"within {within}" if within else "with no latency target"),
        f"prefix hits  {_shown(figures['prefix_hit_rate'], '.1%')} of prompt tokens",
        f"preemptions  {figures['preemptions']:,}",
        "",
        f"{'seconds':<21}" + "".join(f" {x:>11}" for x in _STATISTICS),
    ]
    for name, values in figures["latency_seconds"].items():
        cells = "".join(f" {_shown(x, ',.4f'):>11}" for x in values.values())
        lines.append(f"{name.replace('_', ' '):<21}{cells}")
    return "\n".join(lines)


def _shown(x: float | None, style: str = ",.3f") -> str:
    return "-" if x is None else format(x, style)


def check_table_path(path: str | os.PathLike[str]) -> None:
    """Refuses now what `write_tables` would refuse after the work."""
    path = Path(path)
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"cannot write {path}: a table's name ends in {' or '.join(_SUFFIXES)}")
    check_writable(path, f"cannot write {path}")


def write_tables(
    path: str | os.PathLike[str], results: Sequence[Results], labels: Sequence[Mapping[str, str]]
) -> None:
    """A row for each request of each run, led by the run's labels. NaN is written as null."""
    check_table_path(path)
    names, tables = dict.fromkeys(name for label in labels for name in label), []
    for run, label in zip(results, labels, strict=True):
        n, (ttft, tpot) = len(run.table["line"]), _latencies(run.table)
        columns = {"simulated": np.full(n, run.simulated), **run.table, "ttft": ttft, "tpot": tpot}
        if taken := [name for name in names if name in columns]:
            raise InputError(f"the label {taken[0]} is also a column of the table")
        arrays = {name: pa.repeat(pa.scalar(label.get(name), pa.string()), n) for name in names}
        arrays |= {name: pa.array(x, from_pandas=True) for name, x in columns.items()}
        tables.append(pa.table(arrays))
    write = csv.write_csv if Path(path).suffix.lower() == ".csv" else parquet.write_table
    # Given a name, pyarrow might take it for the address of a remote file system.
    with error_context(f"cannot write {path}"), open(path, "wb") as file:
        write(pa.concat_tables(tables), file)
