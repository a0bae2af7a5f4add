"""Takes many uneventful decode steps at once, with the result that stepping would have."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    ceil_div,
    compact_indices,
    count,
    in_chunks,
    mask_index,
    segment_ids,
)
from fnllm.cache import pool
from fnllm.scheduler import ledgers, schedule, shadow
from fnllm.scheduler.config import PAGES_AT_ONCE, SchedulerConfig
from fnllm.scheduler.decisions import Decisions
from fnllm.scheduler.kv_cache import prefix_cache
from fnllm.scheduler.plan import NO_TOKEN
from fnllm.scheduler.policies import POLICIES
from fnllm.scheduler.state import Route, Rows, SchedulerState, Status
from fnllm.tools.simulate.cost_model import Costs, Long, Timeline, add_step
from fnllm.tools.simulate.state import SimConfig, SimState, SteadyDecode, is_stateless

ROWS_AT_ONCE, TOKENS_AT_ONCE = 8, 32
_TO_COMPLETION = POLICIES["guaranteed_no_evict"].reserve


def is_possible(static: SimConfig) -> bool:
    """A policy with a state or a reservation of its own could act in any step."""
    reserves = [x.reserve for x in POLICIES.values()]
    if static.traced:  # A trace has every step.
        return False
    if static.config.micro_batches > 1:  # No step repeats the one before.
        return False
    return all(is_stateless(x) and x.policy.reserve in reserves for x in static.configs)


def steady_steps(
    static: SimConfig, scheduler: SchedulerState, state: SimState, decisions: Decisions, old: Rows
) -> Int:
    """How many steps will repeat the step just taken, unless something comes from outside.

    `old` has the rows before its commit. It must have started, stopped and finished no request.
    """
    config, rows, burst = static.config, scheduler.rows, decisions.steps
    running = rows.status == Status.RUNNING
    decodes = (decisions.tokens == 1) & (rows.length == rows.computed + 1)
    decodes &= rows.computed >= rows.prompt_length
    steady = jnp.all(decodes == running) & running.any() & ~jnp.any(rows.status == Status.ADMITTED)
    for batch in state.in_flight:
        steady &= jnp.all(batch.size == burst * (arange(config.runs) < count(running)))
    # If a burst was put off, the next step may have one.
    steady &= burst == config.burst
    # The pages of a prompt that were just published may let a waiting row in.
    published = jnp.any(running & (old.computed < rows.prompt_length))
    waiting = (rows.status == Status.WAITING) | (rows.status == Status.RECEIVED)
    steady &= ~waiting.any() | (~published & _keep_waiting(static, scheduler, waiting))
    # A finish is no part of steady decoding.
    left = rows.limit - 1 - rows.planned - (static.lag == 0)
    tokens = jnp.minimum(_tokens_that_fit(config, scheduler, running), left)
    return jnp.where(steady, jnp.maximum(mask_index(running, tokens).min(), 0) // burst, 0)


def _keep_waiting(
    static: SimConfig, scheduler: SchedulerState, waiting: Bool[Array, " rows"]
) -> Array | bool:
    """Whether waiting rows will go on waiting, in a shadow too, as the others take pages."""
    policies = [x.policy for x in static.configs]
    if any(static.config.layout.windows) or any(x not in POLICIES.values() for x in policies):
        return False
    if all(x.reserve is _TO_COMPLETION for x in policies):  # Then no ledger changes at all.
        return True
    # A transfer that is no longer even deferred leaves its pages to the list behind it.
    remote = scheduler.takes(Route.RECEIVE)
    return not static.shadow and ~(jnp.any(waiting & remote) & jnp.any(waiting & ~remote))


def _tokens_that_fit(
    config: SchedulerConfig, scheduler: SchedulerState, running: Bool[Array, " rows"]
) -> Int32[Array, " rows"]:
    """The tokens that each row can compute with no shortage, and no page dropped or offloaded."""
    rows, size, layout = scheduler.rows, config.page_size, config.layout
    wanted = ledgers.wanted_pages(config, scheduler)
    paged = np.arange(len(config.pages)) < layout.paged
    spare = ledgers.spare_pages(config, scheduler, wanted).min(where=paged, initial=OUT_OF_RANGE)
    if not (config.host_pages or any(layout.windows)):
        share = jnp.minimum(spare // jnp.maximum(count(running), 1), config.max_pages)
        return (spare >= 0) * ((wanted + share) * size - rows.planned)
    spans = np.array(layout.spans, np.int32)[:, None]
    slides = (ledgers.first_pages(config, rows.computed) + 1) * size + spans - 2 - rows.computed
    # What a row reads stops growing once it has filled a window.
    fills = mask_index(rows.planned < spans, spans - rows.planned)
    held = ceil_div(rows.planned, size) * size - rows.planned
    return (spare >= 0) * jnp.minimum(held, jnp.minimum(slides, fills).min(axis=0))


def elapse(
    start: Timeline, costs: Costs, steady: SteadyDecode, until: Long
) -> tuple[Int, Timeline]:
    """The steady steps that begin before `until`: how many, and the times after them."""

    def continues(carry: tuple[Int, Timeline]) -> Array:
        steps, timeline = carry
        return (steps < steady.steps) & (timeline.now < jnp.minimum(until, steady.until))

    def step(carry: tuple[Int, Timeline]) -> tuple[Int, Timeline]:
        steps, timeline = carry
        work = steady.work._replace(context=steady.work.context + steps * steady.growth)
        return steps + 1, add_step(timeline, costs, work)

    return lax.while_loop(continues, step, (jnp.int32(0), start))


def jump(
    config: SchedulerConfig, scheduler: SchedulerState, state: SimState, costs: Costs, until: Long
) -> tuple[SchedulerState, SimState]:
    """Takes the steady steps that begin before `until`, and ends that stretch."""
    steady, tally = state.steady_decode, state.tally
    steps, timeline = elapse(state.timeline, costs, steady, until)
    tokens = steps * steady.work.burst.astype(jnp.int32)
    if tally:
        more = shadow.Counts(*(steps * x for x in steady.counts))
        tally = tally._replace(counts=shadow.add(tally.counts, more))
    return _decode(config, scheduler, state.log.token, tokens), state._replace(
        timeline=timeline,
        steady_decode=steady._replace(steps=jnp.int32(0)),
        tally=tally,
        steps=state.steps + steps,
        jumped_steps=state.jumped_steps + steps,
    )


def _decode(
    config: SchedulerConfig, scheduler: SchedulerState, token: Int32[Array, " rows"], tokens: Int
) -> SchedulerState:
    """Plans and commits so many more tokens for each running row."""
    old, size = scheduler.rows, config.page_size
    gain = tokens * (old.status == Status.RUNNING)
    held = ceil_div(old.planned, size)
    begun = ceil_div(old.planned + gain, size) - held

    def extend(items: Int32[Array, " n"], pools: list[pool.Pool]) -> list[pool.Pool]:
        row, place = segment_ids(begun, len(items), items[0])
        wants = mask_index(row < config.rows, row), held[row] + place
        return [pool.extend(config.eviction, x, *wants)[0] for x in pools]

    listed = compact_indices(mask_index(gain > 0, arange(config.rows)), config.rows + ROWS_AT_ONCE)

    def append_to(places: Int32[Array, " n"], rows: Rows) -> Rows:
        def append(steps: Int32[Array, " m"], rows: Rows) -> Rows:
            sampled = jnp.where(steps[:, None] < tokens, token[listed[places]], NO_TOKEN)
            return schedule.append(config, rows, listed[places], sampled)

        return in_chunks(tokens, TOKENS_AT_ONCE, append, rows)

    pools = in_chunks(count(begun), PAGES_AT_ONCE, extend, list(scheduler.attention))
    rows = in_chunks(count(gain > 0), ROWS_AT_ONCE, append_to, old)
    rows = rows._replace(planned=old.planned + gain, computed=old.computed + gain)
    scheduler = scheduler.with_attention(pools)._replace(rows=rows)
    if not config.prefix_caching:
        return scheduler
    whole = old.computed // size, rows.computed // size
    return prefix_cache.publish(config, scheduler, arange(config.rows), *whole)
