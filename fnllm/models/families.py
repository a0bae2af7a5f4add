"""A family maps a Hugging Face config to a `Model`."""

import dataclasses
import math
from collections.abc import Callable

from fnllm.errors import InputError
from fnllm.fields import number, one_of
from fnllm.models.decoder import Config, decoder, size
from fnllm.models.spec import Model, Recurrent
from fnllm.models.t5 import t5
from fnllm_kernels import Gate, Recurrence, Rule

_POSITIVE = number(1e-6, 1e12)


def _llama(config: Config) -> Model:
    bias = config.attention_bias
    return decoder(config, mlp_bias=config.mlp_bias, qkv_bias=bias, out_bias=bias)


def _mistral(config: Config) -> Model:
    return decoder(config, window=config.sliding_window)


def _qwen2(config: Config) -> Model:
    return decoder(config, window=config.sliding_window, qkv_bias=True)


def _qwen3(config: Config) -> Model:
    bias = config.attention_bias
    return decoder(config, window=config.sliding_window, qk_norm=True, qkv_bias=bias, out_bias=bias)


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
    if config.num_local_experts:
        raise InputError(
            f"experts are not supported, but num_local_experts is {config.num_local_experts}"
        )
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
    model = decoder(
        config,
        recurrent=Recurrent(recurrence, Gate.SILU_THEN_NORM, *biases),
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


def _qwen3_5(config: Config) -> Model:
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
    )
    return dataclasses.replace(model, norm_offset=1.0)


FAMILIES: dict[str, Callable[[Config], Model]] = {
    "gemma3_text": _gemma3,
    "granitemoehybrid": _granite_hybrid,
    "llama": _llama,
    "ministral": _mistral,
    "mistral": _mistral,
    "mt5": t5,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_5_text": _qwen3_5,
    "t5": t5,
}


def _recurrence(config: Config, rule: Rule, heads: str, groups: str, *others: str) -> Recurrence:
    """Takes the names of the fields that hold a `Recurrence`'s sizes."""
    sizes = Recurrence(rule, *(size(config, name) for name in (heads, groups, *others)))
    if sizes.heads % sizes.groups:
        raise InputError(f"{groups} ({sizes.groups}) must divide {heads} ({sizes.heads})")
    return sizes


def _require(config: Config, **choices: list[str]) -> None:
    """Each field must be unset, or one of its choices."""
    for name, allowed in choices.items():
        if getattr(config, name, None) is not None:
            one_of(*allowed)(name, getattr(config, name))
