"""Keeps a shadow comparison's tally beside a scheduler, and puts it into words."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import PyTree

from fnllm.arrays import OUT_OF_RANGE
from fnllm.scheduler import shadow
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.shadow import RequestPhase, ShadowWhen
from fnllm.validation import JsonObject

MEANINGS = {
    "censored": "a request failed or is missing, or some rank never met the condition",
    "nonbinding": "no decision differed, so the run says nothing about the change",
    "masked": "only requests that the transfer gate then deferred differed",
    "exercised": "a difference reached execution on every rank",
    "partial": "a difference reached execution on some ranks only",
}


class ShadowConfig(NamedTuple):
    """What to compare a run with, and when."""

    config: SchedulerConfig
    when: ShadowWhen
    stops: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class FirstDifference:
    """Each arm's candidates, in order of admission.

    Where these are equal, the arms gave them other tokens, or the transfer gate deferred others.
    """

    step: int
    actual: tuple[Hashable, ...]
    shadow: tuple[Hashable, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RankReport:
    """One rank's comparison. The fields are in docs/tracing.md."""

    rank: int
    examined: int
    differing: int
    executed: int
    first_difference: FirstDifference | None
    ordered_subset: bool
    only_actual: Mapping[str, int]
    only_shadow: Mapping[str, int]
    failed: int
    missing: int

    @property
    def verdict(self) -> str:
        if self.failed or self.missing or not self.examined:
            return "censored"
        return "exercised" if self.executed else "masked" if self.differing else "nonbinding"

    def __str__(self) -> str:
        steps = f"{self.examined} steps examined, {self.differing} differed"
        lines = [f"rank {self.rank}: {self.verdict}; {steps}, {self.executed} in execution"]
        if self.failed or self.missing:
            lines.append(f"{self.failed} requests failed and {self.missing} are missing")
        if first := self.first_difference:
            lists = f"the run had {_short(first.actual)}, the shadow {_short(first.shadow)}"
            if first.actual == first.shadow:
                lists = f"both had {_short(first.actual)}, but differed in tokens or deferrals"
            lines.append(f"first at step {first.step}: {lists}")
            always = "always" if self.ordered_subset else "not always"
            lines.append(f"one list was {always} an ordered subset of the other")
        for arm, counts in ("the run", self.only_actual), ("the shadow", self.only_shadow):
            if some := ", ".join(f"{n} {kind}" for kind, n in counts.items() if n):
                lines.append(f"only {arm} admitted: {some}")
        return "\n  ".join(lines)


@dataclasses.dataclass(frozen=True)
class ShadowReport:
    """Whether a change of policy or options altered any decision."""

    ranks: tuple[RankReport, ...]

    @classmethod
    def join(cls, reports: Iterable["ShadowReport"]) -> Self:
        """One report for several engines or traces, whose ranks are numbered in that order."""
        ranks = (x for report in reports for x in report.ranks)
        return cls(tuple(dataclasses.replace(x, rank=i) for i, x in enumerate(ranks)))

    @property
    def verdict(self) -> str:
        found = {x.verdict for x in self.ranks}
        if "censored" in found or not found:
            return "censored"
        if "exercised" in found:
            return "exercised" if len(found) == 1 else "partial"
        return "masked" if "masked" in found else "nonbinding"

    def to_dict(self) -> JsonObject:
        ranks = [{"verdict": x.verdict} | dataclasses.asdict(x) for x in self.ranks]
        return {"verdict": self.verdict, "ranks": ranks}

    def __str__(self) -> str:
        headline = f"Shadow verdict: {self.verdict} ({MEANINGS[self.verdict]})"
        return "\n".join([headline, *map(str, self.ranks)])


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
        counts, alone = _as_lists(self.tally.counts, self.tally.alone)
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
            step, lists = _as_lists(self.tally.first_step, self.tally.first_lists)
            actual, other = (tuple(self._names[x] for x in y if x != OUT_OF_RANGE) for y in lists)
            self._first = FirstDifference(step=step, actual=actual, shadow=other)


def _as_lists(*arrays: PyTree) -> PyTree:
    """Through copies, since a view would keep an array from being donated."""
    return jax.tree.map(lambda x: np.array(x, copy=True).tolist(), arrays)


def _short(ids: tuple[Hashable, ...], most: int = 8) -> str:
    """Lists begin with the oldest requests, on which the arms mostly agree."""
    return f"[{'..., ' * (len(ids) > most)}{', '.join(map(repr, ids[-most:]))}]"
