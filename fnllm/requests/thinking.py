"""Settles how a request thinks: where its output begins, what masks it, and what parses it.

All of that follows from the prompt's token ids and the `SamplingParams`, so those two still
reproduce a `Completion`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from fnllm.errors import InputError
from fnllm.inputs import thinking_formats
from fnllm.inputs.input_processor import InputProcessor
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.inputs.marked_text import AddedTokens, added_tokens, split_tags
from fnllm.inputs.thinking_formats import ThinkingFormat, ThinkingPhase
from fnllm.requests.detokenizer import prefix_tokens
from fnllm.requests.reasoning_parser import ReasoningParser, ReplyDetokenizer
from fnllm.sampling.params import SamplingParams
from fnllm.structured_output.grammar_compiler import Grammar
from fnllm.structured_output.thinking_matcher import MarkedVocabulary, ThinkingMatcher


class Thinking:
    def __init__(self, prompts: InputProcessor) -> None:
        self._prompts = prompts
        self._decoder: Any = getattr(prompts.tokenizer, "backend_tokenizer", None)

    def start(
        self,
        prompt: list[int],
        params: SamplingParams,
        adapter: LoraRequest | None,
        grammar: Grammar | None,
    ) -> tuple[Grammar | None, Callable[..., ReplyDetokenizer]]:
        """What the whole output must match, and the maker of each choice's detokenizer."""
        format, budget = self._format(adapter), params.thinking_token_budget
        if format is None:
            if budget is not None:
                raise InputError("thinking_token_budget needs a chat template that has thinking")
            return grammar, functools.partial(self._detokenizer, None, ThinkingPhase.ANSWER, False)
        decode = functools.partial(self._decoder.decode, skip_special_tokens=False)
        phase = thinking_formats.phase_after(prompt, format, self._added, decode)
        phase = phase or (ThinkingPhase.ANSWER if grammar else ThinkingPhase.START)
        marked, has_block = format.marked(self._added), phase is not ThinkingPhase.ANSWER
        if self._names(params, format.closing):  # The grammar has the block in it.
            if budget is not None:
                raise InputError("thinking_token_budget cannot go with a grammar of the thinking")
            has_block = False
        hides = has_block and grammar is not None
        # A trace takes a request with a budget for a masked one, even if it has no block.
        if hides or (budget is not None and not grammar):
            has_headers = self._names(params, format.channel)
            headers = () if has_headers else _headers(marked, grammar is not None)
            left = math.inf if budget is None else budget
            matcher = ThinkingMatcher(self._vocabulary, marked, grammar, headers, left, phase)
            grammar = matcher.as_grammar()
        return grammar, functools.partial(self._detokenizer, marked, phase, hides)

    def _format(self, adapter: LoraRequest | None) -> ThinkingFormat | None:
        if (chat := self._prompts.chat) is None:
            return None
        return thinking_formats.detect(chat.template(adapter.template if adapter else None))

    def _names(self, params: SamplingParams, mark: str) -> bool:
        """Whether the request has a grammar in Lark that holds the tag which `mark` begins with."""
        lark = (params.structured_outputs or {}).get("grammar", "")
        tags = split_tags(mark)[:1]
        return any(x in lark or f"<[{self._added.ids.get(x)}]>" in lark for x in tags)

    def _detokenizer(
        self, format: ThinkingFormat | None, phase: ThinkingPhase, hides: bool, *args: Any
    ) -> ReplyDetokenizer:
        parser = ReasoningParser(format, phase) if format else None
        stand_ins = self._added.stand_ins
        return ReplyDetokenizer(*args, stand_ins=stand_ins, parser=parser, hides_reasoning=hides)

    @functools.cached_property
    def _added(self) -> AddedTokens:
        return added_tokens(self._prompts.tokenizer)

    @functools.cached_property
    def _vocabulary(self) -> MarkedVocabulary:
        lead = prefix_tokens(self._decoder)
        return MarkedVocabulary(self._decoder, lead, self._added, self._prompts.vocab_size)


def _headers(format: ThinkingFormat, is_constrained: bool) -> tuple[str, ...]:
    """A free reply may go on with a tool call, whose header only begins like this."""
    if not format.channel:
        return ()
    return format.answer_header, *(() if is_constrained else [f"{format.channel}commentary"])
