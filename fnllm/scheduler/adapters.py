"""The ledger of adapter slots, and which adapter each slot holds."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import OUT_OF_RANGE, Int, arange, assign, count, first, for_each, mask_index
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions, Ledger, Reason, record
from fnllm.scheduler.state import AdapterState, RowMask, SchedulerState, Status


def held(state: SchedulerState) -> Int32[Array, " adapter_slots"]:
    """The adapters that the ledger is charged for, once each, and then `OUT_OF_RANGE`."""
    wanted, slots = state.adapters.wanted, len(state.adapters.loaded)
    charged = mask_index(state.charged & (wanted > 0), wanted)
    return jnp.unique(charged, size=slots, fill_value=OUT_OF_RANGE)


def lacking(config: SchedulerConfig, state: SchedulerState) -> tuple[RowMask, RowMask]:
    """The rows whose adapter cannot have a slot now, and those skipped for long enough."""
    if not state.adapters:
        return (jnp.zeros(config.rows, bool),) * 2
    wanted, others = state.adapters.wanted, held(state)
    is_new = (wanted > 0) & jnp.all(wanted[:, None] != others, axis=1)
    return is_new & (others[-1] != OUT_OF_RANGE), state.adapters.skipped >= config.adapter_patience


def skip(
    state: SchedulerState, decisions: Decisions, rows: RowMask
) -> tuple[SchedulerState, Decisions]:
    adapters = state.adapters._replace(skipped=state.adapters.skipped + rows)
    decisions = record(decisions, rows, reason=Reason.SKIPPED, ledger=Ledger.ADAPTERS, need=1)
    return state._replace(adapters=adapters), decisions


def load(state: SchedulerState, decisions: Decisions) -> tuple[SchedulerState, Decisions]:
    """Gives each running row's adapter a slot: its own, or the one that has been idle longest."""
    adapters = state.adapters
    running = (state.rows.status == Status.RUNNING) & (adapters.wanted > 0)
    in_use = (adapters.loaded[:, None] == held(state)).any(axis=1)
    adapters = adapters._replace(idle=~in_use * jnp.minimum(adapters.idle + 1, OUT_OF_RANGE))

    def holds(adapters: AdapterState) -> Bool[Array, "rows adapter_slots"]:
        return running[:, None] & (adapters.wanted[:, None] == adapters.loaded)

    def load_for(row: Int, carry: tuple[AdapterState, Decisions]) -> tuple[AdapterState, Decisions]:
        adapters, decisions = carry
        is_new = count(holds(adapters)[row]) == 0
        slot = mask_index(is_new, first(adapters.idle == adapters.idle.max()))
        adapters = assign(adapters, slot, loaded=adapters.wanted[row], idle=0)
        return adapters, assign(decisions, row, loaded=is_new)

    missing = running & ~holds(adapters).any(axis=1)
    adapters, decisions = for_each(missing, load_for, (adapters, decisions))
    slot = mask_index(holds(adapters), arange(len(adapters.loaded))).min(axis=1)
    return state._replace(adapters=adapters), decisions._replace(slot=slot)
