"""What one step decided about each row, and why."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int32, PyTree

from fnllm.arrays import OUT_OF_RANGE, Int, append, zeros


class Reason(enum.IntEnum):
    NONE = 0  # The row is free, or waits only for results in flight.
    STARTED = 1
    CONTINUED = 2
    SHORT = 3  # `ledger` has less than it needs.
    QUEUED = 4  # Behind a request that is short of `ledger`, or was just preempted for it.
    HELD_BY_POLICY = 5
    AWAITS_PREFIX = 6  # Another request is about to compute its next page.
    PREEMPTED = 7  # It will be recomputed.
    REFUSED = 8  # It could never fit.
    SUSPENDED = 9  # Preempted to the host tier.
    AWAITS_RESULTS = 10  # Its state can be suspended only once its plans in flight are committed.
    SKIPPED = 11  # Its adapter has no slot, and those behind it may go ahead.
    DEFERRED = 12  # Admission let it through, but the transfer gate did not.
    IN_TRANSFER = 13
    RECEIVED = 14  # It runs from here on.
    STALLED = 15  # It was received, but not charged meanwhile, and `ledger` is short.
    TIMED_OUT = 16
    TRANSFER_FAILED = 17
    OUTDATED = 18  # New weights replaced those that computed its KV. It will be recomputed.
    AWAITS_MASK = 19  # The host has yet to make the mask of its next token.
    MASK_MISSED = 20  # Its step could wait no longer for a mask. It will be recomputed.


def among(*reasons: Reason) -> np.ndarray:
    """A mask to index with a column of reasons, which is quicker than `np.isin`."""
    return np.isin(list(Reason), reasons)


GIVEN_UP = among(Reason.TIMED_OUT, Reason.TRANSFER_FAILED)
SENT_BACK = among(Reason.PREEMPTED, Reason.SUSPENDED, Reason.OUTDATED, Reason.MASK_MISSED)


class Ledger(enum.IntEnum):
    NONE = 0
    SLOTS = 1
    KV = 2  # The pages of `pool`.
    TOKENS = 3  # The step's budget.
    MOVES = 4  # The cached pages that one step can attach.
    RESTORES = 5  # The one request that a step can bring back from the host tier.
    CROSS_KV = 6
    ADAPTERS = 7
    TRANSFERS = 8  # The pages that may be on their way at once.


class Resizing(NamedTuple):
    """A step of a rebalance, in pages. It is all zeros in other steps."""

    length: Int  # The root-mean-square length that the goal suits; 0 if the ratio was forced.
    goal: Int32[Array, " pools"]
    size: Int32[Array, " pools"]
    moved: Int32[Array, " pools"]  # Those that running requests hold.


class Usage(NamedTuple):
    """The arena's pages once a step is planned."""

    size: Int32[Array, " pools"]
    held: Int32[Array, " pools"]
    cached: Int32[Array, " pools"]  # And held by no one.


class Decisions(NamedTuple):
    reason: Int32[Array, " rows"]
    ledger: Int32[Array, " rows"]  # The one that bound; for a start, the tightest KV pool.
    pool: Int32[Array, " rows"]
    need: Int32[Array, " rows"]
    free: Int32[Array, " rows"]
    matched: Int32[Array, " rows"]  # Tokens found in the cache,
    allowed: Int32[Array, " rows"]  # those for which every attention pool had its pages,
    reused: Int32[Array, " rows"]  # and those that were used.
    restored: Int32[Array, " rows"]  # Pages loaded from the host tier, in all pools.
    tokens: Int32[Array, " rows"]  # To compute in each step,
    position: Int32[Array, " rows"]  # from here on; or how far a preempted row had come.
    in_flight: Int32[Array, " rows"]  # Tokens in earlier plans that are not committed yet.
    drafts: Int32[Array, " rows"]  # The most to verify besides.
    branch: Int32[Array, " rows"]  # A starting row's branch point,
    branch_why: Int32[Array, " rows"]  # and whether it gets a snapshot.
    snapshot: Int32[Array, " rows"]  # The point that the row's chunk ends at,
    snapshot_why: Int32[Array, " rows"]  # and why that is one, or that there was no room.
    folded: Int32[Array, " rows"]  # Accepted drafts of a state that is kept or suspended.
    fetched: Int32[Array, " rows"]  # Pages to come from a prefill worker, in all pools.
    encoded: Int32[Array, " rows"]  # Tokens that the encoder reads.
    slot: Int32[Array, " rows"]  # Of the row's adapter, or `OUT_OF_RANGE`,
    loaded: Int32[Array, " rows"]  # and 1 if it must be loaded there first.
    steps: Int  # That the plan covers: 1, or a burst.
    blocked: Int  # 1 if the transfer gate let nothing pass because of active transfers.
    evicted: Int32[Array, "pools most"]  # Pages, in order, followed by `OUT_OF_RANGE`.
    stored: Int32[Array, " pools"]  # How many pages were copied to the host tier.
    resizing: Resizing
    usage: Usage


def undecided(rows: int, pools: int, most_evicted: int) -> Decisions:
    return Decisions._make(zeros(rows) for _ in Decisions._fields)._replace(
        slot=zeros(rows) + OUT_OF_RANGE,
        steps=jnp.int32(1),
        blocked=zeros(),
        evicted=zeros(pools, most_evicted) + OUT_OF_RANGE,
        stored=zeros(pools),
        resizing=Resizing(zeros(), *zeros(3, pools)),
        usage=Usage(*zeros(3, pools)),
    )


def record(decisions: Decisions, rows: ArrayLike, **values: ArrayLike) -> Decisions:
    """Sets columns where the mask `rows` holds."""
    columns: dict[str, PyTree] = {
        name: jnp.where(rows, jnp.asarray(value, jnp.int32), getattr(decisions, name))
        for name, value in values.items()
    }
    return decisions._replace(**columns)


def record_evictions(decisions: Decisions, pages: Int32[Array, "pools n"]) -> Decisions:
    """Appends to each pool's list."""
    return decisions._replace(evicted=jax.vmap(append)(decisions.evicted, pages))
