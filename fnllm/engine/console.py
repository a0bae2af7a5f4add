"""What a person at a terminal or a notebook expects: a progress bar, and a safe Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import rich.console
import rich.progress


@contextlib.contextmanager
def progress_bar(total: int | None, show: bool | None) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number just finished. None shows it to people only."""
    console = rich.console.Console(stderr=True)
    show = console.is_terminal or console.is_jupyter if show is None else show
    columns = rich.progress.BarColumn(), rich.progress.MofNCompleteColumn()
    clocks = rich.progress.TimeElapsedColumn(), rich.progress.TimeRemainingColumn()
    if not show:
        yield lambda done: None
        return
    with rich.progress.Progress(*columns, *clocks, console=console, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.advance(task, done)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C until the block ends. Between donating a buffer and keeping its successor, an
    exception would lose the engine's state."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *args: held.append(args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
