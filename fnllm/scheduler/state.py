"""The scheduler's state."""

import enum
import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, PyTree

from fnllm.arrays import OUT_OF_RANGE, Int, arange, segment_ids, zeros
from fnllm.cache import pool, prefix_hash
from fnllm.cache.eviction import EVICTIONS, PageUse
from fnllm.cache.pool import Owners, Pool
from fnllm.cache.pool_ratio import Average
from fnllm.cache.prefix_index import ABSENT
from fnllm.scheduler.config import PAGES_AT_ONCE, SchedulerConfig, TransferLimits
from fnllm.scheduler.policies import Requests
from fnllm.validation import INT_MAX

HOST_EVICTION = EVICTIONS["lru"]
RowMask = Bool[Array, " rows"]


class Status(enum.IntEnum):
    FREE = 0
    WAITING = 1
    ADMITTED = 2  # Holds a slot and a reservation, but no pages yet.
    RUNNING = 3
    IN_TRANSFER = 4  # Holds pages that a prefill worker is filling.
    RECEIVED = 5  # They are full, and it runs as soon as the ledgers allow.
    SENDING = 6  # Has finished, and holds its pages for a decode worker.


class Route(enum.IntEnum):
    LOCAL = 0
    RECEIVE = 1  # A prefill worker computes all of its prompt but the last token.
    TAKEN_OVER = 2  # That transfer has ended, well or not, and the rest is done here.
    SEND = 3


class Rows(NamedTuple):
    """A request per row. `computed <= planned`, and `length <= limit`."""

    status: Int32[Array, " rows"]
    arrived: Int32[Array, " rows"]  # The request's number, in the order of submission.
    admitted: Int32[Array, " rows"]  # The state's `serial` at admission. It names the attempt.
    choices: Int32[Array, " rows"]  # The `n` of the request that it is a choice of.
    priority: Int32[Array, " rows"]
    deadline: Int32[Array, " rows"]
    has_deadline: Bool[Array, " rows"]
    constrained: Bool[Array, " rows"]  # The host masks its tokens or reads its states: no bursts.
    mask_late: Bool[Array, " rows"]  # The host has yet to make its next mask, so it cannot sample.
    mask_missed: Bool[Array, " rows"]  # That is why it lost the tokens in `outdated`.
    prompt_length: Int32[Array, " rows"]
    uncached: Int32[Array, " rows"]  # The prompt's last tokens that no cache may serve.
    whole_pages: Int32[Array, " rows"]  # 1 if it may reuse no part of a page.
    length: Int32[Array, " rows"]  # Tokens known.
    limit: Int32[Array, " rows"]  # The length to stop at. If it is the prompt's, the row is scored.
    planned: Int32[Array, " rows"]  # Tokens in plans, committed or not.
    computed: Int32[Array, " rows"]
    suspended: Int32[Array, " rows"]  # Tokens that the host tier keeps for a row that waits.
    outdated: Int32[Array, " rows"]  # Tokens lost since the last plan, as to new weights.
    offer: Int32[Array, " rows"]  # The drafts that its drafter had at the last commit.
    scope: Int32[Array, "rows 4"]
    key: Int32[Array, "rows 4"]  # Of the tokens known.
    page_keys: Int32[Array, "rows max_pages 4"]
    tokens: Int32[Array, "rows max_model_len"]  # Read a page at a time, to match part of one.

    @property
    def scored(self) -> Bool[Array, " rows"]:
        return self.limit == self.prompt_length

    @property
    def reusable(self) -> Int32[Array, " rows"]:
        """The tokens before the first whose logits are needed: for a score, or for the sampler."""
        unscored = jnp.where(self.length == self.prompt_length, self.uncached, 0)
        return self.length - 1 - unscored

    @property
    def target(self) -> Int32[Array, " rows"]:
        """How far a row can be computed. A sample in flight counts; the last token does not."""
        return jnp.minimum(jnp.maximum(self.length, self.planned + 1), self.limit - 1)

    def parent(self, row: Int32[Array, "*batch"], place: Int32[Array, "*batch"]) -> prefix_hash.Key:
        """The key of the prefix before a row's page."""
        return jnp.where((place > 0)[..., None], self.page_keys[row, place - 1], self.scope[row])

    def page_tokens(
        self,
        row: Int32[Array, "*batch"],
        place: Int32[Array, "*batch"],
        end: Int32[Array, "*batch"],
        page_size: int,
    ) -> Int32[Array, "*batch page_size"]:
        """The tokens of a row's page that lie before position `end`."""
        position = place[..., None] * page_size + arange(page_size)
        return jnp.where(position < end[..., None], self.tokens[row[..., None], position], ABSENT)


class BalanceState(NamedTuple):
    """Who owns the arena, what requests have been like, and the latest rebalance."""

    owners: Owners
    due_after: Int32[Array, "2"]  # Samples and milliseconds. As state, they cost no compilation.
    squares: Average  # Of finished requests' mean lengths,
    source_squares: Average  # and of what their encoder read.
    samples: Int  # Since it began,
    began: Int  # by the clock.
    length: Int  # That its goal suits; 0 if it was forced.
    goal: Int32[Array, " pools"]  # In units.
    active: Bool[Array, ""]


class RecurrentState(NamedTuple):
    """What a hybrid model's rows have besides."""

    branch: Int32[Array, " rows"]  # The point for a branch snapshot, or 0.
    accepted: Int32[Array, " rows"]  # Drafts that the stored state does not include yet.
    unfolded: Int32[Array, " rows"]  # The same, where the next plan must see to that.
    final: Int32[Array, " rows"]  # The position of the last state that the row finished with,
    final_why: Int32[Array, " rows"]  # and whether that was kept.


class AdapterState(NamedTuple):
    """An adapter is a positive number, and 0 is none."""

    wanted: Int32[Array, " rows"]
    skipped: Int32[Array, " rows"]  # Steps in which a row was passed over for want of a slot.
    loaded: Int32[Array, " adapter_slots"]
    idle: Int32[Array, " adapter_slots"]  # Steps since a slot was in use.


class TransferState(NamedTuple):
    gates: TransferLimits
    route: Int32[Array, " rows"]
    since: Int32[Array, " rows"]  # The clock when a row's transfer began.
    failed: Bool[Array, " rows"]


class SchedulerState(NamedTuple):
    """The scheduler's whole state. Its counters wrap, and only their differences are used."""

    rows: Rows
    pools: tuple[Pool, ...]
    host: tuple[Pool, ...]  # One behind each of `pools`, or none.
    balance: PyTree  # A `BalanceState`, or None where there is one pool.
    states: PyTree  # A `RecurrentState`, or None without recurrent layers.
    sources: PyTree  # The length of each row's input to the encoder, or None if there is none.
    adapters: PyTree  # An `AdapterState`, or None without slots for them.
    transfers: PyTree  # A `TransferState`, or None unless this is a prefill or a decode worker.
    policy_state: PyTree
    arrivals: Int  # One more than the highest number that a request has had.
    serial: Int
    clock: Int
    cached: PyTree = None  # `Requests.cached`, only while a policy that reads it is being asked.

    @property
    def attention(self) -> tuple[Pool, ...]:
        """The pools of self attention. The one after them, if any, has states or cross KV."""
        return self.pools[:-1] if self.states or self.sources is not None else self.pools

    @property
    def charged(self) -> Bool[Array, " rows"]:
        """The rows that the four ledgers count."""
        status = self.rows.status
        arriving = (status == Status.IN_TRANSFER) | (status == Status.RECEIVED)
        overlooked = bool(self.transfers) and self.transfers.gates.charge_in_transfer == 0
        return (status >= Status.ADMITTED) & ~(arriving & overlooked)

    def takes(self, route: Route) -> Bool[Array, " rows"]:
        return self.transfers.route == route if self.transfers else jnp.zeros_like(self.rows.scored)

    @property
    def state_tiers(self) -> tuple[Pool, ...]:
        return self.pools[-1], *self.host[-1:]

    def with_attention(self, pools: Iterable[Pool]) -> "SchedulerState":
        return self._replace(pools=(*pools, *self.pools[len(self.attention) :]))


def init(config: SchedulerConfig, gates: TransferLimits | None = None) -> SchedulerState:
    """`gates` take the place of the config's."""
    n, layout = config.rows, config.layout
    rows = Rows(*(zeros(n) for _ in Rows._fields))._replace(
        has_deadline=jnp.zeros(n, bool),
        constrained=jnp.zeros(n, bool),
        mask_late=jnp.zeros(n, bool),
        mask_missed=jnp.zeros(n, bool),
        scope=zeros(n, prefix_hash.WORDS),
        key=zeros(n, prefix_hash.WORDS),
        page_keys=zeros(n, config.max_pages, prefix_hash.WORDS),
        tokens=zeros(n, config.max_model_len),
    )
    create = functools.partial(
        pool.create,
        table_shape=(n, config.max_pages),
        most_per_take=max(config.most_evicted, PAGES_AT_ONCE),
    )
    # The index holds a snapshot's position before its page's tokens.
    widths = [config.page_size] * len(config.pages)
    if layout.recurrent:
        widths[layout.paged] += 1
    pools, movable = [], config.units - sum(config.least_units)
    for i, pages in enumerate(config.pages):
        sheet = sum(config.first_units[:i]) * layout.unit_sheets + arange(pages) * layout.depths[i]
        most = (config.least_units[i] + movable) * layout.pages_per_unit[i]
        pools.append(create(config.eviction, sheet, most_pages=most, page_size=widths[i]))
    host = [
        create(HOST_EVICTION, arange(size), most_pages=size, page_size=widths[i])
        for i, size in enumerate(config.host_pages)
    ]
    slots, gates = zeros(config.adapter_slots), jax.tree.map(jnp.int32, gates or config.gates)
    columns = (zeros(n) for _ in RecurrentState._fields)
    return SchedulerState(
        rows,
        tuple(pools),
        tuple(host),
        balance=_first_balance(config) if len(pools) > 1 else None,
        states=RecurrentState(*columns) if layout.recurrent else None,
        sources=zeros(n) if layout.cross else None,
        adapters=AdapterState(zeros(n), zeros(n), slots, slots + OUT_OF_RANGE)
        if len(slots)
        else None,
        transfers=gates and TransferState(gates, zeros(n), zeros(n), jnp.zeros(n, bool)),
        policy_state=config.policy.init(n),
        arrivals=zeros(),
        serial=zeros(),
        clock=zeros(),
    )


def _first_balance(config: SchedulerConfig) -> BalanceState:
    units = jnp.array(config.first_units, jnp.int32)
    owners, _ = segment_ids(units, config.units)
    due_after = jnp.array(config.rebalance_after or (INT_MAX, 0), jnp.int32)
    none = Average(jnp.float32(0), jnp.float32(0))
    return BalanceState(
        owners, due_after, none, none, zeros(), zeros(), zeros(), units, jnp.bool(False)
    )


def view(state: SchedulerState) -> Requests:
    """What a policy sees."""
    rows = state.rows
    return Requests(
        waiting=rows.status == Status.WAITING,
        admitted=state.charged,
        arrival=rows.arrived - state.arrivals,
        priority=rows.priority,
        time_left=jnp.where(rows.has_deadline, rows.deadline - state.clock, INT_MAX),
        prompt_length=rows.prompt_length,
        length=rows.length,
        limit=rows.limit,
        computed=rows.computed,
        cached=rows.computed if state.cached is None else state.cached,
    )


def use_by(state: SchedulerState, row: Int32[Array, "*n"], pages: Int32[Array, " n"]) -> PageUse:
    """What an eviction policy sees."""
    requests = view(state)
    return PageUse(*jnp.broadcast_arrays(pages, requests.priority[row], requests.time_left[row]))
