"""The first and the last function of a step."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import OUT_OF_RANGE, Int, arange, assign, count, for_each, mask_index, zeros
from fnllm.cache import keys
from fnllm.scheduler import adapters, admission, batching, ledgers, preemption, transfers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.control import Control, Route, Rows, Status, view
from fnllm.scheduler.decisions import Decisions, Usage, undecided
from fnllm.scheduler.events import Events, receive
from fnllm.scheduler.kv_cache import offload, prefix_cache, rebalancing, recurrent_cache
from fnllm.scheduler.plan import NO_TOKEN, Batch, Finish, Plan, Progress, no_copies


def schedule(
    config: SchedulerConfig, control: Control, events: Events
) -> tuple[Control, Plan, Decisions]:
    """Plans a step. Earlier plans may be uncommitted, provided that all run in order."""
    control = receive(config, control, events)
    policy, requests = config.policy, view(control)
    order = jnp.lexsort((requests.arrival, policy.order(control.policy_state, requests)))
    order = order.astype(jnp.int32)
    wanted = ledgers.wanted_pages(config, control)

    decisions = undecided(config.rows, len(config.pages), config.most_evicted)
    control, decisions = admission.refuse(config, control, decisions)
    if control.transfers:
        control, decisions = transfers.abandon(config, control, decisions)
    control, decisions, stores = preemption.preempt(config, control, decisions, wanted)
    control, decisions, moves, loads = admission.admit(config, control, decisions, wanted, order)
    if control.adapters:
        control, decisions = adapters.load(control, decisions)
    control, decisions, batch = batching.fill(config, control, decisions, wanted, order)
    snapshots = no_copies(config, 0)
    if config.snapshots:
        control, decisions, batch, snapshots = recurrent_cache.take(
            config, control, decisions, wanted, batch
        )
    if control.states:
        decisions = decisions._replace(folded=control.states.unfolded)
        control = control._replace(states=control.states._replace(unfolded=zeros(config.rows)))

    # Evicted pages go to the host tier once all are known, and before compaction forgets them.
    compaction = no_copies(config, 0)
    if control.balance:
        control = rebalancing.begin_if_due(config, control)
        control, decisions, taken = rebalancing.shrink(config, control, decisions, wanted)
    if control.host:
        control, stores = offload.offload(control, stores, decisions.evicted)
        control = offload.settle(config, control, decisions)
        decisions = decisions._replace(stored=count(stores.source != OUT_OF_RANGE, axis=1))
    if control.balance:
        control, decisions, compaction = rebalancing.hand_over(
            config, control, decisions, taken, batch
        )

    pages = jnp.array([[x.size, x.size - x.available, x.num_idle] for x in control.pools])
    decisions = decisions._replace(usage=Usage(*pages.T))
    state = policy.update(control.policy_state, view(control), decisions)
    plan = Plan(decisions.folded, stores, moves, batch, snapshots, loads, compaction)
    return control._replace(policy_state=state), plan, decisions


def commit(config: SchedulerConfig, control: Control, batch: Batch, progress: Progress) -> Control:
    """Takes in a plan's results: appends tokens, publishes pages, and frees what is done with."""
    current = is_current(control, batch)
    row, size = mask_index(current, batch.row), config.page_size
    was = control.rows.computed[row]
    now, ran = was + count(progress.size, axis=0), progress.size > 0
    offer = progress.offer[count(ran, axis=0) - 1, arange(len(row))]
    rows = assign(control.rows, row, computed=now, offer=offer)
    control = control._replace(rows=append(config, rows, row, progress.token))

    finished = current & jnp.any(progress.finish != Finish.NOT_YET, axis=0)
    failed = current & jnp.any(progress.finish == Finish.ERROR, axis=0)
    stuck = current & jnp.any(progress.finish == Finish.DEAD_END, axis=0)
    sends = finished & ~failed & control.takes(Route.SEND)[row]
    if control.states:
        accepted = count(ran * progress.drafted, axis=0)
        control = control._replace(states=assign(control.states, row, accepted=accepted))
    if config.snapshots:
        control = recurrent_cache.fold_before_use(control, mask_index(finished, row))
        final = finished & ~failed & ~stuck & ~sends
        control = recurrent_cache.publish(
            config, control, row, current & (batch.snapshot > 0), final
        )
    if config.prefix_caching:
        # A row that has finished will write no more, so its last page goes too, full or not.
        stop = jnp.where(current, (now + (finished & ~stuck) * (size - 1)) // size, was // size)
        control = prefix_cache.publish(config, control, row, was // size, stop)
    goes_on = (current & ~finished) | sends
    rejected = goes_on * (was + batch.size - now)
    control = prefix_cache.release_out_of_window(
        config, control, row, was, jnp.where(goes_on, now, was), rejected
    )

    def retire(run: Int, control: Control) -> Control:
        if control.balance:
            control = rebalancing.observe(control, row[run])
        return prefix_cache.release(config, control, mask_index(~sends[run], row[run]), Status.FREE)

    if control.transfers:
        control = transfers.begin(control, mask_index(sends, row), Status.SENDING)
    control = for_each(failed, lambda run, x: prefix_cache.invalidate(config, x, row[run]), control)
    return for_each(finished, retire, control)


def is_current(control: Control, batch: Batch) -> Bool[Array, " runs"]:
    """The runs whose results count: the row has not finished, left or restarted since the plan."""
    rows = control.rows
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
    terms = real[..., None] * keys.term(rows.scope[row], position, token)
    key = rows.key[row] + jnp.cumsum(terms, axis=0, dtype=jnp.int32)
    rows = assign(rows, row, length=length, key=key[-1])
    rows = assign(rows, (mask_index(real, row), position), tokens=token)
    last_of_page = real & ((position + 1 == length) | ((position + 1) % size == 0))
    return assign(rows, (mask_index(last_of_page, row), position // size), page_keys=key)
