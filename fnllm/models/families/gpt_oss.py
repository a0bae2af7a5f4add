"""gpt-oss: attention sinks, short windows, and experts with biases and a clamped SwiGLU."""

import dataclasses

from fnllm.models import hf_config, weight_map
from fnllm.models.hf_config import HfConfig, positive
from fnllm.models.layers.experts import Experts
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.models.weight_map import tensor
from fnllm.models.weight_spec import Weights
from fnllm_kernels import ClampedSwiglu


def _read_config(config: HfConfig) -> Model:
    limit = positive("swiglu_limit", getattr(config, "swiglu_limit", 7.0))
    alpha = positive("swiglu_alpha", getattr(config, "swiglu_alpha", 1.702))
    experts = hf_config.experts(config, "num_local_experts", "intermediate_size")
    experts = dataclasses.replace(experts, activation=ClampedSwiglu(limit, alpha), bias=True)
    attention = hf_config.attention(config, bias=config.attention_bias, sinks=True)
    return hf_config.decoder(config, attention, lambda _: experts, window=config.sliding_window)


def _experts(prefix: str, width: int, spec: Experts) -> Weights:
    return {
        "router": tensor(f"{prefix}.mlp.router.weight", spec.routing.experts, width),
        "router_logit_bias": tensor(f"{prefix}.mlp.router.bias", spec.routing.experts),
        "experts": weight_map.routed_experts(f"{prefix}.mlp", width, spec),
    }


_weight_map = weight_map.decoder({Experts: _experts})
register_family("gpt_oss", Family(_read_config, _weight_map, expert_layout="interleaved"))
