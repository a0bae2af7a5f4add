"""The first half of each call that computes: its arguments are checked, and become sequences.

Nothing here waits for a step. `Engine` and `AsyncEngine` take these methods' signatures and
docstrings for their own, and each runs the sequences in its own way.
"""

import dataclasses
import functools
import os
import random
from collections import abc
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float32

from fnllm.config import validators
from fnllm.config.options import EngineOptions
from fnllm.device.pooling import PoolingParams, resolve
from fnllm.engine.core_client import EngineCoreClient
from fnllm.errors import InputError, error_context
from fnllm.identity import Identity
from fnllm.inputs import continuations
from fnllm.inputs.chat_template import Message
from fnllm.inputs.checkpoint_settings import CheckpointSettings
from fnllm.inputs.input_processor import InputProcessor, RenderedPrompt, is_conversation
from fnllm.inputs.lora_registry import LoraRegistry, LoraRequest
from fnllm.models.checkpoint import hub
from fnllm.outputs import Completion
from fnllm.requests.sequence import Sequence
from fnllm.requests.sequence_builder import SequenceBuilder
from fnllm.sampling import request_checks
from fnllm.sampling.params import MAX_LOGPROBS, SamplingParams
from fnllm.scheduler.state import Route
from fnllm.validation import INT_MAX, as_list, boolean, integer, is_number, number, one_each

T = TypeVar("T")
Prompt = str | abc.Sequence[int]
Conversation = abc.Sequence[Message]
Params = SamplingParams | abc.Sequence[SamplingParams] | None
Adapter = hub.ModelName | LoraRequest | None
Adapters = Adapter | abc.Sequence[Adapter]
HookInputs = abc.Mapping[str, Any] | None
# From an item's index, its adapter and its request's id to its sequences.
_Prepare = abc.Callable[[int, LoraRequest | None, abc.Hashable], list[Sequence]]

MAX_DEADLINE_SECONDS = 2_000_000  # What a difference of int32 milliseconds can hold.


class PreparedCall(NamedTuple, Generic[T]):
    sequences: list[Sequence]
    result: abc.Callable[[], T]  # Once they have finished.
    progress: bool | None


class CallPreparer:
    """Any thread may call it."""

    def __init__(
        self,
        client: EngineCoreClient,
        checkpoint: CheckpointSettings,
        options: EngineOptions,
        seed: int,
    ) -> None:
        """`seed` gives those of the requests that have none."""
        info, self.tokenizer = client.info, checkpoint.tokenizer
        self._new_id, self._model = client.new_id, info.model
        self.generates, self._message_kwargs = info.model.generates, checkpoint.message_kwargs
        self._identity = checkpoint.identity | info.user_identity
        self.lora_registry = LoraRegistry(info)
        self.input_processor = InputProcessor(
            self.tokenizer, info.model, options, info.sizing.max_model_len
        )
        self.sequence_builder = SequenceBuilder(
            self.input_processor,
            checkpoint.defaults,
            checkpoint.eos_ids,
            seeds=random.Random(seed),
            route=Route.RECEIVE if options.transfers_kv else Route.LOCAL,
            recomputes=options.kv_load_failure_policy != "fail",
            model=info.model,
            user=info.user,
        )

    def generate(
        self,
        prompts: str | abc.Iterable[Prompt],
        params: Params = None,
        *,
        adapter: Adapters = None,
        cache_salt: str | None = None,
        progress: bool | None = None,
    ) -> PreparedCall[list[Completion]]:
        """Completes each prompt, `n` times over. A bad prompt raises before any is started."""

        def render(prompt: object, adapter: LoraRequest | None, keep: int | None) -> RenderedPrompt:
            return RenderedPrompt(self.input_processor.encode(prompt, keep=keep))

        listed = [prompts] if isinstance(prompts, str) else prompts
        return self._complete(render, listed, params, adapter, cache_salt, progress)

    def chat(
        self,
        conversations: Conversation | abc.Iterable[Conversation],
        params: Params = None,
        *,
        tools: abc.Sequence[object] | None = None,
        chat_template_kwargs: abc.Mapping[str, object] | None = None,
        continue_final_message: bool = False,
        adapter: Adapters = None,
        cache_salt: str | None = None,
        progress: bool | None = None,
    ) -> PreparedCall[list[Completion]]:
        """Like `generate`, for one conversation or several, through the chat template."""
        keywords = chat_template_kwargs
        if boolean("continue_final_message", continue_final_message):
            with error_context("chat_template_kwargs"):
                keywords = {**(keywords or {}), "continue_final_message": True}

        def render(messages: object, lora: LoraRequest | None, keep: int | None) -> RenderedPrompt:
            return self.input_processor.render_chat(messages, tools, keywords, lora, keep=keep)

        listed = as_list("conversations", conversations)
        listed = [listed] if listed and isinstance(listed[0], abc.Mapping) else listed
        return self._complete(render, listed, params, adapter, cache_salt, progress)

    def score(
        self,
        sequences: str | Conversation | abc.Iterable[Prompt | Conversation],
        *,
        contexts: Prompt | Conversation | abc.Iterable[Prompt | Conversation] | None = None,
        sources: Prompt | abc.Iterable[Prompt] | None = None,
        top_logprobs: int = 0,
        tools: abc.Sequence[object] | None = None,
        chat_template_kwargs: abc.Mapping[str, object] | None = None,
        hook_inputs: HookInputs | abc.Sequence[HookInputs] = None,
        adapter: Adapters = None,
        cache_salt: str | None = None,
        progress: bool | None = None,
    ) -> PreparedCall[Any]:
        """Per sequence, the raw logprob of each token after the first, as generation reports it.

        With `contexts`, one for all or one for each, the sequences continue those, and every token
        of theirs is scored. So it is with `sources`, which an encoder-decoder's encoder reads.
        With `top_logprobs`, it returns a pair: the logprobs, and so many of the likeliest tokens.
        """
        request_checks.require_lm_head(self.generates)
        listed, salt = _listed("sequences", sequences), validators.salt(cache_salt)
        each_context = _prompt_for_each("contexts", contexts, listed)
        each_source = _prompt_for_each("sources", sources, listed)
        each_inputs = one_each("hook_inputs", hook_inputs, listed)
        top = integer(0, MAX_LOGPROBS)("top_logprobs", top_logprobs)

        def prepare(i: int, lora: LoraRequest | None, request_id: abc.Hashable) -> list[Sequence]:
            given = listed[i], each_context[i], each_source[i], lora, tools, chat_template_kwargs
            tokens = continuations.to_score(self.input_processor, *given)
            fields = {"request_id": request_id, "cache_salt": salt}
            return self.sequence_builder.scored(tokens, top, each_inputs[i], lora, **fields)

        scored = self._each(prepare, listed, adapter)

        def result() -> Any:
            _require_finite(scored)
            results = [x.all_scores() for x in scored]
            logprobs = [x[1] for x in results]
            return (logprobs, [x[2] for x in results]) if top else logprobs

        # One token alone has no score.
        return PreparedCall([x for x in scored if x.limit > 1], result, progress)

    def embed(
        self,
        prompts: str | Conversation | abc.Iterable[Prompt | Conversation],
        *,
        pooling: Literal["last", "mean", "first"] | None = None,
        normalize: bool | None = None,
        dimensions: int | None = None,
        tools: abc.Sequence[object] | None = None,
        chat_template_kwargs: abc.Mapping[str, object] | None = None,
        adapter: Adapters = None,
        cache_salt: str | None = None,
        progress: bool | None = None,
    ) -> PreparedCall[Float32[np.ndarray, "prompts dimensions"]]:
        """The embedding of each text, list of token ids or conversation.

        `pooling` and `normalize` default to the checkpoint's, or else to "last" and true.
        `dimensions` keeps so many of the first, before the vector is normalised.
        """
        params = resolve(self._model, "embed", pooling, normalize, dimensions)
        rest = tools, chat_template_kwargs, adapter, cache_salt, progress
        return self._pool(params, params.dimensions, prompts, *rest)

    def classify(
        self,
        prompts: str | Conversation | abc.Iterable[Prompt | Conversation],
        *,
        tools: abc.Sequence[object] | None = None,
        chat_template_kwargs: abc.Mapping[str, object] | None = None,
        adapter: Adapters = None,
        cache_salt: str | None = None,
        progress: bool | None = None,
    ) -> PreparedCall[Float32[np.ndarray, "prompts labels"]]:
        """Like `embed`, for a classifier's logits. A reward model has one, which is the reward."""
        params = resolve(self._model, "classify")
        rest = tools, chat_template_kwargs, adapter, cache_salt, progress
        return self._pool(params, len(self._model.labels), prompts, *rest)

    def submit(
        self,
        prompt: Prompt | Conversation | RenderedPrompt,
        params: SamplingParams | None = None,
        *,
        output_token_ids: abc.Sequence[int] | None = None,
        request_id: abc.Hashable | None = None,
        priority: int = 0,
        deadline: float | None = None,
        tools: abc.Sequence[object] | None = None,
        chat_template_kwargs: abc.Mapping[str, object] | None = None,
        adapter: Adapter = None,
        cache_salt: str | None = None,
        coalesce: bool = False,
        continues: bool = False,
        reuse_whole_pages: bool = False,
    ) -> list[Sequence]:
        """Queues text, token ids or a conversation for `step`, and returns the request's id.

        With `output_token_ids`, the output carries on from those tokens.
        A lower `priority` goes first. `deadline`, in seconds from now, is for your own policy.
        With `coalesce`, one `Update` may hold several tokens, which costs less in a crowd.
        With `continues`, the text keeps a first space that the tokenizer would drop.
        With `reuse_whole_pages`, a hit ends at a page's end, so it cannot confirm a guessed token.
        """
        request_checks.require_lm_head(self.generates)
        request_id = self._request_id(request_id)
        if deadline is not None:
            deadline = number(-MAX_DEADLINE_SECONDS, MAX_DEADLINE_SECONDS)("deadline", deadline)
        lora = self.adapter(adapter)
        rendered = self.render(
            prompt,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            adapter=lora,
            params=params,
        )
        if boolean("continues", continues):
            rendered = dataclasses.replace(rendered, continues=True)
        return self.sequence_builder.build(
            rendered,
            params,
            lora,
            output_token_ids,
            deadline=deadline,
            **_streamed_fields(request_id, priority, cache_salt, reuse_whole_pages),
            coalesced=boolean("coalesce", coalesce),
        )

    def submit_scoring(
        self,
        sequence: Prompt | Conversation,
        *,
        context: Prompt | Conversation | None = None,
        logprobs: int = 0,
        hook_inputs: HookInputs = None,
        request_id: abc.Hashable | None = None,
        priority: int = 0,
        adapter: Adapter = None,
        cache_salt: str | None = None,
        reuse_whole_pages: bool = False,
    ) -> list[Sequence]:
        """Queues a `score` for `step`. Its one `Update` has every token that is scored."""
        request_checks.require_lm_head(self.generates)
        request_id = self._request_id(request_id)
        lora, prompts = self.adapter(adapter), self.input_processor
        is_decoder = self._model.encoder is None
        tokens = is_decoder and continuations.to_score(prompts, sequence, context, None, lora)
        if not tokens or len(tokens.token_ids) < 2:
            raise InputError("submit_scoring needs a decoder-only model, and two tokens or more")
        return self.sequence_builder.scored(
            tokens,
            logprobs,
            hook_inputs,
            adapter=lora,
            **_streamed_fields(request_id, priority, cache_salt, reuse_whole_pages),
        )

    def submit_pooling(
        self,
        prompt: Prompt | Conversation | RenderedPrompt,
        task: Literal["embed", "classify"],
        *,
        pooling: Literal["last", "mean", "first"] | None = None,
        normalize: bool | None = None,
        dimensions: int | None = None,
        request_id: abc.Hashable | None = None,
        priority: int = 0,
        adapter: Adapter = None,
        cache_salt: str | None = None,
        reuse_whole_pages: bool = False,
    ) -> list[Sequence]:
        """Queues an `embed` or a `classify` for `step`. Its one `Update` has the `vector`."""
        request_id = self._request_id(request_id)
        params = resolve(self._model, task, pooling, normalize, dimensions)
        lora = self.adapter(adapter)
        return self.sequence_builder.pooled(
            self.render(prompt, adapter=lora, generates=False),
            params,
            adapter=lora,
            **_streamed_fields(request_id, priority, cache_salt, reuse_whole_pages),
        )

    def render(
        self,
        prompt: Prompt | Conversation | RenderedPrompt,
        *,
        tools: abc.Sequence[object] | None = None,
        chat_template_kwargs: abc.Mapping[str, object] | None = None,
        adapter: Adapter = None,
        generates: bool = True,
        params: SamplingParams | None = None,
    ) -> RenderedPrompt:
        """What `submit` would start from, and takes for a prompt. It waits for no step.

        If not `generates`, it is for `submit_pooling`: a conversation gets no generation prompt
        unless that is asked for, and the tokens may fill `max_model_len`. A text becomes a user's
        message if the checkpoint's sentence-transformers files say so. Of `params`, it reads
        `truncate_prompt_tokens`.
        """
        lora, keywords = self.adapter(adapter), chat_template_kwargs
        if not boolean("generates", generates):
            if isinstance(prompt, str) and self._message_kwargs is not None:
                prompt = [{"role": "user", "content": prompt}]
            if is_conversation(prompt):
                defaults = {
                    "add_generation_prompt": False,
                    **(self._message_kwargs or {}),
                }
                with error_context("chat_template_kwargs"):
                    keywords = {**defaults, **(keywords or {})}
        keep = self.input_processor.tokens_to_keep(params)
        return self.input_processor.render(prompt, tools, keywords, lora, generates, keep)

    def adapter(self, name: Adapter) -> LoraRequest | None:
        return None if name is None else self.lora_registry.get(name)

    def identity(self, adapter: LoraRequest | None) -> Identity:
        """The parts that decide which tokens and options a request stands for."""
        renderer = self.input_processor.chat
        chat = renderer.identity(adapter.template if adapter else None) if renderer else {}
        return self._identity | chat | {"adapter": adapter and adapter.digest}

    def _request_id(self, given: abc.Hashable | None) -> abc.Hashable:
        """The client checks that it is free. Its last user may be cancelled until then."""
        with error_context("request_id"):
            hash(given)
        return self._new_id() if given is None else given

    def _each(self, prepare: _Prepare, items: list[Any], adapter: Adapters) -> list[Sequence]:
        """A bad item is named, if there are several."""
        # Within one call a name means one adapter, even if its folder changes meanwhile.
        once: abc.Callable[..., LoraRequest | None] = functools.cache(self.adapter)
        sequences = []
        for i, name in enumerate(one_each("adapters", adapter, items)):
            try:
                read = once if isinstance(name, str | os.PathLike) else self.adapter
                sequences += prepare(i, read(name), self._new_id())
            except InputError as error:
                raise InputError(f"item {i}: {error}" if len(items) > 1 else str(error)) from None
        return sequences

    def _complete(
        self,
        render: abc.Callable[[object, LoraRequest | None, int | None], RenderedPrompt],
        items: abc.Iterable[object],
        params: Params,
        adapter: Adapters,
        cache_salt: str | None,
        progress: bool | None,
    ) -> PreparedCall[list[Completion]]:
        request_checks.require_lm_head(self.generates)
        listed, salt = as_list("prompts", items), validators.salt(cache_salt)
        each_params = one_each("SamplingParams", params, listed)

        def prepare(i: int, lora: LoraRequest | None, request_id: abc.Hashable) -> list[Sequence]:
            prompt = render(listed[i], lora, self.input_processor.tokens_to_keep(each_params[i]))
            fields = {"request_id": request_id, "cache_salt": salt, "prompt_index": i}
            return self.sequence_builder.build(prompt, each_params[i], lora, **fields)

        sequences = self._each(prepare, listed, adapter)
        return PreparedCall(
            sequences, lambda: [x.completion for x in sequences if x.completion], progress
        )

    def _pool(
        self,
        params: PoolingParams,
        outputs: int,
        prompts: object,
        tools: abc.Sequence[object] | None,
        keywords: abc.Mapping[str, object] | None,
        adapter: Adapters,
        cache_salt: str | None,
        progress: bool | None,
    ) -> PreparedCall[Float32[np.ndarray, "prompts outputs"]]:
        listed, salt = _listed("prompts", prompts), validators.salt(cache_salt)

        def prepare(i: int, lora: LoraRequest | None, request_id: abc.Hashable) -> list[Sequence]:
            rendered = self.render(
                listed[i], tools=tools, chat_template_kwargs=keywords, adapter=lora, generates=False
            )
            fields = {"request_id": request_id, "cache_salt": salt}
            return self.sequence_builder.pooled(rendered, params, lora, **fields)

        sequences = self._each(prepare, listed, adapter)

        def result() -> np.ndarray:
            _require_finite(sequences)
            return np.array([x.vector for x in sequences], np.float32).reshape(-1, outputs)

        return PreparedCall(sequences, result, progress)


def _streamed_fields(
    request_id: abc.Hashable, priority: int, cache_salt: str | None, reuse_whole_pages: bool
) -> dict[str, Any]:
    """The checked fields of any request whose updates `step` returns."""
    return {
        "request_id": request_id,
        "priority": integer(-INT_MAX)("priority", priority),
        "cache_salt": validators.salt(cache_salt),
        "whole_pages": boolean("reuse_whole_pages", reuse_whole_pages),
        "streamed": True,
    }


def _listed(name: str, prompts: object) -> list[Any]:
    """One text or one conversation needs no list around it."""
    is_one = isinstance(prompts, str) or is_conversation(prompts)
    return [prompts] if is_one else as_list(name, prompts)


def _prompt_for_each(name: str, prompts: object, items: list[Any]) -> abc.Sequence[Any]:
    """Takes None or one prompt in any form for all the items, or a prompt for each."""
    if prompts is None or isinstance(prompts, str) or is_conversation(prompts):
        return [prompts] * len(items)
    each = as_list(name, prompts)
    return [each] * len(items) if each and is_number(each[0]) else one_each(name, each, items)


def _require_finite(sequences: list[Sequence]) -> None:
    for i, x in enumerate(sequences):
        if x.completion and x.completion.finish_reason == "error":
            raise FloatingPointError(f"sequence {i}: {x.completion.stop_reason}")
