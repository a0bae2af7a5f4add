"""Llama, and Mistral and Qwen2, which differ from it in biases and a window."""

import functools

from fnllm.models import hf_config
from fnllm.models.hf_config import HfConfig
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model


def _llama(config: HfConfig) -> Model:
    attention = hf_config.attention(config, bias=config.attention_bias)
    return hf_config.decoder(
        config, attention, lambda _: hf_config.mlp(config, bias=config.mlp_bias)
    )


def _with_window(config: HfConfig, qkv_bias: bool = False) -> Model:
    attention = hf_config.attention(config, qkv_bias=qkv_bias)
    return hf_config.decoder(
        config, attention, lambda _: hf_config.mlp(config), window=config.sliding_window
    )


register_family("llama", Family(_llama))
register_family("mistral", Family(_with_window))
register_family("ministral", Family(_with_window))
register_family("qwen2", Family(functools.partial(_with_window, qkv_bias=True)))
