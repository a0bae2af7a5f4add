"""OLMo 2 and 3: norms after the blocks, and over all the queries and all the keys."""

import dataclasses

from fnllm.models import hf_config, weight_map
from fnllm.models.hf_config import HfConfig
from fnllm.models.layers.attention import Attention
from fnllm.models.layers.query_key import FullQkNorm
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model


def _read_config(config: HfConfig) -> Model:
    def attention(kind: str) -> Attention:
        plain = hf_config.attention(config, bias=config.attention_bias)(kind)
        norm = FullQkNorm(hf_config.rms_norm(config), plain.heads, plain.kv_heads)
        return dataclasses.replace(plain, full_qk_norm=norm)

    window = config.sliding_window if config.model_type == "olmo3" else None
    return hf_config.decoder(
        config, attention, lambda _: hf_config.mlp(config), window=window, norm_placement="post"
    )


_FAMILY = Family(_read_config, weight_map.decoder(norms=weight_map.SANDWICH_NORMS))
register_family("olmo2", _FAMILY)
register_family("olmo3", _FAMILY)
