"""DeepSeek-V3, R1 and Kimi K2: latent attention, and experts that are routed by groups."""

import dataclasses
from collections.abc import Callable

import numpy as np

from fnllm.errors import InputError
from fnllm.models import hf_config, rope, weight_map
from fnllm.models.hf_config import HfConfig, size
from fnllm.models.layers.base import Mixer
from fnllm.models.layers.experts import Experts
from fnllm.models.layers.latent_attention import LatentAttention
from fnllm.models.layers.mlp import GatedMlp, Mlp
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.models.weight_map import Places, linear, tensor
from fnllm.models.weight_spec import Weights
from fnllm.validation import boolean, integer, number

MAX_GROUPS = 32  # Routing is unrolled over them.


def _read_config(config: HfConfig) -> Model:
    hf_config.require(
        config, scoring_func=["sigmoid"], topk_method=["noaux_tc"], moe_layer_freq=[1]
    )
    latent = latent_attention(config, rotates=True)
    return decoder(config, lambda _: latent)


def decoder(config: HfConfig, attention: Callable[[str], Mixer]) -> Model:
    """A few dense layers, and then layers of experts."""
    dense = integer(0)("first_k_dense_replace", config.first_k_dense_replace)
    experts = grouped_experts(config, "n_routed_experts")
    model = hf_config.decoder(
        config, attention, lambda i: experts if i >= dense else hf_config.mlp(config)
    )
    # The layers after the last predict further tokens.
    stated = getattr(config, "num_nextn_predict_layers", 1)
    further = integer(0, 64)("num_nextn_predict_layers", stated)
    unused = tuple(f"layers.{len(model.layers) + i}." for i in range(further))
    return dataclasses.replace(model, unused_tensors=unused, mtp_prefix=next(iter(unused), None))


def grouped_experts(config: HfConfig, count_field: str) -> Experts:
    """With shared experts that are as wide as the routed ones."""
    width = integer(0)("n_shared_experts", config.n_shared_experts)
    width *= size(config, "moe_intermediate_size")
    shared = GatedMlp(width, activation=hf_config.activation(config)) if width else None
    return sigmoid_experts(config, count_field, shared)


def sigmoid_experts(
    config: HfConfig, count_field: str, shared: Mlp | None, act: str = "hidden_act"
) -> Experts:
    """They are chosen by sigmoid scores with a bias, from the best groups."""
    count, groups = size(config, count_field), integer(1, MAX_GROUPS)("n_group", config.n_group)
    if count % groups or count < 2 * groups:
        raise InputError(f"n_group ({groups}) must divide the {count} experts into pairs or more")
    return hf_config.experts(
        config,
        count_field,
        shared=shared,
        act=act,
        sigmoid=True,
        normalized=boolean("norm_topk_prob", config.norm_topk_prob),
        gain=number(1e-6, 1e6)("routed_scaling_factor", config.routed_scaling_factor),
        groups=groups,
        kept_groups=integer(1, groups)("topk_group", config.topk_group),
    )


def latent_attention(config: HfConfig, rotates: bool) -> LatentAttention:
    fields = "num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"
    heads, rank, key_dim, rotary_dim = (size(config, name) for name in fields)
    parameters = config.rope_parameters if rotates else {}
    return LatentAttention(
        heads,
        rank,
        key_dim,
        rotary_dim,
        value_dim=size(config, "v_head_dim"),
        query_rank=None if config.q_lora_rank is None else size(config, "q_lora_rank"),
        rope=rope.from_parameters(parameters, rotary_dim) if rotates else None,
        scale=(key_dim + rotary_dim) ** -0.5 * rope.score_gain(parameters),
        bias=bool(config.attention_bias),
        interleaved=rotates and bool(config.rope_interleave),
    )


def latent_attention_map(prefix: str, width: int, spec: LatentAttention) -> Weights:
    def deinterleaved(heads: int, unrotated: int) -> Places:
        """Moves the pairs' first elements ahead of their second ones, in queries and keys alike."""
        rotary = np.arange(spec.rotary_dim)
        rotary = rotary.reshape(2, -1).T.ravel() if spec.interleaved else rotary
        head = np.r_[:unrotated, unrotated + rotary]
        return (np.arange(heads)[:, None] * len(head) + head).ravel()

    block, rank = f"{prefix}.self_attn", spec.query_rank
    queries, key = deinterleaved(spec.heads, spec.key_dim), deinterleaved(1, spec.rank)
    name, first = ("q_a_proj", np.arange(rank)) if rank else ("q_proj", queries)
    latent, places = {"kv_a_proj_with_mqa": len(key)}, np.r_[first, len(first) + key]
    up = spec.heads * (spec.key_dim + spec.value_dim)
    sources: Weights = {
        "in": linear(block, {name: len(first)} | latent, width, spec.bias, places),
        "latent_norm": tensor(f"{block}.kv_a_layernorm.weight", spec.rank),
        "kv_up": tensor(f"{block}.kv_b_proj.weight", up, spec.rank),
        "out": linear(block, {"o_proj": width}, spec.heads * spec.value_dim, spec.bias),
    }
    if rank:
        sources["query_norm"] = tensor(f"{block}.q_a_layernorm.weight", rank)
        sources["query"] = linear(block, {"q_b_proj": len(queries)}, rank, False, queries)
    elif spec.bias:  # `q_proj` has none.
        sources["in"]["bias"] = linear(block, latent, width, True, len(first) + key)["bias"]
    return sources


_weight_map = weight_map.decoder({LatentAttention: latent_attention_map})
# When transformers saves Kimi K2.5, it gives the decoder's layers the vision tower's name.
_FAMILY = Family(_read_config, _weight_map, aliases={"blocks.": "layers."})
register_family("deepseek_v3", _FAMILY)
register_family("kimi_k2", _FAMILY._replace(config_type="deepseek_v3"))
