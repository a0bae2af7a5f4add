"""What a block does with one tile: scores, weights, and their terms of a gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32

from fnllm_kernels import mosaic, tensor_cores
from fnllm_kernels.attention.block_shapes import ROWS, STRIP
from fnllm_kernels.attention.online_softmax import LAYOUT, LOG2_E, NOTHING
from fnllm_kernels.mosaic import Ref

# What `TokenArrays.scalars` holds. A key has no `DELTA` or `LOG_MASS`, and a query no `END`.
INDEX, POSITION, END, DELTA, LOG_MASS = 0, 1, 2, 2, 3

Tile = Float32[Array, "rows columns"]


class TokenArrays(NamedTuple):
    """Of the queries or of the keys: arrays, or in the kernel references to them."""

    scored: Ref  # Queries or keys, [tokens, heads, head_dim].
    mixed: Ref  # The output's cotangents, or values, [tokens, heads, value_dim].
    scalars: Ref  # float32 [heads, 4, tokens].


class BackwardLogits(NamedTuple):
    """How a query weighs the keys. With a soft cap, a tile's scores are the results of `tanh`."""

    scale: float
    window: int | None
    soft_cap: float | None

    @property
    def factor(self) -> float:
        """From a tile's scores to logits in base 2."""
        return (self.soft_cap or self.scale) * LOG2_E


class TileOperands(NamedTuple):
    """One step's operands."""

    rows: TokenArrays
    columns: TokenArrays
    rows_are_queries: bool
    rows_are_held: bool  # In shared memory, as the columns are.
    needs_mask: Bool[Array, ""]
    scoring: BackwardLogits

    @property
    def shape(self) -> tuple[int, int]:
        return ROWS, self.columns.scored.shape[0]

    def products(self, with_weights: bool) -> list[Tile]:
        """The masked scores, and perhaps the cotangents of the softmax's weights."""
        pairs = list(zip(self.rows, self.columns, strict=True))[: 1 + with_weights]
        if self.rows_are_held:
            scores, *rest = tensor_cores.multiply(*((x, y.transpose((1, 0))) for x, y in pairs))
        else:
            scores, *rest = (self._product_by_strips(*pair) for pair in pairs)
        if soft_cap := self.scoring.soft_cap:
            scores = jnp.tanh(scores * (self.scoring.scale / soft_cap))
        return [lax.cond(self.needs_mask, self._masked, lambda x: x, scores), *rest]

    def pull_back(self, scores: Tile, weights: Tile, cotangents: Tile) -> Tile:
        """From the cotangents of the weights to those of the scaled products."""
        found = weights * (cotangents - self.query(DELTA))
        if self.scoring.soft_cap:
            found *= jnp.maximum(1 - scores * scores, 0)  # A masked score is infinite.
        return found

    def _product_by_strips(self, rows: Ref, columns: Ref) -> Tile:
        def add(strip: Array, sums: Tile) -> Tile:
            x, y = (ref.at[:, pl.ds(strip * STRIP, STRIP)] for ref in (rows, columns))
            operands = mosaic.load(x, LAYOUT), y.transpose((1, 0))
            return tensor_cores.multiply(operands, onto=[sums])[0]

        return lax.fori_loop(0, rows.shape[1] // STRIP, add, mosaic.full(self.shape, 0, LAYOUT))

    def query(self, scalar: int) -> Tile:
        return self._spread(scalar, axis=int(not self.rows_are_queries))

    def _key(self, scalar: int) -> Tile:
        return self._spread(scalar, axis=int(self.rows_are_queries))

    def _spread(self, scalar: int, axis: int) -> Tile:
        own = (self.columns if axis else self.rows).scalars.at[scalar]
        return _along(axis, mosaic.load(own, LAYOUT.reduce(1 - axis)), self.shape)

    def _masked(self, scores: Tile) -> Tile:
        query = self.query(INDEX)
        visible = (self._key(INDEX) <= query) & (query < self._key(END))
        if self.scoring.window is not None:
            visible &= self.query(POSITION) - self._key(POSITION) < self.scoring.window
        return jnp.where(visible, scores, -jnp.inf)


def query_gradient(
    fold: Callable[..., Any], scoring: BackwardLogits, part: pl.Slice
) -> tuple[Float32[Array, "rows part"], Float32[Array, " rows"]]:
    """An online softmax in base 2, as in the forward pass."""

    def add(tile: TileOperands, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (old_peak, mass, total), (scores, cotangents) = carry, tile.products(with_weights=True)
        peak = jnp.maximum(old_peak, scores.max(axis=1) * scoring.factor)
        decay = jnp.exp2(old_peak - peak)
        weights = jnp.exp2(scores * scoring.factor - _along(0, peak, scores.shape))
        terms = tile.pull_back(scores, weights, cotangents), tile.columns.scored.at[:, part]
        [total] = _add_products([total * _along(0, decay, total.shape)], [terms])
        return peak, mass * decay + weights.sum(axis=1), total

    vectors = (mosaic.full((ROWS,), x, LAYOUT.reduce(1)) for x in (NOTHING, 0))
    peak, mass, total = fold(add, (*vectors, mosaic.full((ROWS, part.size), 0, LAYOUT)))
    return total * _along(0, 1 / mass, total.shape), peak + jnp.log(mass) * LOG2_E


def key_gradients(
    fold: Callable[..., Any], scoring: BackwardLogits, parts: dict[str, pl.Slice]
) -> list[Float32[Array, "rows part"]]:
    def add(tile: TileOperands, totals: list[Array]) -> list[Array]:
        scores, *cotangents = tile.products(with_weights="k" in parts)
        weights = jnp.exp2(scores * scoring.factor - tile.query(LOG_MASS))
        terms = [
            (tile.pull_back(scores, weights, x), tile.columns.scored.at[:, parts["k"]])
            for x in cotangents
        ]
        if "v" in parts:
            terms.append((weights, tile.columns.mixed.at[:, parts["v"]]))
        return _add_products(totals, terms)

    return fold(add, [mosaic.full((ROWS, x.size), 0, LAYOUT) for x in parts.values()])


def _add_products(totals: list[Array], terms: list[tuple[Tile, Ref]]) -> list[Array]:
    return tensor_cores.multiply(*((x.astype(y.dtype), y) for x, y in terms), onto=totals)


def _along(axis: int, vector: Array, shape: tuple[int, ...]) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), LAYOUT)
