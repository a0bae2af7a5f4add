"""The two ways in which a block's query rows can meet keys and values on the tensor cores.

`wgmma` takes 64 rows, but as few as 8 columns, and gives the same bits with its operands swapped.
So `TransposedQkLayout` makes columns of a few query rows, which leaves an eighth of the work
between the products. The tensor cores sum the weights too, as they alone add in one order either
way.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from fnllm_kernels import mosaic
from fnllm_kernels.attention import online_softmax
from fnllm_kernels.attention.block_shapes import FEWEST_ROWS, ROWS
from fnllm_kernels.attention.kv_pipeline import KEYS
from fnllm_kernels.attention.online_softmax import LAYOUT, Softmax
from fnllm_kernels.mosaic import Ref

Weights = Float32[Array, "rows keys"]
Meanwhile = Callable[[], None]  # What to do while the tensor cores are busy.


class QkLayout(NamedTuple):
    """Tiles are rows by keys, or rows by head size."""

    queries: Ref  # Not in registers, where ptxas 13.0 overwrites them at head size 64.
    ones: Ref

    def empty(self) -> Softmax:
        return empty(self.queries.shape, rows_axis=0)

    def no_mass(self) -> Float32[Array, "rows copies"]:
        return mosaic.full((ROWS, FEWEST_ROWS), 0, LAYOUT)

    def load(self, rows: Ref) -> Float[Array, "rows width"]:
        return mosaic.load(rows, LAYOUT)

    def store(self, rows: Ref, tile: Float[Array, "rows width"]) -> None:
        mosaic.store(rows, tile)

    def begin(self, queries: Float[Array, "rows head_dim"]) -> None:
        self.queries[...] = queries
        ones = mosaic.full((KEYS, FEWEST_ROWS), 1, LAYOUT).astype(self.ones.dtype)
        mosaic.store_transposed(self.ones, ones)
        plgpu.commit_smem()

    def score(self, keys: Ref, meanwhile: Meanwhile) -> Float32[Array, "rows keys"]:
        return product(self.queries, keys.transpose((1, 0)), meanwhile)

    def add(self, state: Softmax, weights: Weights, values: Ref, meanwhile: Meanwhile) -> Softmax:
        rounded = weights.astype(values.dtype)
        return _add(state, (rounded, self.ones.transpose((1, 0))), (rounded, values), meanwhile)


class TransposedQkLayout(NamedTuple):
    """Tiles are keys by rows, or head size by rows."""

    queries: Ref
    weights: Ref

    def empty(self) -> Softmax:
        return empty(self.queries.shape[::-1], rows_axis=1)

    def no_mass(self) -> Float32[Array, "copies rows"]:
        return mosaic.full((ROWS, self.queries.shape[0]), 0, LAYOUT)

    def load(self, rows: Ref) -> Float[Array, "width rows"]:
        tile = mosaic.load(rows.transpose((1, 0)), plgpu.Layout.WGMMA_TRANSPOSED)
        return plgpu.layout_cast(tile, LAYOUT)

    def store(self, rows: Ref, tile: Float[Array, "width rows"]) -> None:
        mosaic.store_transposed(rows, tile)

    def begin(self, queries: Float[Array, "head_dim rows"]) -> None:
        self.store(self.queries, queries)
        plgpu.commit_smem()

    def score(self, keys: Ref, meanwhile: Meanwhile) -> Float32[Array, "keys rows"]:
        """The keys may be FP8, since this operand can come from registers."""
        meanwhile()  # Beside the product, it would take the registers of a fourth block.
        if keys.dtype != self.queries.dtype:
            keys = mosaic.load(keys, LAYOUT).astype(self.queries.dtype)
        return product(keys, self.queries.transpose((1, 0)))

    def add(self, state: Softmax, weights: Weights, values: Ref, meanwhile: Meanwhile) -> Softmax:
        self.store(self.weights, weights.astype(values.dtype))
        plgpu.commit_smem()
        ones = mosaic.full((ROWS, KEYS), 1, LAYOUT).astype(values.dtype)
        stored = self.weights.transpose((1, 0))
        return _add(state, (ones, stored), (values.transpose((1, 0)), stored), meanwhile)


Products = QkLayout | TransposedQkLayout


def product_buffers(rows: int, head_dim: int, dtype: DTypeLike) -> Products:
    def operand(*shape: int) -> Any:
        return plgpu.SMEM(shape, dtype, transforms=mosaic.swizzled(dtype))

    if rows == ROWS:
        return QkLayout(operand(rows, head_dim), operand(FEWEST_ROWS, KEYS))
    return TransposedQkLayout(operand(rows, head_dim), operand(rows, KEYS))


def product(a: Ref, b: Ref, meanwhile: Meanwhile = lambda: None) -> Float32[Array, "m n"]:
    def multiply(sums: Ref) -> Array:
        plgpu.wgmma(sums, a, b)
        meanwhile()
        return sums[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def empty(shape: tuple[int, ...], rows_axis: int) -> Softmax:
    """Of no keys, with values of that shape."""
    rows, layout = shape[rows_axis], LAYOUT.reduce(1 - rows_axis)
    peak, mass = mosaic.full(rows, online_softmax.NOTHING, layout), mosaic.full(rows, 0, layout)
    return Softmax(peak, mass, mosaic.full(shape, 0, LAYOUT))


def _add(state: Softmax, mass: Any, weighted: Any, meanwhile: Meanwhile) -> Softmax:
    """Adds the product of a pair of operands to each sum."""

    def multiply(sums: Ref) -> None:
        for own, operands in zip(sums, (mass, weighted), strict=True):
            plgpu.wgmma(own, *operands)
        meanwhile()

    return Softmax(state.peak, *pl.run_state(multiply)([plgpu.ACC.init(x) for x in state[1:]]))
