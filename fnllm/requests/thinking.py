"""Settles how a request thinks: where its output begins, what masks it, and what parses it.

All of that follows from the prompt's token ids and the `SamplingParams`, so those two still
reproduce a `Completion`.
"""

import functools
import math
from collections.abc import Callable, Sequence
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
        format, budget = self._format(prompt, adapter), params.thinking_token_budget
        if format is None:
            if budget is not None:
                raise InputError("thinking_token_budget needs a chat template that has thinking")
            return grammar, self._without_parser
        phase = thinking_formats.phase_after(prompt, format, self._added, self._decode)
        phase = phase or (ThinkingPhase.ANSWER if grammar else ThinkingPhase.START)
        added, has_block = self._added, phase is not ThinkingPhase.ANSWER
        if self._grammar_has_tag(params, format.closing):  # The grammar has the block in it.
            if budget is not None:
                raise InputError("thinking_token_budget cannot go with a grammar of the thinking")
            # It may spell the tag with ordinary tokens, so those end the block too.
            added, has_block = added_tokens(self._prompts.tokenizer), False
        marked, hides = format.marked(added), has_block and grammar is not None
        # A trace takes a request with a budget for a masked one, even if it has no block.
        if hides or (budget is not None and not grammar):
            has_headers = self._grammar_has_tag(params, format.channel)
            headers = () if has_headers else _headers(marked, grammar is not None)
            left = math.inf if budget is None else budget
            matcher = ThinkingMatcher(self._vocabulary, marked, grammar, headers, left, phase)
            grammar = matcher.as_grammar()
        parser = functools.partial(ReasoningParser, marked, phase)
        return grammar, lambda *args: ReplyDetokenizer(
            *args, stand_ins=added.stand_ins, parser=parser(), hides_reasoning=hides
        )

    def _without_parser(self, *args: Any) -> ReplyDetokenizer:
        return ReplyDetokenizer(*args, stand_ins=added_tokens(self._prompts.tokenizer).stand_ins)

    def _format(self, prompt: list[int], adapter: LoraRequest | None) -> ThinkingFormat | None:
        """A call may have had a template of its own, of which only its prompt tells."""
        if (chat := self._prompts.chat) is None:
            return None
        template = chat.template(adapter.template if adapter else None)
        return thinking_formats.detect(template) or thinking_formats.opened_by(prompt, self._decode)

    def _decode(self, ids: Sequence[int]) -> str:
        return self._decoder.decode(ids, skip_special_tokens=False)

    def _grammar_has_tag(self, params: SamplingParams, mark: str) -> bool:
        """Whether the request has a grammar or a regex with the tag which `mark` begins with."""
        constraint = params.structured_outputs or {}
        source = constraint.get("grammar") or constraint.get("regex", "")
        tags = split_tags(mark)[:1]
        return any(x in source or f"<[{self._added.ids.get(x)}]>" in source for x in tags)

    @functools.cached_property
    def _added(self) -> AddedTokens:
        """A model that quotes a tag in ordinary tokens, as from a tool's result, thinks on."""
        tags = "".join(x.opening + x.closing for x in thinking_formats.FORMATS)
        return added_tokens(self._prompts.tokenizer).also_marking(tags)

    @functools.cached_property
    def _vocabulary(self) -> MarkedVocabulary:
        lead = prefix_tokens(self._decoder)
        return MarkedVocabulary(self._decoder, lead, self._added, self._prompts.vocab_size)


def _headers(format: ThinkingFormat, is_constrained: bool) -> tuple[str, ...]:
    """A free reply may go on with a tool call, whose header only begins like this."""
    if not format.channel:
        return ()
    return format.answer_header, *(() if is_constrained else [f"{format.channel}commentary"])
