"""Phi-3, Phi-3.5 and Phi-4: Llama's layers under fused names, with LongRoPE."""

import dataclasses
import functools
import math

import numpy as np

from fnllm.errors import InputError
from fnllm.models import hf_config, rope, weight_map
from fnllm.models.hf_config import HfConfig, positive
from fnllm.models.layers.attention import Attention
from fnllm.models.layers.mlp import GatedMlp
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.models.weight_map import linear
from fnllm.models.weight_spec import Weights
from fnllm.validation import integer


def _read_config(config: HfConfig) -> Model:
    rope_types = {"longrope": functools.partial(_longrope, config.max_position_embeddings)}
    model = hf_config.decoder(
        config,
        hf_config.attention(config, rotary="partial", rope_types=rope_types),
        lambda _: hf_config.mlp(config),
        window=config.sliding_window,
    )
    rotary = hf_config.rope_parameters(config)
    if rotary.get("rope_type") != "longrope" or rotary["short_factor"] == rotary["long_factor"]:
        return model
    # Past this length transformers rotates every position by the long factors, so that a token's
    # logits would depend on how many follow it.
    return dataclasses.replace(model, context_length=min(model.context_length, _trained(rotary)))


def _longrope(
    longest: int, base: rope.Frequencies, rotary: rope.Parameters
) -> tuple[rope.Frequencies, float]:
    listed = [positive("each short_factor", x) for x in rotary["short_factor"]]
    factors = np.array(listed, np.float32)
    if factors.shape != base.shape:
        raise InputError(f"short_factor has {len(factors)} numbers, but RoPE has {len(base)} pairs")
    stretch = max(rotary.get("factor") or longest / _trained(rotary), 1)
    amplitude = rotary.get("attention_factor") or math.sqrt(1 + math.log(stretch, _trained(rotary)))
    return 1 / (factors * rope.periods(rotary["rope_theta"], len(base))), amplitude


def _trained(rotary: rope.Parameters) -> int:
    name = "original_max_position_embeddings"
    return integer(2)(name, rotary[name])


def _attention(prefix: str, width: int, spec: Attention) -> Weights:
    block, q, kv = f"{prefix}.self_attn", spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    return {
        "qkv": linear(block, {"qkv_proj": q + 2 * kv}, width, bias=False),
        "out": linear(block, {"o_proj": width}, q, bias=False),
    }


_mlp = functools.partial(weight_map.mlp, modules=("gate_up_proj", "down_proj"))
_weight_map = weight_map.decoder({Attention: _attention, GatedMlp: _mlp})
register_family("phi3", Family(_read_config, _weight_map))
