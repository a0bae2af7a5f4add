"""What each chart draws, in a size that does not grow with the trace."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from fnllm.tools.report import geometry, totals
from fnllm.tools.report.data import PoolData, RequestData, RunData
from fnllm.tools.report.geometry import COLUMNS, Axis
from fnllm.tools.report.phases import Phase, phases

MOST_REQUESTS = 200
MOST_PHASES = 40  # Of one request.
TIPS = 60  # Tooltips across a chart over time.
BINS = 20

Heights = Int[np.ndarray, " columns"]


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
        every = sorted(phases(request.told), key=lambda x: x.start - x.end)
        return Lane(request, every[:MOST_PHASES], len(every[MOST_PHASES:]))

    return [lane(x) for x in _chosen(requests)]


def _chosen(requests: Sequence[RequestData]) -> Sequence[RequestData]:
    """Of too many, half are those that waited longest, and half are spread over the others."""
    if len(requests) <= MOST_REQUESTS:
        return requests
    order = np.argsort([-x.waited for x in requests], kind="stable")
    worst, others = np.split(order, [MOST_REQUESTS // 2])
    spread = np.linspace(0, len(others) - 1, MOST_REQUESTS - len(worst), dtype=int)
    return [requests[i] for i in sorted([*worst, *np.sort(others)[spread]])]


def load(run: RunData, time: Axis) -> Areas:
    running = ((x.start, x.end) for r in run.requests for x in phases(r.told) if not x.waits)
    return _areas(
        present=_present(run, time), running=geometry.peaks(time, *totals.at_once(running))
    )


def occupancies(run: RunData, time: Axis) -> list[tuple[str, Areas]]:
    # Only steps record the pools, and the last one's figures say nothing of the pause after it.
    busy = _present(run, time) > 0
    busy[geometry.columns(time, run.times)] = True

    def occupancy(pool: PoolData) -> Areas:
        series = {"size": pool.size, "used": pool.held + pool.cached, "held": pool.held}
        return _areas(**{k: busy * geometry.peaks(time, run.times, x) for k, x in series.items()})

    return [(pool.name, occupancy(pool)) for pool in run.pools]


def _present(run: RunData, time: Axis) -> Heights:
    return geometry.peaks(time, *totals.at_once((x.told.submitted, x.until) for x in run.requests))


def _areas(**series: Heights) -> Areas:
    peaks = {name: int(x.max()) for name, x in series.items()}
    coarse = np.reshape(list(series.values()), (-1, TIPS, COLUMNS // TIPS)).max(axis=2)
    return Areas(
        height=geometry.count_axis(max(peaks.values())),
        outlines={name: geometry.outline(x) for name, x in series.items()},
        tips=[dict(zip(series, x, strict=True)) for x in coarse.T.tolist()],
        peaks=peaks,
    )


def histogram(seconds: Sequence[float]) -> Histogram:
    unit, per_second = ("milliseconds", 1000) if max(seconds) < 1 else ("seconds", 1)
    values = np.multiply(seconds, per_second)
    width = geometry.axis(0, float(values.max()), most_strides=5)
    counts, edges = np.histogram(values, BINS, (0, width.length))
    quantiles = np.percentile(seconds, [50, 90, 99, 100]).tolist()
    return Histogram(
        unit=unit,
        width=width,
        height=geometry.count_axis(int(counts.max())),
        bins=list(zip(edges[:-1].tolist(), edges[1:].tolist(), counts.tolist(), strict=True)),
        quantiles=dict(zip(("median", "p90", "p99", "max"), quantiles, strict=True)),
    )
