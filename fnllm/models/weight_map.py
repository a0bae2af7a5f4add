"""Which of a Hugging Face checkpoint's tensors make each weight, under Llama's names by default.

A weight map is a tree like the weights, with a `WeightSource` for each. Its names leave out the
`model.` or `language_model.` in front.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from fnllm.models.layers.attention import Attention
from fnllm.models.layers.base import Norm
from fnllm.models.layers.experts import Experts
from fnllm.models.layers.layer import Layer
from fnllm.models.layers.mlp import GatedMlp, Mlp
from fnllm.models.layers.recurrent import Recurrent
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights, WeightSpec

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
    "vision_embedder.",
)
# In a model of text alone, these names could be a head's.
_PROJECTORS = "aligner.", "connector.", "merger.", "projector."
# The config implies them.
_BUFFERS = "inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached", ".embed_scale"
NORMS = {"mixer_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
# Here "post_attention" means what it says, and the norm before the MLP has another name.
SANDWICH_NORMS = {
    "mixer_norm": "input_layernorm",
    "mixer_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}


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


def norm(key: str, module: str, width: int, spec: Norm) -> Weights:
    """Its scale under `key`, and its bias if it has one."""
    parts = zip(spec.weights(key, width), ("weight", "bias"), strict=False)
    return {name: tensor(f"{module}.{part}", width) for name, part in parts}


def decoder(
    blocks: Mapping[type, BlockMap] = {},
    norms: Mapping[str, str] = NORMS,
    *,
    embedding: str = EMBEDDING,
    layers: str = "layers",
    final_norm: str = "norm",
    head: str = HEAD,
) -> ModelMap:
    """The keywords are the names of a checkpoint's tensors and modules.

    Args:
      blocks: The maps of the types of block whose names are not Llama's or DeepSeek's.
      norms: For each of a layer's `norm_names`, its module.
    """
    maps: dict[type, BlockMap] = {Attention: attention, Experts: experts, Mlp: mlp, GatedMlp: mlp}
    maps |= blocks

    def layer(prefix: str, width: int, spec: Layer) -> Weights:
        parts = [norm(x, f"{prefix}.{norms[x]}", width, spec.norm) for x in spec.norm_names]
        parts += [maps[type(x)](prefix, width, x) for x in spec.blocks.values()]
        return {name: source for part in parts for name, source in part.items()}

    return lambda model: {
        **embedding_and_head(model, embedding, head),
        "layers": [layer(f"{layers}.{i}", model.width, x) for i, x in enumerate(model.layers)],
        **norm("final_norm", final_norm, model.width, model.layers[-1].norm),
    }


def by_path(model: Model) -> Weights:
    """Names each tensor after its weight, such as `layers.0.qkv.weight`: for a new architecture."""

    def source(path: jax.tree_util.KeyPath, spec: WeightSpec) -> WeightSource:
        return tensor(jax.tree_util.keystr(path, simple=True, separator="."), *spec.shape)

    return jax.tree.map_with_path(source, model.weight_specs) | embedding_and_head(model, EMBEDDING)


def embedding_and_head(model: Model, embedding: str, head: str = HEAD) -> Weights:
    names = {"embedding": embedding} | ({} if model.tied_head else {"head": head})
    sources = {x: tensor(name, model.vocab_size, model.width) for x, name in names.items()}
    score = tensor(SCORE, len(model.labels), model.width)
    return sources | ({"score": score} if model.labels else {})


def attention(prefix: str, width: int, spec: Attention, block: str = "self_attn") -> Weights:
    block, places = f"{prefix}.{block}", None
    q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    if spec.gated:  # Each head's gate is stored after its query.
        queries = np.arange(q).reshape(spec.heads, spec.head_dim)
        places = np.r_[np.hstack([queries, queries + q + 2 * kv]).ravel(), q : q + 2 * kv]
    rows = {"q": (1 + spec.gated) * q, "k": kv, "v": kv}
    qkv = {f"{x}_proj": rows[x] for x in rows if x in spec.projections}
    sources: Weights = {
        "qkv": linear(block, qkv, width, spec.qkv_bias, places),
        "out": linear(block, {"o_proj": width}, q, spec.out_bias),
    }
    if spec.qk_norm:
        names = (f"{block}.{x}_norm.weight" for x in "qk" if x in spec.projections)
        sources["qk_norm"] = WeightSource(dict.fromkeys(names, (spec.head_dim,)))
    if spec.full_qk_norm:
        sources |= {f"{x}_norm": tensor(f"{block}.{x}_norm.weight", rows[x]) for x in "qk"}
    return sources | ({"sinks": tensor(f"{block}.sinks", spec.heads)} if spec.sinks else {})


def mlp(
    prefix: str, width: int, spec: Mlp, block: str = "mlp", modules: tuple[str, ...] = ()
) -> Weights:
    """`modules` are the projections in and then out. One module may hold both the gate and up."""
    is_gated = isinstance(spec, GatedMlp)
    (*up, down), block = modules or PROJECTIONS[not is_gated :], f"{prefix}.{block}"
    outputs = dict.fromkeys(up, (1 + is_gated) * spec.inner_width // len(up))
    return {
        "gate_up" if is_gated else "up": linear(block, outputs, width, spec.bias),
        "down": linear(block, {down: width}, spec.inner_width, spec.bias),
    }


def experts(
    prefix: str,
    width: int,
    spec: Experts,
    block: str = "mlp",
    shared: str = "shared_experts",
    modules: tuple[str, ...] = (),
) -> Weights:
    name, count = f"{prefix}.{block}", spec.routing.experts
    router = {f"{name}.gate.weight": (count, width)}
    if spec.routing.gates_shared:
        router[f"{name}.shared_expert_gate.weight"] = 1, width
    bias = tensor(f"{name}.gate.e_score_correction_bias", count)
    return {
        "router": WeightSource(router),
        **({"router_bias": bias} if spec.routing.sigmoid else {}),
        "experts": routed_experts(name, width, spec, modules),
        **(mlp(name, width, spec.shared, shared) if spec.shared else {}),
    }


def routed_experts(block: str, width: int, spec: Experts, modules: tuple[str, ...] = ()) -> Weights:
    """`width` is that of their input, and `modules` are as for `mlp`."""
    (*up, down), inner = modules or PROJECTIONS[not spec.gated :], spec.inner_width

    def stacked(modules: list[str], part: str, *shape: int) -> WeightSource:
        each = range(spec.routing.experts)
        names = (f"{block}.experts.{i}.{x}.{part}" for i in each for x in modules)
        return WeightSource(dict.fromkeys(names, shape))

    biases = {"up_bias": stacked(up, "bias", inner), "down_bias": stacked([down], "bias", width)}
    return {
        spec.up_name: stacked(up, "weight", inner, width),
        "down": stacked([down], "weight", width, inner),
        **(biases if spec.bias else {}),
    }


def mamba(prefix: str, width: int, spec: Recurrent, block: str = "mamba") -> Weights:
    """The projection is stored as the gate, v, k, q and the decay."""
    block, sizes, inner = f"{prefix}.{block}", spec.recurrence, spec.inner_width
    keys, channels = sizes.groups * sizes.key_dim, sizes.conv_channels
    conv = np.r_[2 * keys : channels, keys : 2 * keys, :keys]
    places = np.r_[spec.columns - inner : spec.columns, conv, channels : sizes.inputs]
    skip = {"skip": tensor(f"{block}.D", sizes.heads)}
    return {
        "in": linear(block, {"in_proj": len(places)}, width, spec.bias, places),
        "recurrence": recurrence(block, spec, conv) | skip,
        "gate_norm": tensor(f"{block}.norm.weight", inner),
        "out": linear(block, {"out_proj": width}, inner, spec.bias),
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
