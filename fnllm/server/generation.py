"""A request for text, checked and tokenised, and its response: whole, or as a stream of chunks."""

import asyncio
import dataclasses
import itertools
import math
import time
from collections.abc import AsyncGenerator, Callable, Hashable, Iterator

from fnllm import identity
from fnllm.engine import submission
from fnllm.engine.engine import Engine
from fnllm.errors import EngineDeadError, InputError
from fnllm.identity import Identity
from fnllm.inputs.chat_template import DATE
from fnllm.outputs import Update
from fnllm.requests.sequence import Sequence
from fnllm.sampling.params import SamplingParams
from fnllm.server import protocol
from fnllm.server.callers import Caller
from fnllm.server.protocol import ApiError, SamplingRequest
from fnllm.server.reply_queue import ReplyQueue
from fnllm.server.served_models import ServedModel, ServedModels
from fnllm.validation import JsonObject, show

# Gives a choice's own fields for each of its updates in turn, or None if there is nothing to say.
ChoiceWriter = Callable[[Update], JsonObject | None]

QUICK_TOKENS = 64  # The logprobs of more would hold the event loop up, so a thread writes them.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    id: str
    body: SamplingRequest
    model: ServedModel
    caller: Caller
    params: SamplingParams
    prompts: list[list[int]]
    head: JsonObject  # The reply's own fields.
    writer: Callable[[int, Update | None], ChoiceWriter]  # Given a prompt's index and its scores.
    has_logprobs: bool
    continues: bool  # Whether the text goes on from the prompt's.
    scores: bool = False  # Whether the prompts' logprobs are wanted.
    generates: bool = True
    enforces_tools: bool = False  # Whether the grammar was made from tools.

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.params.n

    def output_queues(self, page_size: int) -> tuple[ReplyQueue, ReplyQueue]:
        """For the choices, and for the scores of the prompts that have any."""
        ids: dict[Hashable, int] = {request_id(self.id, i): i for i in range(len(self.prompts))}
        scored: dict[Hashable, int] = {
            f"{name}.echo": i for name, i in ids.items() if self.scores and len(self.prompts[i]) > 1
        }
        reuse_unit = 1 if self.caller.is_named else page_size
        return ReplyQueue(ids, self.params.n, self.body.stream, reuse_unit), ReplyQueue(scored)

    def sequences(self, engine: Engine, choices: ReplyQueue, scores: ReplyQueue) -> list[Sequence]:
        """Those of the queues' requests, for `submission.submit`."""
        prepare, sequences = submission.preparer(engine), []
        shared: JsonObject = {"priority": self.body.priority, "adapter": self.model.adapter}
        shared["cache_salt"] = self.caller.cache_salt
        shared["reuse_whole_pages"] = not self.caller.is_named
        # Scoring needs every position, so it goes first and generation reuses its pages.
        for name, i in scores.prompts.items():
            own = {x: getattr(self.params, x) for x in ("logprobs", "hook_inputs")}
            sequences += prepare.submit_scoring(self.prompts[i], request_id=name, **own, **shared)
        shared |= {"coalesce": True, "continues": self.continues}
        for name, i in choices.prompts.items():
            sequences += prepare.submit(self.prompts[i], self.params, request_id=name, **shared)
        return submission.as_one_request(sequences, self.num_choices)

    def identity(self, engine: Engine) -> Identity:
        """What the results depend on, if they are submitted now."""
        date = {DATE: self.head[DATE]} if DATE in self.head else {}  # It may have its own.
        return engine.identity(self.model.adapter) | date


def request_id(reply_id: str, prompt: int) -> str:
    """The engine's name for one of a request's prompts, as in traces."""
    return f"{reply_id}.{prompt}" if prompt else reply_id


def sampling_params(
    served: ServedModels,
    body: SamplingRequest,
    max_tokens: int | None,
    logprobs: int | None,
    num_prompts: int = 1,
) -> SamplingParams:
    fields: JsonObject = dict(body.sampling_fields, logprobs=logprobs, max_tokens=max_tokens)
    format = body.response_format.as_structured_outputs() if body.response_format else None
    constraints = fields.pop("structured_outputs", None), format
    constraint, *others = [x for x in constraints if x is not None] or [None]
    if others:
        raise InputError("give only one of response_format and structured_outputs")
    params = SamplingParams(**fields, structured_outputs=constraint)
    if (choices := num_prompts * params.n) > (limit := served.options.max_choices):
        raise InputError(f"n and prompt ask for {choices} choices; the limit is {limit}")
    if body.best_of not in (None, params.n):
        raise InputError(f"best_of can only be {params.n}, as n is, not {show(body.best_of)}")
    return params


class ResponseWriter:
    def __init__(
        self,
        served: ServedModels,
        request: GenerationRequest,
        submitted_under: Identity,
        queue: ReplyQueue,
        scores: dict[int, Update],
    ) -> None:
        if not all(math.isfinite(x) for update in scores.values() for x in update.logprobs):
            raise ApiError(500, "the prompt's logprobs were not finite")
        self._served, self._request, self._identity = served, request, submitted_under
        self._queue, self._scores = queue, scores
        self._writers: dict[int, ChoiceWriter] = {}
        self._options = request.body.stream_options or protocol.StreamOptions()
        self._streamed_tokens = [0] * request.num_choices
        self._head = request.head | {
            "id": request.id,
            "created": int(time.time()),
            "model": request.model.name,
            "system_fingerprint": f"fp_{identity.digest(self._identity)}",
        }
        self._check_weights(scores)

    async def whole(self) -> bytes:
        def write(updates: dict[int, Update]) -> bytes:
            # A choice at a time, since the encoder holds the interpreter's lock throughout.
            choices = b",".join(map(protocol.encode, self._choices(updates)))
            head = protocol.encode(self._head | {"usage": self._usage()})
            return b'%b,"choices":[%b]}' % (head[:-1], choices)

        return await asyncio.to_thread(write, await self._queue.take_by_choice())

    async def stream(self) -> AsyncGenerator[bytes, None]:
        """Each piece has all that arrived while the last one was being sent."""
        try:
            while not self._queue.is_drained:
                updates = await self._queue.take_by_choice()
                if self._request.has_logprobs and self._tokens_in(updates) > QUICK_TOKENS:
                    yield await asyncio.to_thread(self._events, updates)
                elif events := self._events(updates):
                    yield events
            if self._options.include_usage:
                yield protocol.event(self._head | {"choices": [], "usage": self._usage()})
        except ApiError as error:  # The status has been sent.
            yield protocol.event(error.json)
        except EngineDeadError:
            yield protocol.event(protocol.ENGINE_FAILED.json)
        yield protocol.DONE

    def _tokens_in(self, updates: dict[int, Update]) -> int:
        """At most. A choice's first chunk may echo its prompt."""
        echoed = self._scores.values() if updates.keys() - self._writers.keys() else ()
        return sum(len(x.token_ids) for x in (*updates.values(), *echoed))

    def _events(self, updates: dict[int, Update]) -> bytes:
        openings, choices = self._openings(), list(self._choices(updates))
        events = b"".join(map(self._event, openings))
        if self._options.continuous_usage_stats and self._request.generates:
            for index, update in updates.items():
                self._streamed_tokens[index] += len(update.token_ids)
        return events + b"".join(map(self._event, choices))

    def _event(self, choice: JsonObject) -> bytes:
        chunk = self._head | {"choices": [choice]}
        self._head.pop("prompt_token_ids", None)  # Once is enough.
        if self._options.continuous_usage_stats:  # As in vLLM, it is this choice's alone.
            index = choice["index"]
            prompt = self._request.prompts[index // self._request.params.n]
            chunk["usage"] = _token_counts(len(prompt), self._streamed_tokens[index])
        if self._options.include_obfuscation:
            chunk = protocol.padded(chunk)
        return protocol.event(chunk)

    def _openings(self) -> list[JsonObject]:
        """OpenAI's client needs a chat's choices to open in order, and with nothing to add up."""
        if self._writers or self._head["object"] != "chat.completion.chunk":
            return []
        blank: JsonObject = {"delta": {"role": "assistant", "content": ""}}
        blank |= {"logprobs": None, "finish_reason": None}
        blank |= {"token_ids": []} if self._request.body.return_token_ids else {}
        return [{"index": i} | blank for i in range(self._request.num_choices)]

    def _check_weights(self, updates: dict[int, Update]) -> None:
        """The fingerprint is of the weights at submission, so it is void once others are used."""
        if any(x.weights_replaced for x in updates.values()):
            self._head["system_fingerprint"] = None

    def _choices(self, updates: dict[int, Update]) -> Iterator[JsonObject]:
        self._check_weights(updates)
        limit = self._served.max_model_len, self._served.is_encoder_decoder
        for update in updates.values():
            if self._head["system_fingerprint"] and update.completion and self._request.generates:
                # The fingerprint stays the same, unless `max_model_len` has ended a choice.
                self._identity |= identity.of_limit(update.completion, *limit)
                self._head["system_fingerprint"] = f"fp_{identity.digest(self._identity)}"
        return (x for index, update in updates.items() if (x := self._choice(index, update)))

    def _choice(self, index: int, update: Update) -> JsonObject | None:
        prompt = index // self._request.params.n
        if index not in self._writers:
            self._writers[index] = self._request.writer(prompt, self._scores.get(prompt))
        if not self._request.generates:
            update = _without_tokens(update)
        if (fields := self._writers[index](update)) is None:
            return None
        choice: JsonObject = {"index": index, "finish_reason": None}
        if done := update.completion:
            choice |= {"finish_reason": done.finish_reason, "stop_reason": done.stop_reason}
            choice["seed"] = done.seed
            if self._request.body.return_weight_versions:
                choice["weight_versions"] = _spans(done.weight_versions)
                if scored := self._scores.get(prompt):
                    choice["prompt_weight_version"] = scored.weight_versions[0]
        if self._request.body.return_token_ids:
            choice["token_ids"] = update.token_ids
        return choice | fields

    def _usage(self) -> JsonObject:
        """A prompt counts once, however many choices it has."""
        prompt_tokens = sum(map(len, self._request.prompts))
        completion_tokens = self._queue.tokens if self._request.generates else 0
        reasoning_tokens = sum(x.reasoning_tokens for x in self._queue.finished)
        return _token_counts(prompt_tokens, completion_tokens) | {
            "prompt_tokens_details": {"cached_tokens": self._queue.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": reasoning_tokens if self._request.generates else 0
            },
        }


def _token_counts(prompt: int, completion: int) -> JsonObject:
    total = prompt + completion
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}


def _spans(versions: list[int]) -> list[JsonObject]:
    """The stretches of tokens that have one version, as vLLM writes them."""
    spans, start = [], 0
    for version, tokens in itertools.groupby(versions):
        spans.append({"version": version, "start": start, "end": start + len(list(tokens))})
        start = spans[-1]["end"]
    return spans


def _without_tokens(update: Update) -> Update:
    """The engine makes at least one token, even for a client that wants only its prompt back."""
    done = update.completion and dataclasses.replace(
        update.completion, finish_reason="length", stop_reason=None, weight_versions=[]
    )
    return dataclasses.replace(
        update, token_ids=[], logprobs=[], top_logprobs=[], text="", completion=done
    )
