"""GPT-NeoX and Pythia: attention and the MLP side by side, and RoPE on part of a head."""

import dataclasses
import functools

import numpy as np

from fnllm.models import hf_config, weight_map
from fnllm.models.hf_config import HfConfig, size
from fnllm.models.layers.attention import Attention
from fnllm.models.layers.base import LayerNorm
from fnllm.models.layers.mlp import Mlp
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.models.weight_map import linear
from fnllm.models.weight_spec import Weights
from fnllm.validation import boolean

_EMBEDDING, _HEAD = "embed_in.weight", "embed_out.weight"


def _read_config(config: HfConfig) -> Model:
    hf_config.require(config, num_key_value_heads=[config.num_attention_heads])
    model = hf_config.decoder(
        config,
        hf_config.attention(config, bias=config.attention_bias, rotary="partial"),
        lambda _: Mlp(size(config, "intermediate_size"), True, hf_config.activation(config)),
        norm=LayerNorm(hf_config.epsilon(config, "layer_norm_eps")),
        parallel=boolean("use_parallel_residual", config.use_parallel_residual),
    )
    layers = range(len(model.layers))
    masks = (f"layers.{i}.attention.{x}" for i in layers for x in ("bias", "masked_bias"))
    return dataclasses.replace(model, unused_tensors=tuple(masks))


def _attention(prefix: str, width: int, spec: Attention) -> Weights:
    """The checkpoint keeps each head's query, key and value together."""
    block, inner = f"{prefix}.attention", spec.heads * spec.head_dim
    places = np.arange(3 * inner).reshape(3, spec.heads, -1).swapaxes(0, 1).ravel()
    return {
        "qkv": linear(block, {"query_key_value": 3 * inner}, width, spec.qkv_bias, places),
        "out": linear(block, {"dense": width}, inner, spec.out_bias),
    }


_mlp = functools.partial(weight_map.mlp, modules=("dense_h_to_4h", "dense_4h_to_h"))
_weight_map = weight_map.decoder(
    {Attention: _attention, Mlp: _mlp},
    embedding=_EMBEDDING,
    final_norm="final_layer_norm",
    head=_HEAD,
)
_FAMILY = Family(
    _read_config, _weight_map, (_EMBEDDING,), _HEAD, "gpt_neox.", aliases={"lm_head.": "embed_out."}
)
register_family("gpt_neox", _FAMILY)
