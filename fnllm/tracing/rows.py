"""From what the core notes, as cheaply as it can, to rows of a trace's tables."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from fnllm.arrays import OUT_OF_RANGE
from fnllm.fields import JsonObject
from fnllm.requests.sequence import Sequence
from fnllm.runtime.model_runner import StepResult
from fnllm.scheduler.decisions import Decisions
from fnllm.tracing import trace_format
from fnllm.tracing.trace_format import DECIDED, NULLS, SAMPLED, SCHEMAS

Decode = Callable[[list[int]], str]
RequestOfRow = np.ndarray  # The request in each row.
Submitted = tuple[int, float, Sequence]  # Each begins with the step and the time.
Decided = tuple[int, float, int, Any, RequestOfRow]  # The clock, and the decisions.
Committed = tuple[StepResult, RequestOfRow]

HEAD, TAIL = 32, 96  # A long prompt's excerpt, in tokens. Chats differ most at their ends.
UNDECIDED = np.array([NULLS.get(name, 0) for name in DECIDED], np.int32)[:, None]
_UNSAMPLED = np.array([NULLS.get(name, 0) for name in SAMPLED], np.int32)[:, None, None]


def requests(noted: list[Submitted], decode: Decode | None) -> pa.Table:
    def row(step: int, time: float, sequence: Sequence) -> JsonObject:
        arrival, ids = sequence.arrival(0), sequence.source or sequence.prompt
        pieces = [ids] if len(ids) <= HEAD + TAIL else [ids[:HEAD], ids[-TAIL:]]
        return {
            "request": sequence.number,
            "request_id": trace_format.text(sequence.request_id),
            "index": sequence.index,
            "step": step,
            "time": time,
            "excerpt": decode and " … ".join(map(decode, pieces)),
            "prompt": arrival.prompt,
            "source": sequence.source,
            "params": json.dumps(vars(sequence.params)),
            "limit": sequence.limit,
            "priority": sequence.priority,
            "deadline": sequence.deadline,
            "cache_salt": trace_format.text(sequence.cache_salt),
            "adapter": sequence.adapter and trace_format.text(sequence.adapter.name),
            "adapter_number": arrival.adapter,
            "adapter_digest": arrival.adapter_digest,
            "route": sequence.route.name.lower(),
            "weight_version": sequence.weight_version,
            "given_output": sequence.given_output,
            "whole_pages": int(sequence.whole_pages),
        }

    return pa.Table.from_pylist([row(*x) for x in noted], SCHEMAS["requests"])


def steps(noted: list[Decided]) -> pa.Table:
    rows = [
        dict(of_step(x), step=step, time=time, clock=clock) for step, time, clock, x, _ in noted
    ]
    return pa.Table.from_pylist(rows, SCHEMAS["steps"])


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


def decisions(noted: list[Decided]) -> pa.Table:
    """Leaves out the rows about which nothing was decided."""
    step, _, _, decided, request_of_row = zip(*noted, strict=True)
    every = np.array(list(map(of_rows, decided)))
    i, row = np.nonzero((every != UNDECIDED).any(axis=1))
    columns = dict(zip(DECIDED, every[i, :, row].T, strict=True))
    keys = {"step": np.array(step)[i], "request": np.array(request_of_row)[i, row], "row": row}
    return trace_format.encode("decisions", keys | columns)


def tokens(noted: list[Committed]) -> pa.Table:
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
