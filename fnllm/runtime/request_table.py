"""Which requests have a row in the scheduler's table, for the Engine and the simulator.

The others wait in a queue. The table's waiting rows hold those that the policy puts first.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, Real

from fnllm.scheduler import cached_tokens, fairness
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.events import wrap
from fnllm.scheduler.policies import Requests, orders_by_priority
from fnllm.scheduler.state import Route, SchedulerState, view
from fnllm.validation import INT_MAX

T = TypeVar("T")
Columns = Int32[np.ndarray, "columns n"]  # Those of `Queued`.

ORDERED_AT_ONCE = 4096  # The queued requests that one call of the policy sees.


class Queued(NamedTuple):
    """What a policy can know of queued requests. A `length` of 0 marks padding."""

    number: Int32[Array, " n"]
    priority: Int32[Array, " n"]
    deadline: Int32[Array, " n"]
    has_deadline: Int32[Array, " n"]
    length: Int32[Array, " n"]
    limit: Int32[Array, " n"]
    choices: Int32[Array, " n"]
    cached: Int32[Array, " n"]


_NUMBER, _PRIORITY, _CHOICES, _CACHED = map(
    Queued._fields.index, ("number", "priority", "choices", "cached")
)


class Order(NamedTuple):
    of_rows: Real[Array, " rows"]
    of_queued: Real[Array, " n"]
    can_requeue: Bool[Array, " rows"]  # The row waits, and has nothing that it would lose.


def order_queue(
    config: SchedulerConfig, state: SchedulerState, columns: Int32[Array, "columns n"]
) -> Order:
    """A pure function. The policy sees the queued requests as further rows of the table."""
    policy, rows, queued = config.policy, config.rows, Queued(*columns)
    in_table = view(cached_tokens.looked_up(config, state))
    in_queue = Requests(
        waiting=queued.length > 0,
        admitted=jnp.zeros(len(queued.length), bool),
        arrival=queued.number - state.arrivals,
        priority=queued.priority,
        time_left=jnp.where(queued.has_deadline, queued.deadline - state.clock, INT_MAX),
        prompt_length=queued.length,
        length=queued.length,
        limit=queued.limit,
        computed=jnp.zeros_like(queued.length),
        cached=queued.cached,
    )

    def extend(current: Array, initial: Array) -> Array:
        initial = jnp.asarray(initial, current.dtype)
        return initial.at[tuple(map(slice, current.shape))].set(current)

    extended = jax.tree.map(extend, state.policy_state, policy.init(rows + len(queued.length)))
    scores = policy.order(extended, jax.tree.map(jnp.append, in_table, in_queue))
    is_new = (in_table.length == in_table.prompt_length) & (state.rows.suspended == 0)
    can_requeue = in_table.waiting & is_new & ~state.takes(Route.TAKEN_OVER)
    return Order(scores[:rows], scores[rows:], can_requeue)


def blank_columns() -> Columns:
    return np.zeros((len(Queued._fields), ORDERED_AT_ONCE), np.int32)


class RequestTable(Generic[T]):
    def __init__(self, config: SchedulerConfig) -> None:
        self.by_row: dict[int, T] = {}
        self._config, self._by_priority = config, orders_by_priority(config.policy)
        self._reads_cached = not self._by_priority and cached_tokens.are_read(config)
        self._free_rows = list(reversed(range(config.rows)))
        self._row_columns = np.zeros((len(Queued._fields), config.rows), np.int32)
        self._queued: dict[int, T] = {}  # By number.
        self._columns = self._row_columns[:, :0]  # Of the queue, in the order last found.
        self._added: list[tuple[int, ...]] = []  # These two have not reached `_columns` yet.
        self._removed: list[int] = []

    @property
    def has_queue(self) -> bool:
        return bool(self._queued)

    @property
    def requests(self) -> list[T]:
        """Those that have rows, and then the queue."""
        return [*self.by_row.values(), *self._queued.values()]

    def add(
        self,
        request: T,
        number: int,
        length: int,
        limit: int,
        priority: int = 0,
        deadline: int | None = None,
        choices: int = 1,
    ) -> None:
        """`number` counts the requests in the order of submission."""
        self._queued[key := int(wrap(number))] = request
        due = int(wrap(deadline or 0)), deadline is not None
        self._added.append((key, priority, *due, length, limit, choices, 0))

    def remove(self, number: int) -> None:
        """Drops a request from the queue, if it is there."""
        if self._queued.pop(key := int(wrap(number)), None) is not None:
            self._removed.append(key)

    def free(self, row: int) -> None:
        del self.by_row[row]
        self._free_rows.append(row)

    def assign(
        self, order: Callable[[Columns], Order], cached: Callable[[list[T]], np.ndarray]
    ) -> tuple[dict[int, T], dict[int, T]]:
        """Fills the free rows. Returns, by row, the requests that were requeued and assigned.

        A requeued request's row goes to another. `order` is asked only if requests came or went,
        and `cached`, for the tokens that are cached of queued requests, only if the policy looks.
        """
        has_changed = bool(self._added or self._free_rows)
        is_sorted = self._update_columns()
        if not (has_changed and self._queued):
            return {}, {}
        all_fit = len(self._queued) <= len(self._free_rows)
        is_sorted = is_sorted and self._by_priority and not self._has_large_and_small()
        if self._reads_cached and not all_fit:
            numbers = self._columns[_NUMBER].tolist()
            self._columns[_CACHED] = cached([self._queued[x] for x in numbers])
        requeued = {} if all_fit or is_sorted else self._sort(order)
        taken, self._columns = np.split(self._columns, [len(self._free_rows)], axis=1)
        assigned = {}
        for column in taken.T:
            row = self._free_rows.pop()
            self.by_row[row] = assigned[row] = self._queued.pop(int(column[_NUMBER]))
            self._row_columns[:, row] = column
        return requeued, assigned

    def _update_columns(self) -> bool:
        """Returns whether no new request has a lower priority than one that came before it."""
        is_sorted = True
        if self._added:
            added, self._added = np.array(self._added, np.int32).T, []
            earlier = self._row_columns[_PRIORITY, list(self.by_row)], self._columns[_PRIORITY, -1:]
            highest = np.concatenate(earlier).max(initial=added[_PRIORITY, 0])
            is_sorted = bool((np.diff(added[_PRIORITY].astype(int), prepend=highest) >= 0).all())
            self._columns = np.concatenate([self._columns, added], axis=1)
        if self._removed:
            self._columns = self._columns[:, ~np.isin(self._columns[_NUMBER], self._removed)]
            self._removed = []
        return is_sorted

    def _has_large_and_small(self) -> bool:
        choices = self._row_columns[_CHOICES, list(self.by_row)], self._columns[_CHOICES]
        large = fairness.is_large(self._config, np.concatenate(choices))
        return bool(large.any() and not large.all())

    def _sort(self, order: Callable[[Columns], Order]) -> dict[int, T]:
        """Sorts the queue, and requeues the waiting rows that come after too many others."""
        scores, length = [], self._columns.shape[1]
        for start in range(0, length, ORDERED_AT_ONCE):
            chunk, padded = self._columns[:, start : start + ORDERED_AT_ONCE], blank_columns()
            padded[:, : chunk.shape[1]] = chunk
            ordered = Order._make(map(np.asarray, order(padded)))
            scores.append(ordered.of_queued[: chunk.shape[1]])
        rows = np.array([x for x in self.by_row if ordered.can_requeue[x]], int)
        columns = np.concatenate([self._row_columns[:, rows], self._columns], axis=1)
        ranking = self._rank(columns, np.concatenate([ordered.of_rows[rows], *scores]), rows)
        stays = np.zeros(len(ranking), bool)
        stays[ranking[: len(rows) + len(self._free_rows)]] = True
        stays[len(rows) :] = False
        self._columns = columns[:, ranking[~stays[ranking]]]
        requeued = {row: self.by_row[row] for row in rows[~stays[: len(rows)]].tolist()}
        for row, request in requeued.items():
            self._queued[int(self._row_columns[_NUMBER, row])] = request
            self.free(row)
        return requeued

    def _rank(self, columns: Columns, scores: np.ndarray, movable: np.ndarray) -> np.ndarray:
        """As in `fairness.rank`. `columns` are the `movable` rows', and then the queue's."""
        config, arrival = self._config, columns[_NUMBER] - columns[_NUMBER, 0]  # Numbers wrap.
        ranking = np.lexsort((arrival, scores))
        if not (large := fairness.is_large(config, columns[_CHOICES, ranking])).any():
            return ranking
        others = self._row_columns[_CHOICES, list(self.by_row.keys() - set(movable.tolist()))]
        place = np.count_nonzero(fairness.is_large(config, others)) + np.cumsum(large)
        surplus = large & (place > fairness.share_of(config.max_num_seqs))
        return ranking[np.lexsort((surplus, scores[ranking]))]
