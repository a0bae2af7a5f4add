"""What each chart draws, in a size that does not grow with the trace.

Positions are percentages, so that a chart takes any width.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from fnllm.tools.report.data import Phase, PoolData, RequestData, RunData

MOST_REQUESTS = 200
MOST_PHASES = 40  # Of one request.
COLUMNS, TIPS = 600, 60  # Across a chart over time: the columns drawn, and the tooltips.
BINS = 20

Heights = Int[np.ndarray, " columns"]


class Axis(NamedTuple):
    """Ticks are at round distances from the origin."""

    origin: float
    length: float
    stride: float

    def at(self, value: float) -> float:
        return round(100 * (value - self.origin) / self.length, 3)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = self.stride * np.arange(int(self.length / self.stride + 1e-6) + 1)
        return [(self.at(self.origin + x), f"{x:,.10g}") for x in values.tolist()]


class Lane(NamedTuple):
    request: RequestData
    phases: list[Phase]  # The longest first, so that the shortest are painted on top.
    left_out: int


class Areas(NamedTuple):
    """Series over time. Each is painted over those before it."""

    height: Axis
    outlines: dict[str, str]
    tips: list[dict[str, int]]  # The peaks in equal stretches of time.
    peaks: dict[str, int]


class Histogram(NamedTuple):
    unit: str
    width: Axis
    height: Axis
    bins: list[tuple[float, float, int]]
    quantiles: dict[str, float]  # In seconds.


def lanes(requests: Sequence[RequestData]) -> list[Lane]:
    def lane(request: RequestData) -> Lane:
        every = sorted(request.phases, key=lambda x: x.start - x.end)
        return Lane(request, every[:MOST_PHASES], len(every[MOST_PHASES:]))

    return [lane(x) for x in _chosen(requests)]


def _chosen(requests: Sequence[RequestData]) -> Sequence[RequestData]:
    """Of too many requests, half are the longest to wait, and half are spread over the others."""
    if len(requests) <= MOST_REQUESTS:
        return requests
    order = np.argsort([-x.waited for x in requests], kind="stable")
    worst, others = np.split(order, [MOST_REQUESTS // 2])
    spread = np.linspace(0, len(others) - 1, MOST_REQUESTS - len(worst), dtype=int)
    return [requests[i] for i in sorted([*worst, *np.sort(others)[spread]])]


def load(run: RunData, time: Axis) -> Areas:
    running = ((x.start, x.end) for r in run.requests for x in r.phases if not x.waits)
    return _areas(present=_present(run, time), running=peaks(time, *at_once(running)))


def occupancies(run: RunData, time: Axis) -> list[tuple[str, Areas]]:
    # Only steps record the pools, and the last one's figures say nothing of the pause after it.
    busy = _present(run, time) > 0
    busy[_columns(time, run.times)] = True

    def occupancy(pool: PoolData) -> Areas:
        series = {"size": pool.size, "used": pool.held + pool.cached, "held": pool.held}
        return _areas(**{k: busy * peaks(time, run.times, x) for k, x in series.items()})

    return [(pool.name, occupancy(pool)) for pool in run.pools]


def _present(run: RunData, time: Axis) -> Heights:
    return peaks(time, *at_once((x.explanation.submitted, x.until) for x in run.requests))


def _areas(**series: Heights) -> Areas:
    highest = {name: int(x.max()) for name, x in series.items()}
    coarse = np.reshape(list(series.values()), (-1, TIPS, COLUMNS // TIPS)).max(axis=2)
    return Areas(
        height=_count_axis(max(highest.values())),
        outlines={name: _outline(x) for name, x in series.items()},
        tips=[dict(zip(series, x, strict=True)) for x in coarse.T.tolist()],
        peaks=highest,
    )


def histogram(seconds: Sequence[float]) -> Histogram:
    unit, per_second = ("milliseconds", 1000) if max(seconds) < 1 else ("seconds", 1)
    values = np.multiply(seconds, per_second)
    width = axis(0, float(values.max()), most_strides=5)
    counts, edges = np.histogram(values, BINS, (0, width.length))
    quantiles = np.percentile(seconds, [50, 90, 99, 100]).tolist()
    return Histogram(
        unit=unit,
        width=width,
        height=_count_axis(int(counts.max())),
        bins=list(zip(edges[:-1].tolist(), edges[1:].tolist(), counts.tolist(), strict=True)),
        quantiles=dict(zip(("median", "p90", "p99", "max"), quantiles, strict=True)),
    )


def axis(origin: float, end: float, most_strides: int, least_stride: float = 0) -> Axis:
    length = end - origin or 1
    rough = max(length / most_strides, least_stride)
    power = 10.0 ** math.floor(math.log10(rough))
    return Axis(origin, length, next(x * power for x in (1, 2, 5, 10) if x * power >= rough))


def _count_axis(most: int) -> Axis:
    return axis(0, most, most_strides=5, least_stride=1)


def _columns(time: Axis, times: Float[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    return np.clip((COLUMNS * (times - time.origin) / time.length).astype(int), 0, COLUMNS - 1)


def peaks(time: Axis, times: Float[np.ndarray, " n"], values: Int[np.ndarray, " n"]) -> Heights:
    """The most that a series reaches in each column. A value stands until the next."""
    column = _columns(time, times)
    highest = np.append(0, values)[np.searchsorted(column, np.arange(COLUMNS))]
    np.maximum.at(highest, column, values)
    return highest


def at_once(
    intervals: Iterable[tuple[float, float]],
) -> tuple[Float[np.ndarray, " changes"], Int[np.ndarray, " changes"]]:
    """The times at which the number of open intervals changes, and that number from then on."""
    # Rounded, so that one which begins as another ends is not counted with it.
    edges = np.round(np.array(list(intervals), float).reshape(-1, 2), 9)
    starts, ends = np.sort(edges, axis=0).T
    times = np.unique(edges)
    return times, np.searchsorted(starts, times, "right") - np.searchsorted(ends, times, "right")


def _outline(heights: Heights) -> str:
    """An SVG path along the tops of the columns, with up as negative."""
    changes = np.flatnonzero(np.diff(heights)) + 1
    stairs = "".join(f"H{x}V{-heights[x]}" for x in changes)
    return f"M0 {-heights[0]}{stairs}H{len(heights)}"
