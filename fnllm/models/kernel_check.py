"""Whether the Pallas kernels take a model's shapes. It needs no weights and no GPU."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from fnllm.models import forward, mesh, quantization, rope
from fnllm.models.placement import Placement
from fnllm.models.shapes import weight_shapes
from fnllm.models.spec import Weights
from fnllm_kernels import FP8, Backend, Ragged

_TOKENS = 8


@functools.cache
def refusal(placement: Placement, fp8_cache: bool, quantized: bool) -> str | None:
    """Why a kernel refuses one device's share, if one does. Each says so as it is traced."""
    homes = dict(zip(placement.model.layers, placement.homes, strict=True))  # One of each kind.
    model = dataclasses.replace(placement.model, layers=tuple(homes))
    placement = dataclasses.replace(placement, model=model, homes=tuple(homes.values()))
    pools, backend = 1 + max(pool for pool, _ in homes.values()), Backend.PALLAS

    def run(weights: Weights, arena: Any, rope_tables: Any) -> jax.Array:
        each = jnp.zeros(_TOKENS, jnp.int32)
        tables, runs = (jnp.zeros((_TOKENS, _TOKENS), jnp.int32),) * pools, Ragged(each, each, each)
        stream, context = forward.embed(
            model, backend, weights, arena, tables, rope_tables, runs, each, each, each
        )
        layers = zip(forward.stack(placement, backend), weights["layers"], strict=True)
        for (kind, place), own in layers:
            stream = forward.layer(kind, own, place, tables[kind.pool], context, stream)
        hidden = forward.final_norm(model, backend, weights, context.live, stream)
        return forward.logits(model, backend, weights, hidden)

    shapes = (
        quantization.shapes(weight_shapes(model, jnp.bfloat16), quantized),
        jax.ShapeDtypeStruct((1024, *placement.sheet_shape), FP8 if fp8_cache else jnp.bfloat16),
        tuple(rope.table_shape(x, _TOKENS) for x in forward.ropes(model)),
    )
    try:
        jax.make_jaxpr(run, axis_env=[(mesh.AXIS, model.devices)])(*shapes)
    except ValueError as error:
        return " ".join(str(error).split()).rstrip(".")
    return None
