"""The most recent decisions, as records that name requests."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import PyTree

from fnllm.arrays import OUT_OF_RANGE
from fnllm.cache.snapshots import Why
from fnllm.outputs import Decision
from fnllm.requests.sequence import Sequence
from fnllm.runtime.model_runner import StepResult
from fnllm.scheduler.decisions import Decisions, Ledger, Reason

KEPT = 10_000
_NUMBERS = ["pool", "need", "free", "matched", "allowed", "reused", "restored", "tokens"]
_NUMBERS += ["in_flight", "fetched", "encoded"]


def among(*reasons: Reason) -> np.ndarray:
    """A mask to index with a column of reasons, which is quicker than `np.isin`."""
    return np.isin(list(Reason), reasons)


GIVEN_UP = among(Reason.TIMED_OUT, Reason.TRANSFER_FAILED)


class DecisionLog:
    """Leaves out plain decodes, and waits and bursts that merely go on."""

    def __init__(self, rows: int) -> None:
        self.records: collections.deque[Decision] = collections.deque(maxlen=KEPT)
        self._step, self._was_blocked = 0, False
        self._last = np.full(rows, -1)

    def reset(self, row: int) -> None:
        self._last[row] = -1

    def add(self, decisions: PyTree[np.ndarray], sequences: Mapping[int, Sequence]) -> None:
        reason, ledger, tokens = decisions.reason, decisions.ledger, decisions.tokens
        steps = int(decisions.steps)
        code = (steps * (tokens > 0) * len(Reason) + reason) * len(Ledger) + ledger
        routine = (reason == Reason.CONTINUED) & (steps == 1)
        changed = np.where(routine, tokens > 1, code != self._last)
        self._last = code
        for row in np.flatnonzero(changed & (reason != Reason.NONE)).tolist():
            self._record_request(
                sequences[row],
                reason=Reason(reason[row]).name.lower(),
                ledger=Ledger(ledger[row]).name.lower(),
                steps=steps,
                why=sequences[row].transfer_error if GIVEN_UP[reason[row]] else "none",
                **{name: int(getattr(decisions, name)[row]) for name in _NUMBERS},
            )
        for row in np.flatnonzero(decisions.loaded).tolist():
            slot = int(decisions.slot[row])
            self._record_request(sequences[row], reason="loaded", ledger="adapters", slot=slot)
        if decisions.blocked and not self._was_blocked:
            self._record(request_id=None, reason="blocked", ledger="transfers")
        self._was_blocked = bool(decisions.blocked)
        for row in np.flatnonzero(decisions.branch_why > Why.FINAL).tolist():
            self.add_snapshot(sequences[row], decisions.branch[row], decisions.branch_why[row])
        for row in np.flatnonzero(decisions.snapshot).tolist():
            self.add_snapshot(sequences[row], decisions.snapshot[row], decisions.snapshot_why[row])
        if folded := int(decisions.folded.sum()):
            self._record(request_id=None, reason="folded", accepted=folded)
        for pool in range(len(decisions.evicted)):
            self._add_pool(decisions, pool)
        self._step += 1

    def add_snapshot(self, sequence: Sequence, position: int, why: int) -> None:
        self._record_request(
            sequence,
            reason="snapshot" if why <= Why.FINAL else "no_snapshot",
            position=int(position),
            why=Why(why).name.lower(),
        )

    def add_verdicts(self, result: StepResult, sequences: Mapping[int, Sequence]) -> None:
        progress = result.sampled.progress
        drafts = progress.drafted.sum(axis=0)
        for run in sorted(result.rows.keys() & np.flatnonzero(drafts).tolist()):
            row = result.rows[run]
            self._record_request(
                sequences[row],
                reason="verified",
                in_flight=int(result.decisions.in_flight[row]),
                drafts=int(drafts[run]),
                accepted=int(progress.size[1:, run].sum()),
            )

    def _add_pool(self, decisions: Decisions, pool: int) -> None:
        record = functools.partial(self._record, request_id=None, ledger="kv", pool=pool)
        evicted, (length, *resizing) = decisions.evicted[pool], decisions.resizing
        if pages := tuple(evicted[evicted != OUT_OF_RANGE].tolist()):
            record(reason="evicted", need=len(pages), pages=pages)
        if stored := int(decisions.stored[pool]):
            record(reason="offloaded", need=stored)
        goal, size, moved = (int(column[pool]) for column in resizing)
        if goal:
            record(reason="resized", need=goal, free=size, moved=moved, tokens=int(length))

    def _record_request(self, sequence: Sequence, **fields: Any) -> None:
        self._record(request_id=sequence.request_id, index=sequence.index, **fields)

    def _record(self, **fields: Any) -> None:
        self.records.append(Decision(step=self._step, **fields))
