"""The first and the last function of a step."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import OUT_OF_RANGE, Int, arange, assign, count, for_each, mask_index, zeros
from fnllm.cache import prefix_hash
from fnllm.scheduler import (
    admission,
    batching,
    cached_tokens,
    fairness,
    ledgers,
    preemption,
    transfers,
)
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions, Usage, undecided
from fnllm.scheduler.events import Events, receive
from fnllm.scheduler.kv_cache import offload, prefix_cache, rebalancing, recurrent_cache
from fnllm.scheduler.plan import NO_TOKEN, Batch, Finish, Plan, RunProgress, no_copies
from fnllm.scheduler.state import Route, Rows, SchedulerState, Status, view


@jax.named_scope("schedule")
def schedule(
    config: SchedulerConfig, state: SchedulerState, events: Events
) -> tuple[SchedulerState, Plan, Decisions]:
    """Plans a step. Earlier plans may be uncommitted, provided that all run in order."""
    state = cached_tokens.looked_up(config, receive(config, state, events))
    wanted = ledgers.wanted_pages(config, state)
    ranking = fairness.rank(config, state, wanted)
    order = ranking.order

    decisions = undecided(config.rows, len(config.pages), config.most_evicted)
    state, decisions = admission.refuse(config, state, decisions)
    if state.transfers:
        state, decisions = transfers.abandon(config, state, decisions)
    state, decisions = preemption.record_outdated(state, decisions)
    state, decisions, stores = preemption.preempt(config, state, decisions, wanted, ranking)
    state, decisions, new_rows, loads = admission.admit(config, state, decisions, wanted, order)
    if state.adapters:
        state, decisions = ledgers.load_adapters(state, decisions)
    state, decisions, batch = batching.fill(config, state, decisions, wanted, order)
    snapshots = no_copies(config, 0)
    if config.snapshots:
        state, decisions, batch, snapshots = recurrent_cache.take(
            config, state, decisions, wanted, batch
        )
    if state.states:
        decisions = decisions._replace(folded=state.states.unfolded)
        state = state._replace(states=state.states._replace(unfolded=zeros(config.rows)))

    # Evicted pages go to the host tier once all are known, and before compaction forgets them.
    compaction = no_copies(config, 0)
    if state.balance:
        state = rebalancing.begin_if_due(config, state)
        state, decisions, taken = rebalancing.shrink(config, state, decisions, wanted)
    if state.host:
        state, stores = offload.offload(state, stores, decisions.evicted)
        state = offload.finish_restores(config, state, decisions)
        decisions = decisions._replace(stored=count(stores.source != OUT_OF_RANGE, axis=1))
    if state.balance:
        state, decisions, compaction = rebalancing.hand_over(config, state, decisions, taken, batch)

    pages = jnp.array([[x.size, x.size - x.available, x.num_idle] for x in state.pools])
    decisions = decisions._replace(usage=Usage(*pages.T))
    policy_state = config.policy.update(state.policy_state, view(state), decisions)
    plan = Plan(decisions.folded, stores, new_rows, batch, snapshots, loads, compaction)
    return state._replace(policy_state=policy_state, cached=None), plan, decisions


@jax.named_scope("commit")
def commit(
    config: SchedulerConfig, state: SchedulerState, batch: Batch, progress: RunProgress
) -> SchedulerState:
    """Takes in a plan's results: appends tokens, publishes pages, and frees what is done with."""
    current = is_current(state, batch)
    row, size = mask_index(current, batch.row), config.page_size
    was = state.rows.computed[row]
    now, ran = was + count(progress.size, axis=0), progress.size > 0
    offer = progress.offer[count(ran, axis=0) - 1, arange(len(row))]
    rows = assign(state.rows, row, computed=now, offer=offer)
    state = state._replace(rows=append(config, rows, row, progress.token))

    finished = current & jnp.any(progress.finish != Finish.NOT_YET, axis=0)
    failed = current & jnp.any(progress.finish == Finish.ERROR, axis=0)
    stuck = current & jnp.any(progress.finish == Finish.DEAD_END, axis=0)
    sends = finished & ~failed & state.takes(Route.SEND)[row]
    if state.states:
        accepted = count(ran * progress.drafted, axis=0)
        state = state._replace(states=assign(state.states, row, accepted=accepted))
    if config.snapshots:
        state = recurrent_cache.fold_before_use(state, mask_index(finished, row))
        final = finished & ~failed & ~stuck & ~sends
        state = recurrent_cache.publish(config, state, row, current & (batch.snapshot > 0), final)
    if config.prefix_caching:
        # A row that has finished will write no more, so its last page goes too, full or not.
        stop = jnp.where(current, (now + (finished & ~stuck) * (size - 1)) // size, was // size)
        state = prefix_cache.publish(config, state, row, was // size, stop)
    goes_on = (current & ~finished) | sends
    rejected = goes_on * (was + batch.size - now)
    state = prefix_cache.release_out_of_window(
        config, state, row, was, jnp.where(goes_on, now, was), rejected
    )

    def retire(run: Int, state: SchedulerState) -> SchedulerState:
        if state.balance:
            state = rebalancing.observe(state, row[run])
        return prefix_cache.release(config, state, mask_index(~sends[run], row[run]), Status.FREE)

    if state.transfers:
        state = transfers.begin(state, mask_index(sends, row), Status.SENDING)
    state = for_each(failed, lambda run, x: prefix_cache.invalidate(config, x, row[run]), state)
    return for_each(finished, retire, state)


def is_current(state: SchedulerState, batch: Batch) -> Bool[Array, " runs"]:
    """The runs whose results count: the row has not finished, left or restarted since the plan."""
    rows = state.rows
    running = (batch.row != OUT_OF_RANGE) & (rows.status[batch.row] == Status.RUNNING)
    return running & (rows.admitted[batch.row] == batch.attempt)


def append(
    config: SchedulerConfig,
    rows: Rows,
    row: Int32[Array, " runs"],
    token: Int32[Array, "results runs"],
) -> Rows:
    """Adds sampled tokens to rows, and to their keys."""
    real, size = token != NO_TOKEN, config.page_size
    position = rows.length[row] + arange(len(token))[:, None]
    length = position[0] + count(real, axis=0)
    terms = real[..., None] * prefix_hash.term(rows.scope[row], position, token)
    key = rows.key[row] + jnp.cumsum(terms, axis=0, dtype=jnp.int32)
    rows = assign(rows, row, length=length, key=key[-1])
    rows = assign(rows, (mask_index(real, row), position), tokens=token)
    last_of_page = real & ((position + 1 == length) | ((position + 1) % size == 0))
    return assign(rows, (mask_index(last_of_page, row), position // size), page_keys=key)
