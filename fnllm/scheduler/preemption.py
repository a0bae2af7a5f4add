"""Sends admitted requests back to wait. In a steady step, the loop makes no trip."""

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from fnllm.arrays import arange, count, mask_index
from fnllm.scheduler import ledgers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions, Ledger, Reason, record
from fnllm.scheduler.fairness import ChoiceRanking
from fnllm.scheduler.kv_cache import offload, prefix_cache
from fnllm.scheduler.plan import Copies, no_copies
from fnllm.scheduler.state import SchedulerState, Status, view

State = tuple[SchedulerState, Decisions, Copies]


def preempt(
    config: SchedulerConfig,
    state: SchedulerState,
    decisions: Decisions,
    wanted: ledgers.Wanted,
    ranking: ChoiceRanking,
) -> State:
    """Goes on until every promise to the rest can be kept. Returns the stores to the host tier.

    Then surplus rows go, until the requests that they would hold up have room.

    A recurrent state is as far along as the last plan, not the last commit. So if the victim's is
    in flight and the tier could keep it, the step waits for the results instead.
    """

    def short(carry: State) -> Bool[Array, ""]:
        state, decisions, _ = carry
        is_claimed = jnp.any(ranking.may_yield & state.charged)
        no_slot = is_claimed & (ledgers.free_slots(config, state) < ranking.slots)
        no_pages = ledgers.spare_pages(config, state, wanted) < is_claimed * ranking.pages
        return (no_slot | no_pages.any()) & ~is_waiting(decisions)

    def once(carry: State) -> State:
        state, decisions, stores = carry
        requests = view(state)
        score = config.policy.victim(state.policy_state, requests)
        can_go = requests.admitted & (state.rows.status != Status.SENDING)
        need = count(ledgers.owed_pages(config, state, wanted), axis=1)
        free = ledgers.available_pages(state)
        yields = jnp.all(need <= free)
        can_go &= ~yields | ranking.may_yield
        recency = state.rows.admitted - state.serial
        victim = jnp.lexsort((recency, ranking.surplus, score, can_go))[-1]
        need += yields * ranking.pages
        rows = state.rows
        waits = bool(state.host and state.states) & (rows.planned > rows.computed)[victim]
        leaving = mask_index(~waits, victim)
        if state.host:
            state, stores = offload.suspend(config, state, stores, leaving)
        cases = [waits, state.rows.suspended[victim] > 0]
        reason = jnp.select(cases, [Reason.AWAITS_RESULTS, Reason.SUSPENDED], Reason.PREEMPTED)
        this, why = arange(config.rows) == victim, ledgers.tightest(config, need, free)
        decisions = record(decisions, this, reason=reason, position=rows.computed, **why)
        slots: dict[str, ArrayLike] = {
            "need": count(requests.admitted) + ranking.slots,
            "free": config.max_num_seqs,
        }
        for_slot = this & jnp.all(need <= free)
        decisions = record(decisions, for_slot, ledger=Ledger.SLOTS, pool=0, **slots)
        return prefix_cache.release(config, state, leaving, Status.WAITING), decisions, stores

    return lax.while_loop(short, once, (state, decisions, no_copies(config, config.most_stored)))


def record_outdated(
    state: SchedulerState, decisions: Decisions
) -> tuple[SchedulerState, Decisions]:
    """Rows that lost their KV to new weights or a missed mask wait a step, as preempted ones do."""
    lost, missed = state.rows.outdated, state.rows.mask_missed
    reason = jnp.where(missed, int(Reason.MASK_MISSED), int(Reason.OUTDATED))
    decisions = record(decisions, lost > 0, reason=reason, position=lost)
    rows = state.rows._replace(outdated=0 * lost, mask_missed=jnp.zeros_like(missed))
    return state._replace(rows=rows), decisions


def is_waiting(decisions: Decisions) -> Bool[Array, ""]:
    """Whether a shortage is left for the next step, so that this one may compute nothing."""
    return jnp.any(decisions.reason == Reason.AWAITS_RESULTS)
