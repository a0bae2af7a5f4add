"""Makes a request's sequences, one for each of its `n` choices, with every option settled."""

import dataclasses
import functools
import math
import random
from collections.abc import Iterable, Mapping
from typing import Any

from fnllm.device.pooling import PoolingParams, needed_tokens
from fnllm.device.user_functions import UserFunctions
from fnllm.errors import InputError
from fnllm.inputs.continuations import ScoredTokens
from fnllm.inputs.input_processor import InputProcessor, RenderedPrompt
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.models.hooks import layer_indices
from fnllm.models.spec import Model
from fnllm.option_models import with_changes
from fnllm.requests.core_request import EngineCoreRequest
from fnllm.requests.detokenizer import prefix_tokens
from fnllm.requests.readings import SequenceReadings
from fnllm.requests.sequence import Sequence
from fnllm.requests.thinking import Thinking
from fnllm.sampling import request_checks
from fnllm.sampling.params import MASKING_OPTIONS, SamplingParams, choice_seed
from fnllm.scheduler.plan import Finish
from fnllm.scheduler.state import Route
from fnllm.structured_output.grammar_compiler import GrammarCompiler
from fnllm.structured_output.token_masker import BadWordMasks, TokenMasker, bad_word_masks
from fnllm.validation import show

# What a sequence takes from its request as it is.
_SHARED_FIELDS = (
    *("request_id", "prompt", "source", "pooling", "chat_template_date", "prompt_index"),
    *("choices", "priority", "cache_salt", "whole_pages", "streamed", "coalesced"),
)


@dataclasses.dataclass
class SequenceBuilder:
    prompts: InputProcessor
    defaults: Mapping[str, Any]
    eos_ids: tuple[int, ...]
    seeds: random.Random
    route: Route
    recomputes: bool
    model: Model
    user: UserFunctions

    def __post_init__(self) -> None:
        tokenizer = self.prompts.tokenizer
        has_encoder = bool(self.prompts.decoder_start)
        self.grammars = GrammarCompiler(
            tokenizer, self.prompts.vocab_size, self.eos_ids, has_encoder
        )
        self._thinking = Thinking(self.prompts)
        self._decoder: Any = getattr(tokenizer, "backend_tokenizer", None)
        self._lead = prefix_tokens(self._decoder) if self._decoder else []

    def build(
        self,
        prompt: RenderedPrompt,
        params: SamplingParams | None,
        adapter: LoraRequest | None,
        output_token_ids: Any = None,
        **fields: Any,
    ) -> list[Sequence]:
        """`fields` are those of `EngineCoreRequest`."""
        source, ids = self.prompts.split(prompt.token_ids)
        p: Any = self._resolve(SamplingParams() if params is None else params, len(ids), adapter)
        p = self._with_processor_index(p, fields.get("prompt_index", 0))
        request = EngineCoreRequest(
            prompt=ids,
            source=source,
            params=with_changes(p, seed=self.seeds.getrandbits(53)) if p.seed is None else p,
            output_token_ids=self._output_ids(output_token_ids, p.max_tokens),
            continues=prompt.continues,
            chat_template_date=prompt.chat_template_date,
            choices=p.n,
            **fields,
        )
        return self.sequences(request, adapter)

    def scored(
        self,
        tokens: ScoredTokens,
        logprobs: int,
        hook_inputs: Any,
        adapter: LoraRequest | None,
        **fields: Any,
    ) -> list[Sequence]:
        """`logprobs` is how many of the likeliest tokens it reports."""
        params = SamplingParams(temperature=0, logprobs=logprobs, hook_inputs=hook_inputs)
        for hook in self.user.code.readers:
            if (params.hook_inputs or {}).get(hook.name) is not None:
                raise InputError(f"scoring returns no output of hook {show(hook.name)}")
        fields |= {"source": tokens.source, "scores_from": tokens.first - 1}
        request = EngineCoreRequest(prompt=tokens.token_ids, params=params, **fields)
        return self.sequences(request, adapter)

    def pooled(
        self,
        prompt: RenderedPrompt,
        pooling: PoolingParams,
        adapter: LoraRequest | None,
        **fields: Any,
    ) -> list[Sequence]:
        ids = needed_tokens(self.model, pooling, prompt.token_ids)
        params = SamplingParams(temperature=0, ignore_eos=True)
        request = EngineCoreRequest(prompt=ids, params=params, pooling=pooling, **fields)
        return self.sequences(request, adapter)

    def sequences(
        self,
        request: EngineCoreRequest,
        adapter: LoraRequest | None,
        indices: Iterable[int] | None = None,
    ) -> list[Sequence]:
        """Of those choices, or of all. They are the same in any engine of this identity."""
        shared = {name: getattr(request, name) for name in _SHARED_FIELDS}
        sequence = functools.partial(Sequence, request=request, adapter=adapter, **shared)
        if request.pooling or request.scores_from is not None:
            # To the scheduler, pooling is a request for one token, so all its prompt is computed.
            only = sequence(
                params=request.params,
                limit=len(request.prompt) + bool(request.pooling),
                scores_from=request.scores_from or 0,
                user_inputs=self.user.inputs(request.params.hook_inputs),
            )
            return [only]
        p: Any = request.params
        grammar = self.grammars.get(p.structured_outputs) if p.structured_outputs else None
        masks = self._masks(p)
        # A grammar has matched the first space too.
        lead = self._lead if request.continues or grammar else []
        lead = [] if grammar and grammar.adds_space else lead
        grammar, detokenizer = self._thinking.start(request.prompt, p, adapter, grammar)
        text = p.stop, p.include_stop_str_in_output, lead, self.prompts.specials_within(p.stop)
        choices = [
            sequence(
                index=index,
                params=with_changes(p, n=1, seed=choice_seed(p.seed, index)),
                limit=len(request.prompt) + p.max_tokens,
                route=self.route,
                recomputes=self.recomputes,
                grammar=grammar,
                bad_words=masks,
                detokenizer=self._decoder and detokenizer(self._decoder, *text),
            )
            for index in (range(p.n) if indices is None else indices)
        ]
        self._add_hooks(choices, p)
        if output := request.output_token_ids:
            finish = self._check_output(choices[0], output)
            for choice in choices:
                _start_from(choice, output, finish)
        return choices

    def _masks(self, params: SamplingParams) -> BadWordMasks | None:
        if not (given := [x for x in MASKING_OPTIONS if getattr(params, x)]):
            return None
        spelled = self.prompts.bad_word_ids(params.bad_words) if params.bad_words else ()
        words, allowed = (*(params.bad_words_ids or ()), *spelled), params.allowed_token_ids
        return bad_word_masks(words, self.prompts.vocab_size, allowed, " with ".join(given))

    def _with_processor_index(self, params: SamplingParams, prompt_index: int) -> SamplingParams:
        if params.logits_processor_index is None and self.user.code.processor:
            return with_changes(params, logits_processor_index=prompt_index)
        if params.logits_processor_index is not None and not self.user.code.processor:
            raise InputError("logits_processor_index has no effect with no logits_processor")
        return params

    def _add_hooks(self, choices: list[Sequence], params: SamplingParams) -> None:
        inputs = self.user.inputs(params.hook_inputs, params.logits_processor_index or 0)
        layers = layer_indices(self.model, params.hidden_states)
        readers = self.user.active_readers(inputs)
        for choice in choices:
            choice.user_inputs = inputs
            if layers or readers:
                choice.readings = SequenceReadings(layers, self.model.width, readers)
            if choice.readings or inputs.edits:  # A prefill worker has no hooks, and sends only KV.
                choice.route = Route.LOCAL

    def _resolve(
        self, params: SamplingParams, length: int, adapter: LoraRequest | None
    ) -> SamplingParams:
        prompts, room = self.prompts, self.prompts.limit - length
        resolved = request_checks.resolve(params, self.defaults, prompts.vocab_size, room)
        # Special tokens never show in the text, so a stop string that names one stands for its id.
        stops = [*resolved.stop_token_ids, *prompts.special_ids(resolved.stop)]
        if adapter and adapter.template and self._decoder and not resolved.ignore_eos:
            eos = adapter.template.special_tokens.get("eos_token", "")
            stops += [x for x in prompts.special_ids([eos]) if x not in self.eos_ids]
        return with_changes(resolved, stop_token_ids=tuple(dict.fromkeys(stops)))

    def _output_ids(self, ids: Any, max_tokens: int) -> list[int]:
        if ids is None:
            return []
        if isinstance(ids, str):
            raise InputError("output_token_ids must be a list of token ids, not text")
        if hasattr(ids, "__len__"):
            if len(ids) > max_tokens:
                limit = f"max_tokens, or what max_model_len leaves, is {max_tokens}"
                raise InputError(f"output_token_ids has {len(ids)} tokens, but {limit}")
            if not len(ids):
                return []
        return request_checks.token_ids(
            "output_token_ids", ids, self.prompts.vocab_size, max_tokens
        )

    def _check_output(self, choice: Sequence, output: list[int]) -> Finish:
        """Refuses tokens that the request could not have gone on from. Says if they end it."""
        params = choice.params
        stops = {*params.stop_token_ids, *(() if params.ignore_eos else self.eos_ids)}
        if early := [i for i, x in enumerate(output[:-1]) if x in stops]:
            raise InputError(f"output_token_ids goes on after the stop token at index {early[0]}")
        if choice.grammar:
            token_masker = TokenMasker(choice.grammar, params.stop_token_ids)
            for i, token in enumerate(output):
                if not token_masker.allows(token):
                    rule = "structured_outputs" if params.structured_outputs else "the budget"
                    raise InputError(f"output_token_ids leaves {rule} at index {i}")
                token_masker.advance(i + 1, [token])
        if output[-1] in stops:
            return Finish.STOP
        return Finish.LENGTH if len(output) == params.max_tokens else Finish.NOT_YET


def _start_from(choice: Sequence, output: list[int], finish: Finish) -> None:
    """Its updates will have only what an earlier stream of these tokens had not shown."""
    text, params = choice.detokenizer, choice.params
    if text:
        # The text of an output's last token is read with its finish.
        for i, token in enumerate(output[:-1] if finish else output):
            choice.token_ids.append(token)
            text.advance(choice.token_ids, may_stop=i >= params.min_tokens, last=False)
            if text.stopped_by and i + 1 < len(output):
                raise InputError(f"output_token_ids goes on after the stop at index {i}")
        finish = Finish.STOP if text.stopped_by else finish
        text.take()
    choice.token_ids, choice.given_output, choice.reported = list(output), len(output), len(output)
    choice.logprobs, choice.top_logprobs = [math.nan] * len(output), [{} for _ in output]
    choice.route, choice.given_finish = Route.LOCAL, finish  # A prefill worker gives no scores.
    if finish:
        choice.limit = choice.start_length
