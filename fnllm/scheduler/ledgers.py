"""What admitted requests have been promised, and what is left."""

import jax.numpy as jnp
from jaxtyping import Array, Int32

from fnllm.arrays import ceil_div, count
from fnllm.scheduler.control import Control, SchedulerConfig, Status, view


def wanted_pages(config: SchedulerConfig, control: Control) -> Int32[Array, " rows"]:
    """The pages of each pool that the policy sets aside for a row, those it holds included."""
    rows = control.rows
    reserved = config.policy.reserve(control.policy_state, view(control)).astype(jnp.int32)
    return ceil_div(jnp.clip(reserved, rows.target, rows.limit - 1), config.page_size)


def owed_pages(control: Control, wanted: Int32[Array, " rows"]) -> Int32[Array, "pools rows"]:
    """The pages promised to each admitted row that it does not hold yet."""
    owed = jnp.stack([jnp.maximum(wanted - pool.held, 0) for pool in control.pools])
    return jnp.where(control.rows.status >= Status.ADMITTED, owed, 0)


def available_pages(control: Control) -> Int32[Array, " pools"]:
    """The pages that are free or can be evicted."""
    return jnp.stack([pool.available for pool in control.pools])


def spare_pages(control: Control, wanted: Int32[Array, " rows"]) -> Int32[Array, " pools"]:
    """The available pages that are promised to no one. Below 0, someone must be preempted."""
    return available_pages(control) - count(owed_pages(control, wanted), axis=1)


def free_slots(config: SchedulerConfig, control: Control) -> Int32[Array, ""]:
    return config.slots - count(control.rows.status >= Status.ADMITTED)
