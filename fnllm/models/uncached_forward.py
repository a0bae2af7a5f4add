"""The same layers over one whole sequence, with no KV cache, for gradients."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, PyTree

from fnllm.models import rope, transformer
from fnllm.models.kv_layout import ModelLayout
from fnllm.models.layers.base import Hidden
from fnllm.models.weight_spec import Weights
from fnllm_kernels import Backend

_NO_ARENA: PyTree = None


def hidden_states(
    layout: ModelLayout, dtype: np.dtype, weights: Weights, ids: Int32[Array, " tokens"]
) -> Hidden:
    """The head's input, computed in `dtype`. The backward pass keeps one layer's activations."""
    model, backend = layout.model, Backend.DIFFERENTIABLE
    layers = transformer.bind_layers(layout, backend, lambda fn, donate=(): jax.checkpoint(fn))
    cos_sin = tuple(jnp.asarray(rope.table(x, len(ids))) for x in transformer.ropes(model))
    state = transformer.first_state(model, weights, weights["embedding"][ids].astype(dtype))
    metadata = transformer.BatchMetadata(cos_sin)
    _, state = transformer.run_layers(layers, weights, (), metadata, _NO_ARENA, state)
    return transformer.final_norm(model, backend, weights, None, state)
