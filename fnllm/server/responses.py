"""A request's updates as one response, or as a stream of chunks."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncGenerator, Iterator

from fnllm import identity
from fnllm.fields import JsonObject
from fnllm.identity import Identity
from fnllm.outputs import Update
from fnllm.server import serialization
from fnllm.server.generation_request import ChoiceWriter, GenerationRequest
from fnllm.server.output_queue import OutputQueue
from fnllm.server.serialization import ApiError
from fnllm.server.served_models import ServedModels

QUICK_TOKENS = 64  # The logprobs of more would hold the event loop up, so a thread writes them.


class ResponseWriter:
    def __init__(
        self,
        served: ServedModels,
        request: GenerationRequest,
        engine_identity: Identity,
        queue: OutputQueue,
        scores: dict[int, Update],
    ) -> None:
        self._served, self._request, self._identity = served, request, engine_identity
        self._queue, self._scores = queue, scores
        self._writers: dict[int, ChoiceWriter] = {}
        self._head = request.head | {
            "id": request.id,
            "created": int(time.time()),
            "model": request.model.name,
            "system_fingerprint": f"fp_{identity.digest(self._identity)}",
        }

    async def whole(self) -> bytes:
        def write(updates: dict[int, Update]) -> bytes:
            # A choice at a time, since the encoder holds the interpreter's lock throughout.
            choices = b",".join(map(serialization.encode, self._choices(updates)))
            head = serialization.encode(self._head | {"usage": self._usage()})
            return b'%b,"choices":[%b]}' % (head[:-1], choices)

        return await asyncio.to_thread(write, await self._queue.take())

    async def stream(self) -> AsyncGenerator[bytes, None]:
        """Each piece has all that arrived while the last one was being sent."""
        try:
            while not self._queue.is_drained:
                updates = await self._queue.take()
                if self._request.has_logprobs and self._tokens_in(updates) > QUICK_TOKENS:
                    yield await asyncio.to_thread(self._events, updates)
                elif events := self._events(updates):
                    yield events
            if (options := self._request.body.stream_options) and options.include_usage:
                yield serialization.event(self._head | {"choices": [], "usage": self._usage()})
        except ApiError as error:  # The status has been sent.
            yield serialization.event(error.json)
        yield serialization.DONE

    def _tokens_in(self, updates: dict[int, Update]) -> int:
        """At most. A choice's first chunk may echo its prompt."""
        echoed = self._scores.values() if updates.keys() - self._writers.keys() else ()
        return sum(len(x.token_ids) for x in (*updates.values(), *echoed))

    def _events(self, updates: dict[int, Update]) -> bytes:
        events = []
        for choice in [*self._openings(), *self._choices(updates)]:
            events.append(serialization.event(self._head | {"choices": [choice]}))
            self._head.pop("prompt_token_ids", None)  # Once is enough.
        return b"".join(events)

    def _openings(self) -> list[JsonObject]:
        """OpenAI's client needs a chat's choices to open in order, and with nothing to add up."""
        if self._writers or self._head["object"] != "chat.completion.chunk":
            return []
        blank: JsonObject = {"delta": {"role": "assistant", "content": ""}}
        blank |= {"logprobs": None, "finish_reason": None}
        blank |= {"token_ids": []} if self._request.body.return_token_ids else {}
        return [{"index": i} | blank for i in range(self._request.num_choices)]

    def _choices(self, updates: dict[int, Update]) -> Iterator[JsonObject]:
        limit = self._served.max_model_len, self._served.is_encoder_decoder
        for update in updates.values():
            if update.completion and self._request.generates:
                # The fingerprint stays the same, unless `max_model_len` has ended a choice.
                self._identity |= identity.of_limit(update.completion, *limit)
                self._head["system_fingerprint"] = f"fp_{identity.digest(self._identity)}"
        return (x for index, update in updates.items() if (x := self._choice(index, update)))

    def _choice(self, index: int, update: Update) -> JsonObject | None:
        if index not in self._writers:
            prompt = index // self._request.params.n
            self._writers[index] = self._request.writer(prompt, self._scores.get(prompt))
        if not self._request.generates:
            update = _without_tokens(update)
        if (fields := self._writers[index](update)) is None:
            return None
        choice: JsonObject = {"index": index, "finish_reason": None}
        if done := update.completion:
            choice |= {"finish_reason": done.finish_reason, "stop_reason": done.stop_reason}
            choice["seed"] = done.seed
        if self._request.body.return_token_ids:
            choice["token_ids"] = update.token_ids
        return choice | fields

    def _usage(self) -> JsonObject:
        """A prompt counts once, however many choices it has."""
        prompt_tokens = sum(map(len, self._request.prompts))
        completion_tokens = self._queue.tokens if self._request.generates else 0
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._queue.cached_tokens},
        }


def _without_tokens(update: Update) -> Update:
    """The engine makes at least one token, even for a client that wants only its prompt back."""
    done = update.completion and dataclasses.replace(
        update.completion, finish_reason="length", stop_reason=None
    )
    return dataclasses.replace(
        update, token_ids=[], logprobs=[], top_logprobs=[], text="", completion=done
    )
