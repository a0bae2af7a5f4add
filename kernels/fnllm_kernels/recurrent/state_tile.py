"""A tile of a head's state in registers, 32 values by all the keys, and what a token does to it."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from fnllm_kernels import intrinsics, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.intrinsics import multiply, reinterpret
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.recurrent.input_sections import stretch
from fnllm_kernels.recurrent.spec import Rule

VALUES = 32  # A layer of 4096 values then has 128 tiles, about one for each multiprocessor.
STRIP = 32  # Keys in each of a tile's arrays. Changing it changes bits.
HALVES = 2 * VALUES * STRIP  # A strip's size in the arena.

# Eight lanes of one warp share a value, so a sum over keys takes three shuffles. Adjacent lanes
# share their keys, which makes reading those from shared memory cheaper.
LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((16, STRIP), (4, STRIP), (4,))),
    warp_dims=(-5,),
    lane_dims=(-2, -3),
    vector_dim=-1,
)
# The arena holds the registers as they are, 16 bytes to a lane, so every access is contiguous.
STORED = plgpu.Layout.TILED(
    plgpu.Tiling(((1024,), (256,), (8,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)

Strip = Float32[Array, "values strip"]
Tile = list[Strip]


class TokenRefs(NamedTuple):
    """An input's prepared values. The gain is a scalar, and so is a decay per head."""

    q: Ref
    k: Ref
    v: Ref
    decay: Ref
    gain: Ref


def places(sheets: Ref, first: Array, index: Array, keys: int) -> list[Ref]:
    """Where a tile's strips are, in the state that begins at sheet `first`."""
    strips = keys // STRIP
    return [stretch(sheets, first, (index * strips + i) * HALVES, HALVES) for i in range(strips)]


def load(places: list[Ref], fresh: Array, backend: Backend) -> Tile:
    strip = plgpu.ShapeDtypeStruct((VALUES, STRIP), jnp.float32, layout=LAYOUT)
    return lax.cond(
        fresh,
        lambda: [mosaic.full(strip.shape, 0, LAYOUT, strip.dtype)] * len(places),
        lambda: [reinterpret(mosaic.load(at, STORED), STORED, strip, backend) for at in places],
    )


def store(places: list[Ref], tile: Tile, backend: Backend) -> None:
    halves = plgpu.ShapeDtypeStruct((HALVES,), places[0].dtype, layout=STORED)
    for at, strip in zip(places, tile, strict=True):
        mosaic.store(at, reinterpret(strip, LAYOUT, halves, backend))


def advance(
    rule: Rule, tile: Tile, token: TokenRefs, skip: Float32[Array, ""] | None, backend: Backend
) -> tuple[Tile, Float32[Array, " values"]]:
    """Returns the new tile and the token's output."""
    fma = functools.partial(intrinsics.fma, layout=LAYOUT, backend=backend)

    def dot(keys: Tile, tile: Tile) -> Float32[Array, " values"]:
        # With one strip, plain products would go straight into the sum, and could be fused.
        total = keys[0] * tile[0] if tile[1:] else multiply(keys[0], tile[0], LAYOUT, backend)
        for key, strip in zip(keys[1:], tile[1:], strict=True):
            total = fma(key, strip, total)
        return intrinsics.sum_rows(total, backend)

    k, v = _per_key(token.k), mosaic.load(token.v, LAYOUT.reduce(1))
    decays = _per_key(token.decay) if rule is Rule.CHANNEL_DELTA else [token.decay] * len(tile)
    tile = [decay * strip for decay, strip in zip(decays, tile, strict=True)]
    change = _spread(token.gain * (v if rule is Rule.MAMBA2 else v - dot(k, tile)), 0)
    tile = [fma(key, change, strip) for key, strip in zip(k, tile, strict=True)]
    y = dot(_per_key(token.q), tile)
    if skip is None:
        return tile, y * token.q.size**-0.5
    return tile, fma(jnp.full(VALUES, skip), v, y, layout=LAYOUT.reduce(1))


def _per_key(ref: Ref) -> Tile:
    strips = (ref.at[pl.ds(start, STRIP)] for start in range(0, ref.size, STRIP))
    return [_spread(mosaic.load(strip, LAYOUT.reduce(0)), 1) for strip in strips]


def _spread(x: Array, axis: int) -> Strip:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (VALUES, STRIP), [axis]), LAYOUT)
