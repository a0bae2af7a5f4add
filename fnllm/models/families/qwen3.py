"""Qwen3, dense and with experts."""

from collections.abc import Mapping
from typing import Any

from fnllm.models import hf_config
from fnllm.models.hf_config import HfConfig, size
from fnllm.models.layers.experts import Experts
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.validation import boolean, integer


def _dense(config: HfConfig, experts: Mapping[int, Experts] = {}) -> Model:
    return hf_config.decoder(
        config,
        hf_config.attention(config, bias=config.attention_bias, qk_norm=hf_config.rms_norm(config)),
        lambda layer: experts.get(layer) or hf_config.mlp(config),
        window=config.sliding_window,
    )


def _with_experts(config: HfConfig) -> Model:
    return _dense(config, experts_by_layer(config))


def experts_by_layer(config: HfConfig, **fields: Any) -> dict[int, Experts]:
    """The other layers are dense. `fields` are for `hf_config.experts`."""
    if integer(0)("num_experts", config.num_experts) == 0:
        return {}
    normalized = boolean("norm_topk_prob", config.norm_topk_prob)
    experts = hf_config.experts(config, normalized=normalized, **fields)
    step = size(config, "decoder_sparse_step")
    sparse = set(range(step - 1, size(config, "num_hidden_layers"), step))
    return dict.fromkeys(sparse - set(config.mlp_only_layers), experts)


register_family("qwen3", Family(_dense))
register_family("qwen3_moe", Family(_with_experts))
