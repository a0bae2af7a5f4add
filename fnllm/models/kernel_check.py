"""Whether the Pallas kernels take a model's shapes. It needs no weights and no GPU."""

import functools

import jax
import jax.numpy as jnp

from fnllm.models import mesh, rope, transformer
from fnllm.models.kv_layout import ModelLayout
from fnllm.models.layers.base import ForwardBatch
from fnllm.models.weight_formats import WeightFormat
from fnllm.models.weight_spec import Weights
from fnllm.models.weights import weight_shapes
from fnllm_kernels import FP8, Backend, Ragged
from fnllm_kernels.paging import Arena

_TOKENS = 8


@functools.cache
def refusal(layout: ModelLayout, fp8_cache: bool, format: WeightFormat | None) -> str | None:
    """Why a kernel refuses one device's shard, if one does. Each says so as it is traced."""
    model, backend = layout.model, Backend.PALLAS
    pools = 1 + max(x.pool for x in layout.layer_slots)

    def run(weights: Weights, arena: Arena, rope_tables: tuple[jax.Array, ...]) -> jax.Array:
        each = jnp.zeros(_TOKENS, jnp.int32)
        tables = (jnp.zeros((_TOKENS, _TOKENS), jnp.int32),) * pools
        batch = ForwardBatch(Ragged(each, each, each), each, each)
        metadata, state = transformer.embed(
            layout, backend, weights, arena, tables, rope_tables, batch, each
        )
        layers = transformer.bind_layers(layout, backend)
        _, state = transformer.run_layers(layers, weights, tables, metadata, arena, state)
        hidden = transformer.final_norm(model, backend, weights, metadata.live, state)
        return transformer.logits(model, backend, weights, hidden)

    shapes = (
        weight_shapes(model, jnp.bfloat16, format),
        jax.ShapeDtypeStruct((1024, *layout.sheet_shape), FP8 if fp8_cache else jnp.bfloat16),
        tuple(rope.table_shape(x, _TOKENS) for x in transformer.ropes(model)),
    )
    try:
        jax.make_jaxpr(run, axis_env=[(mesh.AXIS, model.devices)])(*shapes)
    except ValueError as error:
        return " ".join(str(error).split()).rstrip(".")
    return None
