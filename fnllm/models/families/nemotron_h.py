"""Nemotron-H and Nemotron 3: Mamba-2, attention without RoPE, and MLPs with no gate.

Its checkpoints call each block a layer. Here a mixer and the feed-forward block after it, if there
is one, make a layer.
"""

import dataclasses
import functools
import itertools

from fnllm.errors import InputError
from fnllm.models import hf_config, weight_map
from fnllm.models.families.deepseek_v3 import sigmoid_experts
from fnllm.models.hf_config import FULL, RECURRENT, HfConfig, size
from fnllm.models.layers.attention import Attention
from fnllm.models.layers.base import Mixer, RmsNorm
from fnllm.models.layers.experts import Experts, LatentExperts
from fnllm.models.layers.layer import Layer
from fnllm.models.layers.mlp import Mlp
from fnllm.models.layers.recurrent import Recurrent
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.models.weight_map import BlockMap, linear
from fnllm.models.weight_spec import Weights
from fnllm.validation import boolean
from fnllm_kernels import OutputGate, Rule

_EMBEDDING, _ACT = "embeddings.weight", "mlp_hidden_act"


def _read_config(config: HfConfig) -> Model:
    hf_config.require(config, sliding_window=[None])
    kinds, norm = config.layers_block_type, RmsNorm(hf_config.epsilon(config, "layer_norm_epsilon"))
    mixers: dict[str, Mixer] = {
        FULL: hf_config.attention(config, rotary="none")(FULL),
        RECURRENT: _mamba(config, norm),
    }
    if FULL not in kinds:
        raise InputError("a model with no attention layer is not supported")
    layers: list[Layer] = []
    for i, kind in enumerate(kinds):
        if kind in mixers:
            layers.append(Layer(mixers[kind], None, norm))
        elif not layers or layers[-1].feed_forward:
            raise InputError(f"layer {i} is of type {kind!r}, which must follow attention or Mamba")
        else:
            block = _experts(config) if kind == "moe" else _mlp(config, "intermediate_size")
            layers[-1] = dataclasses.replace(layers[-1], feed_forward=block)
    return Model(
        family=config.model_type,
        vocab_size=size(config, "vocab_size"),
        width=size(config, "hidden_size"),
        layers=tuple(layers),
        tied_head=boolean("tie_word_embeddings", config.tie_word_embeddings),
        context_length=size(config, "max_position_embeddings"),
    )


def _mamba(config: HfConfig, norm: RmsNorm) -> Recurrent:
    hf_config.require(config, mamba_hidden_act=["silu"])
    hf_config.require_unlimited_time_step(config)
    sizes = "mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim", "conv_kernel"
    recurrence = hf_config.recurrence(config, Rule.MAMBA2, *sizes)
    biases = bool(config.use_bias), bool(config.use_conv_bias)
    return Recurrent(recurrence, OutputGate.SILU_THEN_NORM, norm.eps, *biases)


def _mlp(config: HfConfig, width: str) -> Mlp:
    return Mlp(size(config, width), bool(config.mlp_bias), hf_config.activation(config, _ACT))


def _experts(config: HfConfig) -> Experts:
    shared = _mlp(config, "moe_shared_expert_intermediate_size")
    experts = sigmoid_experts(config, "n_routed_experts", shared, _ACT)
    experts = dataclasses.replace(experts, gated=False)
    if config.moe_latent_size is None:
        return experts
    width = size(config, "moe_latent_size")
    return LatentExperts(**vars(experts), latent_width=width, latent_bias=shared.bias)


def _latent_experts(prefix: str, width: int, spec: LatentExperts, block: str) -> Weights:
    name, latent, bias = f"{prefix}.{block}", spec.latent_width, spec.latent_bias
    return weight_map.experts(prefix, width, spec, block) | {
        "experts": weight_map.routed_experts(name, latent, spec),
        "latent_in": linear(name, {"fc1_latent_proj": latent}, width, bias),
        "latent_out": linear(name, {"fc2_latent_proj": width}, latent, bias),
    }


_BLOCKS: dict[type, BlockMap] = {
    Attention: functools.partial(weight_map.attention, block="mixer"),
    Recurrent: functools.partial(weight_map.mamba, block="mixer"),
    Mlp: functools.partial(weight_map.mlp, block="mixer"),
    Experts: functools.partial(weight_map.experts, block="mixer"),
    LatentExperts: functools.partial(_latent_experts, block="mixer"),
}


def _weight_map(model: Model) -> Weights:
    prefixes, norm = (f"layers.{i}" for i in itertools.count()), model.layers[0].norm

    def layer(spec: Layer) -> Weights:
        sources: Weights = {}
        for (name, block), prefix in zip(spec.blocks.items(), prefixes, strict=False):
            sources |= weight_map.norm(f"{name}_norm", f"{prefix}.norm", model.width, norm)
            sources |= _BLOCKS[type(block)](prefix, model.width, block)
        return sources

    return {
        **weight_map.embedding_and_head(model, _EMBEDDING),
        "layers": [layer(x) for x in model.layers],
        **weight_map.norm("final_norm", "norm_f", model.width, norm),
    }


_EMBEDDINGS = _EMBEDDING, "embedding.weight"  # Some releases of transformers saved the second.
register_family("nemotron_h", Family(_read_config, _weight_map, _EMBEDDINGS, prefix="backbone."))
