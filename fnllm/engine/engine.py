"""The Engine: prompts in, completions out."""

import collections
import dataclasses
import functools
from collections import abc
from types import ModuleType
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

from jax.sharding import Mesh
from jaxtyping import PyTree

from fnllm import identity
from fnllm.config import validators
from fnllm.core.engine_core import EngineCore
from fnllm.engine import inproc_client
from fnllm.engine.calls import (
    MAX_DEADLINE_SECONDS,
    Adapter,
    CallPreparer,
    Conversation,
    PreparedCall,
    Prompt,
)
from fnllm.engine.core_client import EngineCoreClient
from fnllm.engine.signature import EngineArguments, described_as, with_keywords_of
from fnllm.errors import InputError, error_context
from fnllm.identity import Identity
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.inputs.weight_version import WeightVersion, check_number
from fnllm.models.checkpoint import hub
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.outputs import Decision, Update
from fnllm.replicas import options as replica_options
from fnllm.requests.explanation import Explanation
from fnllm.requests.sequence import Sequence
from fnllm.runtime.shadow_runner import ShadowReport
from fnllm.sampling.params import SamplingParams
from fnllm.validation import boolean, integer, number, one_of

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    prepare: abc.Callable[Concatenate[CallPreparer, P], PreparedCall[T]],
) -> abc.Callable[Concatenate["Engine", P], T]:
    def call(self: "Engine", /, *args: P.args, **kwargs: P.kwargs) -> T:
        prepared = prepare(self._preparer, *args, **kwargs)
        self._client.run(prepared.sequences, prepared.progress)
        return prepared.result()

    return described_as(prepare, call, "Engine")


def _queueing(
    prepare: abc.Callable[Concatenate[CallPreparer, P], list[Sequence]],
) -> abc.Callable[Concatenate["Engine", P], abc.Hashable]:
    def call(self: "Engine", /, *args: P.args, **kwargs: P.kwargs) -> abc.Hashable:
        choices = prepare(self._preparer, *args, **kwargs)
        self._client.queue(choices)
        return choices[0].request_id

    return described_as(prepare, call, "Engine", returns=abc.Hashable)


def _immediate(
    method: abc.Callable[Concatenate[CallPreparer, P], T],
) -> abc.Callable[Concatenate["Engine", P], T]:
    def call(self: "Engine", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._preparer, *args, **kwargs)

    return described_as(method, call, "Engine")


def _replica_startup() -> ModuleType:
    try:
        from fnllm.replicas import startup
    except ModuleNotFoundError as error:
        raise InputError(f"replicas need {error.name}: in a clone, pip install '.[ray]'") from None
    return startup


class Engine:
    """Generates from a Hub model or a folder. The options are in docs/engine.md.

    A request's tokens and logprobs depend on nothing else that the engine does. Any thread may call
    it, and concurrent calls share its batches. With `weights`, it starts from a copy of those, and
    `model` may be `load`'s. `weight_version` numbers the weights that it starts from. With a
    `mesh`, its devices share the model, and each of its processes makes the same calls. With
    `data_parallel_size`, replicas on Ray hold the model, and take their steps without being asked.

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
        self._version = WeightVersion(number=check_number("weight_version", weight_version))
        self._client: EngineCoreClient
        replicas, keywords = replica_options.split(keywords)
        arguments = keywords, weights, self.weight_version, mesh
        if replicas.uses_ray:
            self._client, self._preparer = _replica_startup().start(model, replicas, *arguments)
        else:
            self._client, self._preparer = inproc_client.start(model, *arguments)
        info, spec = self._client.info, self._client.info.model
        self.tokenizer, self.kernels = self._preparer.tokenizer, info.kernels
        self.sizing, self.max_model_len = info.sizing, info.sizing.max_model_len
        self.vocab_size = spec.vocab_size
        self.is_encoder_decoder = spec.encoder is not None
        self.labels, self.problem_type = spec.labels, spec.problem_type

    # Their arguments and their docstrings are in calls.py.
    generate = _blocking(CallPreparer.generate)
    chat = _blocking(CallPreparer.chat)
    score = _blocking(CallPreparer.score)
    embed = _blocking(CallPreparer.embed)
    classify = _blocking(CallPreparer.classify)
    submit = _queueing(CallPreparer.submit)
    submit_scoring = _queueing(CallPreparer.submit_scoring)
    submit_pooling = _queueing(CallPreparer.submit_pooling)
    render = _immediate(CallPreparer.render)

    @property
    def generates(self) -> bool:
        return self._preparer.generates

    @generates.setter
    def generates(self, value: bool) -> None:
        """`fnllm verify` has a model with no LM head generate through its embedding."""
        self._preparer.generates = value

    def tokenize(self, prompt: Prompt | Conversation, **keywords: Any) -> list[int]:
        """The `token_ids` of `render`, whose keywords it takes."""
        return self.render(prompt, **keywords).token_ids

    def compile_grammar(self, params: SamplingParams) -> object:
        """Spares `submit` the wait, for as long as the result is held. It waits for no step."""
        constraint = params.structured_outputs
        return constraint and self._preparer.sequence_builder.grammars.get(constraint)

    def read_adapter(self, adapter: hub.ModelName) -> LoraRequest:
        """The adapter as it is now, to give as `adapter=` whatever becomes of its folder."""
        found = self._preparer.lora_registry.get(adapter)
        if found is adapter or not found.version.updates:
            return found
        # Updates find requests by adapter name, so this copy needs another name.
        return dataclasses.replace(found, name=f"{found.name}@{found.version.number}")

    def read_weights(self, model: hub.ModelName) -> Weights:
        """A checkpoint of this model, on the host, for `update_params`. It waits for no step."""
        return self._client.read_weights(model)

    def identity(self, adapter: Adapter = None) -> Identity:
        """By name, the conditions under which a request's result is the same."""
        inputs = self._preparer.identity(self._preparer.adapter(adapter))
        return self._libraries | self._client.identity() | inputs

    def fingerprint(self, adapter: Adapter = None) -> str:
        """A digest of `identity`."""
        return identity.digest(self.identity(adapter))

    def step(self, timeout: float = 0) -> list[Update]:
        """Runs one step, or one burst of them, and returns what is new for `submit`'s requests.

        If all of them wait for prefill workers, it may wait too, for up to `timeout` seconds.
        If all of them wait for token masks, it waits for up to 20 ms.
        With replicas, it waits for their results for up to `timeout` seconds, or else 10 ms.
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
        return self._client.decisions()

    @property
    def steps_by_kernel(self) -> collections.Counter[str]:
        """How many steps have run the "persistent", "cascade" or plain "separate" kernels."""
        return self._client.steps_by_kernel()

    def explain(self, request_id: abc.Hashable, index: int = 0) -> Explanation:
        """Where a request waited and why, what it reused and what it lost, also after `close`."""
        with error_context("request_id"):
            hash(request_id)
        return self._client.explain(request_id, integer(0)("index", index))

    @property
    def shadow_report(self) -> ShadowReport:
        """How the `shadow` option's decisions compare so far. It works after `close`."""
        return self._client.shadow_report()

    @property
    def kv_pool_ratio(self) -> tuple[float, ...]:
        """Each pool's share of the arena's bytes, now."""
        return self._client.kv_pool_ratio()

    @property
    def kv_cache_usage(self) -> tuple[float, ...]:
        """The share of each pool's pages that requests hold, now."""
        return self._client.kv_cache_usage()

    def rebalance(self, ratio: abc.Sequence[float]) -> tuple[float, ...]:
        """Shares the arena among its pools as near to `ratio` as promises allow, and says how.

        It takes a step or more, in which running requests go on; `step` returns what they gave.
        """
        with self._client.lock:
            self._client.require_awake()
            self._client.rebalance(validators.check_ratio("ratio", ratio, len(self.sizing.pages)))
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
        with (client := self._client).lock:
            client.require_no_workers("update_params")
            new = self._version.next(version)
            if adapter is None:
                weights = client.check_weights(params)
                if not continues:
                    client.finish_requests()
                update = functools.partial(client.update_weights, weights, new)
            else:
                lora = self._preparer.lora_registry.put(adapter, params, new)
                update = functools.partial(client.update_adapter, lora, continues)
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
        return self._client.weight_version(self._preparer.adapter(adapter))

    def sleep(self) -> None:
        """Runs all requests to their ends, and frees the KV cache until `wake_up`."""
        with self._client.lock:
            self._client.require_no_workers("sleep")
            self._client.finish_requests()
            self._client.sleep()

    def wake_up(self) -> None:
        """Allocates an empty KV cache again. If there is no room, it raises and sleeps on."""
        self._client.wake_up()

    @property
    def is_sleeping(self) -> bool:
        return self._client.is_sleeping()

    def warm_up(self, *, hidden_states: bool = False) -> None:
        """Compiles every size of step and pins the host tier now, so that no request waits.

        With `hidden_states`, it also compiles the steps that read those.
        """
        self._client.warm_up(boolean("hidden_states", hidden_states))

    def close(self) -> None:
        """Drops every request, frees the weights and the KV cache, and completes the trace."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._client.close(error)

    @property
    def _core(self) -> EngineCore:
        """For tests and experiments."""
        assert isinstance(self._client, inproc_client.InprocClient)
        return self._client.core

    @functools.cached_property
    def _libraries(self) -> Identity:
        return identity.of_libraries()
