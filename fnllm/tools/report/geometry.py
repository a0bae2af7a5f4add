"""Axes and outlines. Positions are percentages, so that a chart takes any width."""

import dataclasses
import math

import numpy as np
from jaxtyping import Float, Int

COLUMNS = 600  # In a chart over time.


@dataclasses.dataclass(frozen=True)
class Axis:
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


def axis(origin: float, end: float, most_strides: int, least_stride: float = 0) -> Axis:
    length = end - origin or 1
    rough = max(length / most_strides, least_stride)
    power = 10.0 ** math.floor(math.log10(rough))
    return Axis(origin, length, next(x * power for x in (1, 2, 5, 10) if x * power >= rough))


def count_axis(most: int) -> Axis:
    return axis(0, most, most_strides=5, least_stride=1)


def columns(time: Axis, times: Float[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    return np.clip((COLUMNS * (times - time.origin) / time.length).astype(int), 0, COLUMNS - 1)


def peaks(
    time: Axis, times: Float[np.ndarray, " n"], values: Int[np.ndarray, " n"]
) -> Int[np.ndarray, " columns"]:
    """The most that a series reaches in each column. A value stands until the next."""
    column = columns(time, times)
    found = np.append(0, values)[np.searchsorted(column, np.arange(COLUMNS))]
    np.maximum.at(found, column, values)
    return found


def outline(heights: Int[np.ndarray, " columns"]) -> str:
    """An SVG path along their tops, with up as negative."""
    changes = np.flatnonzero(np.diff(heights)) + 1
    stairs = "".join(f"H{x}V{-heights[x]}" for x in changes)
    return f"M0 {-heights[0]}{stairs}H{len(heights)}"
