"""The same layers over one whole sequence, with no cache, for gradients."""

import jax
import numpy as np
from jaxtyping import Array, Int32

from fnllm.models import forward, rope
from fnllm.models.context import Context, Hidden
from fnllm.models.placement import Placement
from fnllm.models.spec import Weights
from fnllm_kernels import Backend


def hidden_states(
    placement: Placement, dtype: np.dtype, weights: Weights, ids: Int32[Array, " tokens"]
) -> Hidden:
    """The head's input, computed in `dtype`. The backward pass keeps one layer's activations."""
    model, layer = placement.model, jax.checkpoint(forward.layer, static_argnums=0)
    context = Context(tuple(rope.table(x, len(ids)) for x in forward.ropes(model)))  # type: ignore[misc]
    stream = forward.first_stream(model, weights, None, weights["embedding"][ids].astype(dtype))
    layers = zip(forward.stack(placement, Backend.PLAIN), weights["layers"], strict=True)
    for (kind, _), own in layers:
        stream = layer(kind, own, None, None, context, stream)
    return forward.final_norm(model, Backend.PLAIN, weights, None, stream)
