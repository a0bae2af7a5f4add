"""A simulated worker's configuration, and its state besides the scheduler's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, Int64, PyTree

from fnllm.arrays import Int, zeros
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.plan import Batch, no_batch
from fnllm.scheduler.shadow import Counts
from fnllm.tools.simulate.cost_model import Long, StepWork
from fnllm.tools.simulate.timeline import Timeline

UNKNOWN = -1


class SimConfig(NamedTuple):
    """All that a worker's program is compiled for."""

    config: SchedulerConfig
    shadow: SchedulerConfig | None
    stages: int
    overlap: bool

    @property
    def lag(self) -> int:
        """The plans in flight when a turn begins."""
        return self.stages - 1 + self.overlap

    @property
    def arms(self) -> tuple[SchedulerConfig, ...]:
        return (self.config, self.shadow) if self.shadow else (self.config,)


class RequestLog(NamedTuple):
    """About the request in each row."""

    token: Int32[Array, " rows"]  # The one that it generates, which is no other request's.
    first_token: Int64[Array, " rows"]
    finished: Int64[Array, " rows"]  # If it has since the host last heard.
    cached: Int32[Array, " rows"]
    preemptions: Int32[Array, " rows"]
    fetched: Int32[Array, " rows"]  # The sheets that its latest transfer brings.


class SteadyDecode(NamedTuple):
    """The turns ahead in which the running rows will decode, and nothing else will happen."""

    turns: Int
    work: StepWork  # Of the first,
    growth: Long  # and how much more context each one reads.
    counts: Counts  # What each adds to a shadow's.
    until: Long  # None of them begins this late.


class SimState(NamedTuple):
    timeline: Timeline
    flights: tuple[Batch, ...]  # Oldest first.
    log: RequestLog
    steady_decode: SteadyDecode
    tally: PyTree  # The shadow's, or None.
    arrivals: Int  # Since the last turn.
    idle: Int  # Turns in a row that changed nothing.
    turns: Long
    jumped: Long  # Of those.


def init(static: SimConfig, tally: PyTree) -> SimState:
    zero, unknown = jnp.int64(0), zeros(static.config.rows) + UNKNOWN
    work, counts = (
        StepWork._make(zero for _ in StepWork._fields),
        Counts(*zeros(len(Counts._fields))),
    )
    return SimState(
        timeline=Timeline(zero, (zero,) * static.stages, (zero,) * static.lag),
        flights=(no_batch(static.config),) * static.lag,
        log=RequestLog(unknown, *[unknown.astype(jnp.int64)] * 2, *[unknown] * 3),
        steady_decode=SteadyDecode(zeros(), work, zero, counts, zero),
        tally=tally,
        arrivals=zeros(),
        idle=zeros(),
        turns=zero,
        jumped=zero,
    )


def is_stateless(config: SchedulerConfig) -> bool:
    return not jax.tree.leaves(jax.eval_shape(lambda: config.policy.init(config.rows)))
