"""What an arena of so many units holds. Windows make that less than proportional to length."""

import bisect
from collections.abc import Callable

import numpy as np

from fnllm.cache.layout import Layout
from fnllm.cache.snapshots import Points


def units_for(layout: Layout, length: int, chunk: int) -> int:
    return sum(layout.least_units(length, chunk))


def longest(layout: Layout, units: int, chunk: int, most: int) -> int:
    """The longest request that fits, up to `most` tokens."""
    return _last(lambda length: units_for(layout, length, chunk) <= units, most)


def requests(
    layout: Layout, points: Points, units: int, chunk: int, max_model_len: int, length: int
) -> int:
    """How many requests of `length` tokens fit at once, with the pools shared to suit them."""
    each = np.array(layout.most_pages(length, chunk))
    least = layout.least_units(max_model_len, chunk)

    def fit(count: int) -> bool:
        *others, last = np.maximum(-(-count * each // layout.pages_per_unit), least)
        left = units - sum(others)
        return last <= left - points.reserve(left)

    return _last(fit, units * max(layout.pages_per_unit))


def _last(holds: Callable[[int], bool], most: int) -> int:
    """The largest number from 1 to `most` for which `holds`, or 0."""
    return bisect.bisect_left(range(1, most + 1), True, key=lambda x: not holds(x))
