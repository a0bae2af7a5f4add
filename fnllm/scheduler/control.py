"""The scheduler's static configuration and its state."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import Int, arange, ceil_div, zeros
from fnllm.cache import keys, pool
from fnllm.cache.eviction import EVICTIONS, Eviction
from fnllm.cache.pool import Pool
from fnllm.fields import INT_MAX
from fnllm.scheduler.policies import POLICIES, Policy, Requests


@dataclasses.dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    pages: tuple[int, ...]  # In each pool.
    lanes: tuple[int, ...] = (1,)  # Units per page in each pool.
    page_size: int
    max_model_len: int
    rows: int  # Requests in sight, waiting or not.
    slots: int  # Requests admitted at once.
    budget: int  # Tokens per step.
    burst: int = 1  # The steps that one plan may cover while a few rows only decode.
    prefix_caching: bool = True
    policy: Policy = POLICIES["max_utilization"]
    eviction: Eviction = EVICTIONS["lru"]

    @property
    def max_pages(self) -> int:
        return ceil_div(self.max_model_len, self.page_size)

    @property
    def runs(self) -> int:
        """The most rows that one step computes."""
        return min(self.slots, self.budget)

    @property
    def burst_runs(self) -> int:
        """The most rows in a burst. With more, a step is long enough to hide its dispatch."""
        return min(self.runs, 64)

    @property
    def new_pages(self) -> int:
        """The most pages that one plan's tokens can begin in a pool."""
        in_a_step = self.runs + (self.budget - self.runs) // self.page_size
        return max(in_a_step, self.burst_runs * ceil_div(self.burst, self.page_size))

    @property
    def units(self) -> int:
        return sum(pages * lanes for pages, lanes in zip(self.pages, self.lanes, strict=True))


class Status(enum.IntEnum):
    FREE = 0
    WAITING = 1
    ADMITTED = 2  # Holds a slot and a reservation, but no pages yet.
    RUNNING = 3


class Rows(NamedTuple):
    """A request per row. `computed <= planned`, and `length <= limit`."""

    status: Int32[Array, " rows"]
    arrived: Int32[Array, " rows"]  # `Control.serial` at arrival,
    admitted: Int32[Array, " rows"]  # and at admission, which also names the attempt.
    priority: Int32[Array, " rows"]
    deadline: Int32[Array, " rows"]
    has_deadline: Bool[Array, " rows"]
    prompt_length: Int32[Array, " rows"]
    length: Int32[Array, " rows"]  # Tokens known.
    limit: Int32[Array, " rows"]  # The length to stop at. If it is the prompt's, the row is scored.
    planned: Int32[Array, " rows"]  # Tokens in plans, committed or not.
    computed: Int32[Array, " rows"]
    scope: Int32[Array, "rows 4"]
    key: Int32[Array, "rows 4"]  # Of the tokens known.
    page_keys: Int32[Array, "rows max_pages 4"]
    tokens: Int32[Array, "rows max_model_len"]  # Read a page at a time, to match part of one.

    @property
    def scored(self) -> Bool[Array, " rows"]:
        return self.limit == self.prompt_length

    @property
    def target(self) -> Int32[Array, " rows"]:
        """How far a row can be computed. A sample in flight counts; the last token does not."""
        return jnp.minimum(jnp.maximum(self.length, self.planned + 1), self.limit - 1)


class Control(NamedTuple):
    """The scheduler's whole state. Its counters wrap, and only their differences are used."""

    rows: Rows
    pools: tuple[Pool, ...]
    policy_state: Any
    serial: Int
    clock: Int


def init(config: SchedulerConfig) -> Control:
    n = config.rows
    rows = Rows(*(zeros(n) for _ in Rows._fields))._replace(
        has_deadline=jnp.zeros(n, bool),
        scope=zeros(n, keys.WORDS),
        key=zeros(n, keys.WORDS),
        page_keys=zeros(n, config.max_pages, keys.WORDS),
        tokens=zeros(n, config.max_model_len),
    )
    pools, first_unit = [], 0
    for pages, lanes in zip(config.pages, config.lanes, strict=True):
        pools.append(
            pool.create(
                config.eviction,
                first_unit + arange(pages * lanes).reshape(pages, lanes),
                rows=n,
                max_pages=config.max_pages,
                page_size=config.page_size,
                most_per_step=config.new_pages,
            )
        )
        first_unit += pages * lanes
    return Control(rows, tuple(pools), config.policy.init(n), zeros(), zeros())


def view(control: Control) -> Requests:
    """What a policy sees."""
    rows = control.rows
    return Requests(
        waiting=rows.status == Status.WAITING,
        admitted=rows.status >= Status.ADMITTED,
        arrival=rows.arrived - control.serial,
        priority=rows.priority,
        time_left=jnp.where(rows.has_deadline, rows.deadline - control.clock, INT_MAX),
        prompt_length=rows.prompt_length,
        length=rows.length,
        limit=rows.limit,
        computed=rows.computed,
    )
