"""Shares a step's token budget among the running rows, and gives them the pages it takes."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    ceil_div,
    compact_indices,
    count,
    exclusive_cumsum,
    mask_index,
    segment_ids,
    zeros,
)
from fnllm.cache import pool
from fnllm.scheduler import ledgers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions, Ledger, Reason, record, record_evictions
from fnllm.scheduler.kv_cache import recurrent_cache
from fnllm.scheduler.plan import Batch
from fnllm.scheduler.preemption import is_waiting
from fnllm.scheduler.state import Rows, SchedulerState, Status


def fill(
    config: SchedulerConfig,
    state: SchedulerState,
    decisions: Decisions,
    wanted: ledgers.Wanted,
    order: Int32[Array, " rows"],
) -> tuple[SchedulerState, Decisions, Batch]:
    """Decodes come first; prompts take what is left, in the policy's order."""
    rows = state.rows
    # The pages that a row loads in this step arrive after its compute.
    ready = (rows.status == Status.RUNNING) & (decisions.restored == 0) & ~is_waiting(decisions)
    if config.micro_batches > 1:  # A sample must come back from the last stage to the first.
        ready &= ~_awaits_sample(rows)
    point, why = (
        recurrent_cache.next_points(config, state) if config.snapshots else (OUT_OF_RANGE, 0)
    )
    gap = jnp.where(ready, jnp.minimum(rows.target, point) - rows.planned, 0)
    # Without its mask a row stops short of sampling. Its prompt goes on, as others may wait for it.
    unsampled = jnp.maximum(rows.length - 1 - rows.planned, 0)
    sits_out = rows.mask_late & (gap > 0) & (unsampled == 0)
    gap = jnp.where(rows.mask_late, jnp.minimum(gap, unsampled), gap)
    is_delayed = sits_out & (decisions.reason == Reason.NONE)
    decisions = record(decisions, is_delayed, reason=Reason.AWAITS_MASK)
    in_order = gap[order]
    decodes = in_order == 1
    prompts = jnp.where(decodes, 0, jnp.minimum(in_order, config.token_budget))
    turn, taken = exclusive_cumsum(decodes), count(decodes)
    if config.micro_batches > 1:
        share = _micro_batch_size(config, (gap == 1) | _awaits_sample(rows))
        turn, taken = jnp.where(turn < share, turn, config.token_budget), jnp.minimum(taken, share)
    ahead = jnp.where(decodes, turn, taken + exclusive_cumsum(prompts))
    left = zeros(config.rows).at[order].set(jnp.maximum(config.token_budget - ahead, 0))
    size = jnp.minimum(gap, left)

    undecided = (gap > 0) & (decisions.reason == Reason.NONE)
    is_cut = undecided & (size < gap)
    decisions = record(decisions, is_cut, ledger=Ledger.TOKENS, need=gap, free=left)
    owed = ledgers.owed_pages(config, state, wanted)
    if any(config.layout.windows):
        decisions, size = _within_windows(config, state, decisions, owed, size, undecided)
    reason = jnp.where(size > 0, int(Reason.CONTINUED), int(Reason.SHORT))
    decisions = record(decisions, undecided, reason=reason)
    decisions = decisions._replace(tokens=size, in_flight=rows.planned - rows.computed)
    decisions = record(decisions, size > 0, position=rows.planned)
    at_point = (size > 0) & (rows.planned + size == point)
    decisions = record(decisions, at_point, snapshot=point, snapshot_why=why)

    drafts = _drafts(config, state, owed, size, order)
    decisions = decisions._replace(drafts=drafts)
    if config.burst > 1:
        may_go_on = sits_out | (ready & ~at_point & (drafts == 0) & ~rows.constrained)
        steps, size = _burst(config, state, owed, may_go_on, gap, size)
        decisions = decisions._replace(steps=steps)
    size += drafts

    row = compact_indices(mask_index(size[order] > 0, order), config.runs)
    state = state._replace(rows=rows._replace(planned=rows.planned + size))
    run_size = jnp.where(row != OUT_OF_RANGE, size[row], 0)
    return _add_pages(config, state, decisions, row, run_size)


def _awaits_sample(rows: Rows) -> Bool[Array, " rows"]:
    return (rows.status == Status.RUNNING) & (rows.planned >= rows.length)


def _micro_batch_size(config: SchedulerConfig, decoding: Bool[Array, " rows"]) -> Int:
    """The most rows that decode in one plan. Each then has a turn within `micro_batches` plans."""
    return ceil_div(count(decoding), config.micro_batches)


def _within_windows(
    config: SchedulerConfig,
    state: SchedulerState,
    decisions: Decisions,
    owed: Int32[Array, "pools rows"],
    size: Int32[Array, " rows"],
    undecided: Bool[Array, " rows"],
) -> tuple[Decisions, Int32[Array, " rows"]]:
    """A window gives pages back at commit, so a chunk behind one in flight needs spare ones."""
    planned, page = state.rows.planned, config.page_size
    end, pages = ceil_div(planned, page), owed[: config.layout.paged]
    need = ceil_div(planned + size, page) - end
    tightest = pages.argmin(axis=0)
    free = pages.min(axis=0)
    promised = (end + free) * page - planned
    cut = ~ledgers.can_afford(config, state, owed, size) & (size > promised)
    decisions = record(
        decisions, undecided & cut, ledger=Ledger.KV, pool=tightest, need=need, free=free
    )
    return decisions, jnp.where(cut, promised, size)


def _drafts(
    config: SchedulerConfig,
    state: SchedulerState,
    owed: Int32[Array, "pools rows"],
    size: Int32[Array, " rows"],
    order: Int32[Array, " rows"],
) -> Int32[Array, " rows"]:
    """Drafts take only spare tokens and pages: every row's first, then every row's second..."""
    if not config.drafts:
        return zeros(config.rows)
    rows = state.rows
    offer = size * jnp.minimum(rows.offer, rows.limit - 2 - rows.planned)
    wants = offer[order] > arange(config.drafts)[:, None]
    fits = exclusive_cumsum(wants.ravel()).reshape(wants.shape) < config.draft_budget - count(size)
    drafts = zeros(config.rows).at[order].set(count(wants & fits, axis=0))
    return drafts * ledgers.can_afford(config, state, owed, size + drafts)


def _burst(
    config: SchedulerConfig,
    state: SchedulerState,
    owed: Int32[Array, "pools rows"],
    may_go_on: Bool[Array, " rows"],
    gap: Int32[Array, " rows"],
    size: Int32[Array, " rows"],
) -> tuple[Int, Int32[Array, " rows"]]:
    """Several steps of decoding as one plan, if it delays no prompt and takes no promised page."""
    rows = state.rows
    ahead = jnp.where(size > 0, jnp.minimum(config.burst, rows.limit - 1 - rows.planned), 0)
    begun = (rows.status == Status.ADMITTED) | (rows.status == Status.RUNNING)
    not_decoding = (gap > 1) | ((gap > 0) & rows.scored) | (begun & ~may_go_on)
    bursts = (
        ~jnp.any(not_decoding | (gap > size))
        & (ahead.max() >= config.burst - config.burst_slack)
        & ledgers.can_afford(config, state, owed, ahead)
    )
    return jnp.where(bursts, jnp.int32(config.burst), 1), jnp.where(bursts, ahead, size)


def _add_pages(
    config: SchedulerConfig,
    state: SchedulerState,
    decisions: Decisions,
    row: Int32[Array, " runs"],
    size: Int32[Array, " runs"],
) -> tuple[SchedulerState, Decisions, Batch]:
    end = state.rows.planned[row]
    begun = ceil_div(end - size, config.page_size)
    run, place = segment_ids(ceil_div(end, config.page_size) - begun, config.new_pages)
    page_row, page_place = mask_index(run < config.runs, row[run]), begun[run] + place

    wants = page_row, page_place, config.evicted_ahead
    grown = [pool.extend(config.eviction, old, *wants) for old in state.attention]
    pools, pages, evicted = zip(*grown, strict=True)
    sheets = jnp.stack(list(map(pool.sheets_of, pools, pages)))
    drafts, attempt = (size > 0) * decisions.drafts[row], state.rows.admitted[row]
    batch = Batch(
        row, size, drafts, attempt, 0 * size, decisions.slot[row], page_row, page_place, sheets
    )
    evicted_by_pool = ledgers.with_last(config, jnp.stack(evicted), OUT_OF_RANGE)
    return state.with_attention(pools), record_evictions(decisions, evicted_by_pool), batch
