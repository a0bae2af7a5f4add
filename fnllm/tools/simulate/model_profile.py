"""What the simulator needs of a model, from its config alone."""

from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from fnllm.errors import InputError
from fnllm.models.checkpoint import hub, loader
from fnllm.models.spec import Model
from fnllm.models.weight_formats import WeightFormat
from fnllm.models.weights import nbytes, num_parameters, weight_shapes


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

    def weight_bytes(self, dtype: DTypeLike, format: WeightFormat | None) -> float:
        """Of one weight of a matrix."""
        if format:
            return format.bytes_per_weight
        return 1 if self.published_in_fp8 else np.dtype(dtype).itemsize

    def held_bytes(self, dtype: DTypeLike, format: WeightFormat | None) -> int:
        """As an Engine plans them, but an FP8 checkpoint stays so, as where it is served."""
        if self.published_in_fp8 and not format:
            return self.stored
        return nbytes(weight_shapes(self.model, dtype, format))


def read(name: hub.ModelName) -> ModelProfile:
    model = loader.read_model(folder := hub.find(name))
    if model.encoder:
        raise InputError("an encoder-decoder model cannot be simulated")
    shapes, costs = weight_shapes(model, "float32"), model.costs
    in_experts = sum(x.expert_parameters for x in costs)
    return ModelProfile(
        model,
        stored=num_parameters(shapes),
        dense=num_parameters(shapes["layers"]) - in_experts,
        head=model.padded_vocab * model.width,
        pair_flops=max(x.flops_per_key for x in costs),
        routed=in_experts - sum(x.idle_parameters for x in costs),
        sparsity=max(x.tokens_for_all_experts for x in costs),
        published_in_fp8=bool(loader.fp8_block(folder)),
    )
