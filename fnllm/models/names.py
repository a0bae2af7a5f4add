"""Which of a Hugging Face checkpoint's tensors make each weight."""

import dataclasses

import numpy as np
from jaxtyping import Int

from fnllm.models.spec import Attention, GatedMlp, Model, Recurrent, Weights
from fnllm_kernels import Rule

_NORMS = {"mixer_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
# Here "post_attention" means what it says, and the norm before the MLP has another name.
_NORMS_WITH_POST_NORMS = {
    "mixer_norm": "input_layernorm",
    "mixer_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}


Places = Int[np.ndarray, " rows"]


@dataclasses.dataclass(frozen=True)
class Source:
    """The tensors whose rows make one weight: each one's name and shape."""

    shapes: dict[str, tuple[int, ...]]
    places: Places | None = None  # Where each row goes. None lays them end to end.
    transposed: bool = False  # Whether their rows are the weight's columns.


def sources(model: Model) -> Weights:
    """A `Source` for each weight, by names without the `model.` or `language_model.` prefixes."""
    norms = _NORMS_WITH_POST_NORMS if model.post_norms else _NORMS

    def layer(prefix: str, mixer: Attention | Recurrent, mlp: GatedMlp) -> Weights:
        if isinstance(mixer, Attention):
            mixing = _attention(f"{prefix}.self_attn", model.width, mixer)
        else:
            mixing = _RECURRENT[mixer.recurrence.rule](prefix, model.width, mixer)
        own = {x: Source({f"{prefix}.{name}.weight": (model.width,)}) for x, name in norms.items()}
        return own | mixing | _mlp(prefix, model.width, mlp)

    vocabulary = model.vocab_size, model.width
    layers = enumerate(model.layers)
    return {
        "embedding": Source({"embed_tokens.weight": vocabulary}),
        "layers": [layer(f"layers.{i}", spec.mixer, spec.feed_forward) for i, spec in layers],
        "final_norm": Source({"norm.weight": (model.width,)}),
        **({} if model.tied_head else {"head": Source({"lm_head.weight": vocabulary})}),
    }


def _mlp(prefix: str, width: int, mlp: GatedMlp) -> Weights:
    if mlp.fused:
        block, up, down = "shared_mlp", {"input_linear": 2 * mlp.width}, "output_linear"
    else:
        block, up, down = "mlp", {"gate_proj": mlp.width, "up_proj": mlp.width}, "down_proj"
    return {
        "gate_up": _linear(f"{prefix}.{block}", up, width, mlp.bias),
        "down": _linear(f"{prefix}.{block}", {down: width}, mlp.width, mlp.bias),
    }


def _attention(block: str, width: int, mixer: Attention) -> Weights:
    q, kv, places = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim, None
    if mixer.gated:  # Each head's gate is stored after its query.
        queries = np.arange(q).reshape(mixer.heads, mixer.head_dim)
        places = np.r_[np.hstack([queries, queries + q + 2 * kv]).ravel(), q : q + 2 * kv]
    qkv = {"q_proj": (1 + mixer.gated) * q, "k_proj": kv, "v_proj": kv}
    qk_norm = Source({f"{block}.{name}_norm.weight": (mixer.head_dim,) for name in "qk"})
    return {
        "qkv": _linear(block, qkv, width, mixer.qkv_bias, places),
        **({"qk_norm": qk_norm} if mixer.qk_norm else {}),
        "out": _linear(block, {"o_proj": width}, q, mixer.out_bias),
    }


def _mamba(prefix: str, width: int, mixer: Recurrent) -> Weights:
    """The projection is stored as the gate, v, k, q and the decay."""
    block, sizes = f"{prefix}.mamba", mixer.recurrence
    keys, channels = sizes.groups * sizes.key_dim, sizes.conv_channels
    conv = np.r_[2 * keys : channels, keys : 2 * keys, :keys]
    places = np.r_[_gate_places(mixer), conv, channels : sizes.inputs]
    skip = {"skip": Source({f"{block}.D": (sizes.heads,)})}
    return {
        "in": _linear(block, {"in_proj": len(places)}, width, mixer.bias, places),
        "recurrence": _recurrence(block, mixer, conv) | skip,
        "gate_norm": Source({f"{block}.norm.weight": (mixer.width,)}),
        "out": _linear(block, {"out_proj": width}, mixer.width, mixer.bias),
    }


def _delta_net(prefix: str, width: int, mixer: Recurrent) -> Weights:
    block, sizes = f"{prefix}.linear_attn", mixer.recurrence
    parts = {"qkv": sizes.conv_channels, "a": sizes.heads, "b": sizes.heads, "z": mixer.width}
    outputs = {f"in_proj_{name}": size for name, size in parts.items()}
    places = np.r_[: sizes.inputs, _gate_places(mixer)]
    return {
        "in": _linear(block, outputs, width, mixer.bias, places),
        "recurrence": _recurrence(block, mixer),
        "gate_norm": Source({f"{block}.norm.weight": (sizes.value_dim,)}),
        "out": _linear(block, {"out_proj": width}, mixer.width, mixer.bias),
    }


_RECURRENT = {Rule.MAMBA2: _mamba, Rule.DELTA: _delta_net}


def _recurrence(block: str, mixer: Recurrent, places: Places | None = None) -> Weights:
    sizes, channels = mixer.recurrence, mixer.recurrence.conv_channels
    taps = channels, 1, sizes.conv_width
    conv_bias = Source({f"{block}.conv1d.bias": (channels,)}, places)
    return {
        "conv": Source({f"{block}.conv1d.weight": taps}, places, transposed=True),
        **({"conv_bias": conv_bias} if mixer.conv_bias else {}),
        "log_rate": Source({f"{block}.A_log": (sizes.heads,)}),
        "step_bias": Source({f"{block}.dt_bias": (sizes.decay_channels,)}),
    }


def _gate_places(mixer: Recurrent) -> Places:
    return np.arange(mixer.columns - mixer.width, mixer.columns)


def _linear(
    block: str, outputs: dict[str, int], inputs: int, bias: bool, places: Places | None = None
) -> Weights:
    def source(part: str, *row: int) -> Source:
        return Source({f"{block}.{x}.{part}": (n, *row) for x, n in outputs.items()}, places)

    return {"weight": source("weight", inputs)} | ({"bias": source("bias")} if bias else {})
