"""What the Engine's process and a replica tell each other. Ray pickles it."""

from typing import Any, NamedTuple

import numpy as np

from fnllm.engine.core_client import CoreInfo
from fnllm.identity import Identity
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.models.checkpoint import hub
from fnllm.models.registry import Family
from fnllm.models.spec import Model
from fnllm.requests.core_request import EngineCoreRequest
from fnllm.requests.explanation import Explanation
from fnllm.requests.sequence import StepOutput

ObjectRef = Any  # Of a value in Ray's object store.
Tops = list[dict[int, float]]


class StartArguments(NamedTuple):
    model: hub.ModelName | Model
    keywords: dict[str, Any]
    weights: ObjectRef | None
    weight_version: int
    families: dict[str, Family]
    environment: dict[str, str]  # Defaults for the variables that JAX and the kernels read.
    jax_config: dict[str, Any]
    hides_torch: bool


class Description(NamedTuple):
    """Of a replica that has started."""

    info: CoreInfo
    model_identity: Identity
    input_identity: Identity
    pid: int


class Command(NamedTuple):
    """A call of a method of the replica's `ReportingClient`."""

    method: str
    args: tuple[object, ...]


class StoredAdapter(NamedTuple):
    """An adapter's weights are sent once, and not with every request."""

    without_weights: LoraRequest
    weights: ObjectRef


class Assignment(NamedTuple):
    """Some or all of a request's choices."""

    request: EngineCoreRequest
    adapter: StoredAdapter | None
    keys: dict[int, int]  # By a choice's index, the number by which both sides know its sequence.


class SequenceEnd(NamedTuple):
    """What a sequence has besides its tokens."""

    scores: tuple[list[float], Tops] = ([], [])
    vector: np.ndarray | None = None
    readings: tuple[dict[int, np.ndarray], dict[str, np.ndarray]] = ({}, {})
    never_admitted: bool = False
    explanation: Explanation | None = None


class SequenceReport(NamedTuple):
    """What is new of one sequence. All its tokens have one version of the weights."""

    key: int
    output: StepOutput
    weight_version: int
    weights_replaced: bool
    cached_tokens: int | None
    given_scores: tuple[list[float], Tops] | None  # Of `output_token_ids`, in its first report.
    end: SequenceEnd | None


class ReplicaReport(NamedTuple):
    sequences: list[SequenceReport]
    kv_cache_usage: tuple[float, ...]
