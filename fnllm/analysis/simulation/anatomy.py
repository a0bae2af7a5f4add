"""What the simulator needs of a model, from its config alone."""

import math
from typing import NamedTuple

from fnllm.errors import InputError
from fnllm.models import checkpoint, hub
from fnllm.models.shapes import count, idle_parameters, weight_shapes
from fnllm.models.spec import Attention, Experts, LatentAttention, Model, Recurrent


class Anatomy(NamedTuple):
    """Weights are counted in parameters."""

    model: Model
    stored: int
    dense: int  # Those that every token is multiplied by, the head's left out.
    head: int
    pair_flops: int  # For a query and a key in one layer, over all the heads.
    routed: int = 0  # Those of the experts that one token is sent to.
    sparsity: int = 1  # The tokens that it takes to reach every expert.
    weight_bytes: int | None = None  # If not the dtype's.


def read(name: hub.ModelName) -> Anatomy:
    """An FP8 checkpoint counts a byte for each weight, as where its publisher serves it."""
    model = checkpoint.read_model(folder := hub.find(name))
    if model.encoder:
        raise InputError("an encoder-decoder model cannot be simulated")
    shapes = weight_shapes(model, "float32")
    in_experts = count([x.get("experts") for x in shapes["layers"]])
    routings = (x.feed_forward.routing for x in model.layers if isinstance(x.feed_forward, Experts))
    experts, chosen = next(((x.experts, x.chosen) for x in routings), (1, 1))
    return Anatomy(
        model,
        stored=count(shapes),
        dense=count(shapes["layers"]) - in_experts,
        head=model.padded_vocab * model.width,
        pair_flops=next(
            _pair_flops(x.mixer) for x in model.layers if not isinstance(x.mixer, Recurrent)
        ),
        routed=in_experts - idle_parameters(model),
        sparsity=math.ceil(experts / chosen),
        weight_bytes=1 if checkpoint.fp8_block(folder) else None,
    )


def _pair_flops(mixer: Attention | LatentAttention) -> int:
    if isinstance(mixer, Attention):
        return 4 * mixer.heads * mixer.head_dim
    return 2 * mixer.heads * (2 * mixer.rank + mixer.rotary_dim)
