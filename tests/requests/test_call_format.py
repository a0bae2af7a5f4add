"""What a follower reads must be what the first process has, down to the digest of its calls."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest

from fnllm import SamplingParams
from fnllm.device.pooling import PoolingParams
from fnllm.engine import call_format
from fnllm.inputs.chat_template import ChatTemplate
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.inputs.weight_version import WeightVersion
from fnllm.models.lora.lora_slots import LoraWeights
from fnllm.option_models import declared
from fnllm.requests.core_request import EngineCoreRequest

EVERY_OPTION = {
    **{"max_tokens": 9, "min_tokens": 1, "temperature": 1, "top_k": -1, "top_p": 0.3, "min_p": 0},
    **{"presence_penalty": 1, "frequency_penalty": -0.0, "repetition_penalty": 1.1},
    **{"logit_bias": {9: 1, 3: -0.5}, "bad_words_ids": [[5], [7, 8]], "bad_words": ["cat"]},
    **{"allowed_token_ids": np.array([5, 7]), "truncate_prompt_tokens": -1, "seed": 2**64 - 1},
    **{"n": 3, "stop": "é", "stop_token_ids": [4], "include_stop_str_in_output": True},
    **{"ignore_eos": True, "logprobs": 2, "logprobs_mode": "processed_logprobs"},
    **{"structured_outputs": None, "thinking_token_budget": 0, "hidden_states": [0, -1]},
    **{"hook_inputs": {"a": np.float32([0.1, 2]), "b": None}, "logits_processor_index": 2},
}


def sent(value):
    return json.loads(json.dumps(value))


@pytest.mark.parametrize(
    "fields",
    [
        {"params": SamplingParams(**EVERY_OPTION), "output_token_ids": [3], "deadline": 0.5},
        {"params": SamplingParams(structured_outputs={"json": {"enum": (1.0, 1, None)}})},
        {"params": SamplingParams(), "pooling": PoolingParams("embed", "mean", True, 8)},
    ],
)
def test_a_request_comes_back_as_it_was(fields):
    assert EVERY_OPTION.keys() == declared(SamplingParams).keys()
    request = EngineCoreRequest(request_id=7, prompt=[1, 2], **fields)
    assert repr(call_format.decode_request(sent(call_format.encode_request(request)))) == repr(
        request
    )


def test_an_adapter_comes_back_with_the_weights_of_its_digest():
    weights, template = LoraWeights("d", 4, None, {}), ChatTemplate("{{ x }}", {"eos_token": "e"})
    adapter = LoraRequest("name", 3, weights, WeightVersion(2, 50), template)
    found = call_format.decode_adapter(sent(call_format.encode_adapter(adapter)), {"d": weights})
    assert dataclasses.replace(found, template=template) == adapter
    assert found.weights is weights and found.template.digest == template.digest


def test_arrays_keep_types_that_numpy_lacks():
    arrays = [np.zeros((2, 3), jnp.bfloat16), np.zeros(1, jnp.float8_e4m3fn)]
    empty = call_format.empty_arrays(sent(call_format.array_types(arrays)))
    assert [(x.dtype, x.shape) for x in empty] == [(x.dtype, x.shape) for x in arrays]
