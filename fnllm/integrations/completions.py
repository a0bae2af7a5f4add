"""Checks completions before they go to a trainer, which has no way to hear of a failed one."""

from collections.abc import Iterable

from fnllm.errors import InputError
from fnllm.outputs import Completion


def require_finished(completions: Iterable[Completion], max_tokens: int | None) -> None:
    """Each must have reached a stop or `max_tokens`, and not an error or the Engine's own limit."""
    for i, x in enumerate(completions):
        if x.finish_reason == "error":
            raise FloatingPointError(f"completion {i}: {x.stop_reason}")
        if x.finish_reason == "length" and len(x.token_ids) < (max_tokens or 0):
            raise InputError(
                f"completion {i} was cut off after {len(x.token_ids)} of {max_tokens} tokens, as "
                f"its prompt has {len(x.prompt_token_ids)}; raise max_model_len"
            )
