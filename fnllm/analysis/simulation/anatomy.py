"""What the simulator needs of a model, from its config alone."""

import math
from pathlib import Path
from typing import NamedTuple

import jax

from fnllm.errors import InputError, blame
from fnllm.fields import integer
from fnllm.models import checkpoint, hub
from fnllm.models.decoder import size
from fnllm.models.spec import Attention, GatedMlp, Layer, Model, weight_shapes

LATENT = "deepseek_v3"


class Anatomy(NamedTuple):
    """Weights are counted in parameters."""

    model: Model  # Or a stand-in that has its cache geometry.
    stored: int
    dense: int  # Those that every token is multiplied by, the head's left out.
    head: int
    pair_flops: int  # For a query and a key in one layer, over all the heads.
    routed: int = 0  # Those of the experts that one token is sent to.
    sparsity: int = 1  # The tokens that it takes to reach every expert.
    weight_bytes: int | None = None  # If not the dtype's.


def read(name: hub.ModelName) -> Anatomy:
    folder = hub.find(name)
    if hub.read_json(folder / "config.json").get("model_type") == LATENT:
        return _latent(folder / "config.json")
    model = checkpoint.read_model(folder)
    if model.encoder:
        raise InputError("an encoder-decoder model cannot be simulated")
    shapes = weight_shapes(model, "float32")
    stored, dense = (
        sum(math.prod(x.shape) for x in jax.tree.leaves(part))
        for part in (shapes, shapes["layers"])
    )
    mixer = next(x.mixer for x in model.layers if isinstance(x.mixer, Attention))
    head = model.padded_vocab * model.width
    return Anatomy(model, stored, dense, head, pair_flops=4 * mixer.heads * mixer.head_dim)


def _latent(path: Path) -> Anatomy:
    """DeepSeek-V3 and R1. A layer caches one latent and one rotary key for each token."""
    import transformers

    fields = hub.read_json(path)
    with blame(str(path)):
        quantisation = fields.pop("quantization_config", None)
        method = quantisation.get("quant_method") if isinstance(quantisation, dict) else None
        if quantisation and method != "fp8":
            raise InputError("quantization_config can be simulated only with the quant_method fp8")
        config = transformers.AutoConfig.for_model(**fields)
        names: tuple[str, ...]
        names = "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"
        vocab, width, layers, heads = (size(config, x) for x in names)
        names = "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"
        latent, rotary, key, value = (size(config, x) for x in names)
        names = "intermediate_size", "moe_intermediate_size", "n_routed_experts"
        mlp, expert, experts = (size(config, x) for x in names)
        chosen = integer(1, experts)("num_experts_per_tok", config.num_experts_per_tok)
        names = "q_lora_rank", "n_shared_experts", "first_k_dense_replace"
        rank, shared, first = (integer(0)(x, getattr(config, x) or 0) for x in names)
        context = size(config, "max_position_embeddings")

    queries = heads * (key + rotary)
    attention = (width + queries) * rank if rank else width * queries
    attention += width * (latent + rotary) + heads * (latent * (key + value) + value * width)
    sparse = max(layers - first, 0)
    dense = layers * attention + 3 * width * ((layers - sparse) * mlp + sparse * shared * expert)
    dense, each = dense + sparse * width * experts, sparse * 3 * width * expert
    # A sheet has keys and values, so each stands for half of what is cached.
    layer = Layer(Attention(1, 1, math.ceil((latent + rotary) / 2), rope=None), GatedMlp(mlp))
    return Anatomy(
        Model(vocab, width, (layer,) * layers, 0, False, context),
        stored=dense + experts * each + 2 * vocab * width,
        dense=dense,
        head=vocab * width,
        pair_flops=2 * heads * (2 * latent + rotary),
        routed=chosen * each,
        sparsity=math.ceil(experts / chosen),
        weight_bytes=1 if quantisation else None,
    )
