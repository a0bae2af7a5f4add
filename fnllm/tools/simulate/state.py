"""A simulated worker's configuration, its inputs, and its state besides the scheduler's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, Int64, PyTree

from fnllm.arrays import Int, zeros
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions
from fnllm.scheduler.plan import Batch, RunProgress, no_batch
from fnllm.scheduler.shadow import Counts
from fnllm.tools.simulate.cost_model import Costs, Long, StepWork, Timeline

UNKNOWN = -1
ROW_EVENTS = "cancelled", "received", "failed"


class SimConfig(NamedTuple):
    """All that a worker's program is compiled for."""

    config: SchedulerConfig
    shadow: SchedulerConfig | None
    stages: int
    overlap: bool
    traced: bool  # Then a call takes one step at most, and returns its `StepRecord`.

    @property
    def lag(self) -> int:
        """The plans in flight when a step begins."""
        return self.stages - 1 + self.overlap

    @property
    def configs(self) -> tuple[SchedulerConfig, ...]:
        return (self.config, self.shadow) if self.shadow else (self.config,)


class WorkerInputs(NamedTuple):
    """All that a call takes from the host, besides the prompts."""

    costs: Costs  # In femtoseconds.
    sparsity: Long
    jump: Long  # 1 if steady decoding is fast-forwarded.
    span: Int64[Array, "3"]  # The call's start and end, and whether it stops at a finish.
    arrivals: Int32[Array, "5 n"]  # The row, number, length, limit and route of each. Then zeros.
    token: Int32[Array, " rows"]  # As in `RequestLog`. It changes when a row has a new request.
    events: Int32[Array, "3 rows"]  # A mask for each of `ROW_EVENTS`.


class RequestLog(NamedTuple):
    """About the request in each row."""

    token: Int32[Array, " rows"]  # The token that it generates, which no other request does.
    first_token: Int64[Array, " rows"]
    finished: Int64[Array, " rows"]  # When, if that was in the current call.
    cached: Int32[Array, " rows"]
    preemptions: Int32[Array, " rows"]
    fetched: Int32[Array, " rows"]  # The sheets that its latest transfer brings.


class StepRecord(NamedTuple):
    """What a trace needs of a step: its decisions, and the plan that it committed."""

    decisions: Decisions
    row: Int32[Array, " runs"]
    size: Int32[Array, " runs"]
    progress: RunProgress


class SteadyDecode(NamedTuple):
    """The steps ahead in which the running rows will decode, and nothing else will happen."""

    steps: Int
    work: StepWork  # Of the first,
    growth: Long  # and how much more context each step reads.
    counts: Counts  # What each step adds to a shadow's counts.
    until: Long  # None of them begins this late.


class SimState(NamedTuple):
    timeline: Timeline
    in_flight: tuple[Batch, ...]  # Oldest first.
    log: RequestLog
    steady_decode: SteadyDecode
    tally: PyTree  # The shadow's, or None.
    arrivals: Int  # Since the last step.
    idle: Int  # Steps in a row that changed nothing.
    steps: Long
    jumped_steps: Long


def init(static: SimConfig, tally: PyTree) -> SimState:
    zero, unknown = jnp.int64(0), zeros(static.config.rows) + UNKNOWN
    work = StepWork._make(zero for _ in StepWork._fields)
    counts = Counts(*zeros(len(Counts._fields)))
    return SimState(
        timeline=Timeline(zero, (zero,) * static.stages, (zero,) * static.lag),
        in_flight=(no_batch(static.config),) * static.lag,
        log=RequestLog(unknown, *[unknown.astype(jnp.int64)] * 2, *[unknown] * 3),
        steady_decode=SteadyDecode(zeros(), work, zero, counts, zero),
        tally=tally,
        arrivals=zeros(),
        idle=zeros(),
        steps=zero,
        jumped_steps=zero,
    )


def is_stateless(config: SchedulerConfig) -> bool:
    return not jax.tree.leaves(jax.eval_shape(lambda: config.policy.init(config.rows)))
