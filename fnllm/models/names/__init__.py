"""Which of a Hugging Face checkpoint's tensors make each weight."""

from fnllm.models.names.feed_forward import feed_forward_sources
from fnllm.models.names.mixers import mixer_sources
from fnllm.models.names.source import Source
from fnllm.models.names.t5 import t5_stack
from fnllm.models.spec import Layer, Model, Weights

__all__ = ["TOWERS", "Source", "embedding_names", "is_skipped", "sources"]

_NORMS = {"mixer_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
# Here "post_attention" means what it says, and the norm before the MLP has another name.
_NORMS_WITH_POST_NORMS = {
    "mixer_norm": "input_layernorm",
    "mixer_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}

# The parts of a multimodal model through which no text passes.
TOWERS = (
    *("vision_tower.", "vision_model.", "visual.", "image_tower.", "video_tower.", "audio_tower."),
    *("multi_modal_projector.", "mm_projector.", "vision_resampler.", "image_newline"),
    *("high_res_vision_", "visual_embeddings_table."),
)
# In a model of text alone, these names could be a head's.
_PROJECTORS = "aligner.", "connector.", "merger.", "projector."
_BUFFERS = "inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"  # The config implies them.
# T5's original weights have a bias for cross attention, which no implementation reads.
_CROSS_BIAS = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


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


def is_skipped(model: Model, name: str, is_multimodal: bool) -> bool:
    """Whether the checkpoint's model computes the same from text without this tensor."""
    mtp = "mtp.", *(f"layers.{len(model.layers) + i}." for i in range(model.unused_layers))
    return (
        name.startswith((*TOWERS, *mtp, *_PROJECTORS * is_multimodal))
        or name.endswith(_BUFFERS)
        or name == _CROSS_BIAS
        or (name == "lm_head.weight" and model.tied_head)  # A copy of the embedding.
    )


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
