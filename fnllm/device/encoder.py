"""Runs the encoder over one row's source, and fills the row's cross pages."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from fnllm.arrays import Int, zeros
from fnllm.device.state import DeviceConfig, DeviceState
from fnllm.models import transformer
from fnllm.models.layers.base import ForwardBatch, Hidden
from fnllm.models.layers.layer import ResidualState
from fnllm.models.transformer import BatchMetadata, Jit
from fnllm.models.weight_spec import Weights
from fnllm_kernels import Ragged
from fnllm_kernels.paging import Arena

Source = Int32[Array, " padded"]


def build_encoder(
    config: DeviceConfig, jit: Jit
) -> Callable[[Weights, DeviceState, Source, Int, Int], DeviceState]:
    """A function of a started row's source, the row, and the slot of its adapter."""
    decoder, backend = config.model_layouts[0], config.backend
    encoder, [cross] = decoder.encoder, {x.cross for x in decoder.model.layers if x.cross}
    encoder_config = transformer.layer_configs(encoder, backend)[0]

    @jit
    def begin(
        weights: Weights, device: DeviceState, ids: Source, row: Int, slot: Int
    ) -> tuple[BatchMetadata, ResidualState]:
        row, slot, zero = jnp.full(1, row, jnp.int32), jnp.full(1, slot, jnp.int32), zeros(1)
        length = device.sequences.source_length[row]
        batch = ForwardBatch(Ragged(row, zero, length), zero, zero, slot, length)
        own = weights["encoder"] | {"embedding": weights["embedding"]}
        return transformer.embed(encoder, backend, own, device.arena, device.tables, (), batch, ids)

    @jit
    def end(weights: Weights, metadata: BatchMetadata, state: ResidualState) -> Hidden:
        return transformer.final_norm(encoder.model, backend, weights, metadata.live, state)

    @functools.partial(jit, donate=(3,))
    def store(
        weights: Weights, offset: Int, metadata: BatchMetadata, arena: Arena, encoded: Hidden
    ) -> Arena:
        context = transformer.block_context(encoder_config, offset, (), metadata)
        return cross.store(weights, context, arena, encoded)

    layers = transformer.bind_layers(encoder, backend, jit)

    def encode(
        weights: Weights, device: DeviceState, ids: Source, row: Int, slot: Int
    ) -> DeviceState:
        (metadata, state), own = begin(weights, device, ids, row, slot), weights["encoder"]
        arena, state = transformer.run_layers(
            layers, own, device.tables, metadata, device.arena, state
        )
        encoded = end(own, metadata, state)
        for offset, layer in enumerate(weights["layers"]):
            arena = store(layer, np.int32(offset), metadata, arena, encoded)
        return device._replace(arena=arena)

    return encode
