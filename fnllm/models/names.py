"""Which of a Hugging Face checkpoint's tensors make each weight."""

import dataclasses

from fnllm.models.spec import Attention, GatedMlp, Model, Weights

_NORMS = {"mixer_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
# Here "post_attention" means what it says, and the norm before the MLP has another name.
_NORMS_WITH_POST_NORMS = {
    "mixer_norm": "input_layernorm",
    "mixer_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}


@dataclasses.dataclass(frozen=True)
class Source:
    """The tensors that are laid end to end to make one weight: each one's name and shape."""

    shapes: dict[str, tuple[int, ...]]


def sources(model: Model) -> Weights:
    """A `Source` for each weight, by names without the `model.` or `language_model.` prefixes."""
    norms = _NORMS_WITH_POST_NORMS if model.post_norms else _NORMS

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
            **{weight: norm(model.width, name) for weight, name in norms.items()},
            "qkv": linear("self_attn", model.width, mixer.qkv_bias, q=q, k=kv, v=kv),
            **({"qk_norm": qk_norm} if mixer.qk_norm else {}),
            "out": linear("self_attn", q, mixer.out_bias, o=model.width),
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
