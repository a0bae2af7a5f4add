"""A request's work in the engine, from its submission to its end or its cancellation."""

import logging
import math
import secrets
from pathlib import Path
from typing import Any, Self

from fnllm.engine.engine import Engine
from fnllm.engine.outputs import Update
from fnllm.errors import InputError
from fnllm.server.asks import Ask
from fnllm.server.driver import Address, Driver
from fnllm.server.inbox import Inbox
from fnllm.server.wire import ApiError

log = logging.getLogger("fnllm")


def request_id(reply_id: str, prompt: int) -> str:
    """The engine's name for one of a request's prompts, as in traces."""
    return f"{reply_id}.{prompt}" if prompt else reply_id


class Job:
    """Leaving its `with` block cancels whatever is unfinished."""

    def __init__(self, driver: Driver, ask: Ask, adapter: Path | None) -> None:
        self._driver, self._ask, self._adapter = driver, ask, adapter
        # Whoever knows the id can fetch the explanation.
        self.id, self.fingerprint = f"{ask.id_prefix}-{secrets.token_hex(16)}", ""
        self._generated = [request_id(self.id, i) for i in range(len(ask.prompts))]
        self._scored = {
            i: f"{self._generated[i]}.echo"
            for i, prompt in enumerate(ask.prompts)
            if ask.scores and len(prompt) > 1
        }
        self.choices = Inbox(ask.choices, eager=ask.terms.stream)
        self._scores = Inbox(len(self._scored), eager=False)

    def __enter__(self) -> Self:
        n = self._ask.terms.params.n
        self._driver.listen(
            {x: Address(self.choices, i * n) for i, x in enumerate(self._generated)}
            | {x: Address(self._scores, i) for i, x in self._scored.items()}
        )
        return self

    def __exit__(self, *exception: object) -> None:
        unfinished = any(len(x.finished) < x.expected for x in (self.choices, self._scores))
        self._driver.forget([*self._generated, *self._scored.values()], cancel=unfinished)

    async def submit(self) -> None:
        """Raises if the engine refuses any of it."""
        await self._driver.call(self._submit)

    async def scores(self) -> dict[int, Update]:
        """By prompt, for those that have any."""
        scores = await self._scores.take()
        if not all(math.isfinite(x) for scored in scores.values() for x in scored.logprobs):
            raise ApiError(500, "the prompt's logprobs were not finite")
        return scores

    def _submit(self, engine: Engine) -> None:
        try:
            self.fingerprint = f"fp_{engine.fingerprint(self._adapter)}"
        except InputError as error:  # Its folder has changed, and the message has the path.
            log.error("%s", error)
            raise ApiError(503, "the adapter cannot be read; the server's log says why") from None
        prompts, terms = self._ask.prompts, self._ask.terms
        shared: Any = {"priority": terms.priority, "adapter": self._adapter}
        shared |= {"cache_salt": terms.cache_salt}
        # Scoring reuses nothing, so it goes first and generation reuses its pages.
        for i, name in self._scored.items():
            engine.submit_scoring(
                prompts[i], logprobs=terms.params.logprobs, request_id=name, **shared
            )
        shared |= {"coalesce": True, "continues": self._ask.continues}
        for prompt, name in zip(prompts, self._generated, strict=True):
            engine.submit(prompt, terms.params, request_id=name, **shared)
