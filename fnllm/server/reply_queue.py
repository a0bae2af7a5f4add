"""The updates of one HTTP request, by choice, and what its usage and the metrics count of them."""

import dataclasses
import time
from collections.abc import Hashable, Mapping
from typing import Any, get_origin

from fnllm.engine.output_queue import OutputQueue
from fnllm.outputs import Completion, Update
from fnllm.server.protocol import ApiError
from fnllm.structured_output import token_masker

# These fields of an update go on from the one before. The others replace what it had.
_TEXTS = [x.name for x in dataclasses.fields(Update) if x.type is str]
_LISTS = [x.name for x in dataclasses.fields(Update) if get_origin(x.type) is list]


class ReplyQueue(OutputQueue):
    """A choice that fails takes the whole reply with it."""

    def __init__(
        self, prompts: Mapping[Hashable, int], n: int = 1, eager: bool = False, reuse_unit: int = 1
    ) -> None:
        """`prompts` has the index of each request's prompt, and each request has `n` choices.

        If not `eager`, the queue gives out nothing until every choice has finished.
        `cached_tokens` counts only whole multiples of `reuse_unit` in each prompt.
        """
        super().__init__(prompts, len(prompts) * n, eager)
        self.prompts, self._n, self._reuse_unit = prompts, n, reuse_unit
        self.finished: list[Completion] = []
        self.tokens = 0
        self.first_token_time: float | None = None

    def put(self, update: Update) -> None:
        super().put(update)
        self.tokens += len(update.token_ids)
        self.first_token_time = self.first_token_time or time.monotonic()
        if completion := update.completion:
            self.finished.append(completion)
            if completion.finish_reason == "error":
                why = str(completion.stop_reason)
                self.fail(ApiError(422 if why.startswith(token_masker.FAILED) else 500, why))

    @property
    def cached_tokens(self) -> int:
        """Of each prompt's first choice. The others reuse its pages."""
        counts = (x.cached_tokens for x in self.finished if x.index == 0)
        return sum(x - x % self._reuse_unit for x in counts)

    async def take_by_choice(self) -> dict[int, Update]:
        """All that is pending, as one update for each choice."""
        pending: dict[int, list[Update]] = {}
        for update in await self.take():
            index = self.prompts[update.request_id] * self._n + update.index
            pending.setdefault(index, []).append(update)
        return {index: _joined(updates) for index, updates in sorted(pending.items())}

    def _wakes_reader(self, update: Update) -> bool:
        return self._eager or self.all_finished


def _joined(updates: list[Update]) -> Update:
    if len(updates) == 1:
        return updates[0]
    texts: Any = {name: "".join([getattr(x, name) for x in updates]) for name in _TEXTS}
    lists: Any = {name: [x for each in updates for x in getattr(each, name)] for name in _LISTS}
    return dataclasses.replace(updates[-1], **texts, **lists)
