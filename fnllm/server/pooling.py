"""OpenAI's `/v1/embeddings` and vLLM's `/classify`: their requests and their replies."""

import base64
import dataclasses
import time
from collections.abc import Callable, Hashable

import numpy as np

from fnllm import identity
from fnllm.engine import submission
from fnllm.engine.engine import Engine
from fnllm.errors import InputError, error_context
from fnllm.identity import Identity
from fnllm.outputs import Update
from fnllm.requests.sequence import Sequence
from fnllm.server import callers, completions, protocol, tokenization
from fnllm.server.callers import Caller
from fnllm.server.generation import request_id
from fnllm.server.reply_queue import ReplyQueue
from fnllm.server.served_models import ServedModel, ServedModels
from fnllm.validation import JsonObject


@dataclasses.dataclass(frozen=True)
class PoolingRequest:
    id: str
    model: ServedModel
    caller: Caller
    prompts: list[list[int]]
    options: JsonObject  # Of `submit_pooling`.
    write: Callable[[np.ndarray], JsonObject]  # An item's own fields.

    @property
    def num_choices(self) -> int:
        return len(self.prompts)

    def output_queue(self, page_size: int) -> ReplyQueue:
        ids: dict[Hashable, int] = {request_id(self.id, i): i for i in range(len(self.prompts))}
        return ReplyQueue(ids, reuse_unit=1 if self.caller.is_named else page_size)

    def sequences(self, engine: Engine, queue: ReplyQueue) -> list[Sequence]:
        prepare, sequences = submission.preparer(engine), []
        shared: JsonObject = self.options | {"adapter": self.model.adapter}
        shared["cache_salt"] = self.caller.cache_salt
        shared["reuse_whole_pages"] = not self.caller.is_named
        for name, i in queue.prompts.items():
            sequences += prepare.submit_pooling(self.prompts[i], request_id=name, **shared)
        return submission.as_one_request(sequences, self.num_choices)

    def identity(self, engine: Engine) -> Identity:
        return engine.identity(self.model.adapter)

    def reply(self, parts: Identity, updates: dict[int, Update], cached_tokens: int) -> bytes:
        tokens = sum(map(len, self.prompts))
        is_void = any(x.weights_replaced for x in updates.values())
        usage: JsonObject = {"prompt_tokens": tokens, "total_tokens": tokens}
        head = {"id": self.id, "object": "list", "created": int(time.time())}
        head["model"] = self.model.name
        head["system_fingerprint"] = None if is_void else f"fp_{identity.digest(parts)}"
        head["usage"] = usage | {"prompt_tokens_details": {"cached_tokens": cached_tokens}}
        # An item at a time, since the encoder holds the interpreter's lock throughout.
        items = ({"index": i} | self.write(np.asarray(x.vector)) for i, x in updates.items())
        data = b",".join(map(protocol.encode, items))
        return b'%b,"data":[%b]}' % (protocol.encode(head)[:-1], data)


def read_embedding(served: ServedModels, api_key: int, fields: JsonObject) -> PoolingRequest:
    body = protocol.EmbeddingFields.take(fields)

    def write(vector: np.ndarray) -> JsonObject:
        if body.encoding_format == "float":
            return {"object": "embedding", "embedding": vector.tolist()}
        encoded = base64.b64encode(vector.astype("<f4").tobytes())
        return {"object": "embedding", "embedding": encoded.decode()}

    return _read(served, api_key, fields, write, task="embed", dimensions=body.dimensions)


def read_classification(served: ServedModels, api_key: int, fields: JsonObject) -> PoolingRequest:
    body = protocol.ClassifyFields.take(fields)

    def write(logits: np.ndarray) -> JsonObject:
        probs = _activation(logits, served.problem_type) if body.use_activation else logits
        label = served.labels[logits.argmax()]
        return {"label": label, "probs": probs.tolist(), "num_classes": len(logits)}

    return _read(served, api_key, fields, write, task="classify")


def _read(
    served: ServedModels,
    api_key: int,
    fields: JsonObject,
    write: Callable[[np.ndarray], JsonObject],
    **options: object,
) -> PoolingRequest:
    is_chat = fields.get("messages") is not None
    body = (protocol.PoolingConversation if is_chat else protocol.PoolingInput).read(fields)
    model, caller = served.model(body.model), callers.read(api_key, body)
    if isinstance(body, protocol.Conversation):
        prompts = [tokenization.render_chat(served, model, body, generates=False).token_ids]
    else:
        inputs = completions.listed("input", body.input)
        if len(inputs) > (most := served.options.max_pending_choices):
            raise InputError(f"input has {len(inputs)} items, and the queue holds {most}")
        prompts = []
        for i, x in enumerate(inputs):
            with error_context(f"input[{i}]" if len(inputs) > 1 else "input"):
                prompts.append(served.render(x, adapter=model.adapter, generates=False).token_ids)
    options["priority"] = body.priority
    return PoolingRequest(caller.reply_id("pool"), model, caller, prompts, options, write)


def _activation(logits: np.ndarray, problem_type: str | None) -> np.ndarray:
    """The rule of vLLM and of transformers' pipeline."""
    x = logits.astype(np.float64)
    if problem_type == "regression":
        return x
    is_sigmoid = problem_type == "multi_label_classification" or len(x) == 1
    return np.exp(x - (np.logaddexp(x, 0) if is_sigmoid else np.logaddexp.reduce(x)))
