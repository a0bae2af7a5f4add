"""What the simulator needs of a model, from its config alone."""

import math
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from fnllm.errors import InputError
from fnllm.memory import estimate
from fnllm.models.checkpoint import hub, loader
from fnllm.models.shapes import count, idle_parameters, weight_shapes
from fnllm.models.spec import Attention, Experts, LatentAttention, Model, Recurrent


class ModelProfile(NamedTuple):
    """Weights are counted in parameters."""

    model: Model
    stored: int
    dense: int  # Those that every token is multiplied by, the head's left out.
    head: int
    pair_flops: int  # For a query and a key in one layer, over all the heads.
    routed: int = 0  # Those of the experts that one token is sent to.
    sparsity: int = 1  # The tokens that it takes to reach every expert.
    published_in_fp8: bool = False

    def weight_bytes(self, dtype: DTypeLike, quantized: bool) -> int:
        """Of one weight of a matrix."""
        return 1 if quantized or self.published_in_fp8 else np.dtype(dtype).itemsize

    def held_bytes(self, dtype: DTypeLike, quantized: bool) -> int:
        """As an Engine plans them, but an FP8 checkpoint stays so, as where it is served."""
        if self.published_in_fp8 and not quantized:
            return self.stored
        return estimate.model_bytes(self.model, np.dtype(dtype), quantized)


def read(name: hub.ModelName) -> ModelProfile:
    model = loader.read_model(folder := hub.find(name))
    if model.encoder:
        raise InputError("an encoder-decoder model cannot be simulated")
    shapes = weight_shapes(model, "float32")
    in_experts = count([x.get("experts") for x in shapes["layers"]])
    routings = (x.feed_forward.routing for x in model.layers if isinstance(x.feed_forward, Experts))
    experts, chosen = next(((x.experts, x.chosen) for x in routings), (1, 1))
    return ModelProfile(
        model,
        stored=count(shapes),
        dense=count(shapes["layers"]) - in_experts,
        head=model.padded_vocab * model.width,
        pair_flops=next(
            _pair_flops(x.mixer) for x in model.layers if not isinstance(x.mixer, Recurrent)
        ),
        routed=in_experts - idle_parameters(model),
        sparsity=math.ceil(experts / chosen),
        published_in_fp8=bool(loader.fp8_block(folder)),
    )


def _pair_flops(mixer: Attention | LatentAttention) -> int:
    if isinstance(mixer, Attention):
        return 4 * mixer.heads * mixer.head_dim
    return 2 * mixer.heads * (2 * mixer.rank + mixer.rotary_dim)
