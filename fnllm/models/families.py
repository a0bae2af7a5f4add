"""A family maps a Hugging Face config and tensor names to a `Model` and its weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

from fnllm.errors import InputError
from fnllm.fields import boolean, integer, number
from fnllm.models import rope
from fnllm.models.spec import Attention, GatedMlp, Layer, Model, Weights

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


@dataclasses.dataclass(frozen=True)
class Source:
    """The tensors that are laid end to end to make one weight: each one's name and shape."""

    shapes: dict[str, tuple[int, ...]]


def _llama(config: Config) -> Model:
    bias = config.attention_bias
    return _dense(config, mlp_bias=config.mlp_bias, qkv_bias=bias, out_bias=bias)


def _qwen2(config: Config) -> Model:
    return _dense(config, qkv_bias=True)


def _qwen3(config: Config) -> Model:
    bias = config.attention_bias
    return _dense(config, qk_norm=True, qkv_bias=bias, out_bias=bias)


FAMILIES: dict[str, Callable[[Config], Model]] = {"llama": _llama, "qwen2": _qwen2, "qwen3": _qwen3}


def _dense(config: Config, mlp_bias: bool = False, **attention: bool) -> Model:
    for name in _SIZES:
        integer(1)(name, getattr(config, name))
    if config.hidden_act != "silu":
        raise InputError(f"hidden_act {config.hidden_act!r} is not supported, only 'silu'")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        raise InputError(f"layers of type {min(others)!r} are not supported")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise InputError(f"num_key_value_heads ({kv_heads}) must divide the {heads} heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    rotary = config.rope_parameters.get("full_attention", config.rope_parameters)
    context = config.max_position_embeddings
    if rotary.get("rope_type") == "yarn":
        # Qwen's instructions for long contexts add YaRN and leave the stated maximum alone.
        context = max(context, int(rotary["original_max_position_embeddings"] * rotary["factor"]))
    mixer = Attention(
        heads, kv_heads, head_dim, rope.from_parameters(rotary, head_dim), **attention
    )
    layer = Layer(mixer, GatedMlp(config.intermediate_size, mlp_bias))
    return Model(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        layers=(layer,) * config.num_hidden_layers,
        norm_eps=number(0, 1)("rms_norm_eps", config.rms_norm_eps),
        tied_head=boolean("tie_word_embeddings", config.tie_word_embeddings),
        context_length=context,
    )


def sources(model: Model) -> Weights:
    """A `Source` for each weight, by names without the `model.` or `language_model.` prefixes."""

    def layer(prefix: str, mixer: Attention, mlp: GatedMlp) -> Weights:
        def norm(size: int, *names: str) -> Source:
            return Source({f"{prefix}.{name}.weight": (size,) for name in names})

        def linear(block: str, inputs: int, bias: bool, **outputs: int) -> Weights:
            rows = {f"{prefix}.{block}.{name}_proj": size for name, size in outputs.items()}
            weight = Source({f"{name}.weight": (size, inputs) for name, size in rows.items()})
            biases = Source({f"{name}.bias": (size,) for name, size in rows.items()})
            return {"weight": weight} | ({"bias": biases} if bias else {})

        q, kv = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
        qk_norm = norm(mixer.head_dim, "self_attn.q_norm", "self_attn.k_norm")
        return {
            "mixer_norm": norm(model.width, "input_layernorm"),
            "qkv": linear("self_attn", model.width, mixer.qkv_bias, q=q, k=kv, v=kv),
            **({"qk_norm": qk_norm} if mixer.qk_norm else {}),
            "out": linear("self_attn", q, mixer.out_bias, o=model.width),
            "mlp_norm": norm(model.width, "post_attention_layernorm"),
            "gate_up": linear("mlp", model.width, mlp.bias, gate=mlp.width, up=mlp.width),
            "down": linear("mlp", mlp.width, mlp.bias, down=model.width),
        }

    vocabulary = model.vocab_size, model.width
    layers = enumerate(model.layers)
    return {
        "embedding": Source({"embed_tokens.weight": vocabulary}),
        "layers": [layer(f"layers.{i}", spec.mixer, spec.feed_forward) for i, spec in layers],
        "final_norm": Source({"norm.weight": (model.width,)}),
        **({} if model.tied_head else {"head": Source({"lm_head.weight": vocabulary})}),
    }
