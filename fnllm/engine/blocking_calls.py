"""What `generate`, `score` and `embed` share: prepare every item, and then run them all."""

import functools
import os
from collections import abc
from typing import Any

from fnllm.engine.core_client import EngineCoreClient
from fnllm.errors import InputError
from fnllm.inputs.input_processor import is_conversation
from fnllm.inputs.lora_registry import LoraRegistry, LoraRequest
from fnllm.requests.sequence import Sequence
from fnllm.validation import as_list, is_number, one_each

# From an item's index, its adapter and its request's id to its sequences.
Prepare = abc.Callable[[int, LoraRequest | None, abc.Hashable], list[Sequence]]


def run(
    client: EngineCoreClient,
    registry: LoraRegistry,
    prepare: Prepare,
    items: list[Any],
    adapter: object,
    progress: bool | None,
) -> list[Sequence]:
    """A bad item raises before any is started, and is named if there are several."""
    # Within one call a name means one adapter, even if its folder changes meanwhile.
    once: abc.Callable[..., LoraRequest] = functools.cache(registry.get)
    sequences = []
    for i, name in enumerate(one_each("adapters", adapter, items)):
        try:
            read = once if isinstance(name, str | os.PathLike) else registry.get
            sequences += prepare(i, None if name is None else read(name), next(client.ids))
        except InputError as error:
            raise InputError(f"item {i}: {error}" if len(items) > 1 else str(error)) from None
    client.run([x for x in sequences if x.limit > 1], progress)  # One token alone has no score.
    return sequences


def listed(name: str, prompts: object) -> list[Any]:
    """One text or one conversation needs no list around it."""
    is_one = isinstance(prompts, str) or is_conversation(prompts)
    return [prompts] if is_one else as_list(name, prompts)


def prompt_for_each(name: str, prompts: object, items: list[Any]) -> abc.Sequence[Any]:
    """Takes None or one prompt in any form for all the items, or a prompt for each."""
    if prompts is None or isinstance(prompts, str) or is_conversation(prompts):
        return [prompts] * len(items)
    each = as_list(name, prompts)
    return [each] * len(items) if each and is_number(each[0]) else one_each(name, each, items)


def require_finite(sequences: list[Sequence]) -> None:
    for i, x in enumerate(sequences):
        if x.completion and x.completion.finish_reason == "error":
            raise FloatingPointError(f"sequence {i}: {x.completion.stop_reason}")
