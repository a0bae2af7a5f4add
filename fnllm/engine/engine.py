"""The Engine: prompts in, completions out."""

import collections
import contextlib
import dataclasses
import functools
import random
import secrets
from collections import abc
from typing import Any, Literal, Self

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float32, PyTree

from fnllm import identity, platforms
from fnllm.config import options, validators
from fnllm.core import model_source, startup
from fnllm.core.engine_core import EngineCore
from fnllm.core.model_source import ModelSource
from fnllm.device.pooling import PoolingParams, resolve
from fnllm.disagg.prefill_worker import start_children
from fnllm.engine import blocking_calls
from fnllm.engine.core_client import EngineCoreClient
from fnllm.engine.signature import EngineArguments, with_keywords_of
from fnllm.errors import InputError, error_context
from fnllm.identity import Identity
from fnllm.inputs import continuations, embedding_config, generation_config
from fnllm.inputs.chat_template import Message
from fnllm.inputs.input_processor import (
    InputProcessor,
    RenderedPrompt,
    find_tokenizer,
    is_conversation,
    load_tokenizer,
)
from fnllm.inputs.lora_registry import LoraRegistry, LoraRequest
from fnllm.inputs.weight_version import WeightVersion, check_number
from fnllm.memory import planner, probe
from fnllm.models.checkpoint import hub
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.outputs import Completion, Decision, Update
from fnllm.requests.explanation import Explanation
from fnllm.requests.sequence import Sequence
from fnllm.requests.sequence_builder import SequenceBuilder
from fnllm.runtime import aot, compile_cache, weight_update
from fnllm.runtime.shadow_runner import ShadowReport
from fnllm.sampling import request_checks
from fnllm.sampling.params import MAX_LOGPROBS, SamplingParams
from fnllm.scheduler.state import Route
from fnllm.validation import INT_MAX, as_list, boolean, integer, number, one_each, one_of

Prompt = str | abc.Sequence[int]
Conversation = abc.Sequence[Message]
Params = SamplingParams | abc.Sequence[SamplingParams] | None
Adapter = hub.ModelName | LoraRequest | None
Adapters = Adapter | abc.Sequence[Adapter]
HookInputs = abc.Mapping[str, Any] | None

MAX_DEADLINE_SECONDS = 2_000_000  # What a difference of int32 milliseconds can hold.


class Engine:
    """Generates from a Hub model or a folder. The options are in docs/engine.md.

    A request's tokens and logprobs depend on nothing else that the engine does. Any thread may call
    it, and concurrent calls share its batches. With `weights`, it starts from a copy of those, and
    `model` may be `load`'s. `weight_version` numbers the weights that it starts from. With a
    `mesh`, its devices share the model, and each of its processes makes the same calls.

    Attributes:
      tokenizer: The checkpoint's, from transformers.
      kernels: "pallas", "native" or "portable".
      max_model_len: The most tokens in a prompt and its output.
      vocab_size: Token ids are below this.
      is_encoder_decoder: Whether prompts go to an encoder.
      generates: Whether the model has an LM head. If not, it can only classify or embed.
      labels: A classifier's, in the order of its logits.
      problem_type: A classifier's, as in transformers, if its config states one.
      sizing: The memory plan: the readings, each limit, those that bound, and what they gave.
    """

    @with_keywords_of(EngineArguments)
    def __init__(
        self,
        model: hub.ModelName | Model,
        *,
        weights: Weights | None = None,
        weight_version: int = 0,
        mesh: Mesh | None = None,
        **keywords: object,
    ) -> None:
        settings = options.parse(keywords)
        self._version = WeightVersion(number=check_number("weight_version", weight_version))
        with (
            jax.set_mesh(None),
            contextlib.ExitStack() as resources,
            probe.shared_with(settings.children),
        ):
            compile_cache.enable()
            with model_source.unchanged(model):
                source = model_source.find(model, settings, weights, mesh)
                source = source._replace(weight_version=self.weight_version)
                startup.claim_trace_folder(settings.trace)
                find_workers = resources.enter_context(start_children(source, settings, keywords))
                core = self._start(source, settings, resources)
            if settings.transfers_kv:
                from fnllm.disagg.kv_consumer import KvConsumer

                consumer = core.kv_connector = KvConsumer(
                    core, find_workers(), settings.transfer_host, self.sizing.link_buffer_bytes
                )
                resources.callback(consumer.close)
                consumer.connect()
            self._client = EngineCoreClient(core, resources.pop_all())
        self._history, self._shadow = core.history, core.scheduler.shadow

    def _start(
        self, source: ModelSource, settings: options.EngineOptions, resources: contextlib.ExitStack
    ) -> EngineCore:
        folder, spec = hub.find(source.name), source.model
        startup.check_devices()
        tokenizer = find_tokenizer(folder, settings)
        self.tokenizer = load_tokenizer(tokenizer, settings.chat_template) if tokenizer else None
        defaults, eos_ids = generation_config.read(
            folder, self.tokenizer, spec.vocab_size, sampling=settings.generation_config == "auto"
        )
        self._file_identity = identity.of_settings(folder, spec) | identity.of_tokenizer(tokenizer)
        self._file_identity["generation_config.json"] = identity.digest([defaults, sorted(eos_ids)])
        self._message_kwargs = spec.pooling and embedding_config.read_template_kwargs(folder)
        if self._message_kwargs is not None:
            self._file_identity[hub.SENTENCE_CONFIG] = identity.digest(self._message_kwargs)
        core, self.sizing = startup.start(source, settings, resources, eos_ids, self.tokenizer)
        self.kernels = str(core.model_runner.config.device.backend)
        spec = core.model_runner.config.device.model  # Only the tensors tell if it has an LM head.
        self.max_model_len = self.sizing.max_model_len
        self.vocab_size = spec.vocab_size
        self.is_encoder_decoder, self.generates = spec.encoder is not None, spec.generates
        self.labels, self.problem_type, self._model = spec.labels, spec.problem_type, spec
        self._lora_registry = LoraRegistry(core.model_runner.config.device)
        self._input_processor = InputProcessor(self.tokenizer, spec, settings, self.max_model_len)
        self._sequence_builder = SequenceBuilder(
            self._input_processor,
            defaults,
            eos_ids,
            seeds=random.Random(core.hosts.gather(secrets.randbits(256))[0]),
            route=Route.RECEIVE if settings.transfers_kv else Route.LOCAL,
            recomputes=settings.kv_load_failure_policy != "fail",
            model=spec,
            user=core.model_runner.config.user,
        )
        config = core.model_runner.config
        self._file_identity |= identity.of_user_functions(config.user, config.device.backend)
        core.hosts.require_equal(self._identity_of_inputs(None))
        return core

    def generate(
        self,
        prompts: str | abc.Iterable[Prompt],
        params: Params = None,
        *,
        adapter: Adapters = None,
        cache_salt: str | None = None,
        progress: bool | None = None,
    ) -> list[Completion]:
        """Completes each prompt, `n` times over. A bad prompt raises before any is started."""

        def render(prompt: object, adapter: LoraRequest | None, keep: int | None) -> RenderedPrompt:
            return RenderedPrompt(self._input_processor.encode(prompt, keep=keep))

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
    ) -> list[Completion]:
        """Like `generate`, for one conversation or several, through the chat template."""
        keywords = chat_template_kwargs
        if boolean("continue_final_message", continue_final_message):
            with error_context("chat_template_kwargs"):
                keywords = {**(keywords or {}), "continue_final_message": True}

        def render(messages: object, lora: LoraRequest | None, keep: int | None) -> RenderedPrompt:
            return self._input_processor.render_chat(messages, tools, keywords, lora, keep=keep)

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
    ) -> Any:
        """Per sequence, the raw logprob of each token after the first, as generation reports it.

        With `contexts`, one for all or one for each, the sequences continue those, and every token
        of theirs is scored. So it is with `sources`, which an encoder-decoder's encoder reads.
        With `top_logprobs`, it returns a pair: the logprobs, and so many of the likeliest tokens.
        """
        request_checks.require_lm_head(self.generates)
        listed, salt = blocking_calls.listed("sequences", sequences), validators.salt(cache_salt)
        each_context = blocking_calls.prompt_for_each("contexts", contexts, listed)
        each_source = blocking_calls.prompt_for_each("sources", sources, listed)
        each_inputs = one_each("hook_inputs", hook_inputs, listed)
        top = integer(0, MAX_LOGPROBS)("top_logprobs", top_logprobs)

        def prepare(i: int, lora: LoraRequest | None, request_id: abc.Hashable) -> list[Sequence]:
            given = listed[i], each_context[i], each_source[i], lora, tools, chat_template_kwargs
            tokens = continuations.to_score(self._input_processor, *given)
            fields = {"request_id": request_id, "cache_salt": salt, "adapter": lora}
            return [self._sequence_builder.scored(tokens, top, each_inputs[i], **fields)]

        scored = self._run(prepare, listed, adapter, progress)
        blocking_calls.require_finite(scored)
        results = [x.all_scores() for x in scored]
        logprobs = [x[1] for x in results]
        return (logprobs, [x[2] for x in results]) if top else logprobs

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
    ) -> Float32[np.ndarray, "prompts dimensions"]:
        """The embedding of each text, list of token ids or conversation.

        `pooling` and `normalize` default to the checkpoint's, or else to "last" and true.
        `dimensions` keeps so many of the first, before the vector is normalised.
        """
        params = resolve(self._model, "embed", pooling, normalize, dimensions)
        rest = tools, chat_template_kwargs, adapter, cache_salt, progress
        return self._pool(params, prompts, *rest).reshape(-1, params.dimensions)

    def classify(
        self,
        prompts: str | Conversation | abc.Iterable[Prompt | Conversation],
        *,
        tools: abc.Sequence[object] | None = None,
        chat_template_kwargs: abc.Mapping[str, object] | None = None,
        adapter: Adapters = None,
        cache_salt: str | None = None,
        progress: bool | None = None,
    ) -> Float32[np.ndarray, "prompts labels"]:
        """Like `embed`, for a classifier's logits. A reward model has one, which is the reward."""
        params = resolve(self._model, "classify")
        rest = tools, chat_template_kwargs, adapter, cache_salt, progress
        return self._pool(params, prompts, *rest).reshape(-1, len(self.labels))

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
    ) -> abc.Hashable:
        """Queues text, token ids or a conversation for `step`, and returns the request's id.

        With `output_token_ids`, the output carries on from those tokens.
        A lower `priority` goes first. `deadline`, in seconds from now, is for your own policy.
        With `coalesce`, one `Update` may hold several tokens, which costs less in a crowd.
        With `continues`, the text keeps a first space that the tokenizer would drop.
        With `reuse_whole_pages`, a hit ends at a page's end, so it cannot confirm a guessed token.
        """
        request_checks.require_lm_head(self.generates)
        with self._client.lock:
            request_id = self._client.free_id(request_id)
            if deadline is not None:
                seconds = number(-MAX_DEADLINE_SECONDS, MAX_DEADLINE_SECONDS)("deadline", deadline)
                deadline = self._core.now() + round(1000 * seconds)
        lora = self._adapter(adapter)
        rendered = self.render(
            prompt,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            adapter=lora,
            params=params,
        )
        if boolean("continues", continues):
            rendered = dataclasses.replace(rendered, continues=True)
        choices = self._sequence_builder.build(
            rendered,
            params,
            lora,
            output_token_ids,
            request_id=request_id,
            priority=integer(-INT_MAX)("priority", priority),
            deadline=deadline,
            cache_salt=validators.salt(cache_salt),
            whole_pages=boolean("reuse_whole_pages", reuse_whole_pages),
            streamed=True,
            coalesced=boolean("coalesce", coalesce),
        )
        return self._client.queue(request_id, choices)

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
    ) -> abc.Hashable:
        """Queues a `score` for `step`. Its one `Update` has every token that is scored."""
        request_checks.require_lm_head(self.generates)
        with self._client.lock:
            request_id = self._client.free_id(request_id)
        lora, prompts = self._adapter(adapter), self._input_processor
        is_decoder = not self.is_encoder_decoder
        tokens = is_decoder and continuations.to_score(prompts, sequence, context, None, lora)
        if not tokens or len(tokens.token_ids) < 2:
            raise InputError("submit_scoring needs a decoder-only model, and two tokens or more")
        scored = self._sequence_builder.scored(
            tokens,
            logprobs,
            hook_inputs,
            request_id=request_id,
            priority=integer(-INT_MAX)("priority", priority),
            cache_salt=validators.salt(cache_salt),
            whole_pages=boolean("reuse_whole_pages", reuse_whole_pages),
            adapter=lora,
            streamed=True,
        )
        return self._client.queue(request_id, [scored])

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
    ) -> abc.Hashable:
        """Queues an `embed` or a `classify` for `step`. Its one `Update` has the `vector`."""
        with self._client.lock:
            request_id = self._client.free_id(request_id)
        params = resolve(self._model, task, pooling, normalize, dimensions)
        lora = self._adapter(adapter)
        pooled = self._sequence_builder.pooled(
            self.render(prompt, adapter=lora, generates=False),
            params,
            request_id=request_id,
            priority=integer(-INT_MAX)("priority", priority),
            cache_salt=validators.salt(cache_salt),
            whole_pages=boolean("reuse_whole_pages", reuse_whole_pages),
            adapter=lora,
            streamed=True,
        )
        return self._client.queue(request_id, [pooled])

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
        lora, keywords = self._adapter(adapter), chat_template_kwargs
        if not boolean("generates", generates):
            if isinstance(prompt, str) and self._message_kwargs is not None:
                prompt = [{"role": "user", "content": prompt}]
            if is_conversation(prompt):
                defaults = {"add_generation_prompt": False, **(self._message_kwargs or {})}
                with error_context("chat_template_kwargs"):
                    keywords = {**defaults, **(keywords or {})}
        keep = self._input_processor.tokens_to_keep(params)
        return self._input_processor.render(prompt, tools, keywords, lora, generates, keep)

    def tokenize(self, prompt: Prompt | Conversation, **keywords: Any) -> list[int]:
        """The `token_ids` of `render`, whose keywords it takes."""
        return self.render(prompt, **keywords).token_ids

    def compile_grammar(self, params: SamplingParams) -> object:
        """Spares `submit` the wait, for as long as the result is held. It waits for no step."""
        constraint = params.structured_outputs
        return constraint and self._sequence_builder.grammars.get(constraint)

    def read_adapter(self, adapter: hub.ModelName) -> LoraRequest:
        """The adapter as it is now, to give as `adapter=` whatever becomes of its folder."""
        found = self._lora_registry.get(adapter)
        if found is adapter or not found.version.updates:
            return found
        # Updates find requests by adapter name, so this copy needs another name.
        return dataclasses.replace(found, name=f"{found.name}@{found.version.number}")

    def read_weights(self, model: hub.ModelName) -> Weights:
        """A checkpoint of this model, on the host, for `update_params`. It waits for no step."""
        return model_source.read_update(model, self._core.model_runner.config.device)

    def identity(self, adapter: Adapter = None) -> Identity:
        """By name, the conditions under which a request's result is the same."""
        inputs = self._identity_of_inputs(self._adapter(adapter))
        if (model := self._core.known_identity) is None:
            with self._client.lock:
                model = self._core.identity()
        return self._libraries | model | inputs

    def fingerprint(self, adapter: Adapter = None) -> str:
        """A digest of `identity`."""
        return identity.digest(self.identity(adapter))

    def step(self, timeout: float = 0) -> list[Update]:
        """Runs one step, or one burst of them, and returns what is new for `submit`'s requests.

        If all of them wait for prefill workers, it may wait too, for up to `timeout` seconds.
        If all of them wait for token masks, it waits for up to 20 ms.
        """
        return self._client.get_updates(number(0, MAX_DEADLINE_SECONDS)("timeout", timeout))

    def cancel(self, request_id: abc.Hashable) -> None:
        """Drops a request. Nothing more of it is returned, and its id is free at once."""
        self._client.cancel(request_id)

    @property
    def busy(self) -> bool:
        """Whether `step` has more to return."""
        return self._client.busy

    @property
    def decisions(self) -> collections.deque[Decision]:
        """The scheduler's latest 10,000 decisions, oldest first."""
        return self._core.decision_log.records

    @property
    def steps_by_kernel(self) -> collections.Counter[str]:
        """How many steps have run the "persistent", "cascade" or plain "separate" kernels."""
        with self._client.lock:
            return self._core.model_runner.steps_by_kernel.copy()

    def explain(self, request_id: abc.Hashable, index: int = 0) -> Explanation:
        """Where a request waited and why, what it reused and what it lost, also after `close`."""
        with error_context("request_id"):
            hash(request_id)
        with self._client.lock:
            return self._history.explain(request_id, integer(0)("index", index))

    @property
    def shadow_report(self) -> ShadowReport:
        """How the `shadow` option's decisions compare so far. It works after `close`."""
        if self._shadow is None:
            raise InputError("this engine has no shadow option")
        with self._client.lock:
            rank = self._shadow.report(0, self._history.failed, self._history.unfinished)
        return ShadowReport((rank,))

    @property
    def kv_pool_ratio(self) -> tuple[float, ...]:
        """Each pool's share of the arena's bytes, now."""
        with self._client.lock:
            scheduler = self._core.scheduler
            pools = zip(scheduler.state.pools, scheduler.config.layout.depths, strict=True)
            sheets = [int(pool.size) * depth for pool, depth in pools]
        return tuple(x / sum(sheets) for x in sheets)

    @property
    def kv_cache_usage(self) -> tuple[float, ...]:
        """The share of each pool's pages that requests hold, now."""
        with self._client.lock:
            pools = self._core.scheduler.state.pools
            return tuple(1 - (int(x.num_free) + int(x.num_idle)) / int(x.size) for x in pools)

    def rebalance(self, ratio: abc.Sequence[float]) -> tuple[float, ...]:
        """Shares the arena among its pools as near to `ratio` as promises allow, and says how.

        It takes a step or more, in which running requests go on; `step` returns what they gave.
        """
        with self._client.lock:
            self._client.require_awake()
            scheduler = self._core.scheduler
            ratio = validators.check_ratio("ratio", ratio, len(scheduler.state.pools))
            with self._client.atomic_step():
                self._core.rebalance(ratio)
            while scheduler.rebalancing:
                self._client.step()
            return self.kv_pool_ratio

    def update_params(
        self,
        params: PyTree,
        *,
        adapter: str | None = None,
        running: Literal["finish", "continue"] = "finish",
        version: int | None = None,
    ) -> int:
        """Takes a copy of new weights, or of the adapter of that name. Returns their version.

        Args:
          params: The weights, or an adapter in memory or from `read_adapter`.
          adapter: The name by which requests select that adapter.
          running: With "finish", a request keeps the weights that it was submitted with. So before
            the model's own are replaced, all requests run to their ends; `step` returns what they
            gave. With "continue", requests keep their tokens so far, and later steps compute their
            KV again and go on under the new weights.
          version: The number that completions report. By default, `weight_version` + 1.
        """
        continues = one_of("finish", "continue")("running", running) == "continue"
        client, registry = self._client, self._lora_registry
        with client.lock:
            core, new = self._core_without_workers("update_params"), self._version.next(version)
            if adapter is None:
                weights = weight_update.checked(core.model_runner.config.device.model, params)
                planner.check_update(core.model_runner.config.device, weights)
                if not continues:
                    client.finish_requests()
                update = functools.partial(core.update_weights, weights, new)
            else:
                lora = registry.put(adapter, params, new)
                update = functools.partial(core.update_adapter, lora, continues)
            with client.atomic_step():
                if continues:  # The step in flight has the old weights, and its tokens must say so.
                    client.commit_in_flight()
                update()
                self._version = new
        return new.number

    @property
    def weight_version(self) -> int:
        """That of the latest `update_params`, of the model or of any adapter."""
        return self._version.number

    def weight_version_for(self, adapter: Adapter = None) -> int:
        """The version that a request with that adapter, or with none, would start under now."""
        return self._core.weight_version(self._adapter(adapter))

    def sleep(self) -> None:
        """Runs all requests to their ends, and frees the KV cache until `wake_up`."""
        with self._client.lock:
            core = self._core_without_workers("sleep")
            self._client.finish_requests()
            with self._client.atomic_step():
                core.sleep()

    def wake_up(self) -> None:
        """Allocates an empty KV cache again. If there is no room, it raises and sleeps on."""
        with self._client.lock:
            self._core.collective(self._core.model_runner.wake_up)

    @property
    def is_sleeping(self) -> bool:
        return self._core.model_runner.device is None

    def warm_up(self, *, hidden_states: bool = False) -> None:
        """Compiles every size of step and pins the host tier now, so that no request waits.

        With `hidden_states`, it also compiles the steps that read those.
        """
        with self._client.lock:
            if boolean("hidden_states", hidden_states):
                reading = self._core.model_runner.executables.for_reading()
                aot.compile_all(reading, platforms.current().compile_threads)
            self._core.warm_up()

    def close(self) -> None:
        """Drops every request, frees the weights and the KV cache, and completes the trace."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._client.close(error)

    @property
    def _core(self) -> EngineCore:
        return self._client.core

    def _core_without_workers(self, method: str) -> EngineCore:
        if self._core.kv_connector:
            raise InputError(f"{method} cannot reach prefill_workers, which have their own copies")
        return self._core

    def _run(
        self,
        prepare: blocking_calls.Prepare,
        items: list[Any],
        adapter: Adapters,
        progress: bool | None,
    ) -> list[Sequence]:
        args = self._client, self._lora_registry, prepare, items
        return blocking_calls.run(*args, adapter, progress)

    def _complete(
        self,
        render: abc.Callable[[object, LoraRequest | None, int | None], RenderedPrompt],
        items: abc.Iterable[object],
        params: Params,
        adapter: Adapters,
        cache_salt: str | None,
        progress: bool | None,
    ) -> list[Completion]:
        request_checks.require_lm_head(self.generates)
        listed, salt = as_list("prompts", items), validators.salt(cache_salt)
        each_params = one_each("SamplingParams", params, listed)

        def prepare(i: int, lora: LoraRequest | None, request_id: abc.Hashable) -> list[Sequence]:
            prompt = render(listed[i], lora, self._input_processor.tokens_to_keep(each_params[i]))
            fields = {"request_id": request_id, "cache_salt": salt, "prompt_index": i}
            return self._sequence_builder.build(prompt, each_params[i], lora, **fields)

        sequences = self._run(prepare, listed, adapter, progress)
        return [x.completion for x in sequences if x.completion]

    def _pool(
        self,
        params: PoolingParams,
        prompts: object,
        tools: abc.Sequence[object] | None,
        keywords: abc.Mapping[str, object] | None,
        adapter: Adapters,
        cache_salt: str | None,
        progress: bool | None,
    ) -> np.ndarray:
        listed, salt = blocking_calls.listed("prompts", prompts), validators.salt(cache_salt)

        def prepare(i: int, lora: LoraRequest | None, request_id: abc.Hashable) -> list[Sequence]:
            rendered = self.render(
                listed[i], tools=tools, chat_template_kwargs=keywords, adapter=lora, generates=False
            )
            fields = {"request_id": request_id, "cache_salt": salt, "adapter": lora}
            return [self._sequence_builder.pooled(rendered, params, **fields)]

        sequences = self._run(prepare, listed, adapter, progress)
        blocking_calls.require_finite(sequences)
        return np.array([x.vector for x in sequences], np.float32)

    def _adapter(self, name: Adapter) -> LoraRequest | None:
        return None if name is None else self._lora_registry.get(name)

    def _identity_of_inputs(self, adapter: LoraRequest | None) -> Identity:
        """The parts that decide which tokens and options a request stands for."""
        renderer = self._input_processor.chat
        chat = renderer.identity(adapter.template if adapter else None) if renderer else {}
        return self._file_identity | chat | {"adapter": adapter and adapter.digest}

    @functools.cached_property
    def _libraries(self) -> Identity:
        return identity.of_libraries()
