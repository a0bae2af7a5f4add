"""A job's updates as one response, or as a stream of chunks."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncGenerator, Iterator

from fnllm.fields import JsonObject
from fnllm.outputs import Update
from fnllm.server import serialization
from fnllm.server.generation_request import GenerationRequest, Writer
from fnllm.server.request_handle import RequestHandle
from fnllm.server.serialization import ApiError

QUICK_TOKENS = 64  # The logprobs of more would hold the event loop up, so a thread writes them.


class ResponseWriter:
    def __init__(
        self, generation: GenerationRequest, handle: RequestHandle, scores: dict[int, Update]
    ) -> None:
        self._ask, self._terms, self._output_queue, self._scores = (
            generation,
            generation.options,
            handle.choices,
            scores,
        )
        self._fingerprint = handle.fingerprint
        self._writers: dict[int, Writer] = {}
        self._head = generation.head | {
            "id": handle.id,
            "created": int(time.time()),
            "model": generation.options.model.name,
            "system_fingerprint": handle.fingerprint(),
        }

    async def whole(self) -> bytes:
        def write(updates: dict[int, Update]) -> bytes:
            # A choice at a time, since the encoder holds the interpreter's lock throughout.
            choices = b",".join(map(serialization.encode, self._choices(updates)))
            head = serialization.encode(self._head | {"usage": self._usage()})
            return b'%b,"choices":[%b]}' % (head[:-1], choices)

        return await asyncio.to_thread(write, await self._output_queue.take())

    async def stream(self) -> AsyncGenerator[bytes, None]:
        """Each piece has all that arrived while the last one was being sent."""
        try:
            while not self._output_queue.is_spent:
                updates = await self._output_queue.take()
                if self._terms.spell and self._tokens_in(updates) > QUICK_TOKENS:
                    yield await asyncio.to_thread(self._events, updates)
                elif events := self._events(updates):
                    yield events
            if self._terms.include_usage:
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
        blank |= {"token_ids": []} if self._terms.return_token_ids else {}
        return [{"index": i} | blank for i in range(self._ask.choices)]

    def _choices(self, updates: dict[int, Update]) -> Iterator[JsonObject]:
        for update in updates.values():
            if update.completion and self._ask.generates:
                self._head["system_fingerprint"] = self._fingerprint(update.completion)
        return (x for index, update in updates.items() if (x := self._choice(index, update)))

    def _choice(self, index: int, update: Update) -> JsonObject | None:
        if index not in self._writers:
            prompt = index // self._terms.params.n
            self._writers[index] = self._ask.writer(prompt, self._scores.get(prompt))
        if not self._ask.generates:
            update = _without_tokens(update)
        if (own := self._writers[index](update)) is None:
            return None
        choice: JsonObject = {"index": index, "finish_reason": None}
        if done := update.completion:
            choice |= {"finish_reason": done.finish_reason, "stop_reason": done.stop_reason}
            choice["seed"] = done.seed
        if self._terms.return_token_ids:
            choice["token_ids"] = update.token_ids
        return choice | own

    def _usage(self) -> JsonObject:
        """A prompt counts once, however many choices it has."""
        given, made = (
            sum(map(len, self._ask.prompts)),
            self._output_queue.tokens * self._ask.generates,
        )
        return {
            "prompt_tokens": given,
            "completion_tokens": made,
            "total_tokens": given + made,
            "prompt_tokens_details": {"cached_tokens": self._output_queue.cached_tokens},
        }


def _without_tokens(update: Update) -> Update:
    """The engine makes at least one, even for a client that wants only its prompt back."""
    done = update.completion and dataclasses.replace(
        update.completion, finish_reason="length", stop_reason=None
    )
    return dataclasses.replace(
        update, token_ids=[], logprobs=[], top_logprobs=[], text="", completion=done
    )
