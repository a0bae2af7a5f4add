"""Keeps a shadow comparison's tally beside a scheduler, and puts it into words."""

import functools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from fnllm.arrays import OUT_OF_RANGE
from fnllm.runtime.shadow_report import FirstDifference, RankReport
from fnllm.scheduler import shadow
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.shadow import RequestPhase, ShadowWhen


class ShadowConfig(NamedTuple):
    """What to compare a run with, and when."""

    config: SchedulerConfig
    when: ShadowWhen
    stops: bool


class ShadowRunner:
    def __init__(self, config: ShadowConfig) -> None:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            self.tally = shadow.init(*config)
        self._names: dict[int, Hashable] = {}
        self._first: FirstDifference | None = None

    def name(self, rows: Mapping[int, Hashable]) -> None:
        """Says who has these rows from now on."""
        self._name_first()
        self._names.update(rows)

    def report(self, rank: int, failed: int, missing: int) -> RankReport:
        self._name_first()
        counts, alone = jax.tree.map(np.ndarray.tolist, _read(self.tally.counts, self.tally.alone))
        actual, other = (
            dict(zip((x.name.lower() for x in RequestPhase), n, strict=True)) for n in alone
        )
        return RankReport(
            rank=rank,
            examined=counts.examined,
            differing=counts.differing,
            executed=counts.executed,
            first_difference=self._first,
            ordered_subset=not counts.tangled,
            only_actual=actual,
            only_shadow=other,
            failed=failed,
            missing=missing,
        )

    def _name_first(self) -> None:
        if self._first is None and self.tally.counts.differing:
            step, lists = _read(self.tally.first_step, self.tally.first_lists)
            actual, other = (
                tuple(self._names[x] for x in y[y != OUT_OF_RANGE].tolist()) for y in lists
            )
            self._first = FirstDifference(step=int(step), actual=actual, shadow=other)


def _read(*arrays: PyTree) -> PyTree:
    """Copies, since a view would keep an array from being donated."""
    return jax.tree.map(functools.partial(np.array, copy=True), arrays)
