"""The arguments of the calls that the first process sends to its followers, as JSON."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from fnllm.device.pooling import PoolingParams
from fnllm.inputs.chat_template import ChatTemplate
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.inputs.weight_version import WeightVersion
from fnllm.models.lora.lora_slots import LoraWeights
from fnllm.requests.core_request import EngineCoreRequest
from fnllm.sampling.params import SamplingParams
from fnllm.validation import JsonObject

ArrayType = tuple[str, tuple[int, ...]]  # The name of its dtype, and its shape.


def encode_request(request: EngineCoreRequest) -> JsonObject:
    """A follower needs the id only for its trace, and gives no updates."""
    name = (
        request.request_id if type(request.request_id) in (str, int) else repr(request.request_id)
    )
    return vars(request) | {"request_id": name, "params": vars(request.params), "streamed": False}


def decode_request(fields: JsonObject) -> EngineCoreRequest:
    params, pooling = SamplingParams(**fields["params"]), fields["pooling"]
    decoded: JsonObject = {"params": params, "pooling": pooling and PoolingParams(*pooling)}
    return EngineCoreRequest(**fields | decoded)


def encode_adapter(adapter: LoraRequest) -> JsonObject:
    """All but its weights, for which their digest stands."""
    template = adapter.template
    parts = template and (template.chat_template, template.special_tokens, template.token_ids)
    return vars(adapter) | {"weights": adapter.digest, "template": parts}


def decode_adapter(fields: JsonObject, weights_by_digest: dict[str, LoraWeights]) -> LoraRequest:
    return LoraRequest(
        fields["name"],
        fields["number"],
        weights_by_digest[fields["weights"]],
        WeightVersion(*fields["version"]),
        fields["template"] and ChatTemplate(*fields["template"]),
    )


def array_types(tree: PyTree) -> list[ArrayType]:
    return [(x.dtype.name, x.shape) for x in jax.tree.leaves(tree)]


def empty_arrays(types: list[ArrayType]) -> list[np.ndarray]:
    return [np.empty(shape, jnp.dtype(dtype)) for dtype, shape in types]
