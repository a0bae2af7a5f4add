"""Mixtral, and Ministral 3's text decoder. The dense Mistrals are in `llama.py`."""

import functools
import math

from fnllm.arrays import ceil_div
from fnllm.errors import InputError
from fnllm.models import hf_config, weight_map
from fnllm.models.hf_config import HfConfig
from fnllm.models.layers.experts import Experts
from fnllm.models.layers.query_key import QueryScaling
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.validation import integer, number

_MAX_PERIODS = 2**16  # The table of factors has a row for each.


def _mixtral(config: HfConfig) -> Model:
    experts = hf_config.experts(config, "num_local_experts", "intermediate_size")
    attention = hf_config.attention(config)
    return hf_config.decoder(config, attention, lambda _: experts, window=_window(config))


def _ministral3(config: HfConfig) -> Model:
    attention = hf_config.attention(config, query_scaling=_query_scaling(config))
    return hf_config.decoder(
        config, attention, lambda _: hf_config.mlp(config), window=_window(config)
    )


def _window(config: HfConfig) -> int | None:
    if config.sliding_window and hf_config.FULL in (getattr(config, "layer_types", None) or ()):
        raise InputError(  # transformers would ignore the list.
            f"{config.model_type} has its sliding_window in all layers, but layer_types has others"
        )
    return config.sliding_window


def _query_scaling(config: HfConfig) -> QueryScaling | None:
    rope, length = hf_config.rope_parameters(config), hf_config.context_length(config)
    beta = number(0, 1e3)("llama_4_scaling_beta", rope.get("llama_4_scaling_beta") or 0)
    if not beta:
        return None
    name = "original_max_position_embeddings"
    period = integer(ceil_div(length, _MAX_PERIODS))(name, rope.get(name))
    factors = (1 + beta * math.log1p(i) for i in range(ceil_div(length, period)))
    return QueryScaling(period, tuple(factors))


_MODULES = "w1", "w3", "w2"
_ALIASES = {".mlp.": ".block_sparse_moe."} | {
    f".{live}.": f".{stored}."
    for live, stored in zip(weight_map.PROJECTIONS, _MODULES, strict=True)
}
_experts = functools.partial(weight_map.experts, block="block_sparse_moe", modules=_MODULES)
_weight_map = weight_map.decoder({Experts: _experts})
register_family("mixtral", Family(_mixtral, _weight_map, aliases=_ALIASES))
register_family("ministral3", Family(_ministral3))
