"""Notices a policy that admits no request, which would keep the engine stepping for ever."""

import numpy as np

from fnllm.requests.sequence import Sequence
from fnllm.runtime.request_table import RequestTable
from fnllm.scheduler.decisions import Reason
from fnllm.scheduler.policies import MOST_IDLE_STEPS, Policy, name_of

# Once some requests have failed, those queued behind them get this many steps to be admitted.
STEPS_FOR_THE_QUEUE = 100


class StarvationCheck:
    def __init__(self, policy: Policy) -> None:
        steps = f"{MOST_IDLE_STEPS} steps, while none was running"
        self.error = f"the policy admitted no request in {steps}; its admit is {name_of(policy)}"
        self._steps = 0  # In a row, in which the policy has held every request back.

    def is_starved(self, reasons: np.ndarray, clock: int, table: RequestTable[Sequence]) -> bool:
        """Call it for each step. A request with a deadline still to come may be held until then."""
        rows = table.by_row.values()
        is_held = np.count_nonzero(reasons == Reason.HELD_BY_POLICY) == len(rows) > 0
        is_held = is_held and all(x.deadline is None or x.deadline < clock for x in rows)
        self._steps = self._steps + 1 if is_held else 0
        if self._steps < MOST_IDLE_STEPS:
            return False
        self._steps = self._steps - STEPS_FOR_THE_QUEUE if table.has_queue else 0
        return True
