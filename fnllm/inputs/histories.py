"""Earlier turns of the assistant, in the forms that any family's chat template can read."""

import json
from collections.abc import Mapping
from typing import Any

from fnllm.errors import InputError, error_context

# Clients send the first two. gpt-oss's template reads the third.
REASONING_FIELDS = "reasoning", "reasoning_content", "thinking"


def for_template(
    message: Mapping[str, Any], has_channels: bool, as_text: bool
) -> Mapping[str, Any]:
    """`has_channels` is for gpt-oss, whose template takes no content beside thinking and a call.

    `as_text` is for DeepSeek, whose template takes a call's arguments only as JSON text.
    """
    if message["role"] != "assistant":
        return message
    turn = dict(message)
    if (calls := turn.get("tool_calls")) and as_text:
        turn["tool_calls"] = list(map(_with_text_arguments, calls))
    if given := [turn[x] for x in REASONING_FIELDS if turn.get(x)]:
        if not isinstance(given[0], str) or any(x != given[0] for x in given):
            raise InputError("a message's reasoning must be one text, under any of its names")
        reasoning = given[0]
        if has_channels and calls and turn.get("content"):
            reasoning, turn["content"] = f"{reasoning}\n{turn['content']}", ""
        turn |= dict.fromkeys(REASONING_FIELDS, reasoning)
    return turn


def _with_text_arguments(call: Any) -> Any:
    match call:
        case {"function": {"arguments": Mapping() as arguments} as function}:
            with error_context("a call's arguments are not JSON"):
                text = json.dumps(dict(arguments), ensure_ascii=False)
            return {**call, "function": {**function, "arguments": text}}
    return call
