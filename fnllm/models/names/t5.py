"""The tensors of T5's two stacks."""

from fnllm.models.names import source
from fnllm.models.names.source import Source
from fnllm.models.spec import Attention, Layer, Model, ReluMlp, Weights


def t5_stack(stack: str, model: Model) -> Weights:
    bias, table = model.position_bias, "block.0.layer.0.SelfAttention.relative_attention_bias"
    assert bias
    layers = enumerate(model.layers)
    return {
        "position_bias": Source({f"{stack}.{table}.weight": (bias.buckets, bias.heads)}),
        "layers": [_layer(f"{stack}.block.{i}.layer", model.width, x) for i, x in layers],
        "final_norm": Source({f"{stack}.final_layer_norm.weight": (model.width,)}),
    }


def _layer(prefix: str, width: int, spec: Layer) -> Weights:
    """Its blocks are numbered, so cross attention moves the feed-forward from 1 to 2."""
    assert isinstance(spec.mixer, Attention)
    inner, hidden = spec.mixer.heads * spec.mixer.head_dim, spec.feed_forward.width
    last = 2 if spec.cross else 1

    def norm(block: int) -> Source:
        return Source({f"{prefix}.{block}.layer_norm.weight": (width,)})

    def linear(block: str, parts: str, outputs: int, inputs: int) -> Weights:
        return source.linear(
            f"{prefix}.{block}", dict.fromkeys(parts.split(), outputs), inputs, False
        )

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
