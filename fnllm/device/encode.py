"""Runs the encoder over one row's source, and fills the row's cross pages."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int32

from fnllm.arrays import zeros
from fnllm.device.state import DeviceConfig, DeviceState
from fnllm.models import forward, mixers
from fnllm.models.forward import Context, ResidualState
from fnllm.models.placement import CROSS
from fnllm.models.spec import Weights
from fnllm_kernels import Ragged
from fnllm_kernels.paging import Arena, Tables

Source = Int32[Array | np.ndarray, " padded"]


class Stages(NamedTuple):
    """The parts of `run`, which a caller may compile one by one."""

    begin: Callable[..., tuple[ResidualState, Context]]
    layer: Callable[..., ResidualState]  # Any of the encoder's: they are all of one kind.
    end: Callable[..., mixers.Hidden]
    store: Callable[..., Arena]  # For any of the decoder's layers.


def run(
    stages: Stages,
    weights: Weights,
    device: DeviceState,
    tokens: Source,
    row: ArrayLike,
    slot: ArrayLike,
) -> DeviceState:
    """`add_requests` must have stored the source's length, and `move` its pages.

    `slot` is that of its adapter.
    """
    stream, context = stages.begin(weights, device, tokens, row, slot)
    stream = stream._replace(arena=device.arena)
    for own in weights["encoder"]["layers"]:
        stream = stages.layer(own, device.tables[CROSS], context, stream)
    arena, encoded = stream.arena, stages.end(weights, context, stream)
    for place, own in enumerate(weights["layers"]):
        arena = stages.store(own, np.int32(place), context, arena, encoded)
    return device._replace(arena=arena)


def stages(config: DeviceConfig) -> Stages:
    placement, backend = config.placements[0], config.backend
    encoder = placement.encoder.model
    [(kind, place)] = set(forward.stack(placement.encoder, backend))
    [decoder_kind] = {kind for kind, _ in forward.stack(placement, backend)}

    def begin(
        weights: Weights, device: DeviceState, tokens: Source, row: ArrayLike, slot: ArrayLike
    ) -> tuple[ResidualState, Context]:
        row, slot, zero = jnp.full(1, row, jnp.int32), jnp.full(1, slot, jnp.int32), zeros(1)
        length = device.sequences.source_length[row]
        stream, context = forward.embed(
            encoder,
            backend,
            weights["encoder"] | {"embedding": weights["embedding"]},
            device.arena,
            device.tables,
            rope_tables=(),
            runs=Ragged(row, zero, length),
            ids=jnp.asarray(tokens),
            replay=zero,
            keep=zero,
            slot=slot,
            source_length=length,
        )
        # Compiled alone, this would copy an arena that it returned.
        return stream._replace(arena=None), context  # type: ignore[arg-type]

    def layer(
        weights: Weights, table: Tables, context: Context, stream: ResidualState
    ) -> ResidualState:
        return forward.layer(kind, weights, place, table, context, stream)

    def end(weights: Weights, context: Context, stream: ResidualState) -> mixers.Hidden:
        return forward.final_norm(encoder, backend, weights["encoder"], context.live, stream)

    return Stages(begin, layer, end, functools.partial(mixers.store_source, decoder_kind))
