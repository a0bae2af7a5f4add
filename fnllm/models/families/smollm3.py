"""SmolLM3: Llama, with no RoPE in some layers."""

import dataclasses

from fnllm.errors import InputError
from fnllm.models import hf_config
from fnllm.models.hf_config import HfConfig
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model


def _read_config(config: HfConfig) -> Model:
    model = hf_config.decoder(
        config,
        hf_config.attention(config, bias=config.attention_bias),
        lambda _: hf_config.mlp(config, bias=config.mlp_bias),
        window=config.sliding_window if config.use_sliding_window else None,
    )
    has_rope = config.no_rope_layers  # Despite its name, 1 is a layer with RoPE.
    if len(has_rope) < len(model.layers):
        raise InputError(f"no_rope_layers lists {len(has_rope)} of {len(model.layers)} layers")
    return hf_config.with_mixers(
        model, lambda i, x: x if has_rope[i] else dataclasses.replace(x, rope=None)
    )


register_family("smollm3", Family(_read_config))
