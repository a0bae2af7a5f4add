"""Machines to plan for, and the cases that the sizing rules must give."""

from typing import NamedTuple

from fnllm.memory.probe import MemoryInfo

MIB, GIB = 2**20, 2**30


class Case(NamedTuple):
    """In GiB. An absent reading is named in place of a number."""

    device_quota: float
    ranks: int
    available: tuple  # On each host.
    memlock: float | str
    shared: bool
    host_quota: float
    bound_by: str


TABLE = [
    Case(173, 1, (440,), "unlimited", False, 173, "device_quota"),
    Case(173, 4, (440,), "unlimited", False, 55, "host_memory"),
    Case(173, 1, ("unknown",), 10, False, 8, "memlock"),
    Case(173, 8, ("unknown",), "unlimited", False, 173, "device_quota"),
    Case(173, 4, (440,), 8 / 1024, False, 55, "host_memory"),
    Case(1024, 1, (440, 880), "unlimited", False, 220, "host_memory"),
    Case(81.68, 1, (93.58,), "unlimited", False, 46.79, "host_memory"),
    Case(81.68, 1, (93.58,), "unlimited", True, 5.95, "host_memory"),
    Case(80, 1, (80,), "unlimited", True, 0, "host_memory"),
    Case(40, 2, (100,), "unlimited", True, 5, "host_memory"),
]


def cpu(**changes):
    return MemoryInfo(**{"device": "cpu", "host_available": 16 * GIB} | changes)


def gpu(**changes):
    sizes = {"device_memory": 60 * GIB, "host_available": 100 * GIB, "pinned_limit": 64 * GIB}
    return MemoryInfo(**{"device": "gpu", "memlock": "unlimited", **sizes} | changes)
