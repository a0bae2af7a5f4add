"""Reads the fields of a Hugging Face config that all the families have."""

import itertools
from collections.abc import Mapping
from typing import Any, Literal

from fnllm.errors import InputError
from fnllm.fields import boolean, integer, number, one_of
from fnllm.models import rope
from fnllm.models.spec import Attention, Experts, GatedMlp, LatentAttention, Layer, Model, Recurrent
from fnllm_kernels import Activation

Config = Any  # A `transformers.PreTrainedConfig`, which has filled in the family's defaults.

_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)
_ACTIVATIONS = {"silu": Activation.SILU, "gelu_pytorch_tanh": Activation.GELU_TANH}
_FULL, _SLIDING, _RECURRENT = "full_attention", "sliding_attention", "linear_attention"
_OLD_NAMES = {"attention": _FULL, "mamba": _RECURRENT}


def decoder(
    config: Config,
    *,
    window: int | None = None,
    recurrent: Recurrent | None = None,
    rotary: Literal["whole", "partial", "none"] = "whole",
    activation_field: str = "hidden_act",
    mlp_field: str = "intermediate_size",
    mlp_bias: bool = False,
    fused_mlp: bool = False,
    latent: LatentAttention | None = None,
    experts: Mapping[int, Experts] = {},
    **attention: Any,
) -> Model:
    """`recurrent` is the mixer of the layers without attention. The rest have `latent`, or else
    the usual kind, with the fields in `attention`. `experts` replace some layers' MLPs.
    """
    for name in _SIZES:
        size(config, name)
    kinds = _layer_types(config, window, hybrid=recurrent is not None)
    attending = [kind for kind in dict.fromkeys(kinds) if kind != _RECURRENT]
    mixers: Any = {
        x: latent or _attention(config, x, window, rotary, **attention) for x in attending
    }

    def layer(index: int, kind: str) -> Layer:
        mixer, own = mixers.get(kind, recurrent), activation(config, activation_field)
        mlp = experts.get(index) or GatedMlp(size(config, mlp_field), mlp_bias, own, fused_mlp)
        return Layer(mixer, mlp)

    return Model(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        layers=tuple(itertools.starmap(layer, enumerate(kinds))),
        norm_eps=number(0, 1)("rms_norm_eps", config.rms_norm_eps),
        tied_head=boolean("tie_word_embeddings", config.tie_word_embeddings),
        context_length=max(_context_length(config, kind) for kind in attending),
    )


def size(config: Config, name: str) -> int:
    return integer(1)(name, getattr(config, name))


def activation(config: Config, field: str = "hidden_act") -> Activation:
    return _ACTIVATIONS[one_of(*_ACTIVATIONS)(field, getattr(config, field))]


def _layer_types(config: Config, window: int | None, hybrid: bool) -> list[str]:
    """Where the config lists none, a window holds for every layer."""
    count = config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or [_FULL if window is None else _SLIDING] * count
    kinds = [_OLD_NAMES.get(kind, kind) for kind in kinds]
    if others := set(kinds) - {_FULL, _RECURRENT if hybrid else _SLIDING}:
        raise InputError(f"layers of type {min(others)!r} are not supported")
    if _SLIDING in kinds and window is None:
        raise InputError(f"layer_types has {_SLIDING!r}, but the model has no sliding_window")
    if len(kinds) != count:
        raise InputError(f"layer_types lists {len(kinds)} layers, but num_hidden_layers is {count}")
    if set(kinds) == {_RECURRENT}:
        raise InputError("a model with no attention layer is not supported")
    return kinds


def _attention(
    config: Config, kind: str, window: int | None, rotary: str, **attention: Any
) -> Attention:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise InputError(f"num_key_value_heads ({kv_heads}) must divide the {heads} heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    rotation = None
    if rotary != "none":
        rotation = rope.from_parameters(
            _rope_parameters(config, kind), head_dim, rotary == "partial"
        )
    window = integer(1)("sliding_window", window) if kind == _SLIDING else None
    return Attention(heads, kv_heads, head_dim, rotation, window=window, **attention)


def _rope_parameters(config: Config, kind: str) -> rope.Parameters:
    parameters = getattr(config, "rope_parameters", None) or {}
    return parameters.get(kind, parameters)


def _context_length(config: Config, kind: str) -> int:
    stated, rotary = config.max_position_embeddings, _rope_parameters(config, kind)
    if rotary.get("rope_type") != "yarn":
        return stated
    # Qwen's instructions for long contexts add YaRN and leave the stated maximum alone.
    return max(stated, int(rotary["original_max_position_embeddings"] * rotary["factor"]))
