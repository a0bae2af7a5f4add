"""One device's share of a model: some heads, some of each MLP, some experts, some tokens' rows."""

import dataclasses
import math
from typing import Any

from jax.sharding import Mesh

from fnllm.arrays import ceil_div
from fnllm.errors import InputError
from fnllm.models.spec import (
    ROW_TILE,
    Attention,
    Experts,
    LatentAttention,
    Layer,
    Model,
    Recurrent,
    Split,
)
from fnllm_kernels import Rule


def on_mesh(model: Model, mesh: Mesh | None) -> Model:
    return _share(model.whole, mesh.size, mesh) if mesh else model


def planned(model: Model, devices: int) -> Model:
    """For sizing alone: it needs no devices, and cannot run."""
    return model if devices == model.devices else _share(model.whole, devices, None)


def _share(model: Model, devices: int, mesh: Mesh | None) -> Model:
    def layer(spec: Layer) -> Layer:
        blocks = spec.mixer, spec.feed_forward, spec.cross
        return Layer(*(x and _block(x, devices) for x in blocks))  # type: ignore[arg-type]

    layers, bias = tuple(map(layer, model.layers)), model.position_bias
    return dataclasses.replace(
        model,
        layers=layers,
        position_bias=bias and dataclasses.replace(bias, heads=bias.heads // devices),
        encoder=model.encoder and _share(model.encoder, devices, mesh),
        split=Split(model, devices, mesh),
    )


def _block(spec: Any, devices: int) -> Any:
    def each(count: int, noun: str, copied: bool = False) -> int:
        """If `copied`, several devices may hold the same one."""
        if count % devices and not (copied and devices % count == 0):
            raise InputError(
                f"{devices} devices cannot share the model's {count} {noun} equally; "
                f"use a tensor_parallel_size that divides {count}"
            )
        return max(count // devices, 1)

    if isinstance(spec, Attention):
        heads, kv_heads = each(spec.heads, "heads"), each(spec.kv_heads, "KV heads", copied=True)
        return dataclasses.replace(spec, heads=heads, kv_heads=kv_heads)
    if isinstance(spec, LatentAttention):
        return dataclasses.replace(spec, heads=each(spec.heads, "heads"))
    if isinstance(spec, Recurrent):
        sizes = spec.recurrence
        heads, groups = each(sizes.heads, "recurrent heads"), each(sizes.groups, "key heads", True)
        own = dataclasses.replace(sizes, heads=heads, groups=groups)
        sharers = max(devices // sizes.groups, 1) if sizes.rule is Rule.MAMBA2 else 1
        return dataclasses.replace(spec, recurrence=own, sharers=sharers)
    if isinstance(spec, Experts):
        shared = spec.shared and _block(spec.shared, devices)
        return dataclasses.replace(spec, held=ceil_div(spec.held, devices), shared=shared)
    tile = math.gcd(spec.width, ROW_TILE)  # Zeros fill the last devices' tiles.
    return dataclasses.replace(spec, width=ceil_div(spec.width, devices * tile) * tile)
