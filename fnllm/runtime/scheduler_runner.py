"""Owns the scheduler's state and calls its functions, for an Engine or a replay."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from fnllm.runtime import scheduler_executables
from fnllm.runtime.flat_buffer import FlatBuffer
from fnllm.runtime.queued_prefixes import QueuedPrefixes
from fnllm.runtime.request_table import Columns, Order
from fnllm.runtime.scheduler_executables import canonical
from fnllm.runtime.shadow_runner import ShadowConfig, ShadowRunner
from fnllm.scheduler import cached_tokens
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions
from fnllm.scheduler.events import Arrival, Arrivals, Events, encode_adapter_change, wrap
from fnllm.scheduler.plan import RunProgress


class SchedulerOutput(NamedTuple):
    decisions: Decisions  # In NumPy.
    starting: int  # How many rows start.
    new_rows: FlatBuffer
    batch: FlatBuffer
    copies: FlatBuffer


class SchedulerRunner:
    def __init__(
        self, config: SchedulerConfig, shadow: ShadowConfig | None = None, *, quick: bool
    ) -> None:
        """`quick` executables compile sooner, and run slower."""
        self.config, self.shadow = config, shadow and ShadowRunner(shadow)
        self._executables = compiled = scheduler_executables.shared(canonical(config), quick)
        self._shadow_executables = shadow and compiled.shadow(canonical(shadow.config))
        self.needed_at_start = [compiled.schedule, compiled.commit, compiled.receive, compiled.init]
        self.needed_at_start += self._shadow_executables or ()
        self.rarely_needed = [compiled.order, compiled.holdings if config.gates else compiled.flush]
        self.rarely_needed += [compiled.change_adapters] if config.adapter_slots else []
        self.rarely_needed += compiled.prefixes if cached_tokens.are_read(config) else []
        self.queued_prefixes = QueuedPrefixes(config, compiled.prefixes)
        self.state: PyTree = None

    @property
    def rebalancing(self) -> bool:
        return bool(self.state.balance and self.state.balance.active)

    def final_state(self, row: int) -> tuple[int, int]:
        """The position of the state that a row just finished with, and whether it was kept."""
        states = self.state.states
        return int(np.array(states.final)[row]), int(np.array(states.final_why)[row])

    def start(self) -> None:
        """Makes the state, once the caller has had `needed_at_start` compiled beside its own."""
        self.state = self._executables.init(jax.tree.map(np.int32, self.config.gates))

    def add_requests(
        self, new: list[Arrival], names: Sequence[Hashable], eos_ids: tuple[int, ...] = ()
    ) -> list[Arrivals]:
        """Returns the events that the arrivals were sent in."""
        if self.shadow and new:
            self.shadow.name({x.row: name for x, name in zip(new, names, strict=True)})
        groups = _groups(new, scheduler_executables.ARRIVALS_AT_ONCE, self.config.max_model_len)
        sent = []
        for group in groups:  # XLA's threads hash one group's prompts while the next is encoded.
            sent.append(scheduler_executables.encode(self.config, group, eos_ids))
            self._send(arrivals=sent[-1])
        return sent

    def order(self, queued: Columns) -> Order:
        """The policy's scores for the table's rows and for queued requests."""
        return self._executables.order(self.state, queued)

    def send_event(self, event: str, rows: Sequence[int]) -> None:
        """Sends an event that names rows, such as "cancelled"."""
        mask = np.zeros(self.config.rows, bool)
        mask[list(rows)] = True
        self._send(**{event: mask})

    def rebalance(self, ratio: Sequence[float]) -> None:
        self._send(ratio=np.float32(np.divide(ratio, max(ratio))))

    def change_adapters(self, changed: Sequence[Arrival]) -> None:
        """Outdates the rows of these requests, and gives them the adapters that they now name."""
        self.queued_prefixes.forget()
        if changed:
            self.send_event("outdated", [x.row for x in changed])
            event = Events(adapter_change=encode_adapter_change(changed, self.config.rows))
            self.state = self._executables.change_adapters(self.state, event)

    def flush(self, outdated: Sequence[int] = ()) -> None:
        """Forgets all that is cached, and all that those rows have computed."""
        if outdated:
            self.send_event("outdated", outdated)
        self.state = self._executables.flush(self.state, Events(flushed=np.True_))  # type: ignore[arg-type]

    def schedule(
        self, clock: int, while_planning: Callable[[], None] = lambda: None
    ) -> SchedulerOutput:
        """`while_planning` is called while XLA's threads plan the step."""
        now = wrap(clock)
        if self.shadow and self._shadow_executables:
            answer = self._shadow_executables.ask(self.state, self.shadow.tally, now)
        self.state, new_rows, batch, copies, report = self._executables.schedule(self.state, now)
        if self.shadow and self._shadow_executables:
            self.shadow.tally = self._shadow_executables.compare(
                self.state, report, self.shadow.tally, answer
            )
        while_planning()
        decisions, starting = report.on_host().unpack()
        return SchedulerOutput(decisions, starting, new_rows, batch, copies)

    def no_progress(self) -> PyTree:
        """The columns of an empty `RunProgress`, stacked in NumPy."""
        return self._executables.no_progress.copy()

    def commit(self, batch: FlatBuffer, progress: RunProgress) -> list[int]:
        """Returns the runs whose results counted. `progress` may omit the last runs and steps."""
        padded, (results, runs) = self.no_progress(), progress[0].shape
        padded[:, :results, :runs] = progress
        self.state, current = self._executables.commit(self.state, batch, padded)
        return np.flatnonzero(current).tolist()

    def holdings(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        return jax.device_get(self._executables.holdings(self.state, np.int32(row)))

    def _send(self, **events: PyTree) -> None:
        all_events = self._executables.no_events._replace(**events)
        self.state = self._executables.receive(self.state, all_events)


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
