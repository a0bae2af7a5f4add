"""Sends admitted requests back to wait. In a steady step, the loop makes no trip."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from fnllm.arrays import arange, count, mask_index
from fnllm.scheduler import ledgers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.control import Control, Status, view
from fnllm.scheduler.decisions import Decisions, Reason, record
from fnllm.scheduler.kv_cache import offload, prefix_cache
from fnllm.scheduler.plan import Copies, no_copies

State = tuple[Control, Decisions, Copies]


def preempt(
    config: SchedulerConfig, control: Control, decisions: Decisions, wanted: ledgers.Wanted
) -> State:
    """Goes on until every promise to the rest can be kept. Returns the stores to the host tier.

    A recurrent state is as far along as the last plan, not the last commit. So if the victim's is
    in flight and the tier could keep it, the step waits for the results instead.
    """

    def short(state: State) -> Bool[Array, ""]:
        return jnp.any(ledgers.spare_pages(config, state[0], wanted) < 0) & ~is_waiting(state[1])

    def once(state: State) -> State:
        control, decisions, stores = state
        requests = view(control)
        score = config.policy.victim(control.policy_state, requests)
        can_go = requests.admitted & (control.rows.status != Status.SENDING)
        victim = jnp.lexsort((control.rows.admitted - control.serial, score, can_go))[-1]
        need = count(ledgers.owed_pages(config, control, wanted), axis=1)
        free = ledgers.available_pages(control)
        rows = control.rows
        waits = bool(control.host and control.states) & (rows.planned > rows.computed)[victim]
        leaving = mask_index(~waits, victim)
        if control.host:
            control, stores = offload.suspend(config, control, stores, leaving)
        tightest, kept = jnp.argmin(free - need), control.rows.suspended[victim] > 0
        decisions = record(
            decisions,
            arange(config.rows) == victim,
            reason=jnp.select(
                [waits, kept], [Reason.AWAITS_RESULTS, Reason.SUSPENDED], Reason.PREEMPTED
            ),
            ledger=ledgers.of_pool(config, tightest),
            pool=tightest,
            need=need[tightest],
            free=free[tightest],
            position=rows.computed,
        )
        return prefix_cache.release(config, control, leaving, Status.WAITING), decisions, stores

    return lax.while_loop(short, once, (control, decisions, no_copies(config, config.most_stored)))


def is_waiting(decisions: Decisions) -> Bool[Array, ""]:
    """Whether a shortage is left for the next step, so that this one may compute nothing."""
    return jnp.any(decisions.reason == Reason.AWAITS_RESULTS)
