"""Kimi Linear: DeepSeek-V3's blocks among layers of a delta rule with a decay for each channel."""

import functools

import numpy as np

from fnllm.models import hf_config, weight_map
from fnllm.models.families import deepseek_v3
from fnllm.models.hf_config import HfConfig
from fnllm.models.layers.experts import Experts
from fnllm.models.layers.latent_attention import LatentAttention
from fnllm.models.layers.recurrent import Recurrent
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.models.weight_map import WeightSource, linear, tensor
from fnllm.models.weight_spec import Weights
from fnllm.validation import one_of
from fnllm_kernels import OutputGate, Rule


def _read_config(config: HfConfig) -> Model:
    hf_config.require(config, hidden_act=["silu"], mla_use_nope=[True], moe_layer_freq=[1])
    hf_config.require(config, moe_router_activation_func=["sigmoid"], use_grouped_topk=[True])
    sizes = "num_heads", "num_heads", "head_dim", "head_dim", "conv_kernel_dim"
    recurrence = hf_config.recurrence(config, Rule.CHANNEL_DELTA, *(f"linear_{x}" for x in sizes))
    kinds = [
        one_of("dense", "sparse")("each of mlp_layer_types", x) for x in config.mlp_layer_types
    ]
    latent = deepseek_v3.latent_attention(config, rotates=False)
    experts, eps = (
        deepseek_v3.grouped_experts(config, "num_experts"),
        hf_config.rms_norm(config).eps,
    )
    return hf_config.decoder(
        config,
        lambda _: latent,
        lambda i: experts if kinds[i : i + 1] == ["sparse"] else hf_config.mlp(config),
        recurrent=Recurrent(recurrence, OutputGate.NORM_THEN_SIGMOID, eps, rank=recurrence.key_dim),
    )


def _delta_attention(prefix: str, width: int, spec: Recurrent) -> Weights:
    assert spec.rank
    block, sizes, rank, inner = f"{prefix}.self_attn", spec.recurrence, spec.rank, spec.inner_width
    parts = dict.fromkeys("qkv", inner) | {"b": sizes.heads, "f_a": rank, "g_a": rank}
    places = np.r_[: sizes.conv_channels + sizes.heads, spec.columns - 2 * rank : spec.columns]
    taps = {f"{block}.{x}_conv1d.weight": (inner, 1, sizes.conv_width) for x in "qkv"}
    return {
        "in": linear(block, {f"{x}_proj": n for x, n in parts.items()}, width, False, places),
        "decay": tensor(f"{block}.f_b_proj.weight", sizes.decay_channels, rank),
        "gate": tensor(f"{block}.g_b_proj.weight", inner, rank),
        "recurrence": {
            "conv": WeightSource(taps, transposed=True),
            "log_rate": tensor(f"{block}.A_log", 1, 1, sizes.heads, 1),
            "step_bias": tensor(f"{block}.dt_bias", sizes.decay_channels),
        },
        "gate_norm": tensor(f"{block}.o_norm.weight", sizes.value_dim),
        "out": linear(block, {"o_proj": width}, inner, False),
    }


_BLOCKS: dict[type, weight_map.BlockMap] = {
    LatentAttention: deepseek_v3.latent_attention_map,
    Recurrent: _delta_attention,
    Experts: functools.partial(
        weight_map.experts, block="block_sparse_moe", modules=("w1", "w3", "w2")
    ),
}
register_family("kimi_linear", Family(_read_config, weight_map.decoder(_BLOCKS)))
