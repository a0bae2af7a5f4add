"""Which of a Hugging Face checkpoint's tensors make each weight."""

from fnllm.models.names.feed_forward import feed_forward_sources
from fnllm.models.names.mixers import mixer_sources
from fnllm.models.names.source import Source
from fnllm.models.names.t5 import t5_stack
from fnllm.models.spec import Layer, Model, Weights

__all__ = ["Source", "embedding_names", "needs_a_place", "sources"]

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


def sources(model: Model) -> Weights:
    """A `Source` for each whole weight, by names without `model.` or `language_model.` in front."""
    model, vocabulary = model.whole, (model.vocab_size, model.width)
    if model.encoder:
        stacks = {"encoder": t5_stack("encoder", model.encoder)} | t5_stack("decoder", model)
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
    further = tuple(f"layers.{len(model.layers) + i}." for i in range(model.unused_layers))
    return name.startswith(stacks) and not name.startswith(further) and not name.endswith(_UNUSED)


def _stack(model: Model) -> Weights:
    norms = _NORMS_WITH_POST_NORMS if model.post_norms else _NORMS

    def layer(prefix: str, spec: Layer) -> Weights:
        own = {x: Source({f"{prefix}.{name}.weight": (model.width,)}) for x, name in norms.items()}
        own |= mixer_sources(prefix, model.width, spec.mixer)
        return own | feed_forward_sources(prefix, model.width, spec.feed_forward)

    return {
        "layers": [layer(f"layers.{i}", spec) for i, spec in enumerate(model.layers)],
        "final_norm": Source({"norm.weight": (model.width,)}),
    }
