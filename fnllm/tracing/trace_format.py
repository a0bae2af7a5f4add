"""The format of a trace, which docs/tracing.md describes. Every released format must still open.

Codes are stored as their names, so that the scheduler is free to number them anew.
"""

import enum
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute

from fnllm.arrays import OUT_OF_RANGE
from fnllm.cache.snapshots import Why
from fnllm.scheduler.decisions import Decisions, Ledger, Reason
from fnllm.scheduler.plan import NO_TOKEN, Finish
from fnllm.scheduler.state import Route
from fnllm.validation import JsonObject

OLDEST, VERSION = 2, 4
# By format: the table that got new columns, and what each reads as in earlier formats.
ADDED: dict[int, tuple[str, JsonObject]] = {
    3: ("requests", {"given_output": 0, "whole_pages": 0}),
    4: ("events", {"weight_version": None, "adapter_number": None, "adapter_digest": None}),
}
RUN = "run.parquet"
# Fields of `Arrival` that a request's `params` has, if they are set.
DERIVED = "edits", "read_from", "choices"

CODES: dict[str, type[enum.IntEnum]] = {
    "reason": Reason,
    "ledger": Ledger,
    "branch_why": Why,
    "snapshot_why": Why,
    "finish": Finish,
    "route": Route,
}
NULLS = {"slot": OUT_OF_RANGE, "token": NO_TOKEN}  # What the scheduler has for a null.
# The columns of `Decisions` with an entry for each row of the scheduler's table,
DECIDED = (
    *("reason", "ledger", "pool", "need", "free", "matched", "allowed", "reused", "restored"),
    *("tokens", "position", "in_flight", "drafts", "branch", "branch_why", "snapshot"),
    *("snapshot_why", "folded", "fetched", "encoded", "slot", "loaded"),
)
# and those of `RunProgress`.
SAMPLED = "size", "token", "finish", "drafted", "offer"
UNDECIDED = np.array([NULLS.get(name, 0) for name in DECIDED], np.int32)[:, None]

_INT, _LONG, _SECONDS, _TEXT = pa.int32(), pa.int64(), pa.float64(), pa.string()
_INTS = pa.list_(_INT)


def _schema(*coded: str, **columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns | {name: _TEXT if name in CODES else _INT for name in coded})


RUN_SCHEMA = _schema(
    format=_INT,
    started=pa.timestamp("us", "UTC"),
    parts=_INT,
    model=_TEXT,
    device=_TEXT,
    kernels=_TEXT,
    overlap=pa.bool_(),
    versions=_TEXT,
    options=_TEXT,
    sizing=_TEXT,
    scheduler=_TEXT,
)
# A part's tables are written in this order, so the part is whole once it has the last.
SCHEMAS = {
    "requests": _schema(
        request=_LONG,
        request_id=_TEXT,
        index=_INT,
        step=_LONG,
        time=_SECONDS,
        excerpt=_TEXT,
        prompt=_INTS,
        source=_INTS,
        params=_TEXT,
        limit=_INT,
        priority=_INT,
        deadline=_LONG,
        cache_salt=_TEXT,
        adapter=_TEXT,
        adapter_number=_INT,
        adapter_digest=_TEXT,
        route=_TEXT,
        weight_version=_LONG,
        given_output=_INT,
        whole_pages=_INT,
    ),
    "events": _schema(
        number=_LONG,
        step=_LONG,
        time=_SECONDS,
        event=_TEXT,
        requests=pa.list_(_LONG),
        rows=_INTS,
        plan=_LONG,
        ratio=pa.list_(pa.float64()),
        weight_version=_LONG,
        adapter_number=_INT,
        adapter_digest=_TEXT,
    ),
    "decisions": _schema(*DECIDED, step=_LONG, request=_LONG, row=_INT),
    "tokens": _schema(
        *SAMPLED, plan=_LONG, request=_LONG, row=_INT, result=_INT, logprob=pa.float32()
    ),
    "outcomes": _schema(
        request=_LONG,
        step=_LONG,
        time=_SECONDS,
        outcome=_TEXT,
        detail=_TEXT,
        first_token=_SECONDS,
        output_tokens=_INT,
        cached_tokens=_INT,
        scores=pa.list_(pa.float32()),
    ),
    "steps": _schema(
        step=_LONG,
        time=_SECONDS,
        clock=_LONG,
        steps=_INT,
        blocked=_INT,
        pages=_INTS,
        held=_INTS,
        cached=_INTS,
        evicted=pa.list_(_INTS),
        stored=_INTS,
        goal_length=_INT,
        goal=_INTS,
        resized=_INTS,
        moved=_INTS,
    ),
}
LAST = list(SCHEMAS)[-1]


def path(folder: Path, table: str, part: int) -> Path:
    return folder / table / f"part-{part:06}.parquet"


def added_after(format: int, table: str) -> JsonObject:
    """The columns that a table lacks in that format, and what each reads as."""
    later = (columns for since, (x, columns) in ADDED.items() if since > format and x == table)
    return {name: value for columns in later for name, value in columns.items()}


def pooling_of(request: JsonObject) -> JsonObject | None:
    """The options of a request to embed or classify, which stand where those of sampling would.

    Its `given_output` counts further tokens whose states it reads, and its `scores` are its result.
    """
    params = options_of(request)
    return params if "task" in params else None


def options_of(request: JsonObject) -> JsonObject:
    return {k: x for k, x in json.loads(request["params"]).items() if k not in DERIVED}


def names(code: type[enum.IntEnum]) -> pa.Array:
    return pa.array([x.name.lower() for x in code])


def of_step(decisions: Decisions) -> JsonObject:
    """The decisions that are about no single request."""
    names = ["steps", "blocked", "stored", "pages", "held", "cached"]
    names += ["goal_length", "goal", "resized", "moved"]
    arrays = [decisions.steps, decisions.blocked, decisions.stored]
    arrays += [*decisions.usage, *decisions.resizing]
    evicted = [x[x != OUT_OF_RANGE].tolist() for x in decisions.evicted]
    return dict(zip(names, (x.tolist() for x in arrays), strict=True), evicted=evicted)


def of_rows(decisions: Decisions) -> np.ndarray:
    """The others, by column and row."""
    return np.array([getattr(decisions, name) for name in DECIDED])


def encode(table: str, columns: Mapping[str, np.ndarray]) -> pa.Table:
    """From the scheduler's numbers."""

    def column(name: str, x: np.ndarray) -> pa.Array:
        if name in CODES:
            return names(CODES[name]).take(x)
        return pa.array(x, mask=x == NULLS[name] if name in NULLS else None)

    return pa.table({name: column(name, x) for name, x in columns.items()}, SCHEMAS[table])


def decode(table: pa.Table) -> dict[str, np.ndarray]:
    """Back to the scheduler's numbers."""

    def column(name: str, x: pa.ChunkedArray) -> np.ndarray:
        if name in CODES:
            x = compute.index_in(x, names(CODES[name]))
        if name not in NULLS and x.null_count:
            raise ValueError(f"its column {name} has a value that is missing or unknown")
        return (x.fill_null(NULLS[name]) if name in NULLS else x).to_numpy()

    return {name: column(name, table[name]) for name in table.column_names}


def text(value: object) -> str:
    """Parquet holds UTF-8, which has no lone surrogates."""
    return str(value).encode(errors="backslashreplace").decode()
