"""A worker's steps as one pure function: `schedule`, the cost model, and `commit`, in a loop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import OUT_OF_RANGE, Int, arange, assign, count, for_each, when, zeros
from fnllm.scheduler import schedule, shadow, transfers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions, Reason, undecided
from fnllm.scheduler.events import Events
from fnllm.scheduler.plan import NO_TOKEN, Batch, Finish, RunProgress, no_batch
from fnllm.scheduler.policies import MOST_IDLE_STEPS
from fnllm.scheduler.state import SchedulerState, Status
from fnllm.tools.simulate import fast_forward
from fnllm.tools.simulate.cost_model import MILLISECOND, NEVER, Long, add_step, work_of
from fnllm.tools.simulate.state import (
    UNKNOWN,
    RequestLog,
    SimConfig,
    SimState,
    SteadyDecode,
    StepRecord,
    WorkerInputs,
    is_stateless,
)

Mask = Bool[Array, " rows"]

# The reasons that another worker must hear of, and those that change anything at all.
_OF_TRANSFERS = Reason.IN_TRANSFER, Reason.TIMED_OUT, Reason.TRANSFER_FAILED, Reason.PREEMPTED
_CHANGES = *_OF_TRANSFERS, Reason.STARTED, Reason.RECEIVED, Reason.SUSPENDED


class StepCarry(NamedTuple):
    scheduler: SchedulerState
    state: SimState
    began: Long  # When the last step did.
    wake: Long  # When the next step begins that cannot be jumped.
    reason: Int32[Array, " rows"]  # In the last step.
    record: StepRecord | None  # Of the last step, if the worker is traced.


def advance(
    static: SimConfig, scheduler: SchedulerState, state: SimState, inputs: WorkerInputs
) -> StepCarry:
    """Takes the steps that begin within `inputs.span`, up to the first that the cluster acts on.

    Steady decoding that outlasts the span is left for the next call, which may begin sooner than
    that decoding would end.
    """
    config, (start, end, eager), new = static.config, inputs.span, inputs.token != state.log.token
    blank: tuple[Array | int, ...] = inputs.token, UNKNOWN, UNKNOWN, UNKNOWN, 0, 0
    log = RequestLog(*(jnp.where(new, x, old) for x, old in zip(blank, state.log, strict=True)))
    log = log._replace(finished=jnp.full_like(log.finished, UNKNOWN))
    state = state._replace(log=log, arrivals=state.arrivals + count(new))

    def continues(carry: StepCarry) -> Array:
        has_news = bool(config.gates) & jnp.any(_among(carry.reason, _OF_TRANSFERS))
        has_news |= (eager > 0) & jnp.any(carry.state.log.finished != UNKNOWN)
        has_news |= static.traced & (carry.state.steps > state.steps)
        return (carry.wake < end) & ~has_news

    def jump_and_step(carry: StepCarry) -> StepCarry:
        scheduler, state = carry.scheduler, carry.state
        if fast_forward.is_possible(static):
            scheduler, state = when(
                state.steady_decode.steps > 0,
                lambda x: fast_forward.jump(config, *x, inputs.costs, carry.wake),
                (scheduler, state),
            )
        now = jnp.maximum(state.timeline.now, carry.wake)
        state = state._replace(timeline=state.timeline._replace(now=now))
        jumped = carry._replace(scheduler=scheduler, state=state, wake=now)
        return when(now < end, lambda x: step(static, x.scheduler, x.state, inputs), jumped)

    batch, nothing = (
        no_batch(config),
        undecided(config.rows, len(config.pages), config.most_evicted),
    )
    record = _record(static, nothing, batch, _progress(config, scheduler, batch, log.token))
    first = StepCarry(scheduler, state, start, start, nothing.reason, record)
    return lax.while_loop(continues, jump_and_step, first)


def step(
    static: SimConfig, scheduler: SchedulerState, state: SimState, inputs: WorkerInputs
) -> StepCarry:
    """Launches a plan, and commits the oldest in flight."""
    config, began, tally = static.config, state.timeline.now, state.tally
    clock = (began // MILLISECOND).astype(jnp.int32)  # The scheduler's, which wraps.
    answer = static.shadow and shadow.ask(static.shadow, scheduler, tally, clock)
    if answer:  # Adding 0 orders the run's writes after the shadow's reads, or XLA copies the rows.
        status = scheduler.rows.status + jnp.minimum(answer.choice.tokens, 0)
        scheduler = scheduler._replace(rows=scheduler.rows._replace(status=status))
    scheduler, plan, decisions = schedule.schedule(config, scheduler, Events(clock))
    if static.shadow and answer:
        tally = shadow.compare(static.shadow, scheduler, decisions, tally, answer)
    log = _size_transfers(config, scheduler, decisions.reason == Reason.IN_TRANSFER, state.log)

    tokens, position, burst = decisions.tokens, decisions.position, decisions.steps
    copied = decisions.stored.sum() + decisions.restored.sum()
    work = work_of(config, inputs.sparsity, tokens, position, burst, state.arrivals, copied)
    timeline = add_step(state.timeline, inputs.costs, work)

    (batch, *in_flight), uncommitted = (*state.in_flight, plan.batch), scheduler.rows
    progress = _progress(config, scheduler, batch, state.log.token)
    scheduler = schedule.commit(config, scheduler, batch, progress)
    sampled, finished = (
        jnp.zeros(config.rows, bool).at[batch.row].set(x, mode="drop")
        for x in (progress.token[0] != NO_TOKEN, progress.finish[0] != Finish.NOT_YET)
    )
    changed = jnp.any(_among(decisions.reason, _CHANGES) | finished) | decisions.resizing.goal.any()
    busy = changed | jnp.any(jnp.stack([x.size[0] for x in (batch, *in_flight)]) > 0)
    new = state._replace(
        timeline=timeline,
        in_flight=tuple(in_flight),
        log=_update_log(log, decisions, sampled, finished, timeline.now),
        tally=tally,
        arrivals=zeros(),
        idle=jnp.where(busy, 0, jnp.minimum(state.idle + 1, MOST_IDLE_STEPS)),
        steps=state.steps + 1,
    )
    timer, wake = _next_timer(scheduler, began), timeline.now
    if fast_forward.is_possible(static):
        steps = fast_forward.steady_steps(static, scheduler, new, decisions, uncommitted)
        steps *= (inputs.jump > 0) & ~changed
        first, second = (
            work_of(config, inputs.sparsity, tokens, planned, burst)
            for planned in (scheduler.rows.planned, scheduler.rows.planned + burst)
        )
        growth, counts = second.context - first.context, _shadow_counts_per_step(state, new)
        new = new._replace(steady_decode=SteadyDecode(steps, first, growth, counts, timer))
        wake = fast_forward.elapse(timeline, inputs.costs, new.steady_decode, timer)[1].now
    settled = new.idle >= (1 if is_stateless(config) else MOST_IDLE_STEPS)
    wake = jnp.where(settled, jnp.maximum(timer, wake), wake)
    wake = jnp.where(scheduler.rows.status.any(), wake, NEVER)
    return StepCarry(
        scheduler, new, began, wake, decisions.reason, _record(static, decisions, batch, progress)
    )


def _record(
    static: SimConfig, decisions: Decisions, batch: Batch, progress: RunProgress
) -> StepRecord | None:
    record = StepRecord(decisions, batch.row, batch.size, progress)
    return jax.tree.map(lambda x: x.astype(jnp.int32), record) if static.traced else None


def _progress(
    config: SchedulerConfig, scheduler: SchedulerState, batch: Batch, token: Int32[Array, " rows"]
) -> RunProgress:
    """What the device would report. Every request runs to its limit."""
    rows, row, result = scheduler.rows, batch.row, arange(config.results)[:, None]
    size = batch.size * schedule.is_current(scheduler, batch)
    new = (size > 0) * jnp.maximum(rows.computed[row] + size + 1 - rows.length[row], 0)
    ends = (new > 0) & (rows.length[row] + new == rows.limit[row])
    nothing = zeros(config.results, config.runs)
    return RunProgress(
        size=nothing.at[0].set(size),
        token=jnp.where(result < new, token[row], NO_TOKEN),
        finish=nothing.at[0].set(ends * jnp.int32(Finish.LENGTH)),
        drafted=nothing,
        offer=nothing,
    )


def _size_transfers(
    config: SchedulerConfig, scheduler: SchedulerState, begun: Mask, log: RequestLog
) -> RequestLog:
    def size_transfer(row: Int, log: RequestLog) -> RequestLog:
        pages = count(transfers.holdings(scheduler, row)[1] != OUT_OF_RANGE, axis=1)
        return assign(log, row, fetched=pages @ np.array(config.layout.depths))

    return for_each(begun, size_transfer, log) if config.gates else log


def _update_log(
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


def _next_timer(scheduler: SchedulerState, began: Long) -> Long:
    """When the clock alone can next change a decision: by a time-out, or a cool-down's end."""

    def ends(since: Array, span: Array, is_set: Array | bool) -> Long:
        left = span.astype(jnp.int64) - (scheduler.clock - since).astype(jnp.uint32)
        return jnp.where(is_set & (left > 0), (began // MILLISECOND + left) * MILLISECOND, NEVER)

    timers, status = [jnp.int64(NEVER)], scheduler.rows.status
    if scheduler.transfers:
        moving = (status == Status.IN_TRANSFER) | (status == Status.SENDING)
        since, timeout = scheduler.transfers.since, scheduler.transfers.gates.timeout
        timers.append(ends(since, timeout, moving).min())
    if balance := scheduler.balance:
        timers.append(ends(balance.began, balance.due_after[1], True))
    return jnp.stack(timers).min()


def _shadow_counts_per_step(old: SimState, new: SimState) -> shadow.Counts:
    """What the same step again would add to the shadow's counts."""
    if not new.tally:
        return old.steady_decode.counts
    more = shadow.Counts(*map(jnp.subtract, new.tally.counts, old.tally.counts))
    stopped = new.tally.stops & (new.tally.counts.differing > 0)
    return shadow.Counts(more.steps, *(x * ~stopped for x in more[1:]))


def _among(reason: Int32[Array, " rows"], reasons: tuple[Reason, ...]) -> Mask:
    return jnp.isin(reason, np.array(reasons, np.int32))
