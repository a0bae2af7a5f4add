"""Gemma 2, and Gemma 3's text decoder."""

import dataclasses
from typing import Any

from fnllm.errors import InputError
from fnllm.models import hf_config, weight_map
from fnllm.models.hf_config import HfConfig, positive, soft_cap
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model


def _gemma2(config: HfConfig) -> Model:
    return _gemma(config, soft_cap=soft_cap(config, "attn_logit_softcapping"))


def _gemma3(config: HfConfig) -> Model:
    if config.attn_logit_softcapping is not None:  # transformers would ignore it.
        raise InputError("Gemma 3 has no soft cap on attention, but attn_logit_softcapping is set")
    return _gemma(config, qk_norm=hf_config.rms_norm(config, offset=1.0))


def _gemma(config: HfConfig, **attention: Any) -> Model:
    if config.use_bidirectional_attention:
        raise InputError("bidirectional attention is not supported; the model must be causal")
    scale = positive("query_pre_attn_scalar", config.query_pre_attn_scalar) ** -0.5
    model = hf_config.decoder(
        config,
        hf_config.attention(config, bias=config.attention_bias, score_scale=scale, **attention),
        lambda _: hf_config.mlp(config, act="hidden_activation"),
        window=config.sliding_window,
        norm=hf_config.rms_norm(config, offset=1.0),
        norm_placement="sandwich",
    )
    cap = soft_cap(config, "final_logit_softcapping")
    return dataclasses.replace(model, embedding_scale=model.width**0.5, logit_cap=cap)


_weight_map = weight_map.decoder(norms=weight_map.SANDWICH_NORMS)
register_family("gemma2", Family(_gemma2, _weight_map))
register_family("gemma3_text", Family(_gemma3, _weight_map))
