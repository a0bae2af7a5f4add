"""The most recent decisions, as records that name requests."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from fnllm.arrays import NOWHERE
from fnllm.engine.outputs import Decision
from fnllm.engine.sequence import Sequence
from fnllm.scheduler.decisions import Ledger, Reason

KEPT = 10_000
_NUMBERS = "pool", "need", "free", "matched", "reused", "tokens"


class Journal:
    """Leaves out plain decodes, and waits and bursts that merely go on."""

    def __init__(self, rows: int) -> None:
        self.records: collections.deque[Decision] = collections.deque(maxlen=KEPT)
        self._step = 0
        self._last = np.full(rows, -1)

    def reset(self, row: int) -> None:
        self._last[row] = -1

    def add(self, decisions: Any, sequences: Mapping[int, Sequence]) -> None:
        reason, ledger, tokens = decisions.reason, decisions.ledger, decisions.tokens
        steps = int(decisions.steps)
        code = (steps * len(Reason) + reason) * len(Ledger) + ledger
        routine = (reason == Reason.CONTINUED) & (steps == 1)
        news = np.where(routine, tokens > 1, code != self._last)
        self._last = code
        for row in np.flatnonzero(news & (reason != Reason.NONE)).tolist():
            self._record(
                request_id=sequences[row].request_id,
                index=sequences[row].index,
                reason=Reason(reason[row]).name.lower(),
                ledger=Ledger(ledger[row]).name.lower(),
                steps=steps,
                **{name: int(getattr(decisions, name)[row]) for name in _NUMBERS},
            )
        for pool, evicted in enumerate(decisions.evicted):
            if pages := tuple(evicted[evicted != NOWHERE].tolist()):
                self._record(
                    request_id=None,
                    reason="evicted",
                    ledger="kv",
                    pool=pool,
                    need=len(pages),
                    pages=pages,
                )
        self._step += 1

    def _record(self, **fields: Any) -> None:
        self.records.append(Decision(step=self._step, **fields))
