"""What a checkpoint says about requests: its tokenizer, its defaults and its EOS tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fnllm import identity
from fnllm.config.options import EngineOptions
from fnllm.identity import Identity
from fnllm.inputs import embedding_config, generation_config
from fnllm.inputs.chat_template import HfTokenizer
from fnllm.inputs.input_processor import find_tokenizer, load_tokenizer
from fnllm.models.checkpoint import hub
from fnllm.models.spec import Model


class CheckpointSettings(NamedTuple):
    tokenizer: HfTokenizer
    defaults: Mapping[str, Any]
    eos_ids: tuple[int, ...]
    message_kwargs: Mapping[str, Any] | None  # If a text to embed becomes a user's message.
    identity: Identity


def read(name: hub.ModelName, model: Model, options: EngineOptions) -> CheckpointSettings:
    """It reads no weights."""
    folder = hub.find(name)
    files = find_tokenizer(folder, options)
    tokenizer = load_tokenizer(files, options.chat_template) if files else None
    defaults, eos_ids = generation_config.read(
        folder, tokenizer, model.vocab_size, sampling=options.generation_config == "auto"
    )
    parts = identity.of_settings(folder, model) | identity.of_tokenizer(files)
    parts["generation_config.json"] = identity.digest([defaults, sorted(eos_ids)])
    message_kwargs = embedding_config.read_template_kwargs(folder) if model.pooling else None
    if message_kwargs is not None:
        parts[hub.SENTENCE_CONFIG] = identity.digest(message_kwargs)
    return CheckpointSettings(tokenizer, defaults, eos_ids, message_kwargs, parts)
