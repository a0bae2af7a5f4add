"""GPT-2: learnt positions, LayerNorm and an ungated MLP."""

import dataclasses

from fnllm.models import hf_config, weight_map
from fnllm.models.hf_config import HfConfig, size
from fnllm.models.layers.attention import Attention
from fnllm.models.layers.base import LayerNorm
from fnllm.models.layers.mlp import Mlp
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.models.weight_map import WeightSource, tensor
from fnllm.models.weight_spec import Weights

_EMBEDDING = "wte.weight"


def _read_config(config: HfConfig) -> Model:
    hf_config.require(config, add_cross_attention=[False], num_key_value_heads=[config.n_head])
    inner = size(config, "n_inner") if config.n_inner else 4 * size(config, "n_embd")
    model = hf_config.decoder(
        config,
        hf_config.attention(config, bias=True, rotary="none"),
        lambda _: Mlp(inner, True, hf_config.activation(config, "activation_function")),
        norm=LayerNorm(hf_config.epsilon(config, "layer_norm_epsilon")),
    )

    def scaled(layer: int, mixer: Attention) -> Attention:
        scale = mixer.head_dim**-0.5 if config.scale_attn_weights else 1.0
        depth = layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
        return dataclasses.replace(mixer, score_scale=scale / depth)

    layers = range(len(model.layers))
    masks = tuple(f"h.{i}.attn.{x}" for i in layers for x in ("bias", "masked_bias"))
    model = hf_config.with_mixers(model, scaled)
    return dataclasses.replace(model, learned_positions=True, unused_tensors=masks)


def _conv1d(module: str, outputs: int, inputs: int) -> Weights:
    """A linear layer that is stored as [inputs, outputs]."""
    weight = WeightSource({f"{module}.weight": (inputs, outputs)}, transposed=True)
    return {"weight": weight, "bias": tensor(f"{module}.bias", outputs)}


def _attention(prefix: str, width: int, spec: Attention) -> Weights:
    inner = spec.heads * spec.head_dim
    return {
        "qkv": _conv1d(f"{prefix}.attn.c_attn", 3 * inner, width),
        "out": _conv1d(f"{prefix}.attn.c_proj", width, inner),
    }


def _mlp(prefix: str, width: int, spec: Mlp) -> Weights:
    return {
        "up": _conv1d(f"{prefix}.mlp.c_fc", spec.inner_width, width),
        "down": _conv1d(f"{prefix}.mlp.c_proj", width, spec.inner_width),
    }


_layers_map = weight_map.decoder(
    {Attention: _attention, Mlp: _mlp},
    {"mixer_norm": "ln_1", "mlp_norm": "ln_2"},
    embedding=_EMBEDDING,
    layers="h",
    final_norm="ln_f",
)


def _weight_map(model: Model) -> Weights:
    positions = tensor("wpe.weight", model.context_length, model.width)
    return _layers_map(model) | {"position_embedding": positions}


register_family("gpt2", Family(_read_config, _weight_map, (_EMBEDDING,), prefix="transformer."))
