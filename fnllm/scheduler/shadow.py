"""What another policy, or other options, would have decided on the same state.

`ask` comes before a step's `schedule`, and `compare` after it. Neither changes the run.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32, PyTree

from fnllm.arrays import OUT_OF_RANGE, Int, arange, compact_indices, count, mask_index, zeros
from fnllm.scheduler import cached_tokens
from fnllm.scheduler.config import SchedulerConfig, TransferLimits
from fnllm.scheduler.decisions import Decisions, Reason
from fnllm.scheduler.events import Events
from fnllm.scheduler.schedule import schedule
from fnllm.scheduler.state import Route, SchedulerState, Status, view

Flag = Bool[Array, ""]


class ShadowWhen(enum.IntEnum):
    """The steps to examine."""

    ALWAYS = 0  # That there is a request.
    WAITING = 1
    TRANSFERRING = 2


class RequestPhase(enum.IntEnum):
    TRANSFER_INIT = 0
    READY = 1  # To generate: its prompt is computed or received.
    OTHER = 2


class PolicyChoice(NamedTuple):
    """What one arm decided."""

    listed: Int32[Array, " rows"]  # The candidates in order of admission, then `OUT_OF_RANGE`.
    deferred: Bool[Array, " rows"]  # By the transfer gate.
    tokens: Int32[Array, " rows"]  # In the whole plan, with a burst's steps and drafts.


class ShadowDecision(NamedTuple):
    examined: Flag
    choice: PolicyChoice
    kind: Int32[Array, " rows"]


class Counts(NamedTuple):
    """Of steps. They stop at `OUT_OF_RANGE`."""

    steps: Int
    examined: Int
    differing: Int
    executed: Int  # Those where the difference got past the transfer gate.
    tangled: Int  # Those where neither list was an ordered subset of the other.


class ShadowTally(NamedTuple):
    """Arms are in the order: the run's, the shadow's."""

    when: Int
    stops: Flag  # At the first difference.
    gates: PyTree  # The shadow's, or None.
    policy_state: PyTree
    counts: Counts
    first_step: Int
    first_lists: Int32[Array, "2 rows"]
    alone: Int32[Array, "2 kinds"]  # Requests that only that arm admitted, at some step.
    counted: Int32[Array, "2 rows"]  # The arrival of the last request so counted in each row.


def init(other: SchedulerConfig, when: ShadowWhen, stops: bool) -> ShadowTally:
    gates: TransferLimits | None = jax.tree.map(jnp.int32, other.gates)
    return ShadowTally(
        when=jnp.int32(when),
        stops=jnp.bool(stops),
        gates=gates,
        policy_state=other.policy.init(other.rows),
        counts=Counts(*zeros(len(Counts._fields))),
        first_step=zeros(),
        first_lists=zeros(2, other.rows),
        alone=zeros(2, len(RequestPhase)),
        counted=zeros(2, other.rows) - 1,
    )


def ask(
    other: SchedulerConfig, state: SchedulerState, tally: ShadowTally, clock: Int
) -> ShadowDecision:
    """Plans a step under `other`, and keeps nothing of it but the choice."""
    rows, status = state.rows, state.rows.status
    moving = (status == Status.IN_TRANSFER) | (status == Status.SENDING)
    conditions = jnp.stack([status != Status.FREE, status == Status.WAITING, moving])
    examined = conditions[tally.when].any() & ~(tally.stops & (tally.counts.differing > 0))

    def choose() -> PolicyChoice:
        transfers = state.transfers and state.transfers._replace(gates=tally.gates)
        theirs = state._replace(policy_state=tally.policy_state, transfers=transfers)
        after, _, decisions = schedule(other, theirs, Events(clock))
        return _choice(after, decisions)

    nothing = PolicyChoice(zeros(other.rows), jnp.zeros(other.rows, bool), zeros(other.rows))
    fetches = state.takes(Route.RECEIVE) & (status == Status.WAITING)
    ready = (status >= Status.RUNNING) & (rows.planned >= rows.prompt_length - 1)
    phases = [RequestPhase.TRANSFER_INIT, RequestPhase.READY]
    kind = jnp.select([fetches, ready], phases, RequestPhase.OTHER)
    choice = lax.cond(examined, choose, lambda: nothing)
    return ShadowDecision(examined, choice, kind.astype(jnp.int32))


def compare(
    other: SchedulerConfig,
    state: SchedulerState,
    decisions: Decisions,
    tally: ShadowTally,
    answer: ShadowDecision,
) -> ShadowTally:
    """Takes the run's own `state` and `decisions`, as `schedule` returned them."""
    arms = jax.tree.map(lambda *x: jnp.stack(x), _choice(state, decisions), answer.choice)
    has = jax.vmap(lambda x: jnp.zeros(other.rows, bool).at[x].set(True, mode="drop"))(arms.listed)
    alone = has & ~has[::-1] & answer.examined

    def agree(kept: Bool[Array, "2 rows"]) -> Flag:
        lists = jax.vmap(_filter)(arms.listed, kept)
        return jnp.all(lists[0] == lists[1])

    executed = ~agree(has & ~arms.deferred) | jnp.any(arms.tokens[0] != arms.tokens[1])
    differs = executed | ~agree(has)
    tangled = ~agree(has & has[::-1]) | alone.any(axis=1).all()
    flags = (count(answer.examined & x) for x in (True, differs, executed, tangled))
    is_first = answer.examined & differs & (tally.counts.differing == 0)
    new = alone & (tally.counted != state.rows.arrived)
    of_kind = answer.kind == arange(len(RequestPhase))[:, None]
    requests = view(cached_tokens.looked_up(other, state))
    return tally._replace(
        # The shadow's own state follows what really happened.
        policy_state=other.policy.update(tally.policy_state, requests, decisions),
        counts=add(tally.counts, Counts(jnp.int32(1), *flags)),
        first_step=jnp.where(is_first, tally.counts.steps, tally.first_step),
        first_lists=jnp.where(is_first, arms.listed, tally.first_lists),
        alone=tally.alone + count(new[:, None] & of_kind, axis=2),
        counted=jnp.where(new, state.rows.arrived, tally.counted),
    )


def add(counts: Counts, more: Counts) -> Counts:
    return jax.tree.map(lambda x, y: jnp.minimum(x + y, OUT_OF_RANGE), counts, more)


def _choice(state: SchedulerState, decisions: Decisions) -> PolicyChoice:
    """The candidates are the rows that admission lets compute or begin a transfer."""
    rows, reason = state.rows, decisions.reason
    # A transfer that awaits another's pages is put off like a deferred one.
    awaits = (reason == Reason.AWAITS_PREFIX) & (rows.status == Status.WAITING)
    deferred = awaits | (reason == Reason.DEFERRED)
    admitted = (rows.status == Status.ADMITTED) | (rows.status == Status.RUNNING)
    candidate = admitted | deferred | (reason == Reason.IN_TRANSFER)
    by_admission = jnp.argsort(rows.admitted - state.serial).astype(jnp.int32)
    tokens = decisions.tokens * decisions.steps + decisions.drafts
    return PolicyChoice(_filter(by_admission, candidate), deferred, tokens)


def _filter(listed: Int32[Array, " rows"], kept: Bool[Array, " rows"]) -> Int32[Array, " rows"]:
    return compact_indices(mask_index((listed != OUT_OF_RANGE) & kept[listed], listed), len(listed))
