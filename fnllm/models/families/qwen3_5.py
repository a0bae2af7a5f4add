"""Qwen3.5's text decoder and Qwen3-Next: gated attention among layers of the gated delta rule."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from fnllm.errors import InputError
from fnllm.models import hf_config, weight_map
from fnllm.models.families import qwen3
from fnllm.models.hf_config import HfConfig, size
from fnllm.models.layers.experts import Experts
from fnllm.models.layers.mlp import GatedMlp
from fnllm.models.layers.recurrent import Recurrent
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model
from fnllm.models.weight_map import ModelMap, linear, tensor
from fnllm.models.weight_spec import Weights
from fnllm_kernels import OutputGate, Rule


def _dense(config: HfConfig, experts: Mapping[int, Experts] = {}) -> Model:
    if not getattr(config, "attn_output_gate", True):
        raise InputError("attention without its gate is not supported, but attn_output_gate is off")
    hf_config.require(config, hidden_act=["silu"], output_gate_type=["silu", "swish"])
    sizes = "num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    recurrence = hf_config.recurrence(config, Rule.DELTA, *(f"linear_{name}" for name in sizes))
    norm = hf_config.rms_norm(config, offset=1.0)
    model = hf_config.decoder(
        config,
        # The three axes of its multimodal RoPE agree on text, which leaves the ordinary one.
        hf_config.attention(
            config, bias=config.attention_bias, rotary="partial", gated=True, qk_norm=norm
        ),
        lambda layer: experts.get(layer) or hf_config.mlp(config),
        recurrent=Recurrent(recurrence, OutputGate.NORM_THEN_SILU, norm.eps),
        norm=norm,
    )
    return dataclasses.replace(model, mtp_prefix="mtp.")


def _with_experts(config: HfConfig) -> Model:
    experts = hf_config.experts(config, shared=_shared(config), gates_shared=True)
    return _dense(config, dict.fromkeys(range(size(config, "num_hidden_layers")), experts))


def _next(config: HfConfig) -> Model:
    return _dense(config, qwen3.experts_by_layer(config, shared=_shared(config), gates_shared=True))


def _shared(config: HfConfig) -> GatedMlp:
    return GatedMlp(size(config, "shared_expert_intermediate_size"))


def _delta_net(prefix: str, width: int, spec: Recurrent, by_key_head: bool = False) -> Weights:
    """Qwen3-Next stores the projection `by_key_head`: the first's q, k, v and z, and so on."""
    block, sizes, inner = f"{prefix}.linear_attn", spec.recurrence, spec.inner_width
    parts = {"qkv": sizes.conv_channels, "a": sizes.heads, "b": sizes.heads, "z": inner}
    places = np.r_[: sizes.inputs, spec.columns - inner : spec.columns]
    if by_key_head:
        keys = sizes.groups * sizes.key_dim
        pieces = np.split(places, np.cumsum([keys, keys, inner, sizes.heads, sizes.heads]))
        q, k, v, a, b, z = (x.reshape(sizes.groups, -1) for x in pieces)
        parts = {"qkvz": sizes.conv_channels + inner, "ba": 2 * sizes.heads}
        places = np.r_[np.hstack([q, k, v, z]).ravel(), np.hstack([b, a]).ravel()]
    outputs = {f"in_proj_{name}": rows for name, rows in parts.items()}
    return {
        "in": linear(block, outputs, width, spec.bias, places),
        "recurrence": weight_map.recurrence(block, spec),
        "gate_norm": tensor(f"{block}.norm.weight", sizes.value_dim),
        "out": linear(block, {"out_proj": width}, inner, spec.bias),
    }


def _weight_map(by_key_head: bool) -> ModelMap:
    experts = functools.partial(weight_map.experts, shared="shared_expert")
    delta_net = functools.partial(_delta_net, by_key_head=by_key_head)
    return weight_map.decoder({Recurrent: delta_net, Experts: experts})


register_family("qwen3_5_text", Family(_dense, _weight_map(by_key_head=False)))
register_family("qwen3_5_moe_text", Family(_with_experts, _weight_map(by_key_head=False)))
register_family("qwen3_next", Family(_next, _weight_map(by_key_head=True)))
