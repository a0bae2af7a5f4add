"""The order in which the device carries out a plan, for `step` and for the Engine."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions


class Stage(enum.Enum):
    """In order."""

    COMMIT_DRAFTS = enum.auto()  # To the recurrent states that are about to be kept or offloaded.
    OFFLOAD = enum.auto()  # Before any stage writes to the pages that were evicted.
    START_ROWS = enum.auto()
    LOAD_ADAPTERS = enum.auto()
    ENCODE = enum.auto()
    BEGIN_RESTORE = enum.auto()  # On a GPU a copy overlaps only the work that is queued after it.
    PROPOSE_DRAFTS = enum.auto()
    FORWARD_AND_SAMPLE = enum.auto()
    SNAPSHOT = enum.auto()
    FINISH_RESTORE = enum.auto()
    COMPACT = enum.auto()


class Condition(NamedTuple):
    is_possible: Callable[[SchedulerConfig], object]
    # Given the decisions and the number of rows that start. A stage that is run in vain changes
    # nothing, so `step`, which cannot look at them, runs every possible one.
    is_needed: Callable[[Decisions, int], object]


_RESTORE = Condition(lambda x: x.host_pages, lambda x, _: x.restored.any())
CONDITIONS = {
    Stage.COMMIT_DRAFTS: Condition(
        lambda x: x.drafts and x.layout.recurrent, lambda x, _: x.folded.any()
    ),
    Stage.OFFLOAD: Condition(lambda x: x.host_pages, lambda x, _: x.stored.any()),
    Stage.START_ROWS: Condition(lambda _: True, lambda _, starting: starting),
    Stage.LOAD_ADAPTERS: Condition(lambda x: x.adapter_slots, lambda x, _: x.loaded.any()),
    Stage.ENCODE: Condition(lambda x: x.layout.cross, lambda x, _: x.encoded.any()),
    Stage.BEGIN_RESTORE: _RESTORE,
    Stage.PROPOSE_DRAFTS: Condition(lambda x: x.drafts, lambda x, _: x.drafts.any()),
    Stage.FORWARD_AND_SAMPLE: Condition(lambda _: True, lambda x, _: x.tokens.any()),
    Stage.SNAPSHOT: Condition(lambda x: x.snapshots, lambda x, _: x.snapshot.any()),
    Stage.FINISH_RESTORE: _RESTORE,
    Stage.COMPACT: Condition(lambda x: len(x.pages) > 1, lambda x, _: x.resizing.goal.any()),
}


def possible_stages(config: SchedulerConfig) -> list[Stage]:
    return [x for x in Stage if CONDITIONS[x].is_possible(config)]
