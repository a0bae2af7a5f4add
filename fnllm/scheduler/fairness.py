"""Keeps requests with many choices from holding the queue and the slots against the others.

While there are others, the choices of such large requests are entitled to half of the rows that
can run at once. The rest are surplus: they come last, and are preempted to let the others in.
Requests of one kind keep their order, so a batch of like requests still shares its prompts.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from fnllm.arrays import Int, arange, ceil_div, count, first, up_to_last, when, zeros
from fnllm.scheduler import ledgers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.state import RowMask, SchedulerState, Status, view

FEW_CHOICES = 16  # With more, a request is large however many slots there are: pages may be fewer.


class ChoiceRanking(NamedTuple):
    order: Int32[Array, " rows"]  # Of admission, and of the step's tokens.
    surplus: RowMask
    may_yield: RowMask  # The admitted rows that are preempted until there are
    slots: Int  # so many free slots,
    pages: Int32[Array, " pools"]  # and so many spare pages.


def is_large(config: SchedulerConfig, choices: Any) -> Any:
    return choices > min(max(config.max_num_seqs // 2, 1), FEW_CHOICES)


def share_of(capacity: Any) -> Any:
    """How many of so many rows the large requests are entitled to."""
    return ceil_div(capacity, 2)


def rank(config: SchedulerConfig, state: SchedulerState, wanted: ledgers.Wanted) -> ChoiceRanking:
    """The policy's order, in which surplus rows lose every tie."""
    policy, requests = config.policy, view(state)
    score = policy.order(state.policy_state, requests)
    present = state.rows.status != Status.FREE
    large = present & is_large(config, state.rows.choices)

    def demote(plain: ChoiceRanking) -> ChoiceRanking:
        holds = (large & requests.admitted)[plain.order]
        waits = large[plain.order] & ~holds
        place = jnp.where(holds, jnp.cumsum(holds), count(holds) + jnp.cumsum(waits))
        is_past = place > share_of(_capacity(config, state, wanted))
        surplus = large & plain.surplus.at[plain.order].set(is_past)
        order = jnp.lexsort((requests.arrival, surplus, score)).astype(jnp.int32)
        ranking = plain._replace(order=order, surplus=surplus)
        # With prefill workers, a freed slot may not reach the row that it was freed for.
        return ranking if state.transfers else _with_claims(config, state, ranking, large, wanted)

    order = jnp.lexsort((requests.arrival, score)).astype(jnp.int32)
    none = jnp.zeros_like(present)
    plain = ChoiceRanking(order, none, none, zeros(), zeros(len(config.pages)))
    return when(large.any() & jnp.any(present & ~large), demote, plain)


def _capacity(config: SchedulerConfig, state: SchedulerState, wanted: ledgers.Wanted) -> Int:
    """The slots, or fewer if the pages would not hold so many rows like those admitted."""
    spare, admitted = ledgers.spare_pages(config, state, wanted), count(state.charged)
    taken = jnp.stack([x.size for x in state.pools]) - spare
    each = -(-taken // jnp.maximum(admitted, 1))  # Rounded up.
    more = jnp.maximum(spare, 0) // jnp.maximum(each, 1)
    return jnp.clip(admitted + more.min(), 1, config.max_num_seqs)


def _with_claims(
    config: SchedulerConfig,
    state: SchedulerState,
    ranking: ChoiceRanking,
    large: RowMask,
    wanted: ledgers.Wanted,
) -> ChoiceRanking:
    """What the small requests at the head of the list need, and who makes room for them."""
    policy, requests, order = config.policy, view(state), ranking.order
    turn = zeros(config.rows).at[order].set(arange(config.rows))
    # A reservation up to the limit is a promise not to preempt.
    may_yield = ranking.surplus & requests.admitted
    may_yield &= policy.reserve(state.policy_state, requests) < requests.limit
    listed = requests.waiting & policy.admit(state.policy_state, requests)
    listed &= ~ledgers.lacking_adapters(config, state)[0]
    end = jnp.minimum(first((listed & large)[order]), up_to_last(may_yield[order]))
    claims = listed & (turn < end)
    pages = count(claims * ledgers.promise(config, state, arange(config.rows), wanted), axis=1)
    return ranking._replace(
        may_yield=may_yield & claims.any() & (turn >= up_to_last(claims[order])),
        slots=count(claims),
        pages=pages + ledgers.reserve(config, state),
    )
