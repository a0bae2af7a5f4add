"""Where requests' updates wait for their reader on the event loop."""

import asyncio
import copy
from collections.abc import Collection, Hashable
from typing import NoReturn

from fnllm.outputs import Update


def raise_copy(error: Exception) -> NoReturn:
    """Each raise of one object would add to its traceback for good."""
    raise copy.copy(error) from error.__cause__


class OutputQueue:
    """Never makes the engine wait. For a slow reader it holds at most its requests' own output."""

    def __init__(self, request_ids: Collection[Hashable], choices: int, eager: bool) -> None:
        """If not `eager`, the reader is woken only when one of the `choices` finishes."""
        self.request_ids, self._unfinished, self._eager = request_ids, choices, eager
        self._pending: list[Update] = []
        self._ready = asyncio.Event()
        self._failure: Exception | None = None

    def put(self, update: Update) -> None:
        self._pending.append(update)
        self._unfinished -= update.completion is not None
        if self._wakes_reader(update):
            self._ready.set()

    def fail(self, failure: Exception) -> None:
        self._failure = self._failure or failure
        self._ready.set()

    @property
    def all_finished(self) -> bool:
        return not self._unfinished

    @property
    def is_drained(self) -> bool:
        return self.all_finished and not (self._pending or self._failure)

    async def take(self) -> list[Update]:
        """All that is pending."""
        if not self.is_drained:
            await self._ready.wait()
        if self._failure:
            raise_copy(self._failure)
        taken, self._pending = self._pending, []
        self._ready.clear()
        return taken

    def _wakes_reader(self, update: Update) -> bool:
        return self._eager or update.completion is not None
