"""Quantised weights on their way to the tensor cores, which take them from registers, widened.

A stage in shared memory is itself a `Quantized`, of references: some rows' codes for the stage's
inputs, with the scales and zero points of those inputs' groups. `Encoding.FP8` has one scale for a
row, which goes straight to registers instead.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from fnllm_kernels import copies, intrinsics, lanes, mosaic, tensor_cores
from fnllm_kernels.matmul.tile_scheduler import Index
from fnllm_kernels.matmul.widening import widen
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.quantized import BLOCK, NIBBLES, Encoding, Quantized
from fnllm_kernels.tensor_cores import LAYOUT, ROW_LAYOUT

CHUNK = 64  # The fewest inputs that are widened while those before them are multiplied.

Chunk = Float[Array, "rows chunk"]


def check(weight: Quantized, parts: int) -> None:
    """A copy moves 16 bytes at a time, and a chunk has one group or two."""
    weight.check()
    rows, inputs = weight.shape[-2:]
    if weight.group not in (BLOCK, inputs) and weight.group % CHUNK:
        raise ValueError(
            f"The Pallas matmul needs groups of {BLOCK} inputs, of a multiple of {CHUNK}, "
            f"or of a whole row, not of {weight.group}."
        )
    if weight.zero is not None and rows % (16 * parts):
        raise ValueError(
            "With zero points, the Pallas matmul needs outputs in multiples of 16, "
            f"not {rows / parts:g}."
        )


def stacked(weight: Quantized) -> Quantized:
    """As a kernel takes it: the matrices' rows end to end, and grouped scales with three axes."""
    flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[-2:]), weight)
    scale = weight.scale.ravel() if weight.encoding is Encoding.FP8 else flat.scale
    return dataclasses.replace(flat, values=lax.collapse(weight.values, 0, -1), scale=scale)


def stage_like(weight: Quantized, rows: int, depth: int) -> Quantized:
    """The shapes of a stage. Copies to it are multiples of 128 bytes, so zero points may pad."""
    values = jax.ShapeDtypeStruct((rows, depth // _packing(weight)), weight.values.dtype)
    if weight.encoding is Encoding.FP8:
        return Quantized(values, None)  # type: ignore[arg-type]
    groups = pl.cdiv(depth, weight.group) if weight.scale.shape[-2] > 1 else 1
    scale = jax.ShapeDtypeStruct((groups, rows), weight.scale.dtype)
    zero = jax.ShapeDtypeStruct((groups + groups % 2, rows), jnp.int8)
    return Quantized(values, scale, None if weight.zero is None else zero, weight.encoding)  # type: ignore[arg-type]


def windows(weight: Quantized, stage: Quantized, row: Index | int, first: Index) -> dict[str, Any]:
    """Where a stage's fields lie in the `stacked` weight, given its first row and input."""
    (rows, columns), packing = stage.values.shape, _packing(weight)
    column = first if packing == 1 else lax.div(first, packing)
    found: dict[str, Any] = {"values": (pl.ds(row, rows), pl.ds(column, columns))}
    for name in "scale", "zero":
        if (own := getattr(stage, name)) is not None:
            each, groups = weight.scale.shape[-1], pl.ds(lax.div(first, weight.group), own.shape[0])
            found[name] = lax.div(row, each), groups, pl.ds(lax.rem(row, each), rows)
    return found


def rows_of(stages: Ref, slot: Index, rows: Any, scales: Array | None) -> Quantized:
    """Those rows of one of a ring's stages. `scales` are theirs, if the ring has none."""
    scale, zero = jax.tree.map(lambda x: x.at[slot, :, rows], (stages.scale, stages.zero))
    scale = scale if scales is None else scales
    return Quantized(stages.values.at[slot, rows], scale, zero, stages.encoding)


def chunks(stage: Quantized, dtype: DTypeLike) -> Iterator[Chunk]:
    """A stage's weights, a few columns at a time."""
    values, depth, packing = mosaic.load(stage.values, LAYOUT), stage.shape[1], _packing(stage)
    width = 2 * CHUNK if depth >= 8 * CHUNK and depth % (2 * CHUNK) == 0 else CHUNK
    group = stage.group
    piece = width if group % width == 0 else min(group, CHUNK)
    factors: list[tuple[Array, Array | None]] = []
    for chunk in range(0, depth, width):
        # The next chunk's too, since ptxas moves no load across the wait for a `wgmma`.
        wanted = pl.cdiv(min(chunk + 2 * width, depth), group)
        factors += [_factors(stage, i) for i in range(len(factors), wanted)]
        pieces = []
        for first in range(chunk, chunk + width, piece):
            codes = values[:, first // packing : (first + piece) // packing]
            pieces.append(widen(stage.encoding, codes, *factors[first // group], dtype))
        yield intrinsics.concatenate(pieces, LAYOUT)


class DirectOperands(NamedTuple):
    """What a product with quantised weights reads from global memory, past the ring."""

    weight: Quantized
    tail: Ref  # Its weights have 16 bits, and do not fit a stage.

    def scales(self, rows: pl.Slice) -> Float32[Array, " rows"] | None:
        """Those that no stage has."""
        is_fp8 = self.weight.encoding is Encoding.FP8
        return lanes.load(self.weight.scale.at[rows], ROW_LAYOUT) if is_fp8 else None

    def tail_chunks(self, rows: pl.Slice, first: Index, depth: int) -> Iterator[Chunk]:
        """Past the tail's end the tokens are zeros, so any weights will do."""
        for more in range(0, depth, CHUNK):
            column = jnp.minimum(first + more, self.tail.shape[1] - CHUNK)
            yield mosaic.load(self.tail.at[rows, pl.ds(column, CHUNK)], LAYOUT)


def multiply(sums: tensor_cores.Accumulators, parts: list[Iterator[Chunk]], x: Ref) -> None:
    """Adds a stage of `x` times each part's chunks, and waits until the stage has been read."""
    for i, chunks in enumerate(zip(*parts, strict=True)):
        width = chunks[0].shape[1]
        tokens = x.at[:, pl.ds(i * width, width)].transpose((1, 0))
        sums.add(*((chunk, tokens) for chunk in chunks))
        sums.wait(running=len(parts))
    copies.commit()  # Orders the plain reads before the copy that refills the stage.
    sums.wait()


def _factors(stage: Quantized, group: int) -> tuple[Array, Array | None]:
    if stage.encoding is Encoding.FP8:
        return stage.scale, None
    return jax.tree.map(lambda x: mosaic.load(x.at[group], ROW_LAYOUT), (stage.scale, stage.zero))


def _packing(weight: Quantized) -> int:
    """The inputs in one element of `values`."""
    return NIBBLES if weight.encoding.bits == 4 else 1
