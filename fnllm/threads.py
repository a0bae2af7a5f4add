"""Threads for calls that may never return, and a lock that a busy thread cannot hog."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(fn: Callable[[], T]) -> Future[T]:
    """On a thread that can be left behind. An executor's would keep the process from ending."""
    result = Future[T]()
    result.set_running_or_notify_cancel()  # From here on it cannot be cancelled.

    def run() -> None:
        try:
            result.set_result(fn())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


class FairLock:
    """A re-entrant lock. A thread that takes it again and again still lets a waiting one in."""

    def __init__(self) -> None:
        self._lock, self._next_in_line = threading.RLock(), threading.Lock()
        self._held = threading.local()

    def __enter__(self) -> None:
        depth = getattr(self._held, "depth", 0)
        with contextlib.nullcontext() if depth else self._next_in_line:
            self._lock.acquire()
        self._held.depth = depth + 1

    def __exit__(self, *exception: object) -> None:
        self._held.depth -= 1
        self._lock.release()
