"""The verdict on a run of many pairs, and thresholds from a run that is known to be clean."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fnllm.errors import InputError
from fnllm.tools.compare.comparison import Comparison, Thresholds

MARGIN = 2  # Another clean run will go somewhat beyond the worst that the baseline happened to see.
_QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}

# Judges a run under the given thresholds. The keys name its rows in messages.
Run = Callable[[Thresholds], Mapping[str, Comparison]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """How two runs differ.

    Attributes:
      ok: Whether every row passed.
      counts: The rows of each kind that occurred.
      tokens_compared: The shared tokens, and each row's first differing one.
      tie_rate: Near ties per token compared.
      drift: The "median", "p90", "p99" and "max" over all shared tokens, in nats.
      thresholds: Those that were applied.
      rows: A `Comparison` for each pair, in order.
    """

    ok: bool
    counts: dict[str, int]
    tokens_compared: int
    tie_rate: float
    drift: dict[str, float]
    thresholds: Thresholds
    rows: Sequence[Comparison] = dataclasses.field(repr=False)


def summarise(rows: Sequence[Comparison], thresholds: Thresholds) -> Report:
    ok, compared = all(row.ok for row in rows), sum(row.compared for row in rows)
    if ok and not compared:
        raise InputError("there are no tokens to compare")
    counts = collections.Counter(row.kind for row in rows)
    drifts = [drift for row in rows for drift in row.drifts] or [0.0]
    # Interpolating would turn an infinite drift into NaN.
    spread = np.quantile(drifts, list(_QUANTILES.values()), method="inverted_cdf")
    return Report(
        ok=ok,
        counts=dict(counts.most_common()),
        tokens_compared=compared,
        tie_rate=counts["near_tie"] / max(compared, 1),
        drift=dict(zip(_QUANTILES, spread.tolist(), strict=True)),
        thresholds=thresholds,
        rows=rows,
    )


def require_judged(rows: Mapping[str, Comparison]) -> None:
    if names := [name for name, row in rows.items() if row.kind == "unjudged"]:
        others = f" (nor can {len(names) - 1} more)" * (len(names) > 1)
        raise InputError(f"{names[0]} cannot be judged{others}: {rows[names[0]].reason}")


def resolve_thresholds(given: Mapping[str, Any], baseline: Run | None) -> Thresholds:
    """The thresholds that were given; the rest from the baseline, or else the defaults."""
    thresholds = Thresholds(**given)
    if baseline is None:
        return thresholds
    if thresholds.identical or given.keys() >= {"tolerance", "max_drift"}:
        raise InputError("a baseline has nothing to set with identical, or with both thresholds")
    rows = baseline(Thresholds(tolerance=math.inf, max_drift=math.inf, top=thresholds.top))
    for name, row in rows.items():
        if not row.ok:
            why = f": {row.reason}" if row.reason else ""
            why += "; if that is a three-way tie, raise top" * (row.kind == "outside_top")
            raise InputError(f"the baseline is not clean, since its {name} is {row.kind}{why}")
    if not any(row.drifts for row in rows.values()):
        raise InputError("the baseline's runs share no token, so they show nothing about drift")
    drift = max(row.drift for row in rows.values())
    gap = max(gap or 0.0 for row in rows.values() for gap in row.gaps)
    # Ties are too rare to bound the gap alone. Two tokens that each drift can close twice as much.
    learnt = {"max_drift": MARGIN * drift, "tolerance": MARGIN * max(gap, 2 * drift)}
    return Thresholds(**{**learnt, **given})
