"""Which of a Hugging Face checkpoint's tensors make each weight."""

import dataclasses

import numpy as np
from jaxtyping import Int

from fnllm.models.spec import Attention, GatedMlp, Layer, Model, Recurrent, ReluMlp, Weights
from fnllm_kernels import Rule

_NORMS = {"mixer_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
# Here "post_attention" means what it says, and the norm before the MLP has another name.
_NORMS_WITH_POST_NORMS = {
    "mixer_norm": "input_layernorm",
    "mixer_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}

# T5's original weights have a bias for cross attention, which no implementation reads.
_UNUSED = "inv_freq", "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"

Places = Int[np.ndarray, " rows"]


@dataclasses.dataclass(frozen=True)
class Source:
    """The tensors whose rows make one weight: each one's name and shape."""

    shapes: dict[str, tuple[int, ...]]
    places: Places | None = None  # Where each row goes. None lays them end to end.
    transposed: bool = False  # Whether their rows are the weight's columns.

    def rows(self, name: str) -> slice | Places:
        """Where that tensor's rows go."""
        counts = [shape[0] for shape in self.shapes.values()]
        start = sum(counts[: list(self.shapes).index(name)])
        rows = slice(start, start + self.shapes[name][0])
        return rows if self.places is None else self.places[rows]


def sources(model: Model) -> Weights:
    """A `Source` for each weight, by names without the `model.` or `language_model.` prefixes."""
    vocabulary = model.vocab_size, model.width
    if model.encoder:
        stacks = {"encoder": _t5_stack("encoder", model.encoder)} | _t5_stack("decoder", model)
    else:
        stacks = _stack(model)
    return {
        "embedding": Source({embedding_names(model)[0]: vocabulary}),
        **stacks,
        **({} if model.tied_head else {"head": Source({"lm_head.weight": vocabulary})}),
    }


def embedding_names(model: Model) -> tuple[str, ...]:
    """The name that `sources` uses, and then the others that a checkpoint may have for it."""
    if model.encoder:
        return "shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
    return ("embed_tokens.weight",)


def needs_a_place(model: Model, name: str) -> bool:
    """Whether to leave this tensor out would be to run another model than the checkpoint's."""
    stacks = ("encoder.", "decoder.") if model.encoder else "layers."
    return name.startswith(stacks) and not name.endswith(_UNUSED)


def _stack(model: Model) -> Weights:
    norms = _NORMS_WITH_POST_NORMS if model.post_norms else _NORMS

    def layer(prefix: str, spec: Layer) -> Weights:
        mixer, mlp = spec.mixer, spec.feed_forward
        assert isinstance(mlp, GatedMlp)
        if isinstance(mixer, Attention):
            mixing = _attention(f"{prefix}.self_attn", model.width, mixer)
        else:
            mixing = _RECURRENT[mixer.recurrence.rule](prefix, model.width, mixer)
        own = {x: Source({f"{prefix}.{name}.weight": (model.width,)}) for x, name in norms.items()}
        return own | mixing | _mlp(prefix, model.width, mlp)

    return {
        "layers": [layer(f"layers.{i}", spec) for i, spec in enumerate(model.layers)],
        "final_norm": Source({"norm.weight": (model.width,)}),
    }


def _t5_stack(stack: str, model: Model) -> Weights:
    bias, table = model.position_bias, "block.0.layer.0.SelfAttention.relative_attention_bias"
    assert bias
    layers = enumerate(model.layers)
    return {
        "position_bias": Source({f"{stack}.{table}.weight": (bias.buckets, bias.heads)}),
        "layers": [_t5_layer(f"{stack}.block.{i}.layer", model.width, x) for i, x in layers],
        "final_norm": Source({f"{stack}.final_layer_norm.weight": (model.width,)}),
    }


def _t5_layer(prefix: str, width: int, spec: Layer) -> Weights:
    """Its blocks are numbered, so cross attention moves the feed-forward from 1 to 2."""
    assert isinstance(spec.mixer, Attention)
    inner, hidden = spec.mixer.heads * spec.mixer.head_dim, spec.feed_forward.width
    last = 2 if spec.cross else 1

    def norm(block: int) -> Source:
        return Source({f"{prefix}.{block}.layer_norm.weight": (width,)})

    def linear(block: str, parts: str, outputs: int, inputs: int) -> Weights:
        return _linear(f"{prefix}.{block}", dict.fromkeys(parts.split(), outputs), inputs, False)

    cross = {
        "cross_norm": norm(1),
        "cross_q": linear("1.EncDecAttention", "q", inner, width),
        "cross_kv": linear("1.EncDecAttention", "k v", inner, width),
        "cross_out": linear("1.EncDecAttention", "o", width, inner),
    }
    up, parts = ("up", "wi") if isinstance(spec.feed_forward, ReluMlp) else ("gate_up", "wi_0 wi_1")
    return {
        "mixer_norm": norm(0),
        "qkv": linear("0.SelfAttention", "q k v", inner, width),
        "out": linear("0.SelfAttention", "o", width, inner),
        **(cross if spec.cross else {}),
        "mlp_norm": norm(last),
        up: linear(f"{last}.DenseReluDense", parts, hidden, width),
        "down": linear(f"{last}.DenseReluDense", "wo", width, hidden),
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
