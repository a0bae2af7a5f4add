"""Keeps recently used sets of executables in memory, for later engines of the same sizes."""

import collections
import gc
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, Protocol, TypeVar

from fnllm.runtime.aot import ExecutableFactory

# On a CPU a kernel takes one or two memory maps, of the 65,530 that Linux allows a process.
KERNELS_KEPT = 18_000


class ExecutableSet(Protocol):
    factory: ExecutableFactory


_Set = TypeVar("_Set", bound=ExecutableSet)
_lock = threading.RLock()
_recent = collections.OrderedDict[tuple["ExecutableCache[Any]", Hashable], ExecutableSet]()


class ExecutableCache(Generic[_Set]):
    """Memoises `make`. All instances share one budget, and drop the least recently used sets.

    A set that was dropped lives, and is found again, for as long as an engine holds it.
    """

    def __init__(self, make: Callable[..., _Set]) -> None:
        self._make = make
        self._alive = weakref.WeakValueDictionary[Hashable, _Set]()
        self._latest: Hashable = None

    def __call__(self, *args: Hashable) -> _Set:
        with _lock:
            cached, self._latest = self._alive.get(args), args
            _evict()  # On a hit too, since a set grows as its executables are first used.
            self._alive[args] = _recent[self, args] = cached = cached or self._make(*args)
            _recent.move_to_end((self, args))
            return cached


def _evict() -> None:
    """Spares each cache's latest set, so that an engine of any size reopens without compiling."""
    sizes = {key: x.factory.kernels for key, x in _recent.items()}
    total, dropped = sum(sizes.values()), []
    for (cache, args), size in sizes.items():
        if total > KERNELS_KEPT and args != cache._latest:
            dropped.append(weakref.ref(_recent.pop((cache, args))))
            total -= size
    if any(x() for x in dropped):
        gc.collect()  # A closed engine may be in a reference cycle, such as an exception's.
