"""What the sweep times: kinds of engine, the features that each gets, and sizes from a seed."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

import fnllm

ADAPTERS = 8
PLAIN, PREFILL = "plain", "one token"


class Size(NamedTuple):
    requests: int
    prompt: int
    output: int

    def __str__(self) -> str:
        return f"{self.requests} x ({self.prompt} in, {self.output} out)"


class RequestKind(NamedTuple):
    """What a request asks for."""

    sampling: Mapping[str, Any] = {}
    task: Literal["generate", "score", "embed"] = "generate"
    adapters: int = 0  # The requests take so many in turn.
    in_rollout: bool = False  # Each is a program to compile, so only a few are timed there.

    @property
    def decodes(self) -> bool:
        return self.task == "generate" and self.sampling.get("max_tokens") != 1


class EngineKind(NamedTuple):
    """An engine. Without a `shape`, it has the one that was drawn."""

    options: Mapping[str, Any] = {}
    features: Mapping[str, RequestKind] = {PLAIN: RequestKind()}
    shape: str | None = None
    layers: Mapping[str, int] = {}  # By platform, where the whole model is too large.


class Draw(NamedTuple):
    shape: str
    sizes: tuple[Size, ...]


def _constrained(**constraint: Any) -> RequestKind:
    """It must be too long to complete, since a grammar decides for itself when EOS may come."""
    return RequestKind({"structured_outputs": constraint, "ignore_eos": False})


_RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "year": {"type": "integer"},
        "kind": {"enum": ["book", "film", "song"]},
    },
    "required": ["name", "year", "kind"],
    "additionalProperties": False,
}
_PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
FEATURES = {
    PLAIN: RequestKind(in_rollout=True),
    PREFILL: RequestKind({"max_tokens": 1}),
    "greedy": RequestKind({"temperature": 0}),
    "top-k, top-p and min-p": RequestKind(
        {"top_k": 50, "top_p": 0.9, "min_p": 0.01}, in_rollout=True
    ),
    "penalties": RequestKind(_PENALTIES, in_rollout=True),
    "logit_bias": RequestKind({"logit_bias": dict.fromkeys(range(200, 300), 1.0)}),
    "5 logprobs": RequestKind({"logprobs": 5}),
    "stop strings": RequestKind({"stop": ["\n\nQuestion:", "</answer>"]}),
    "bad words": RequestKind({"bad_words": ["as an AI", "delve into"]}),
    "JSON schema": _constrained(json={"type": "array", "items": _RECORD, "minItems": 100}),
    "regex": _constrained(regex="[a-z ]{4000}"),
    "score": RequestKind(task="score"),
    "embed": RequestKind(task="embed"),
}
_ALSO_IN_ROLLOUT = {PLAIN: RequestKind(in_rollout=True)}
_STEERING = fnllm.Hook(1, edit=lambda state, position, strength: state + strength, input=0.01)
SETUPS = {
    PLAIN: EngineKind(features=FEATURES),
    "adapter slots": EngineKind(
        {"max_loras": ADAPTERS, "max_lora_rank": 16},
        {"idle": RequestKind(), f"{ADAPTERS} in use": RequestKind(adapters=ADAPTERS)},
    ),
    "n-gram drafts": EngineKind({"speculative_tokens": 3}, _ALSO_IN_ROLLOUT),
    "a hook": EngineKind({"hooks": {"steer": _STEERING}}, _ALSO_IN_ROLLOUT),
    **{f"{x} weights": EngineKind({"quantization": x}) for x in ("fp8", "int8", "int4")},
    "fp8 KV": EngineKind({"kv_cache_dtype": "fp8"}),
    "sliding windows": EngineKind(shape="Gemma-3-1B", layers={"cpu": 6}),
    "delta rule": EngineKind(shape="Qwen3.5-0.8B", layers={"cpu": 4}),
    "Mamba-2": EngineKind(shape="Granite-4.0-H-Micro", layers={"cpu": 6, "gpu": 20}),
    "experts": EngineKind(shape="Qwen3-30B-A3B", layers={"cpu": 1, "gpu": 6}),
    "latent attention": EngineKind(shape="DeepSeek-R1", layers={"cpu": 1, "gpu": 3}),
}
SHAPES = {"cpu": ["SmolLM2-135M"], "gpu": ["Qwen3-0.6B", "Llama-3.2-1B", "Qwen2.5-1.5B"]}
# The least and the most of a small input, and of a large one.
SIZES = {
    "cpu": [(Size(1, 8, 16), Size(3, 64, 32)), (Size(8, 32, 16), Size(24, 96, 32))],
    "gpu": [(Size(1, 16, 64), Size(6, 400, 160)), (Size(40, 64, 64), Size(250, 600, 160))],
}


def draw(platform: str, seed: int) -> Draw:
    rng = np.random.default_rng(seed)
    sizes = (Size(*rng.integers(*ends, endpoint=True).tolist()) for ends in SIZES[platform])
    return Draw(sizes=tuple(sizes), shape=str(rng.choice(SHAPES[platform])))
