"""A worker's turns as one pure function: `schedule`, the cost model, and `commit`, in a loop."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32, Int64

from fnllm.arrays import OUT_OF_RANGE, Int, arange, assign, count, for_each, when, zeros
from fnllm.scheduler import schedule, shadow, transfers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions, Reason
from fnllm.scheduler.events import Events
from fnllm.scheduler.plan import NO_TOKEN, Batch, Finish, Progress
from fnllm.scheduler.policies import MOST_IDLE_STEPS
from fnllm.scheduler.state import SchedulerState, Status
from fnllm.tools.simulate import fast_forward, timeline
from fnllm.tools.simulate.cost_model import Costs, Long, StepWork, work_of
from fnllm.tools.simulate.state import (
    UNKNOWN,
    RequestLog,
    SimConfig,
    SimState,
    SteadyDecode,
    is_stateless,
)
from fnllm.tools.simulate.timeline import MILLISECOND, NEVER

Mask = Bool[Array, " rows"]

# The reasons that another worker must hear of, and those that change anything at all.
_OF_TRANSFERS = Reason.IN_TRANSFER, Reason.TIMED_OUT, Reason.TRANSFER_FAILED, Reason.PREEMPTED
_CHANGES = *_OF_TRANSFERS, Reason.STARTED, Reason.RECEIVED, Reason.SUSPENDED


class StepParams(NamedTuple):
    """What a run fixes, and a program does not."""

    costs: Costs
    sparsity: Long
    jumps: Bool[Array, ""]


class StepEvents(NamedTuple):
    """Of the last turn."""

    began: Long
    wake: Long  # When the next turn begins that cannot be jumped.
    reason: Int32[Array, " rows"]


class StepCarry(NamedTuple):
    scheduler: SchedulerState
    state: SimState
    events: StepEvents


def advance(
    static: SimConfig,
    scheduler: SchedulerState,
    state: SimState,
    given: StepParams,
    token: Int32[Array, " rows"],
    span: Int64[Array, "3"],
) -> StepCarry:
    """Takes the turns that begin within `span`, up to the first that others must hear of.

    `span` is a start, an end, and whether they must hear of a finish, as of a transfer.

    A row whose `token` has changed has a new request. Steady decoding that outlasts the span is
    left for the next call, which may begin sooner than that one would end.
    """
    config, (start, end, eager), new = static.config, span, token != state.log.token
    blank: tuple[Array | int, ...] = token, UNKNOWN, UNKNOWN, UNKNOWN, 0, 0
    log = RequestLog(*(jnp.where(new, x, old) for x, old in zip(blank, state.log, strict=True)))
    log = log._replace(finished=jnp.full_like(log.finished, UNKNOWN))
    state = state._replace(log=log, arrivals=state.arrivals + count(new))

    def continues(carry: StepCarry) -> Array:
        outputs = bool(config.gates) & jnp.any(_among(carry.events.reason, _OF_TRANSFERS))
        outputs |= (eager > 0) & jnp.any(carry.state.log.finished != UNKNOWN)
        return (carry.events.wake < end) & ~outputs

    def go(carry: StepCarry) -> StepCarry:
        scheduler, state, events = carry
        if fast_forward.is_possible(static):
            scheduler, state = when(
                state.steady_decode.turns > 0,
                lambda x: fast_forward.jump(config, *x, given.costs, events.wake),
                (scheduler, state),
            )
        now = jnp.maximum(state.timeline.now, events.wake)
        state = state._replace(timeline=state.timeline._replace(now=now))
        carry = StepCarry(scheduler, state, events._replace(wake=now))
        return when(now < end, lambda x: step(static, x.scheduler, x.state, given), carry)

    nothing = StepEvents(start, start, zeros(config.rows))
    return lax.while_loop(continues, go, StepCarry(scheduler, state, nothing))


def step(
    static: SimConfig, scheduler: SchedulerState, state: SimState, given: StepParams
) -> StepCarry:
    """Launches a plan, and commits the oldest in flight."""
    config, began, tally = static.config, state.timeline.now, state.tally
    clock = timeline.clock(began)
    answer = static.shadow and shadow.ask(static.shadow, scheduler, tally, clock)
    if answer:  # Adding 0 orders the run's writes after the shadow's reads, or XLA copies the rows.
        status = scheduler.rows.status + jnp.minimum(answer.choice.tokens, 0)
        scheduler = scheduler._replace(rows=scheduler.rows._replace(status=status))
    scheduler, plan, decisions = schedule.schedule(config, scheduler, Events(clock))
    if static.shadow and answer:
        tally = shadow.compare(static.shadow, scheduler, decisions, tally, answer)
    log = _size_transfers(config, scheduler, decisions.reason == Reason.IN_TRANSFER, state.log)

    sizes, copied = (decisions.tokens, decisions.position), decisions.stored.sum()
    copied += decisions.restored.sum()
    work = work_of(config, given.sparsity, *sizes, decisions.steps, state.arrivals, copied)
    chained = jnp.any((decisions.tokens > 0) & (sum(sizes) > scheduler.rows.length))
    after = timeline.add_step(state.timeline, given.costs, work, chained)

    (batch, *flights), was = (*state.flights, plan.batch), scheduler.rows
    progress = _progress(config, scheduler, batch, state.log.token)
    scheduler = schedule.commit(config, scheduler, batch, progress)
    sampled, finished = (
        jnp.zeros(config.rows, bool).at[batch.row].set(x, mode="drop")
        for x in (progress.token[0] != NO_TOKEN, progress.finish[0] != Finish.NOT_YET)
    )
    changed = jnp.any(_among(decisions.reason, _CHANGES) | finished)
    changed |= decisions.resizing.goal.any()
    busy = changed | jnp.any(jnp.stack([x.size[0] for x in (batch, *flights)]) > 0)
    old = state
    state = state._replace(
        timeline=after,
        flights=tuple(flights),
        log=_note(log, decisions, sampled, finished, after.now),
        tally=tally,
        arrivals=zeros(),
        idle=jnp.where(busy, 0, jnp.minimum(state.idle + 1, MOST_IDLE_STEPS)),
        turns=state.turns + 1,
    )
    alarm = _alarm(scheduler, began)
    wake = after.now
    if fast_forward.is_possible(static):
        turns = (given.jumps & ~changed) * fast_forward.steady_steps(
            static, scheduler, state, decisions, was
        )
        ahead = _work_ahead(config, scheduler, decisions, given)
        state = state._replace(
            steady_decode=SteadyDecode(turns, *ahead, _repeated(old, state), alarm)
        )
        wake = fast_forward.elapse(after, given.costs, state.steady_decode, alarm)[1].now
    settled = state.idle >= (1 if is_stateless(config) else MOST_IDLE_STEPS)
    wake = jnp.where(settled, jnp.maximum(alarm, wake), wake)
    wake = jnp.where(scheduler.rows.status.any(), wake, NEVER)
    return StepCarry(scheduler, state, StepEvents(began, wake, decisions.reason))


def _progress(
    config: SchedulerConfig, scheduler: SchedulerState, batch: Batch, token: Int32[Array, " rows"]
) -> Progress:
    """What the device would report. Every request runs to its limit."""
    rows, row, result = scheduler.rows, batch.row, arange(config.results)[:, None]
    size = batch.size * schedule.is_current(scheduler, batch)
    new = (size > 0) * jnp.maximum(rows.computed[row] + size + 1 - rows.length[row], 0)
    ends = (new > 0) & (rows.length[row] + new == rows.limit[row])
    nothing = zeros(config.results, config.runs)
    return Progress(
        size=nothing.at[0].set(size),
        token=jnp.where(result < new, token[row], NO_TOKEN),
        finish=nothing.at[0].set(ends * jnp.int32(Finish.LENGTH)),
        drafted=nothing,
        offer=nothing,
    )


def _size_transfers(
    config: SchedulerConfig, scheduler: SchedulerState, begun: Mask, log: RequestLog
) -> RequestLog:
    def one(row: Int, log: RequestLog) -> RequestLog:
        pages = count(transfers.holdings(scheduler, row)[1] != OUT_OF_RANGE, axis=1)
        return assign(log, row, fetched=pages @ np.array(config.layout.depths))

    return for_each(begun, one, log) if config.gates else log


def _note(
    log: RequestLog, decisions: Decisions, sampled: Mask, finished: Mask, now: Long
) -> RequestLog:
    is_first = (decisions.reason == Reason.STARTED) & (log.cached == UNKNOWN)
    preempted = _among(decisions.reason, (Reason.PREEMPTED, Reason.SUSPENDED))
    return log._replace(
        first_token=jnp.where(sampled & (log.first_token == UNKNOWN), now, log.first_token),
        finished=jnp.where(finished, now, log.finished),
        cached=jnp.where(is_first, decisions.reused, log.cached),
        preemptions=log.preemptions + preempted,
    )


def _alarm(scheduler: SchedulerState, began: Long) -> Long:
    """When the clock alone can next change a decision: by a time-out, or a cool-down's end."""

    def ends(since: Array, span: Array, counts: Array | bool) -> Long:
        left = span.astype(jnp.int64) - (scheduler.clock - since).astype(jnp.uint32)
        return jnp.where(counts & (left > 0), (began // MILLISECOND + left) * MILLISECOND, NEVER)

    alarms, status = [jnp.int64(NEVER)], scheduler.rows.status
    if scheduler.transfers:
        moving = (status == Status.IN_TRANSFER) | (status == Status.SENDING)
        alarms.append(
            ends(scheduler.transfers.since, scheduler.transfers.gates.timeout, moving).min()
        )
    if balance := scheduler.balance:
        alarms.append(ends(balance.began, balance.due_after[1], True))
    return jnp.stack(alarms).min()


def _work_ahead(
    config: SchedulerConfig, scheduler: SchedulerState, decisions: Decisions, given: StepParams
) -> tuple[StepWork, Long]:
    planned, steps = scheduler.rows.planned, decisions.steps
    first, second = (
        work_of(config, given.sparsity, decisions.tokens, x, steps)
        for x in (planned, planned + steps)
    )
    return first, second.context - first.context


def _repeated(old: SimState, new: SimState) -> shadow.Counts:
    """What the same turn again would add to the shadow's counts."""
    if not new.tally:
        return old.steady_decode.counts
    more = shadow.Counts(*map(jnp.subtract, new.tally.counts, old.tally.counts))
    stopped = new.tally.stops & (new.tally.counts.differing > 0)
    return shadow.Counts(more.steps, *(x * ~stopped for x in more[1:]))


def _among(reason: Int32[Array, " rows"], reasons: tuple[Reason, ...]) -> Bool[Array, " rows"]:
    return jnp.isin(reason, np.array(reasons, np.int32))
