"""What the scheduler tells the device, and what it hears back."""

import enum
from typing import NamedTuple

from jaxtyping import Array, Int32

from fnllm.arrays import Int, zeros
from fnllm.scheduler.control import SchedulerConfig

NO_TOKEN = -1


class Moves(NamedTuple):
    """The rows that start or restart in this step. Most steps have none."""

    total: Int
    row: Int32[Array, " slots"]
    computed: Int32[Array, " slots"]
    length: Int32[Array, " slots"]
    at: Int32[Array, " slots"]  # Where the row's table begins in `units`.
    units: Int32[Array, "lanes pages"]
    pages: Int  # Those of `units` in use.
    copies: Int  # Partly matching pages, to be copied in order.
    source: Int32[Array, "slots lanes"]
    destination: Int32[Array, "slots lanes"]


class Batch(NamedTuple):
    """The rows to compute and the pages that they begin. The device knows tokens and positions."""

    row: Int32[Array, " runs"]
    size: Int32[Array, " runs"]  # Over all the plan's steps. Runs of size 0 come last.
    attempt: Int32[Array, " runs"]
    page_row: Int32[Array, " new_pages"]
    page_place: Int32[Array, " new_pages"]
    page_units: Int32[Array, "lanes new_pages"]


class Plan(NamedTuple):
    moves: Moves
    batch: Batch


class Finish(enum.IntEnum):
    NOT_YET = 0
    STOP = 1
    LENGTH = 2
    ERROR = 3


class Progress(NamedTuple):
    """What became of each run of a batch."""

    size: Int32[Array, " runs"]  # Tokens computed: none if the row had finished meanwhile.
    token: Int32[Array, " runs"]  # The token sampled, or `NO_TOKEN`.
    finish: Int32[Array, " runs"]


def attachable_pages(config: SchedulerConfig) -> int:
    """The cached pages that one step can give to starting rows: always enough for one row."""
    return config.max_pages + 16 * config.slots


def no_moves(config: SchedulerConfig) -> Moves:
    slots, lanes = config.slots, sum(config.lanes)
    return Moves(
        total=zeros(),
        row=zeros(slots),
        computed=zeros(slots),
        length=zeros(slots),
        at=zeros(slots),
        # Whole tables are written and read, so the last one needs room to overhang.
        units=zeros(lanes, attachable_pages(config) + config.max_pages),
        pages=zeros(),
        copies=zeros(),
        source=zeros(slots, lanes),
        destination=zeros(slots, lanes),
    )
