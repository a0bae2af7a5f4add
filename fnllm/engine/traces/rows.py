"""From what the loop notes, as cheaply as it can, to rows of a trace's tables."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fnllm.arrays import NOWHERE
from fnllm.engine import sequence
from fnllm.engine.runner import Landed
from fnllm.engine.traces import tables
from fnllm.engine.traces.tables import DECIDED, NULLS, SAMPLED, SCHEMAS

Decode = Callable[[list[int]], str]
Holders = np.ndarray  # The request in each row.
Submitted = tuple[int, float, sequence.Sequence]  # Each begins with the step and the time.
Decided = tuple[int, float, int, Any, Holders]  # The clock, and the decisions.
Committed = tuple[Landed, Holders]

HEAD, TAIL = 32, 96  # A long prompt's excerpt, in tokens. Chats differ most at their ends.
UNDECIDED = np.array([NULLS.get(name, 0) for name in DECIDED], np.int32)[:, None]
_UNSAMPLED = np.array([NULLS.get(name, 0) for name in SAMPLED], np.int32)[:, None, None]


def requests(noted: Sequence[Submitted], decode: Decode | None) -> pa.Table:
    def row(step: int, time: float, x: sequence.Sequence) -> dict[str, Any]:
        arrival, ids = x.arrival(0), x.source or x.prompt
        pieces = [ids] if len(ids) <= HEAD + TAIL else [ids[:HEAD], ids[-TAIL:]]
        return {
            "request": x.number,
            "request_id": tables.text(x.request_id),
            "index": x.index,
            "step": step,
            "time": time,
            "excerpt": decode and " … ".join(map(decode, pieces)),
            "prompt": arrival.prompt,
            "source": x.source,
            "params": json.dumps(vars(x.params)),
            "limit": x.limit,
            "priority": x.priority,
            "deadline": x.deadline,
            "cache_salt": tables.text(x.cache_salt),
            "adapter": x.adapter and tables.text(x.adapter.name),
            "adapter_number": arrival.adapter,
            "adapter_digest": arrival.adapter_digest,
            "route": x.route.name.lower(),
            "weight_version": x.weight_version,
            "given_output": x.given_output,
            "whole_pages": int(x.whole_pages),
        }

    return pa.Table.from_pylist([row(*x) for x in noted], SCHEMAS["requests"])


def steps(noted: Sequence[Decided]) -> pa.Table:
    rows = [
        dict(of_step(x), step=step, time=time, clock=clock) for step, time, clock, x, _ in noted
    ]
    return pa.Table.from_pylist(rows, SCHEMAS["steps"])


def of_step(decisions: Any) -> dict[str, Any]:
    """The decisions that are about no single request."""
    names = ["steps", "blocked", "stored", "pages", "held", "cached"]
    names += ["goal_length", "goal", "resized", "moved"]
    arrays = [decisions.steps, decisions.blocked, decisions.stored]
    arrays += [*decisions.usage, *decisions.resizing]
    evicted = [x[x != NOWHERE].tolist() for x in decisions.evicted]
    return dict(zip(names, (x.tolist() for x in arrays), strict=True), evicted=evicted)


def of_rows(decisions: Any) -> np.ndarray:
    """The others, by column and row."""
    return np.array([getattr(decisions, name) for name in DECIDED])


def decisions(noted: Sequence[Decided]) -> pa.Table:
    """Leaves out the rows about which nothing was decided."""
    step, _, _, decided, holders = zip(*noted, strict=True)
    every = np.array(list(map(of_rows, decided)))
    i, row = np.nonzero((every != UNDECIDED).any(axis=1))
    columns = dict(zip(DECIDED, every[i, :, row].T, strict=True))
    keys = {"step": np.array(step)[i], "request": np.array(holders)[i, row], "row": row}
    return tables.encode("decisions", keys | columns)


def tokens(noted: Sequence[Committed]) -> pa.Table:
    """Leaves out the results that the scheduler dropped, and a burst's unused steps."""

    def columns(landed: Landed, holders: np.ndarray) -> dict[str, np.ndarray]:
        runs, rows = np.array(list(landed.rows.items()), int).reshape(-1, 2).T
        progress = np.array(landed.sampled.progress)[..., runs]
        result, i = np.nonzero((progress != _UNSAMPLED).any(axis=0))
        return dict(
            zip(SAMPLED, progress[:, result, i], strict=True),
            plan=np.full(len(i), landed.step),
            request=holders[rows[i]],
            row=rows[i],
            result=result,
            logprob=landed.sampled.logprob[result, runs[i]],
        )

    each = [columns(*x) for x in noted]
    return tables.encode("tokens", {k: np.concatenate([x[k] for x in each]) for k in each[0]})
