"""A family maps a Hugging Face config to a `Model`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from fnllm.errors import InputError
from fnllm.fields import boolean, integer, number, one_of
from fnllm.models.families import blocks
from fnllm.models.families.decoder import Config, decoder, size
from fnllm.models.families.t5 import t5
from fnllm.models.spec import GatedMlp, Model, Recurrent
from fnllm_kernels import Gate, Recurrence, Rule

_POSITIVE = number(1e-6, 1e12)


def _llama(config: Config) -> Model:
    bias = config.attention_bias
    return decoder(config, mlp_bias=config.mlp_bias, qkv_bias=bias, out_bias=bias)


def _mistral(config: Config) -> Model:
    return decoder(config, window=config.sliding_window)


def _qwen2(config: Config) -> Model:
    return decoder(config, window=config.sliding_window, qkv_bias=True)


def _qwen3(config: Config, **more: Any) -> Model:
    more |= dict.fromkeys(["qkv_bias", "out_bias"], config.attention_bias)
    return decoder(config, window=config.sliding_window, qk_norm=True, **more)


def _qwen3_moe(config: Config) -> Model:
    if integer(0)("num_experts", config.num_experts) == 0:
        return _qwen3(config)
    normalized = boolean("norm_topk_prob", config.norm_topk_prob)
    own = blocks.experts(config, "qwen", normalized=normalized)
    step = size(config, "decoder_sparse_step")
    sparse = set(_layers(config)[step - 1 :: step]) - set(config.mlp_only_layers)
    return _qwen3(config, experts=dict.fromkeys(sparse, own))


def _deepseek_v3(config: Config) -> Model:
    _require(config, scoring_func=["sigmoid"], topk_method=["noaux_tc"], moe_layer_freq=[1])
    sparse = _layers(config)[integer(0)("first_k_dense_replace", config.first_k_dense_replace) :]
    experts = dict.fromkeys(sparse, blocks.grouped_experts(config, "deepseek"))
    model = decoder(config, latent=blocks.latent(config, rotates=True), experts=experts)
    further = integer(0, 64)(
        "num_nextn_predict_layers", getattr(config, "num_nextn_predict_layers", 1)
    )
    return dataclasses.replace(model, unused_layers=further)


def _kimi_linear(config: Config) -> Model:
    _require(config, hidden_act=["silu"], mla_use_nope=[True], moe_layer_freq=[1])
    _require(config, moe_router_activation_func=["sigmoid"], use_grouped_topk=[True])
    fields = "num_heads", "num_heads", "head_dim", "head_dim", "conv_kernel_dim"
    recurrence = _recurrence(config, Rule.CHANNEL_DELTA, *(f"linear_{name}" for name in fields))
    kinds = [
        one_of("dense", "sparse")("each of mlp_layer_types", x) for x in config.mlp_layer_types
    ]
    sparse = [i for i, kind in enumerate(kinds) if kind == "sparse"]
    return decoder(
        config,
        recurrent=Recurrent(recurrence, Gate.NORM_THEN_SIGMOID, rank=recurrence.key_dim),
        latent=blocks.latent(config, rotates=False),
        experts=dict.fromkeys(sparse, blocks.grouped_experts(config, "kimi")),
    )


def _gemma3(config: Config) -> Model:
    for name in "attn_logit_softcapping", "final_logit_softcapping":
        if getattr(config, name) is not None:
            raise InputError(f"soft-capping is not supported, but {name} is set")
    if config.use_bidirectional_attention:
        raise InputError("bidirectional attention is not supported; the model must be causal")
    model = decoder(
        config,
        activation_field="hidden_activation",
        window=config.sliding_window,
        score_scale=_POSITIVE("query_pre_attn_scalar", config.query_pre_attn_scalar) ** -0.5,
        qk_norm=True,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )
    number(1e-30, 1)("rms_norm_eps", model.norm_eps)  # The first update is zero, and is normed.
    scale = model.width**0.5
    return dataclasses.replace(model, embedding_scale=scale, norm_offset=1.0, post_norms=True)


def _granite_hybrid(config: Config) -> Model:
    limit = getattr(config, "time_step_limit", None)
    if limit and tuple(limit) != (0, math.inf):
        raise InputError(
            f"a limit on the time step is not supported, but time_step_limit is {limit}"
        )
    _require(
        config,
        hidden_act=["silu"],
        normalization_function=["rmsnorm"],
        position_embedding_type=["nope", "rope"],
    )
    fields = "n_heads", "n_groups", "d_state", "d_head", "d_conv"
    recurrence = _recurrence(config, Rule.MAMBA2, *(f"mamba_{name}" for name in fields))
    biases = bool(config.mamba_proj_bias), bool(config.mamba_conv_bias)
    experts = {}
    if config.num_local_experts:
        shared = GatedMlp(size(config, "shared_intermediate_size"), fused=True)
        own = blocks.experts(config, "granite", "num_local_experts", "intermediate_size", shared)
        experts = dict.fromkeys(_layers(config), own)
    model = decoder(
        config,
        recurrent=Recurrent(recurrence, Gate.SILU_THEN_NORM, *biases),
        experts=experts,
        rotary="whole" if config.position_embedding_type == "rope" else "none",
        mlp_field="shared_intermediate_size",
        fused_mlp=True,
        score_scale=_POSITIVE("attention_multiplier", config.attention_multiplier),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )
    return dataclasses.replace(
        model,
        embedding_scale=_POSITIVE("embedding_multiplier", config.embedding_multiplier),
        update_gain=_POSITIVE("residual_multiplier", config.residual_multiplier),
        logit_gain=1 / _POSITIVE("logits_scaling", config.logits_scaling),
    )


def _qwen3_5(config: Config, **more: Any) -> Model:
    if not getattr(config, "attn_output_gate", True):
        raise InputError("attention without its gate is not supported, but attn_output_gate is off")
    _require(config, hidden_act=["silu"], output_gate_type=["silu", "swish"])
    fields = "num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    recurrence = _recurrence(config, Rule.DELTA, *(f"linear_{name}" for name in fields))
    # The three axes of its multimodal RoPE agree on text, which leaves the ordinary one.
    model = decoder(
        config,
        recurrent=Recurrent(recurrence, Gate.NORM_THEN_SILU),
        rotary="partial",
        gated=True,
        qk_norm=True,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        **more,
    )
    return dataclasses.replace(model, norm_offset=1.0)


def _qwen3_5_moe(config: Config) -> Model:
    shared = GatedMlp(size(config, "shared_expert_intermediate_size"))
    own = blocks.experts(config, "qwen", shared=shared, gates_shared=True)
    return _qwen3_5(config, experts=dict.fromkeys(_layers(config), own))


FAMILIES: dict[str, Callable[[Config], Model]] = {
    "deepseek_v3": _deepseek_v3,
    "gemma3_text": _gemma3,
    "granitemoehybrid": _granite_hybrid,
    "kimi_linear": _kimi_linear,
    "llama": _llama,
    "ministral": _mistral,
    "mistral": _mistral,
    "mt5": t5,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_5_moe_text": _qwen3_5_moe,
    "qwen3_5_text": _qwen3_5,
    "qwen3_moe": _qwen3_moe,
    "t5": t5,
}


def _layers(config: Config) -> range:
    return range(size(config, "num_hidden_layers"))


def _recurrence(config: Config, rule: Rule, heads: str, groups: str, *others: str) -> Recurrence:
    """Takes the names of the fields that hold a `Recurrence`'s sizes."""
    sizes = Recurrence(rule, *(size(config, name) for name in (heads, groups, *others)))
    if sizes.heads % sizes.groups:
        raise InputError(f"{groups} ({sizes.groups}) must divide {heads} ({sizes.heads})")
    return sizes


def _require(config: Config, **choices: list[Any]) -> None:
    """Each field must be unset, or one of its choices."""
    for name, allowed in choices.items():
        if getattr(config, name, None) is not None:
            one_of(*allowed)(name, getattr(config, name))
