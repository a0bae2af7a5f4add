"""Calls that may never return, such as a wait for another process or for a server."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(fn: Callable[[], T]) -> Future[T]:
    """On a thread that can be left behind. An executor's would keep the process from ending."""
    result = Future[T]()

    def run() -> None:
        try:
            result.set_result(fn())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result
