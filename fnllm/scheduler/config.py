"""The scheduler's static configuration, and the bounds on a step that follow from it."""

import dataclasses
from typing import Any, NamedTuple

from fnllm.arrays import ceil_div
from fnllm.cache.eviction import EVICTIONS, Eviction
from fnllm.cache.layout import Layout
from fnllm.cache.snapshots import NO_POINTS, SnapshotPoints
from fnllm.scheduler.policies import POLICIES, Policy

PAGES_AT_ONCE = 32  # In each trip of a loop over pages.
RESIZED_AT_ONCE = 1024  # About the most pages that a pool gains or loses in a step.


class TransferLimits(NamedTuple):
    """A worker's rules for transfers. They are kept as state, so a change compiles nothing."""

    charge_in_transfer: Any = True
    budget: Any = 0  # In pages. 0 turns the second gate off.
    timeout: Any = 60_000  # In milliseconds.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    layout: Layout
    pages: tuple[int, ...]  # In each pool at first. They fill whole units.
    host_pages: tuple[int, ...] = ()  # In each of the host tier's pools, if there is a tier.
    max_model_len: int
    rows: int  # Requests in sight, waiting or not.
    max_num_seqs: int  # Requests admitted at once.
    token_budget: int  # Tokens per step.
    burst: int = 1  # The steps that one plan may cover while the rows only decode.
    burst_slack: int = 0  # How many of a burst's steps may be empty, as the last rows finish.
    # The plans that a pipeline has in flight at once, which divide the decoding rows among them.
    micro_batches: int = 1
    drafts: int = 0  # The most that a row verifies in a step.
    draft_budget: int = 0  # Drafts fill a step up to this many tokens.
    prefix_caching: bool = True
    points: SnapshotPoints = NO_POINTS
    policy: Policy = POLICIES["max_utilization"]
    eviction: Eviction = EVICTIONS["lru"]
    # The finished requests and the milliseconds between rebalances. None leaves only forced ones.
    rebalance_after: tuple[int, int] | None = None
    adapter_slots: int = 0
    adapter_patience: int = 32  # The steps for which a lack of those lets others go ahead.
    gates: TransferLimits | None = None  # Of a prefill or a decode worker.

    def with_burst(self, steps: int) -> "SchedulerConfig":
        """Lets under half of a burst's steps be empty. Those read weights, but save plans."""
        return dataclasses.replace(self, burst=steps, burst_slack=(steps - 1) // 2)

    @property
    def page_size(self) -> int:
        return self.layout.page_size

    @property
    def max_pages(self) -> int:
        """The places in a row's tables. Its own recurrent state takes one more."""
        return ceil_div(self.max_model_len, self.page_size) + self.layout.recurrent

    @property
    def snapshots(self) -> bool:
        return self.layout.recurrent and self.prefix_caching

    @property
    def results(self) -> int:
        """The most tokens that a row gains from one plan."""
        return max(self.burst, 1 + self.drafts)

    @property
    def first_units(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.pages, self.layout.pages_per_unit))

    @property
    def units(self) -> int:
        return sum(self.first_units)

    @property
    def least_units(self) -> tuple[int, ...]:
        """No rebalance leaves a pool fewer."""
        longest = self.layout.least_units(self.max_model_len, self.token_budget)
        return tuple(map(min, longest, self.first_units))

    @property
    def runs(self) -> int:
        """The most rows that one step computes."""
        return min(self.max_num_seqs, self.token_budget)

    @property
    def new_pages(self) -> int:
        """The most pages that one plan's tokens can begin in a pool."""
        in_a_step = self.runs + (self.token_budget - self.runs) // self.page_size
        return max(in_a_step, self.runs * ceil_div(self.burst, self.page_size))

    @property
    def attachable_pages(self) -> int:
        """The pages that one step can give to starting rows, or suspend: enough for any one row."""
        return self.max_pages + 16 * self.max_num_seqs

    @property
    def units_per_step(self) -> int:
        """The most that a pool gains or loses in a step."""
        if len(self.pages) == 1:
            return 0
        return min(ceil_div(RESIZED_AT_ONCE, max(self.layout.pages_per_unit)), self.units)

    @property
    def resized_pages(self) -> int:
        return self.units_per_step * max(self.layout.pages_per_unit)

    @property
    def most_loaded(self) -> int:
        return self.max_pages if self.host_pages else 0

    @property
    def evicted_ahead(self) -> int:
        """Pages go to the host tier in batches, since a step that stores any pays for the trip."""
        fewest = min(self.pages[: self.layout.paged])
        return min(PAGES_AT_ONCE, fewest // 32) if self.host_pages else 0

    @property
    def most_evicted(self) -> int:
        for_rows = self.max_num_seqs + self.new_pages + self.most_loaded
        fetched = self.attachable_pages if self.gates else 0
        return for_rows + fetched + self.evicted_ahead + self.resized_pages

    @property
    def most_stored(self) -> int:
        return self.attachable_pages + self.most_evicted if self.host_pages else 0
