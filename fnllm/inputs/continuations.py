"""Joins a context and a continuation into one sequence to score."""

from typing import Any, NamedTuple

from fnllm.errors import InputError
from fnllm.inputs.input_processor import InputProcessor, is_conversation
from fnllm.inputs.lora_registry import LoraRequest


class ScoredTokens(NamedTuple):
    source: list[int]  # The encoder's input, if the model has one.
    token_ids: list[int]
    first: int = 1  # The first of those that is scored.


def to_score(
    prompts: InputProcessor,
    sequence: Any,
    context: Any,
    source: Any,
    adapter: LoraRequest | None,
    tools: Any = None,
    keywords: Any = None,
) -> ScoredTokens:
    """Text is tokenised whole. A token that spans the join counts as the continuation's."""

    def render(prompt: Any, is_closed: bool = False, suffix: str = "") -> list[int]:
        if not is_conversation(prompt):
            return prompts.render(prompt, tools, keywords, adapter, to_extend=False).token_ids
        own = {**(keywords or {}), "add_generation_prompt": False} if is_closed else keywords
        return prompts.render_chat(prompt, tools, own, adapter, False, suffix=suffix).token_ids

    if (source is None) == bool(prompts.decoder_start):
        raise InputError("sources must be given for an encoder-decoder model, and for no other")
    if context is None:
        whole = _checked(prompts, prompts.decoder_start + render(sequence, is_closed=True))
        return ScoredTokens([] if source is None else prompts.encode(source), whole)
    if source is not None:
        raise InputError("an encoder-decoder model takes sources, and no contexts")
    start = render(context)
    if is_conversation(sequence):
        if not is_conversation(context):
            raise InputError("a continuation can be messages only if its context is")
        whole = render([*context, *sequence], is_closed=True)
    elif isinstance(sequence, str) and isinstance(context, str):
        whole = render(context + sequence)
    elif isinstance(sequence, str) and is_conversation(context):
        whole = render(context, suffix=sequence)
    else:
        whole = _checked(prompts, start + prompts.encode_continuation(sequence))
    pairs = enumerate(zip(start, whole, strict=False))
    first = next((i for i, (x, y) in pairs if x != y), min(len(start), len(whole)))
    if first == len(whole):
        raise InputError("continuation is empty")
    if not first:
        raise InputError("the continuation changes its context's first token, which has no score")
    return ScoredTokens([], whole, first)


def _checked(prompts: InputProcessor, ids: list[int]) -> list[int]:
    return prompts.encode(ids, to_extend=False)
