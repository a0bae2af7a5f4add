"""Where a request's updates wait for its client. All of it runs on the event loop."""

import asyncio
import collections
import time
from collections.abc import Hashable, Mapping

from fnllm.outputs import Completion, Update
from fnllm.server.serialization import ApiError
from fnllm.structured_output import token_masker


class OutputQueue:
    """Never makes the engine wait. For a slow reader it holds at most the request's own output."""

    def __init__(
        self, prompts: Mapping[Hashable, int], n: int = 1, eager: bool = False, reuse_unit: int = 1
    ) -> None:
        """`prompts` has the index of each request's prompt, and each request has `n` choices.

        If not `eager`, the queue gives out nothing until every choice has finished.
        `cached_tokens` counts only whole multiples of `reuse_unit` in each prompt.
        """
        self.prompts, self._n, self._eager, self._reuse_unit = prompts, n, eager, reuse_unit
        self._pending = collections.defaultdict[int, list[Update]](list)
        self._ready = asyncio.Event()
        self._failure: ApiError | None = None
        self.finished: dict[int, Completion] = {}
        self.tokens = 0
        self.first_token_time: float | None = None

    def put(self, update: Update) -> None:
        index = self.prompts[update.request_id] * self._n + update.index
        self._pending[index].append(update)
        self.tokens += len(update.token_ids)
        self.first_token_time = self.first_token_time or time.monotonic()
        if completion := update.completion:
            self.finished[index] = completion
            if completion.finish_reason == "error":
                why = str(completion.stop_reason)
                self.fail(ApiError(422 if why.startswith(token_masker.FAILED) else 500, why))
        if self._eager or self.all_finished:
            self._ready.set()

    def fail(self, failure: ApiError) -> None:
        self._failure = self._failure or failure
        self._ready.set()

    @property
    def all_finished(self) -> bool:
        return len(self.finished) == len(self.prompts) * self._n

    @property
    def is_drained(self) -> bool:
        return self.all_finished and not (self._pending or self._failure)

    @property
    def cached_tokens(self) -> int:
        """Of each prompt's first choice. The others reuse its pages."""
        counts = (x.cached_tokens for x in self.finished.values() if x.index == 0)
        return sum(x - x % self._reuse_unit for x in counts)

    async def take(self) -> dict[int, Update]:
        """By choice, all that is pending as one update."""
        if not self.is_drained:
            await self._ready.wait()
        if self._failure:
            raise self._failure.copy()
        taken = {index: _joined(updates) for index, updates in sorted(self._pending.items())}
        self._pending.clear()
        self._ready.clear()
        return taken


def _joined(updates: list[Update]) -> Update:
    last = updates[-1]
    if len(updates) == 1:
        return last
    return Update(
        request_id=last.request_id,
        index=last.index,
        token_ids=[x for update in updates for x in update.token_ids],
        logprobs=[x for update in updates for x in update.logprobs],
        top_logprobs=[x for update in updates for x in update.top_logprobs],
        text="".join([x.text for x in updates]),
        completion=last.completion,
    )
