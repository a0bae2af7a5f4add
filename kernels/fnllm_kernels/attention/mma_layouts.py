"""The two ways in which a block's query rows can meet keys and values on the tensor cores.

`wgmma` takes 64 rows, but as few as 8 columns, and gives the same bits with its operands swapped.
So `TransposedQkLayout` makes columns of a few query rows, which leaves an eighth of the work
between the products. The tensor cores sum the weights too, as they alone add in one order either
way.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from fnllm_kernels import copies, gpu_target, mosaic
from fnllm_kernels.attention import online_softmax
from fnllm_kernels.attention.block_shapes import FEWEST_ROWS, ROWS
from fnllm_kernels.attention.kv_pipeline import load_widened
from fnllm_kernels.attention.online_softmax import LAYOUT, Softmax
from fnllm_kernels.attention.segments import KEYS
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.tensor_cores import Operands, multiply

Weights = Float32[Array, "rows keys"]
Meanwhile = Callable[[], None]  # What to do while the tensor cores are busy.


class QkLayout(NamedTuple):
    """Tiles are rows by keys, or rows by head size."""

    queries: Ref  # Not in registers, where ptxas 13.0 overwrites them at head size 64.
    ones: Ref

    def empty(self, width: int) -> Softmax:
        return empty((ROWS, width), rows_axis=0)

    def no_mass(self) -> Float32[Array, "rows copies"]:
        return mosaic.full((ROWS, FEWEST_ROWS), 0, LAYOUT)

    def load(self, rows: Ref) -> Float[Array, "rows width"]:
        return mosaic.load(rows, LAYOUT)

    def store(self, rows: Ref, tile: Float[Array, "rows width"]) -> None:
        mosaic.store(rows, tile)

    @property
    def dtype(self) -> Any:
        return self.ones.dtype

    def begin(self, queries: Float[Array, "rows head_dim"]) -> None:
        self.queries[...] = queries
        ones = mosaic.full((KEYS, FEWEST_ROWS), 1, LAYOUT).astype(self.dtype)
        mosaic.store_transposed(self.ones, ones)
        copies.commit()

    def score(self, keys: Ref, meanwhile: Meanwhile) -> Float32[Array, "rows keys"]:
        return multiply(self.score_operands(self.queries, keys), meanwhile=meanwhile)[0]

    def score_operands(self, queries: Ref, keys: Ref) -> Operands:
        return queries, keys.transpose((1, 0))

    def round(self, weights: Weights) -> Array:
        return weights.astype(self.dtype)

    def mass_operands(self, rounded: Array) -> Operands:
        return rounded, self.ones.transpose((1, 0))

    def value_operands(self, rounded: Array, values: Ref) -> Operands:
        return rounded, values


class TransposedQkLayout(NamedTuple):
    """Tiles are keys by rows, or head size by rows."""

    queries: Ref
    weights: Ref

    def empty(self, width: int) -> Softmax:
        return empty((width, self.queries.shape[0]), rows_axis=1)

    def no_mass(self) -> Float32[Array, "copies rows"]:
        return mosaic.full((ROWS, self.queries.shape[0]), 0, LAYOUT)

    def load(self, rows: Ref) -> Float[Array, "width rows"]:
        tile = mosaic.load(rows.transpose((1, 0)), plgpu.Layout.WGMMA_TRANSPOSED)
        return plgpu.layout_cast(tile, LAYOUT)

    def store(self, rows: Ref, tile: Float[Array, "width rows"]) -> None:
        mosaic.store_transposed(rows, tile)

    @property
    def dtype(self) -> Any:
        return self.weights.dtype

    def begin(self, queries: Float[Array, "head_dim rows"]) -> None:
        self.store(self.queries, queries)
        copies.commit()

    def score(self, keys: Ref, meanwhile: Meanwhile) -> Float32[Array, "keys rows"]:
        meanwhile()  # Beside the product, it would take the registers of a fourth block.
        return multiply(self.score_operands(self.queries, keys))[0]

    def score_operands(self, queries: Ref, keys: Ref) -> Operands:
        """The keys may be FP8, since this operand can come from registers."""
        if keys.dtype != self.dtype:
            keys = load_widened(keys, LAYOUT)
            if not gpu_target.current().is_hopper:  # Their stage is refilled before `round`.
                copies.commit()
        return keys, queries.transpose((1, 0))

    def round(self, weights: Weights) -> Ref:
        self.store(self.weights, weights.astype(self.dtype))
        copies.commit()
        return self.weights.transpose((1, 0))

    def mass_operands(self, rounded: Ref) -> Operands:
        return mosaic.full((ROWS, KEYS), 1, LAYOUT).astype(self.dtype), rounded

    def value_operands(self, rounded: Ref, values: Ref) -> Operands:
        return values.transpose((1, 0)), rounded


Products = QkLayout | TransposedQkLayout


def product_buffers(rows: int, width: int, dtype: DTypeLike) -> Products:
    def operand(*shape: int) -> Any:
        return plgpu.SMEM(shape, dtype, transforms=mosaic.swizzled(dtype))

    if rows == ROWS:
        return QkLayout(operand(rows, width), operand(FEWEST_ROWS, KEYS))
    return TransposedQkLayout(operand(rows, width), operand(rows, KEYS))


def empty(shape: tuple[int, ...], rows_axis: int) -> Softmax:
    """Of no keys, with values of that shape."""
    rows, layout = shape[rows_axis], LAYOUT.reduce(1 - rows_axis)
    peak, mass = mosaic.full(rows, online_softmax.NOTHING, layout), mosaic.full(rows, 0, layout)
    return Softmax(peak, mass, mosaic.full(shape, 0, LAYOUT))
