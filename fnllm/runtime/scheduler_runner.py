"""Owns the scheduler's state and calls its functions, for an Engine or a replay."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnllm.runtime import scheduler_executables
from fnllm.runtime.aot import Executable
from fnllm.runtime.flat_buffer import FlatBuffer
from fnllm.runtime.request_table import Columns
from fnllm.runtime.shadow_runner import ShadowConfig, ShadowRunner
from fnllm.scheduler import arrivals, queue_order
from fnllm.scheduler.arrivals import Arrival
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.events import Arrivals, Events


class SchedulerOutput(NamedTuple):
    decisions: Any  # `Decisions`, in NumPy.
    starts: int  # How many rows start.
    moves: Any
    batch: FlatBuffer
    copies: FlatBuffer


class SchedulerRunner:
    def __init__(
        self, config: SchedulerConfig, arm: ShadowConfig | None = None, *, quick: bool
    ) -> None:
        """`quick` programs compile sooner, and run slower."""
        self.config, self.shadow = config, arm and ShadowRunner(arm)
        self.host = host = scheduler_executables.scheduler_executables_for(config, quick)
        self._second = arm and host.shadow(scheduler_executables.canonical(arm.config))
        self.programs = [host.schedule, host.commit, host.receive, host.init, *(self._second or ())]
        self.control: Any = None

    @property
    def rare_executables(self) -> list[Executable]:
        """Those that only some runs need."""
        return [self.host.order, self.host.holdings if self.config.gates else self.host.flush]

    @property
    def rebalancing(self) -> bool:
        return bool(self.control.balance and self.control.balance.active)

    def final_state(self, row: int) -> tuple[int, int]:
        """The position of the state that a row just finished with, and whether it was kept."""
        states = self.control.states
        return int(np.array(states.final)[row]), int(np.array(states.final_why)[row])

    def start(self) -> None:
        """Makes the state, once the caller has had `programs` compiled beside its own."""
        self.control = self.host.init(jax.tree.map(np.int32, self.config.gates))

    def add_requests(
        self, new: list[Arrival], names: Sequence[Hashable], eos_ids: tuple[int, ...] = ()
    ) -> list[Arrivals]:
        """Returns them as the events that they were sent in."""
        if self.shadow and new:
            self.shadow.name({x.row: name for x, name in zip(new, names, strict=True)})
        groups = _groups(new, scheduler_executables.ARRIVALS_AT_ONCE, self.config.max_model_len)
        sent = [scheduler_executables.encode(self.config, group, eos_ids) for group in groups]
        for encoded in sent:
            self._send(arrivals=encoded)
        return sent

    def order(self, queued: Columns) -> queue_order.Order:
        """The policy's scores for the table's rows and for queued requests."""
        return self.host.order(self.control, queued)

    def send_event(self, event: str, rows: Sequence[int]) -> None:
        """Sends an event that names rows, such as "cancelled"."""
        mask = np.zeros(self.config.rows, bool)
        mask[list(rows)] = True
        self._send(**{event: mask})

    def rebalance(self, ratio: Sequence[float]) -> None:
        self._send(ratio=np.float32(np.divide(ratio, max(ratio))))

    def flush(self) -> None:
        self.control = self.host.flush(self.control, Events(flushed=np.True_))  # type: ignore[arg-type]

    def schedule(self, clock: int) -> SchedulerOutput:
        now = arrivals.wrap(clock)
        if self.shadow and self._second:
            answer = self._second.ask(self.control, self.shadow.tally, now)
        self.control, moves, batch, copies, report = self.host.schedule(self.control, now)
        if self.shadow and self._second:
            self.shadow.tally = self._second.compare(
                self.control, report, self.shadow.tally, answer
            )
        decisions, starts = report.on_host().unpack()
        return SchedulerOutput(decisions, starts, moves, batch, copies)

    def commit(self, batch: FlatBuffer, progress: Any) -> list[int]:
        """Returns the runs whose results counted. `progress` may omit the last runs and steps."""
        padded, (results, runs) = self.host.no_progress.copy(), progress[0].shape
        padded[:, :results, :runs] = progress
        self.control, current = self.host.commit(self.control, batch, padded)
        return np.flatnonzero(current).tolist()

    def holdings(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        return jax.device_get(self.host.holdings(self.control, np.int32(row)))

    def _send(self, **news: Any) -> None:
        self.control = self.host.receive(self.control, self.host.no_news._replace(**news))


def _groups(new: list[Arrival], entries: int, capacity: int) -> Iterator[list[Arrival]]:
    """Cuts a list into pieces that each fit one event."""
    group: list[Arrival] = []
    room = capacity
    for arrival in new:
        if len(arrival.prompt) > room or len(group) == entries:
            yield group
            group, room = [], capacity
        group.append(arrival)
        room -= len(arrival.prompt)
    if group:
        yield group
