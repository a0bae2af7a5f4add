"""Sends admitted requests back to wait. In a steady step, the loop makes no trip."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from fnllm.arrays import arange, count
from fnllm.scheduler import ledgers, reuse, tier
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.control import Control, Status, view
from fnllm.scheduler.decisions import Decisions, Ledger, Reason, record
from fnllm.scheduler.plan import Copies, no_copies

State = tuple[Control, Decisions, Copies]


def preempt(
    config: SchedulerConfig, control: Control, decisions: Decisions, wanted: ledgers.Wanted
) -> State:
    """Goes on until every promise to the rest can be kept. Returns the stores to the host tier."""

    def short(state: State) -> Bool[Array, ""]:
        return jnp.any(ledgers.spare_pages(config, state[0], wanted) < 0)

    def once(state: State) -> State:
        control, decisions, stores = state
        requests = view(control)
        score = config.policy.victim(control.policy_state, requests)
        victim = jnp.lexsort((control.rows.admitted - control.serial, score, requests.admitted))[-1]
        need = count(ledgers.owed_pages(config, control, wanted), axis=1)
        free = ledgers.available_pages(control)
        if control.host:
            control, stores = tier.suspend(config, control, stores, victim)
        tightest, kept = jnp.argmin(free - need), control.rows.suspended[victim] > 0
        decisions = record(
            decisions,
            arange(config.rows) == victim,
            reason=jnp.where(kept, int(Reason.SUSPENDED), int(Reason.PREEMPTED)),
            ledger=Ledger.KV,
            pool=tightest,
            need=need[tightest],
            free=free[tightest],
        )
        return reuse.release(config, control, victim, Status.WAITING), decisions, stores

    return lax.while_loop(short, once, (control, decisions, no_copies(config, config.most_stored)))
