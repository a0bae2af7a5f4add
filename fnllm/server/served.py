"""What is served: the models' names, and the parts of the engine that any thread may use."""

import time

from fnllm.engine import adapters
from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.fields import show
from fnllm.server import tools
from fnllm.server.body import Body, a
from fnllm.server.options import ServerOptions
from fnllm.server.spelling import Spelling
from fnllm.server.wire import ApiError, Json


class Served:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self.name, self.max_choices = options.served_model_name, options.max_choices
        self.max_echo_logprobs = options.max_echo_logprobs
        if self.name in options.lora_modules:
            raise InputError(f"{show(self.name)} names both the model and an adapter")
        # By model name. A client's text is only ever a key of this, and never a path.
        self.adapters = {self.name: None} | {
            name: adapters.find(folder) for name, folder in options.lora_modules.items()
        }
        for adapter in self.adapters.values():
            engine.fingerprint(adapter)  # Which finds a bad adapter now, and reads the weights.
        self.tokenize, self.compile_grammar = engine.tokenize, engine.compile_grammar
        self.max_model_len = engine.max_model_len
        self.vocab_size, self.is_encoder_decoder = engine.vocab_size, engine.is_encoder_decoder
        assert engine.tokenizer is not None
        self.tokenizer, self.decoder = engine.tokenizer, engine.tokenizer.backend_tokenizer
        self.spelling = Spelling(self.decoder)
        self.tool_format = tools.FORMATS.get(options.tool_call_parser) or tools.detect(
            self.tokenizer
        )
        self._created = int(time.time())

    def model_of(self, body: Body) -> str:
        return self._known(body.take("model", a(str), self.name))

    def card(self, name: str) -> Json:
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
