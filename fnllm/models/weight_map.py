"""Which of a Hugging Face checkpoint's tensors make each weight, under Llama's names by default.

A weight map is a tree like the weights, with a `WeightSource` for each. Its names leave out the
`model.` or `language_model.` in front.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from fnllm.models.layers.attention import Attention
from fnllm.models.layers.experts import Experts
from fnllm.models.layers.layer import Layer
from fnllm.models.layers.mlp import GatedMlp
from fnllm.models.layers.recurrent import Recurrent
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights

Places = Int[np.ndarray, " rows"]
BlockMap = Callable[[str, int, Any], Weights]  # Of a layer's name, the model's width and a spec.
ModelMap = Callable[[Model], Weights]

EMBEDDING, HEAD, SCORE = "embed_tokens.weight", "lm_head.weight", "score.weight"
PROJECTIONS = "gate_proj", "up_proj", "down_proj"
# The parts of a multimodal model through which no text passes.
TOWERS = (
    *("vision_tower.", "vision_model.", "visual.", "image_tower.", "video_tower.", "audio_tower."),
    *("multi_modal_projector.", "mm_projector.", "vision_resampler.", "image_newline"),
    *("high_res_vision_", "visual_embeddings_table.", "embed_vision.", "embed_audio."),
)
# In a model of text alone, these names could be a head's.
_PROJECTORS = "aligner.", "connector.", "merger.", "projector."
_BUFFERS = "inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"  # The config implies them.
_NORMS = {"mixer_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}


@dataclasses.dataclass(frozen=True)
class WeightSource:
    """The tensors whose rows make one weight: each one's name and shape."""

    shapes: Mapping[str, tuple[int, ...]]
    places: Places | None = None  # Where each row goes. None lays them end to end.
    transposed: bool = False  # Whether their rows are the weight's columns.

    def rows(self, name: str) -> slice | Places:
        """Where that tensor's rows go."""
        rows = slice(self._starts[name], self._starts[name] + self.shapes[name][0])
        return rows if self.places is None else self.places[rows]

    @functools.cached_property
    def _starts(self) -> dict[str, int]:
        counts = (shape[0] for shape in self.shapes.values())
        return dict(zip(self.shapes, itertools.accumulate(counts, initial=0), strict=False))


def tensor(name: str, *shape: int) -> WeightSource:
    return WeightSource({name: shape})


def linear(
    block: str, outputs: dict[str, int], inputs: int, bias: bool, places: Places | None = None
) -> Weights:
    """One linear layer from several modules of a block, each with so many outputs."""

    def source(part: str, *row: int) -> WeightSource:
        return WeightSource({f"{block}.{x}.{part}": (n, *row) for x, n in outputs.items()}, places)

    return {"weight": source("weight", inputs)} | ({"bias": source("bias")} if bias else {})


def decoder(blocks: Mapping[type, BlockMap] = {}, norms: Mapping[str, str] = _NORMS) -> ModelMap:
    """`blocks` gives the maps of the types of block whose names are not Llama's or DeepSeek's."""
    maps: dict[type, BlockMap] = {Attention: attention, GatedMlp: mlp, Experts: experts, **blocks}

    def layer(prefix: str, width: int, spec: Layer) -> Weights:
        sources = {x: tensor(f"{prefix}.{name}.weight", width) for x, name in norms.items()}
        for block in spec.mixer, spec.feed_forward:
            sources |= maps[type(block)](prefix, width, block)
        return sources

    return lambda model: {
        **embedding_and_head(model, EMBEDDING),
        "layers": [layer(f"layers.{i}", model.width, x) for i, x in enumerate(model.layers)],
        "final_norm": tensor("norm.weight", model.width),
    }


def embedding_and_head(model: Model, embedding: str, head: str = HEAD) -> Weights:
    names = {"embedding": embedding} | ({} if model.tied_head else {"head": head})
    sources = {x: tensor(name, model.vocab_size, model.width) for x, name in names.items()}
    score = tensor(SCORE, len(model.labels), model.width)
    return sources | ({"score": score} if model.labels else {})


def attention(prefix: str, width: int, spec: Attention) -> Weights:
    block, places = f"{prefix}.self_attn", None
    q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    if spec.gated:  # Each head's gate is stored after its query.
        queries = np.arange(q).reshape(spec.heads, spec.head_dim)
        places = np.r_[np.hstack([queries, queries + q + 2 * kv]).ravel(), q : q + 2 * kv]
    qkv = {"q_proj": (1 + spec.gated) * q, "k_proj": kv, "v_proj": kv}
    qk_norm = WeightSource({f"{block}.{name}_norm.weight": (spec.head_dim,) for name in "qk"})
    return {
        "qkv": linear(block, qkv, width, spec.qkv_bias, places),
        **({"qk_norm": qk_norm} if spec.qk_norm else {}),
        "out": linear(block, {"o_proj": width}, q, spec.out_bias),
    }


def mlp(
    prefix: str,
    width: int,
    spec: GatedMlp,
    block: str = "mlp",
    modules: tuple[str, ...] = PROJECTIONS,
) -> Weights:
    """`modules` are the gate, up and down projections, or two if the first holds gate and up."""
    (*up, down), block = modules, f"{prefix}.{block}"
    outputs = dict.fromkeys(up, 2 * spec.inner_width // len(up))
    return {
        "gate_up": linear(block, outputs, width, spec.bias),
        "down": linear(block, {down: width}, spec.inner_width, spec.bias),
    }


def experts(
    prefix: str,
    width: int,
    spec: Experts,
    block: str = "mlp",
    shared: str = "shared_experts",
    modules: tuple[str, ...] = PROJECTIONS,
) -> Weights:
    name, count, inner = f"{prefix}.{block}", spec.routing.experts, spec.inner_width

    def stacked(modules: tuple[str, ...], *shape: int) -> WeightSource:
        names = (f"{name}.experts.{i}.{x}.weight" for i in range(count) for x in modules)
        return WeightSource(dict.fromkeys(names, shape))

    router = {f"{name}.gate.weight": (count, width)}
    if spec.routing.gates_shared:
        router[f"{name}.shared_expert_gate.weight"] = 1, width
    bias = tensor(f"{name}.gate.e_score_correction_bias", count)
    return {
        "router": WeightSource(router),
        **({"router_bias": bias} if spec.routing.sigmoid else {}),
        "experts": {
            "gate_up": stacked(modules[:2], inner, width),
            "down": stacked(modules[2:], width, inner),
        },
        **(mlp(name, width, spec.shared, shared) if spec.shared else {}),
    }


def recurrence(block: str, spec: Recurrent, places: Places | None = None) -> Weights:
    """The convolution and the decay, under Mamba's names."""
    sizes, channels = spec.recurrence, spec.recurrence.conv_channels
    taps = {f"{block}.conv1d.weight": (channels, 1, sizes.conv_width)}
    conv_bias = WeightSource({f"{block}.conv1d.bias": (channels,)}, places)
    return {
        "conv": WeightSource(taps, places, transposed=True),
        **({"conv_bias": conv_bias} if spec.conv_bias else {}),
        "log_rate": tensor(f"{block}.A_log", sizes.heads),
        "step_bias": tensor(f"{block}.dt_bias", sizes.decay_channels),
    }


def is_skipped(model: Model, name: str, is_multimodal: bool) -> bool:
    """Whether the checkpoint's model computes the same from text without this tensor."""
    return (
        name.startswith((*TOWERS, "mtp.", *model.unused_tensors, *_PROJECTORS * is_multimodal))
        or name.endswith(_BUFFERS)
        or (name in (HEAD, "embed_out.weight") and model.tied_head)  # A copy of the embedding.
    )
