"""A request's work in the engine, from its submission to its end or its cancellation."""

import math
from typing import Any, Self

from fnllm import identity
from fnllm.engine.engine import Engine
from fnllm.inputs.chat_template import DATE
from fnllm.outputs import Completion, Update
from fnllm.server.engine_thread import EngineThread, OutputRoute
from fnllm.server.generation_request import GenerationRequest
from fnllm.server.output_queue import OutputQueue
from fnllm.server.serialization import ApiError
from fnllm.server.served_models import ServedModels


def request_id(reply_id: str, prompt: int) -> str:
    """The engine's name for one of a request's prompts, as in traces."""
    return f"{reply_id}.{prompt}" if prompt else reply_id


class RequestHandle:
    """Leaving its `with` block cancels whatever is unfinished."""

    def __init__(
        self, engine_thread: EngineThread, served: ServedModels, generation: GenerationRequest
    ) -> None:
        self._engine_thread, self._served, self._ask = engine_thread, served, generation
        self.id = generation.options.caller.reply_id(generation.id_prefix)
        self._identity: identity.Identity = {}  # Known once it is submitted.
        self._generated = [request_id(self.id, i) for i in range(len(generation.prompts))]
        self._scored = {
            i: f"{self._generated[i]}.echo"
            for i, prompt in enumerate(generation.prompts)
            if generation.scores and len(prompt) > 1
        }
        unit = 1 if generation.options.caller.is_named else served.page_size
        self.choices = OutputQueue(
            generation.choices, eager=generation.options.stream, reuse_unit=unit
        )
        self._scores = OutputQueue(len(self._scored), eager=False)

    def __enter__(self) -> Self:
        n = self._ask.options.params.n
        self._engine_thread.listen(
            {x: OutputRoute(self.choices, i * n) for i, x in enumerate(self._generated)}
            | {x: OutputRoute(self._scores, i) for i, x in self._scored.items()}
        )
        return self

    def __exit__(self, *exception: object) -> None:
        unfinished = any(len(x.finished) < x.expected for x in (self.choices, self._scores))
        self._engine_thread.forget([*self._generated, *self._scored.values()], cancel=unfinished)

    def fingerprint(self, finished: Completion | None = None) -> str:
        """It stays the same, unless `max_model_len` has ended a choice."""
        if finished:
            model = self._served.max_model_len, self._served.is_encoder_decoder
            self._identity |= identity.of_limit(finished, *model)
        return f"fp_{identity.digest(self._identity)}"

    async def submit(self) -> None:
        """Raises if the engine refuses any of it."""
        await self._engine_thread.call(self._submit)

    async def scores(self) -> dict[int, Update]:
        """By prompt, for those that have any."""
        scores = await self._scores.take()
        if not all(math.isfinite(x) for scored in scores.values() for x in scored.logprobs):
            raise ApiError(500, "the prompt's logprobs were not finite")
        return scores

    def _submit(self, engine: Engine) -> None:
        prompts, options = self._ask.prompts, self._ask.options
        self._identity = engine.identity(options.model.adapter)
        if date := self._ask.chat_template_date:  # The request may have its own.
            self._identity[DATE] = date
        shared: Any = {"priority": options.priority, "adapter": options.model.adapter}
        shared |= {"cache_salt": options.caller.cache_salt}
        # Scoring reuses nothing, so it goes first and generation reuses its pages.
        for i, name in self._scored.items():
            engine.submit_scoring(
                prompts[i], logprobs=options.params.logprobs, request_id=name, **shared
            )
        shared |= {"coalesce": True, "continues": self._ask.continues}
        shared["reuse_whole_pages"] = not options.caller.is_named
        for prompt, name in zip(prompts, self._generated, strict=True):
            engine.submit(prompt, options.params, request_id=name, **shared)
