"""Gemma 4's text decoder: wide global heads, and perhaps shared KV, experts or more embeddings."""

import dataclasses
from typing import Any

from fnllm.errors import InputError
from fnllm.models import hf_config, weight_map
from fnllm.models.hf_config import FULL, HfConfig, size
from fnllm.models.layers.attention import Attention
from fnllm.models.layers.embedding import PerLayerEmbedding
from fnllm.models.layers.experts import NormedExperts
from fnllm.models.layers.mlp import Mlp
from fnllm.models.layers.shared_kv import SharedKvAttention
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.models.weight_map import linear, tensor
from fnllm.models.weight_spec import Weights
from fnllm.validation import boolean, integer

_ACT = "hidden_activation"
_EXPERT_NORMS = {
    "shared_norm": "pre_feedforward_layernorm",
    "shared_post_norm": "post_feedforward_layernorm_1",
    "routed_norm": "pre_feedforward_layernorm_2",
    "routed_post_norm": "post_feedforward_layernorm_2",
}


def _read_config(config: HfConfig) -> Model:
    hf_config.require(config, use_bidirectional_attention=["vision"])  # Text is then causal.
    norm, layers = hf_config.rms_norm(config), size(config, "num_hidden_layers")
    own_kv = layers - integer(0, layers - 1)("num_kv_shared_layers", config.num_kv_shared_layers)
    has_experts = boolean("enable_moe_block", getattr(config, "enable_moe_block", False))

    def attention(kind: str) -> Attention:
        fields: dict[str, Any] = {
            "values_from_keys": kind == FULL and bool(config.attention_k_eq_v)
        }
        fields |= {"qk_norm": norm, "norms_values": True, "score_scale": 1.0}
        own = config.per_layer_config[kind]
        return hf_config.attention(own, bias=config.attention_bias, **fields)(kind)

    def feed_forward(layer: int) -> Mlp | NormedExperts:
        mlp = hf_config.mlp(config, act=_ACT)
        if config.use_double_wide_mlp and layer >= own_kv:
            mlp = dataclasses.replace(mlp, inner_width=2 * mlp.inner_width)
        if not has_experts:
            return mlp
        experts = hf_config.experts(config, shared=mlp, chosen="top_k_experts", act=_ACT)
        return NormedExperts(**vars(dataclasses.replace(experts, gains=True)), norm=norm)

    model = hf_config.decoder(
        config,
        attention,
        feed_forward,
        window=config.sliding_window,
        norm_placement="sandwich",
        feed_forward_placement="post" if has_experts else None,
        embedding=_per_layer_embedding(config),
        output_gain=True,
    )
    cap = hf_config.soft_cap(config, "final_logit_softcapping")
    model = dataclasses.replace(model, embedding_scale=model.width**0.5, logit_cap=cap)
    return _share_kv(model, config.layer_types, own_kv)


def _per_layer_embedding(config: HfConfig) -> PerLayerEmbedding | None:
    if not getattr(config, "hidden_size_per_layer_input", 0):
        return None
    hf_config.require(config, vocab_size_per_layer_input=[config.vocab_size])
    norm, activation = hf_config.rms_norm(config), hf_config.activation(config, _ACT)
    return PerLayerEmbedding(size(config, "hidden_size_per_layer_input"), norm, activation)


def _share_kv(model: Model, kinds: list[str], own_kv: int) -> Model:
    """The layers from `own_kv` on reuse the keys and values of the last one of their kind."""
    groups, sources = sorted(set(kinds[own_kv:])), {x: i for i, x in enumerate(kinds[:own_kv])}
    if missing := set(groups) - sources.keys():
        raise InputError(f"num_kv_shared_layers leaves no layer of type {min(missing)!r} with KV")

    def shared(i: int, mixer: Attention) -> Attention:
        if kinds[i] not in groups or i < sources[kinds[i]]:
            return mixer
        return SharedKvAttention(**vars(mixer), reuses=i >= own_kv, group=groups.index(kinds[i]))

    # Published checkpoints have these for every layer.
    modules = "k_proj", "v_proj", "k_norm"
    unused = (f"layers.{i}.self_attn.{x}." for i in range(own_kv, len(kinds)) for x in modules)
    return dataclasses.replace(hf_config.with_mixers(model, shared), unused_tensors=tuple(unused))


def _experts(prefix: str, width: int, spec: NormedExperts) -> Weights:
    assert spec.shared
    return {
        "router": tensor(f"{prefix}.router.proj.weight", spec.routing.experts, width),
        "router_norm": tensor(f"{prefix}.router.scale", width),
        "expert_gains": tensor(f"{prefix}.router.per_expert_scale", spec.routing.experts),
        "experts": weight_map.routed_experts(prefix, width, spec),
        **weight_map.mlp(prefix, width, spec.shared),
        **{x: tensor(f"{prefix}.{name}.weight", width) for x, name in _EXPERT_NORMS.items()},
    }


def _embedding_block(prefix: str, width: int, spec: PerLayerEmbedding) -> Weights:
    return {
        "embedding_gate": linear(prefix, {"per_layer_input_gate": spec.size}, width, False),
        "embedding_out": linear(prefix, {"per_layer_projection": width}, spec.size, False),
    }


_layers_map = weight_map.decoder(
    {
        SharedKvAttention: weight_map.attention,
        NormedExperts: _experts,
        PerLayerEmbedding: _embedding_block,
    },
    weight_map.SANDWICH_NORMS | {"embedding_post_norm": "post_per_layer_input_norm"},
)


def _weight_map(model: Model) -> Weights:
    sources = _layers_map(model)
    for i, layer in enumerate(sources["layers"]):
        layer["output_gain"] = tensor(f"layers.{i}.layer_scalar", 1)
    if spec := model.layers[0].embedding:
        columns = len(model.layers) * spec.size
        projection = tensor("per_layer_model_projection.weight", columns, model.width)
        sources["per_layer_embedding"] = {
            "table": tensor("embed_tokens_per_layer.weight", model.vocab_size, columns),
            "projection": {"weight": projection},
            "norm": tensor("per_layer_projection_norm.weight", spec.size),
        }
    return sources


_FAMILY = Family(_read_config, _weight_map, expert_layout="stacked")
register_family("gemma4_text", _FAMILY)
register_family("gemma4_unified_text", _FAMILY)  # No experts or per-layer embeddings.
