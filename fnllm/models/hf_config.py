"""Reads the fields of a Hugging Face config that most families have."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

from fnllm.errors import InputError
from fnllm.models import rope
from fnllm.models.layers.attention import Attention
from fnllm.models.layers.base import FeedForward, Mixer, Norm, RmsNorm
from fnllm.models.layers.experts import Experts
from fnllm.models.layers.layer import Layer
from fnllm.models.layers.mlp import GatedMlp, Mlp
from fnllm.models.spec import Model
from fnllm.validation import boolean, integer, number, one_of
from fnllm_kernels import Activation, Recurrence, Routing, Rule

HfConfig = Any  # A `transformers.PreTrainedConfig`, which has filled in the family's defaults.

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
MAX_EXPERTS, MAX_CHOSEN = 4096, 64  # Routing is unrolled over the chosen experts.

_SIZES = "vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings"
_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], Activation.SILU),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], Activation.GELU_TANH),
    "gelu": Activation.GELU,
    "relu": Activation.RELU,
    "relu2": Activation.RELU2,
}
_OLD_NAMES = {"attention": FULL, "mamba": RECURRENT}

positive = number(1e-6, 1e12)


def decoder(
    config: HfConfig,
    attention: Callable[[str], Mixer],
    feed_forward: Callable[[int], FeedForward],
    *,
    window: int | None = None,
    recurrent: Mixer | None = None,
    norm: Norm | None = None,
    **fields: Any,
) -> Model:
    """A decoder-only model.

    Args:
      attention: Gives the mixer of a type of layer, `FULL` or `SLIDING`.
      feed_forward: Gives the block of a layer, by its index.
      window: If the config lists no types of layers, a window makes all of them `SLIDING`.
      recurrent: The mixer of the layers without attention.
      norm: By default an RMS norm with the config's `rms_norm_eps`.
      **fields: Further ones of `Layer`.
    """
    for name in _SIZES:
        size(config, name)
    kinds = _layer_types(config, window, hybrid=recurrent is not None)
    mixers = {
        x: recurrent if recurrent and x == RECURRENT else attention(x) for x in dict.fromkeys(kinds)
    }
    norm = norm or rms_norm(config)
    if fields.get("norm_placement", "pre") != "pre":
        number(1e-30, 1)("rms_norm_eps", norm.eps)  # The first update is zero, and is normed.
    return Model(
        family=config.model_type,
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        layers=tuple(
            Layer(mixers[x], feed_forward(i), norm, **fields) for i, x in enumerate(kinds)
        ),
        tied_head=boolean("tie_word_embeddings", config.tie_word_embeddings),
        context_length=max(context_length(config, x) for x in mixers if x != RECURRENT),
    )


def with_mixers(model: Model, change: Callable[[int, Any], Mixer]) -> Model:
    """`change` gives each layer's mixer, from its index and the mixer that it has."""
    layers = (dataclasses.replace(x, mixer=change(i, x.mixer)) for i, x in enumerate(model.layers))
    return dataclasses.replace(model, layers=tuple(layers))


def attention(
    config: HfConfig,
    *,
    bias: bool = False,
    rotary: Literal["whole", "partial", "none"] = "whole",
    rope_types: Mapping[str, rope.Scaling] = {},
    **fields: Any,
) -> Callable[[str], Attention]:
    """The attention of each type of layer. `fields` are further ones of `Attention`."""

    def of_type(layer_type: str) -> Attention:
        heads = size(config, "num_attention_heads")
        kv_heads = integer(1)("num_key_value_heads", getattr(config, "num_key_value_heads", heads))
        if heads % kv_heads:
            raise InputError(f"num_key_value_heads ({kv_heads}) must divide the {heads} heads")
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        parameters, rotation = rope_parameters(config, layer_type), None
        if rotary != "none":
            rotation = rope.from_parameters(parameters, head_dim, rotary == "partial", rope_types)
        window = size(config, "sliding_window") if layer_type == SLIDING else None
        options: dict[str, Any] = {"qkv_bias": bias, "out_bias": bias, **fields}
        return Attention(heads, kv_heads, head_dim, rotation, window=window, **options)

    return of_type


def mlp(
    config: HfConfig, width: str = "intermediate_size", act: str = "hidden_act", bias: bool = False
) -> GatedMlp:
    return GatedMlp(size(config, width), bias, activation(config, act))


def experts(
    config: HfConfig,
    count: str = "num_experts",
    width: str = "moe_intermediate_size",
    shared: Mlp | None = None,
    *,
    chosen: str = "num_experts_per_tok",
    act: str = "hidden_act",
    **routing: Any,
) -> Experts:
    """`routing` has further fields of `Routing`."""
    total = integer(1, MAX_EXPERTS)(count, getattr(config, count))
    eligible = total // routing.get("groups", 1) * routing.get("kept_groups", 1)
    most = min(eligible, MAX_CHOSEN)
    router = Routing(total, integer(1, most)(chosen, getattr(config, chosen)), **routing)
    return Experts(router, size(config, width), total, shared, activation(config, act))


def recurrence(config: HfConfig, rule: Rule, heads: str, groups: str, *others: str) -> Recurrence:
    """Takes the names of the fields that hold a `Recurrence`'s sizes."""
    sizes = Recurrence(rule, *(size(config, name) for name in (heads, groups, *others)))
    if sizes.heads % sizes.groups:
        raise InputError(f"{groups} ({sizes.groups}) must divide {heads} ({sizes.heads})")
    return sizes


def rms_norm(config: HfConfig, offset: float = 0.0) -> RmsNorm:
    return RmsNorm(epsilon(config, "rms_norm_eps"), offset)


def epsilon(config: HfConfig, name: str) -> float:
    return number(0, 1)(name, getattr(config, name))


def soft_cap(config: HfConfig, name: str) -> float | None:
    return None if getattr(config, name) is None else positive(name, getattr(config, name))


def require_unlimited_time_step(config: HfConfig) -> None:
    limit = getattr(config, "time_step_limit", None)
    if limit and tuple(limit) != (0, math.inf):
        raise InputError(
            f"a limit on the time step is not supported, but time_step_limit is {limit}"
        )


def size(config: HfConfig, name: str) -> int:
    return integer(1)(name, getattr(config, name))


def activation(config: HfConfig, field: str = "hidden_act") -> Activation:
    return _ACTIVATIONS[one_of(*_ACTIVATIONS)(field, getattr(config, field))]


def require(config: HfConfig, **choices: list[object]) -> None:
    """Each field must be unset, or one of its choices."""
    for name, allowed in choices.items():
        if getattr(config, name, None) is not None:
            one_of(*allowed)(name, getattr(config, name))


def rope_parameters(config: HfConfig, layer_type: str = FULL) -> rope.Parameters:
    parameters = getattr(config, "rope_parameters", None) or {}
    return parameters.get(layer_type, parameters)


def _layer_types(config: HfConfig, window: int | None, hybrid: bool) -> list[str]:
    count = config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or [FULL if window is None else SLIDING] * count
    kinds = [_OLD_NAMES.get(kind, kind) for kind in kinds]
    if others := set(kinds) - {FULL, RECURRENT if hybrid else SLIDING}:
        raise InputError(f"layers of type {min(others)!r} are not supported")
    if SLIDING in kinds and window is None:
        raise InputError(f"layer_types has {SLIDING!r}, but the model has no sliding_window")
    if len(kinds) != count:
        raise InputError(f"layer_types lists {len(kinds)} layers, but num_hidden_layers is {count}")
    if set(kinds) == {RECURRENT}:
        raise InputError("a model with no attention layer is not supported")
    return kinds


def context_length(config: HfConfig, layer_type: str = FULL) -> int:
    stated, rotary = size(config, "max_position_embeddings"), rope_parameters(config, layer_type)
    if rotary.get("rope_type") != "yarn":
        return stated
    # Qwen's instructions for long contexts add YaRN and leave the stated maximum alone.
    return max(stated, int(rotary["original_max_position_embeddings"] * rotary["factor"]))
