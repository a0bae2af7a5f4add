"""GLM-4.5 to 4.7: DeepSeek's experts, with ordinary attention that rotates half of a head."""

from fnllm.models import hf_config
from fnllm.models.families import deepseek_v3
from fnllm.models.hf_config import HfConfig
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.validation import boolean


def _read_config(config: HfConfig) -> Model:
    norm = hf_config.rms_norm(config) if boolean("use_qk_norm", config.use_qk_norm) else None
    bias = boolean("attention_bias", config.attention_bias)
    attention = hf_config.attention(config, rotary="partial", qkv_bias=bias, qk_norm=norm)
    return deepseek_v3.decoder(config, attention)


register_family("glm4_moe", Family(_read_config))
