"""Shares a step's token budget among the running rows, and gives them the pages it takes."""

import jax.numpy as jnp
from jaxtyping import Array, Int32

from fnllm.arrays import NOWHERE, Int, before, ceil_div, count, locate, only, zeros
from fnllm.cache import pool
from fnllm.scheduler import ledgers
from fnllm.scheduler.control import Control, SchedulerConfig, Status
from fnllm.scheduler.decisions import Decisions, Ledger, Reason, record, record_evictions
from fnllm.scheduler.plan import Batch


def fill(
    config: SchedulerConfig,
    control: Control,
    decisions: Decisions,
    wanted: Int32[Array, " rows"],
    order: Int32[Array, " rows"],
) -> tuple[Control, Decisions, Batch]:
    """Decodes come first; prompts take what is left, in the policy's order."""
    rows = control.rows
    gap = jnp.where(rows.status == Status.RUNNING, rows.target - rows.planned, 0)
    in_order = gap[order]
    decodes = in_order == 1
    prompts = jnp.where(decodes, 0, jnp.minimum(in_order, config.budget))
    ahead = jnp.where(decodes, before(decodes), count(decodes) + before(prompts))
    left = zeros(config.rows).at[order].set(jnp.maximum(config.budget - ahead, 0))
    size = jnp.minimum(gap, left)

    undecided = (gap > 0) & (decisions.reason == Reason.NONE)
    reason = jnp.where(size > 0, int(Reason.CONTINUED), int(Reason.SHORT))
    decisions = record(decisions, undecided, reason=reason)._replace(tokens=size)
    decisions = record(
        decisions, undecided & (size < gap), ledger=Ledger.TOKENS, need=gap, free=left
    )

    if config.burst > 1:
        steps, size = _burst(config, control, wanted, gap, size)
        decisions = decisions._replace(steps=steps)

    chosen = size[order] > 0
    row = (zeros(config.runs) + NOWHERE).at[only(chosen, before(chosen))].set(order, mode="drop")
    control = control._replace(rows=rows._replace(planned=rows.planned + size))
    run_size = jnp.where(row != NOWHERE, size[row], 0)
    return _add_pages(config, control, decisions, row, run_size)


def _burst(
    config: SchedulerConfig,
    control: Control,
    wanted: Int32[Array, " rows"],
    gap: Int32[Array, " rows"],
    size: Int32[Array, " rows"],
) -> tuple[Int, Int32[Array, " rows"]]:
    """Several steps of decoding as one plan, if it delays no prompt and takes no promised page."""
    rows = control.rows
    ahead = jnp.where(size > 0, jnp.minimum(config.burst, rows.limit - 1 - rows.planned), 0)
    reach = jnp.maximum(wanted, ceil_div(rows.planned + ahead, config.page_size))
    not_decoding = (gap > 1) | ((gap > 0) & rows.scored) | (rows.status == Status.ADMITTED)
    bursts = (
        ~jnp.any(not_decoding | (gap > size))
        & (count(size) <= config.burst_runs)
        & (ahead.max() == config.burst)
        & jnp.all(ledgers.spare_pages(control, reach) >= 0)
    )
    return jnp.where(bursts, jnp.int32(config.burst), 1), jnp.where(bursts, ahead, size)


def _add_pages(
    config: SchedulerConfig,
    control: Control,
    decisions: Decisions,
    row: Int32[Array, " runs"],
    size: Int32[Array, " runs"],
) -> tuple[Control, Decisions, Batch]:
    end = control.rows.planned[row]
    begun = ceil_div(end - size, config.page_size)
    run, place = locate(ceil_div(end, config.page_size) - begun, config.new_pages)
    page_row, page_place = only(run < config.runs, row[run]), begun[run] + place

    grown = [pool.extend(config.eviction, old, page_row, page_place) for old in control.pools]
    pools, _, evicted = zip(*grown, strict=True)
    units = jnp.concatenate([new.units[pages].T for new, pages, _ in grown])
    batch = Batch(row, size, control.rows.admitted[row], page_row, page_place, units)
    return control._replace(pools=pools), record_evictions(decisions, jnp.stack(evicted)), batch
