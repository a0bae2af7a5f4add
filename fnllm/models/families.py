"""A family maps a Hugging Face config to a `Model`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from fnllm.errors import InputError
from fnllm.fields import boolean, integer, number, one_of
from fnllm.models import rope
from fnllm.models.spec import Attention, GatedMlp, Layer, Model
from fnllm_kernels import Activation

Config = Any  # A `transformers.PreTrainedConfig`, which has filled in the family's defaults.

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)
_ACTIVATIONS = {"silu": Activation.SILU, "gelu_pytorch_tanh": Activation.GELU_TANH}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def _llama(config: Config) -> Model:
    bias = config.attention_bias
    return _dense(config, mlp_bias=config.mlp_bias, qkv_bias=bias, out_bias=bias)


def _mistral(config: Config) -> Model:
    return _dense(config, window=config.sliding_window)


def _qwen2(config: Config) -> Model:
    return _dense(config, window=config.sliding_window, qkv_bias=True)


def _qwen3(config: Config) -> Model:
    bias = config.attention_bias
    return _dense(config, window=config.sliding_window, qk_norm=True, qkv_bias=bias, out_bias=bias)


def _gemma3(config: Config) -> Model:
    for name in "attn_logit_softcapping", "final_logit_softcapping":
        if getattr(config, name) is not None:
            raise InputError(f"soft-capping is not supported, but {name} is set")
    if config.use_bidirectional_attention:
        raise InputError("bidirectional attention is not supported; the model must be causal")
    model = _dense(
        config,
        activation_field="hidden_activation",
        window=config.sliding_window,
        score_scale=number(1e-6, 1e12)("query_pre_attn_scalar", config.query_pre_attn_scalar)
        ** -0.5,
        qk_norm=True,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )
    number(1e-30, 1)("rms_norm_eps", model.norm_eps)  # The first update is zero, and is normed.
    scale = model.width**0.5
    return dataclasses.replace(model, embedding_scale=scale, norm_offset=1.0, post_norms=True)


FAMILIES: dict[str, Callable[[Config], Model]] = {
    "gemma3_text": _gemma3,
    "llama": _llama,
    "ministral": _mistral,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}


def _dense(
    config: Config,
    *,
    window: int | None = None,
    activation_field: str = "hidden_act",
    mlp_bias: bool = False,
    **attention: Any,
) -> Model:
    for name in _SIZES:
        integer(1)(name, getattr(config, name))
    activation = one_of(*_ACTIVATIONS)(activation_field, getattr(config, activation_field))
    mlp = GatedMlp(config.intermediate_size, mlp_bias, _ACTIVATIONS[activation])
    kinds = _layer_types(config, window)
    layers = {x: Layer(_mixer(config, x, window, **attention), mlp) for x in dict.fromkeys(kinds)}
    return Model(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        layers=tuple(layers[kind] for kind in kinds),
        norm_eps=number(0, 1)("rms_norm_eps", config.rms_norm_eps),
        tied_head=boolean("tie_word_embeddings", config.tie_word_embeddings),
        context_length=max(_context_length(config, kind) for kind in layers),
    )


def _layer_types(config: Config, window: int | None) -> list[str]:
    """Where the config lists none, a window holds for every layer."""
    count = config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or [_FULL if window is None else _SLIDING] * count
    if others := set(kinds) - {_FULL, _SLIDING}:
        raise InputError(f"layers of type {min(others)!r} are not supported")
    if _SLIDING in kinds and window is None:
        raise InputError(f"layer_types has {_SLIDING!r}, but the model has no sliding_window")
    if len(kinds) != count:
        raise InputError(f"layer_types lists {len(kinds)} layers, but num_hidden_layers is {count}")
    return kinds


def _mixer(config: Config, kind: str, window: int | None, **attention: Any) -> Attention:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise InputError(f"num_key_value_heads ({kv_heads}) must divide the {heads} heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    rotation = rope.from_parameters(_rope_parameters(config, kind), head_dim)
    window = integer(1)("sliding_window", window) if kind == _SLIDING else None
    return Attention(heads, kv_heads, head_dim, rotation, window=window, **attention)


def _rope_parameters(config: Config, kind: str) -> rope.Parameters:
    return config.rope_parameters.get(kind, config.rope_parameters)


def _context_length(config: Config, kind: str) -> int:
    stated, rotary = config.max_position_embeddings, _rope_parameters(config, kind)
    if rotary.get("rope_type") != "yarn":
        return stated
    # Qwen's instructions for long contexts add YaRN and leave the stated maximum alone.
    return max(stated, int(rotary["original_max_position_embeddings"] * rotary["factor"]))
