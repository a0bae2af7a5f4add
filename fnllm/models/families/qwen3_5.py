"""Qwen3.5's text decoder: gated attention among layers of the gated delta rule."""

import functools

import numpy as np

from fnllm.errors import InputError
from fnllm.models import hf_config, weight_map
from fnllm.models.hf_config import HfConfig, size
from fnllm.models.layers.experts import Experts
from fnllm.models.layers.mlp import GatedMlp
from fnllm.models.layers.recurrent import Recurrent
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.models.weight_map import linear, tensor
from fnllm.models.weight_spec import Weights
from fnllm_kernels import OutputGate, Rule


def _dense(config: HfConfig, experts: Experts | None = None) -> Model:
    if not getattr(config, "attn_output_gate", True):
        raise InputError("attention without its gate is not supported, but attn_output_gate is off")
    hf_config.require(config, hidden_act=["silu"], output_gate_type=["silu", "swish"])
    sizes = "num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    recurrence = hf_config.recurrence(config, Rule.DELTA, *(f"linear_{name}" for name in sizes))
    norm = hf_config.norm(config, offset=1.0)
    return hf_config.decoder(
        config,
        # The three axes of its multimodal RoPE agree on text, which leaves the ordinary one.
        hf_config.attention(
            config, bias=config.attention_bias, rotary="partial", gated=True, qk_norm=norm
        ),
        lambda _: experts or hf_config.mlp(config),
        recurrent=Recurrent(recurrence, OutputGate.NORM_THEN_SILU, norm.eps),
        norm_offset=norm.offset,
    )


def _with_experts(config: HfConfig) -> Model:
    shared = GatedMlp(size(config, "shared_expert_intermediate_size"))
    return _dense(config, hf_config.experts(config, shared=shared, gates_shared=True))


def _delta_net(prefix: str, width: int, spec: Recurrent) -> Weights:
    block, sizes, inner = f"{prefix}.linear_attn", spec.recurrence, spec.inner_width
    parts = {"qkv": sizes.conv_channels, "a": sizes.heads, "b": sizes.heads, "z": inner}
    outputs = {f"in_proj_{name}": rows for name, rows in parts.items()}
    places = np.r_[: sizes.inputs, spec.columns - inner : spec.columns]
    return {
        "in": linear(block, outputs, width, spec.bias, places),
        "recurrence": weight_map.recurrence(block, spec),
        "gate_norm": tensor(f"{block}.norm.weight", sizes.value_dim),
        "out": linear(block, {"out_proj": width}, inner, spec.bias),
    }


_experts = functools.partial(weight_map.experts, shared="shared_expert")
_weight_map = weight_map.decoder({Recurrent: _delta_net, Experts: _experts})
register_family("qwen3_5_text", Family(_dense, _weight_map))
register_family("qwen3_5_moe_text", Family(_with_experts, _weight_map))
