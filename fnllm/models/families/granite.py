"""Granite 4.0-H: attention among Mamba-2 layers, with or without experts."""

import dataclasses
import functools

from fnllm.models import hf_config, weight_map
from fnllm.models.hf_config import HfConfig, positive
from fnllm.models.layers.experts import Experts
from fnllm.models.layers.mlp import GatedMlp
from fnllm.models.layers.recurrent import Recurrent
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.models.weight_map import tensor
from fnllm.models.weight_spec import Weights
from fnllm_kernels import OutputGate, Rule

_mlp = functools.partial(
    weight_map.mlp, block="shared_mlp", modules=("input_linear", "output_linear")
)


def _read_config(config: HfConfig) -> Model:
    hf_config.require_unlimited_time_step(config)
    hf_config.require(
        config,
        hidden_act=["silu"],
        normalization_function=["rmsnorm"],
        position_embedding_type=["nope", "rope"],
    )
    sizes = "n_heads", "n_groups", "d_state", "d_head", "d_conv"
    recurrence = hf_config.recurrence(config, Rule.MAMBA2, *(f"mamba_{name}" for name in sizes))
    biases = bool(config.mamba_proj_bias), bool(config.mamba_conv_bias)
    shared, experts = hf_config.mlp(config, "shared_intermediate_size"), None
    if config.num_local_experts:
        experts = hf_config.experts(config, "num_local_experts", "intermediate_size", shared)
    attention = hf_config.attention(
        config,
        bias=config.attention_bias,
        rotary="whole" if config.position_embedding_type == "rope" else "none",
        score_scale=positive("attention_multiplier", config.attention_multiplier),
    )
    model = hf_config.decoder(
        config,
        attention,
        lambda _: experts or shared,
        recurrent=Recurrent(
            recurrence, OutputGate.SILU_THEN_NORM, hf_config.rms_norm(config).eps, *biases
        ),
        update_gain=positive("residual_multiplier", config.residual_multiplier),
    )
    return dataclasses.replace(
        model,
        embedding_scale=positive("embedding_multiplier", config.embedding_multiplier),
        logit_gain=1 / positive("logits_scaling", config.logits_scaling),
    )


def _experts(prefix: str, width: int, spec: Experts) -> Weights:
    assert spec.shared
    block, count, inner = f"{prefix}.block_sparse_moe", spec.routing.experts, spec.inner_width
    return _mlp(prefix, width, spec.shared) | {
        "router": tensor(f"{block}.router.layer.weight", count, width),
        "experts": {
            "gate_up": tensor(f"{block}.input_linear.weight", count, 2 * inner, width),
            "down": tensor(f"{block}.output_linear.weight", count, width, inner),
        },
    }


_weight_map = weight_map.decoder({Recurrent: weight_map.mamba, GatedMlp: _mlp, Experts: _experts})
register_family("granitemoehybrid", Family(_read_config, _weight_map))
