"""What the scheduler tells the device, and what it hears back."""

import enum
from typing import NamedTuple

import jax
from jaxtyping import Array, Int32

from fnllm.arrays import OUT_OF_RANGE, Int, append, zeros
from fnllm.scheduler.config import SchedulerConfig

NO_TOKEN = -1


class Copies(NamedTuple):
    """Pages to copy, in order, padded with `OUT_OF_RANGE`. The host tier's go by their numbers."""

    source: Int32[Array, "pools n"]
    destination: Int32[Array, "pools n"]


class NewRows(NamedTuple):
    """The rows that start or restart in this step. Most steps have none."""

    total: Int
    row: Int32[Array, " slots"]
    computed: Int32[Array, " slots"]
    length: Int32[Array, " slots"]
    at: Int32[Array, " slots"]  # Where the row's table begins in `sheets`.
    sheets: Int32[Array, "pools pages"]  # The device knows a page by its first sheet.
    pages: Int  # Those of `sheets` in use.
    copies: Copies  # Of partly matching pages, and of snapshots.


class Batch(NamedTuple):
    """The rows to compute and the pages that they begin. The device knows tokens and positions."""

    row: Int32[Array, " runs"]
    size: Int32[Array, " runs"]  # Over all the plan's steps. Runs of size 0 come last.
    drafts: Int32[Array, " runs"]  # The most of `size` that are drafts.
    attempt: Int32[Array, " runs"]
    snapshot: Int32[Array, " runs"]  # 1 where the plan takes one at the run's end.
    slot: Int32[Array, " runs"]  # That holds the row's adapter, or `OUT_OF_RANGE`.
    page_row: Int32[Array, " new_pages"]
    page_place: Int32[Array, " new_pages"]
    page_sheets: Int32[Array, "attention_pools new_pages"]


class Plan(NamedTuple):
    """A step's work for the device, in the order that it must be done."""

    folds: Int32[Array, " rows"]  # Accepted drafts, to be folded into their rows' states.
    stores: Copies  # To the host tier.
    new_rows: NewRows
    batch: Batch
    snapshots: Copies
    loads: Copies  # From the host tier.
    compaction: Copies  # Within the arena. The page tables follow.


class Finish(enum.IntEnum):
    NOT_YET = 0
    STOP = 1
    LENGTH = 2
    ERROR = 3
    DEAD_END = 4  # Its grammar allows no token. Unlike after an error, its pages are sound.


class RunProgress(NamedTuple):
    """What became of each run of a batch, a step of a burst or a draft at a time."""

    size: Int32[Array, "results runs"]  # Tokens computed: none after a finish or a rejection.
    token: Int32[Array, "results runs"]  # The token sampled, or `NO_TOKEN`.
    finish: Int32[Array, "results runs"]
    drafted: Int32[Array, "results runs"]  # 1 for a draft. It was accepted if it has a size.
    offer: Int32[Array, "results runs"]  # How many drafts there are to follow.


def no_batch(config: SchedulerConfig) -> Batch:
    runs, pages = zeros(config.runs), zeros(config.new_pages)
    sheets = zeros(config.layout.paged, config.new_pages)
    none = runs + OUT_OF_RANGE
    return Batch(none, runs, runs, runs, runs, none, pages + OUT_OF_RANGE, pages, sheets)


def no_copies(config: SchedulerConfig, most: int) -> Copies:
    return Copies(*zeros(2, len(config.pages), most) + OUT_OF_RANGE)


def add_copies(listed: Copies, more: Copies) -> Copies:
    return Copies(*map(jax.vmap(append), listed, more))


def no_new_rows(config: SchedulerConfig) -> NewRows:
    slots, pools = config.max_num_seqs, len(config.pages)
    return NewRows(
        total=zeros(),
        row=zeros(slots),
        computed=zeros(slots),
        length=zeros(slots),
        at=zeros(slots),
        # Whole tables are written and read, so the last one needs room to overhang.
        sheets=zeros(pools, config.attachable_pages + config.max_pages),
        pages=zeros(),
        copies=no_copies(config, slots),
    )
