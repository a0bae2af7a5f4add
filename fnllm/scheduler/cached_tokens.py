"""Fills in `Requests.cached`, for the policies that read it. The others pay for no lookup."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, PyTree

from fnllm.arrays import Int, for_each, zeros
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import undecided
from fnllm.scheduler.kv_cache.prefix_match import in_whole_pages
from fnllm.scheduler.policies import POLICIES, Requests
from fnllm.scheduler.state import SchedulerState, Status


def are_read(config: SchedulerConfig) -> bool:
    """Whether any function of the policy makes use of `Requests.cached`, as its trace shows."""
    policy, rows = config.policy, config.rows
    if policy in POLICIES.values():
        return False

    def answers(cached: Int32[Array, " rows"]) -> PyTree:
        blank, mask = Requests._make(zeros(rows) for _ in Requests._fields), jnp.zeros(rows, bool)
        given = policy.init(rows), blank._replace(waiting=mask, admitted=mask, cached=cached)
        scores = [f(*given) for f in (policy.order, policy.admit, policy.reserve, policy.victim)]
        return scores, policy.update(
            *given, undecided(rows, len(config.pages), config.most_evicted)
        )

    traced = jax.make_jaxpr(answers)(jax.ShapeDtypeStruct((rows,), jnp.int32)).jaxpr
    used = [*traced.outvars, *(x for equation in traced.eqns for x in equation.invars)]
    return any(x is traced.invars[0] for x in used)


def looked_up(config: SchedulerConfig, state: SchedulerState) -> SchedulerState:
    """With `cached`, if the policy reads it."""
    if not are_read(config):
        return state
    rows = state.rows

    def look_up(row: Int, cached: Int32[Array, " rows"]) -> Int32[Array, " rows"]:
        found = in_whole_pages(config, state, rows.page_keys[row], rows.reusable[row])
        return cached.at[row].set(jnp.maximum(found, rows.suspended[row]))

    unstarted = (rows.status == Status.WAITING) | (rows.status == Status.ADMITTED)
    return state._replace(cached=for_each(unstarted, look_up, rows.computed))
