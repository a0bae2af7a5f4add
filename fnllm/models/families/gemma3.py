"""Gemma 3's text decoder."""

import dataclasses

from fnllm.errors import InputError
from fnllm.models import hf_config, weight_map
from fnllm.models.hf_config import HfConfig, positive
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.validation import number

# Here "post_attention" means what it says, and the norm before the MLP has another name.
_NORMS = {
    "mixer_norm": "input_layernorm",
    "mixer_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}


def _read_config(config: HfConfig) -> Model:
    for name in "attn_logit_softcapping", "final_logit_softcapping":
        if getattr(config, name) is not None:
            raise InputError(f"soft-capping is not supported, but {name} is set")
    if config.use_bidirectional_attention:
        raise InputError("bidirectional attention is not supported; the model must be causal")
    norm = hf_config.norm(config, offset=1.0)
    number(1e-30, 1)("rms_norm_eps", norm.eps)  # The first update is zero, and is normed.
    scale = positive("query_pre_attn_scalar", config.query_pre_attn_scalar) ** -0.5
    model = hf_config.decoder(
        config,
        hf_config.attention(config, bias=config.attention_bias, score_scale=scale, qk_norm=norm),
        lambda _: hf_config.mlp(config, act="hidden_activation"),
        window=config.sliding_window,
        norm_offset=norm.offset,
        norm_placement="sandwich",
    )
    return dataclasses.replace(model, embedding_scale=model.width**0.5)


register_family("gemma3_text", Family(_read_config, weight_map.decoder(norms=_NORMS)))
