"""What is served: the models by name, and the calls of the engine that wait for no step."""

import logging
import time
from pathlib import Path
from typing import NamedTuple

from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.inputs import chat_template, lora_registry
from fnllm.server.options import ServerOptions
from fnllm.server.protocol import ApiError
from fnllm.server.token_text import TokenText
from fnllm.server.tool_calls import formats
from fnllm.validation import JsonObject, show

log = logging.getLogger("fnllm")


class ServedModel(NamedTuple):
    """The model that a request names, as it is when the request is read."""

    name: str
    # A loaded adapter goes by its name, so that a request starts under the latest one.
    adapter: lora_registry.LoraRequest | str | None
    template: chat_template.ChatTemplate
    tool_format: formats.Format | None


class ServedModels:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self.name, self.options = options.served_model_name, options
        if self.name in options.lora_modules:
            raise InputError(f"{show(self.name)} names both the model and an adapter")
        # By model name. A client's text is only ever a key of this, and never a path.
        self.adapters: dict[str, Path | str | None] = {self.name: None}
        self.adapters |= {k: lora_registry.find(x) for k, x in options.lora_modules.items()}
        for adapter in self.adapters.values():
            engine.identity(adapter)  # Which finds a bad adapter now, and reads the weights.
        self.render, self.compile_grammar = engine.render, engine.compile_grammar
        self.read_adapter, self.read_weights = engine.read_adapter, engine.read_weights
        self.max_model_len, self.page_size = engine.max_model_len, engine.sizing.page_size
        self.vocab_size, self.is_encoder_decoder = engine.vocab_size, engine.is_encoder_decoder
        self.labels, self.problem_type = engine.labels, engine.problem_type
        assert engine.tokenizer is not None
        self.tokenizer, self.decoder = engine.tokenizer, engine.tokenizer.backend_tokenizer
        self.token_text = TokenText(self.decoder)
        self._tool_format = formats.FORMATS.get(options.tool_call_parser)
        self._created = int(time.time())

    def model(self, name: str | None) -> ServedModel:
        name = self._known(self.name if name is None else name)
        try:
            adapter = self.read_adapter(source) if (source := self.adapters[name]) else None
        except InputError as error:  # Its folder has changed, and the message has the path.
            log.error("%s", error)
            raise ApiError(503, "the adapter cannot be read; the server's log says why") from None
        template = chat_template.of_tokenizer(self.tokenizer).overridden_by(
            adapter.template if adapter else None
        )
        format = self._tool_format or formats.detect(template)
        return ServedModel(name, source if isinstance(source, str) else adapter, template, format)

    def check_loadable(self, name: str) -> None:
        """The engine knows an adapter of `--lora_modules` by its folder, so that is taken too."""
        folders = {k: x for k, x in self.adapters.items() if isinstance(x, Path)}
        if name in (self.name, *folders, *map(str, folders.values())):
            raise InputError(f"{show(name)} names the model, or an adapter of --lora_modules")

    def add_loaded(self, name: str) -> None:
        """Serves an adapter that the engine now has under that name."""
        self.adapters = self.adapters | {name: name}  # Other threads may be reading the old dict.

    def card(self, name: str) -> JsonObject:
        return {
            "id": self._known(name),
            "object": "model",
            "created": self._created,
            "owned_by": "fnllm",
            "parent": None if name == self.name else self.name,
            "max_model_len": self.max_model_len,
        }

    def _known(self, name: str) -> str:
        if name not in self.adapters:
            message = f"there is no model {show(name)}; /v1/models lists them"
            raise ApiError(404, message, "model_not_found")
        return name
