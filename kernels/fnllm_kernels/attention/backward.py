"""Flash attention's backward pass for Hopper, over sequences that may share their prefixes.

One kernel serves two launches. A block holds some tokens as the rows of its tiles, while the tokens
that they meet stream past as the columns. With queries as the rows it finds their gradient, and
their softmax denominators too, which the forward kernel does not keep. With keys as the rows it
finds the gradients of keys and values. No sum is atomic, so the bits repeat from run to run.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Bool, Float32, Int32

from fnllm_kernels import mosaic
from fnllm_kernels.attention.block_shapes import ROWS
from fnllm_kernels.attention.online_softmax import LAYOUT, LOG2_E, NOTHING
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.paging import TokenTree

COLUMNS = 64
STAGES = 4
NARROW = 256  # For a key and a value of so many elements, registers hold both their gradients.
# What `TokenArrays.scalars` holds. A key has no `DELTA` or `LOG_MASS`, and a query no `END`.
INDEX, POSITION, END, DELTA, LOG_MASS = 0, 1, 2, 2, 3

Heads = BFloat16[Array, "tokens heads size"]
Tile = Float32[Array, "rows columns"]


class TokenArrays(NamedTuple):
    """Of the queries or of the keys: arrays, or in the kernel references to them."""

    scored: Ref  # Queries or keys, [tokens, heads, head_dim].
    mixed: Ref  # The output's cotangents, or values, [tokens, heads, value_dim].
    scalars: Ref  # float32 [heads, 4, tokens].


class TileLists(NamedTuple):
    """For each block of rows, the tiles of columns in which some query sees some key."""

    length: Int32[Array, " blocks"]
    tiles: Int32[Array, "blocks tiles"]  # Twice a tile's number, plus 1 if it needs a mask.


class _Ring(NamedTuple):
    stages: TokenArrays
    filled: Ref
    emptied: Ref


@functools.partial(jax.jit, static_argnames=("scale", "window", "backend"))
def flash_backward(
    q: Heads,
    k: Heads,
    v: Heads,
    tree: TokenTree,
    out: Heads,
    cotangent: Heads,
    *,
    scale: float,
    window: int | None,
    backend: Backend,
) -> tuple[Heads, Heads, Heads]:
    """The cotangents of `q`, `k` and `v`."""
    mosaic.require_dtype(jnp.bfloat16, q=q, k=k, v=v, cotangent=cotangent)
    (tokens, heads, _), kv_heads, sizes = q.shape, k.shape[1], (k.shape[2], v.shape[2])
    if any(x % 64 or x > 256 for x in sizes):
        raise ValueError(f"Attention's gradient needs heads of 64 to 256 by 64s, not {sizes}.")

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, -tokens % (2 * ROWS))] + [(0, 0)] * (x.ndim - 1))

    def scalars(heads: int, *columns: Array) -> Float32[Array, "heads 4 tokens"]:
        rows = [jnp.broadcast_to(x, (heads, len(index))).astype(jnp.float32) for x in columns]
        return jnp.stack(rows, axis=1)

    q, k, v, out, cotangent, position = map(pad, (q, k, v, out, cotangent, tree.position))
    index = jnp.arange(len(q), dtype=jnp.int32)
    end = jnp.maximum(pad(tree.end), index + 1)
    delta = jnp.sum(out.astype(jnp.float32) * cotangent.astype(jnp.float32), axis=2).T
    keys = TokenArrays(k, v, scalars(kv_heads, index, position, end, end))
    queries = TokenArrays(q, cotangent, scalars(heads, index, position, delta, delta))
    launch = functools.partial(_launch, scale=scale, window=window, backend=backend)
    is_narrow = sum(sizes) <= NARROW
    rows = 2 * ROWS if is_narrow else ROWS  # Wide heads fill shared memory.

    lists = _list_tiles(*_visible_tiles(position, end, window, rows, COLUMNS))
    dq, log_mass = launch(("q",), queries, keys, lists)
    queries = queries._replace(scalars=scalars(heads, index, position, delta, log_mass))
    lists = _list_tiles(*(x.T for x in _visible_tiles(position, end, window, COLUMNS, rows)))
    launches = [("k", "v")] if is_narrow else [("k",), ("v",)]
    by_query_head = (x for wanted in launches for x in launch(wanted, keys, queries, lists))
    dk, dv = (
        x.reshape(len(q), kv_heads, heads // kv_heads, -1).sum(axis=2, dtype=jnp.float32)
        for x in by_query_head
    )
    return dq[:tokens], dk[:tokens].astype(k.dtype), dv[:tokens].astype(v.dtype)


def _visible_tiles(
    position: Int32[Array, " tokens"],
    end: Int32[Array, " tokens"],
    window: int | None,
    queries: int,
    keys: int,
) -> tuple[Bool[Array, "query_tiles key_tiles"], Bool[Array, "query_tiles key_tiles"]]:
    """The tiles in which some query may see some key, and those in which all see all."""
    query, key = jnp.arange(0, len(end), queries)[:, None], jnp.arange(0, len(end), keys)
    ends = end.reshape(-1, keys)
    some = (key < query + queries) & (query < ends.max(axis=1))
    every = (key + keys <= query + 1) & (query + queries <= ends.min(axis=1))
    if window is not None:
        of_queries, of_keys = position.reshape(-1, 1, queries), position.reshape(-1, keys)
        some &= of_queries.min(axis=2) - of_keys.max(axis=1) < window
        every &= of_queries.max(axis=2) - of_keys.min(axis=1) < window
    return some, every


def _list_tiles(some: Bool[Array, "blocks tiles"], every: Bool[Array, "blocks tiles"]) -> TileLists:
    block, tile = jnp.indices(some.shape, jnp.int32)
    seen = jnp.cumsum(some, axis=1, dtype=jnp.int32)
    place = jnp.where(some, seen - 1, some.shape[1])
    return TileLists(seen[:, -1], tile.at[block, place].set(2 * tile + ~every, mode="drop"))


def _launch(
    wanted: tuple[str, ...],
    rows: TokenArrays,
    columns: TokenArrays,
    lists: TileLists,
    *,
    scale: float,
    window: int | None,
    backend: Backend,
) -> list[Array]:
    """The `wanted` gradients by query head, and after that of "q" the log denominators."""
    (tokens, _, head_dim), value_dim = rows.scored.shape, rows.mixed.shape[2]
    heads, blocks = max(len(rows.scalars), len(columns.scalars)), len(lists.length)
    warpgroups, of_queries = tokens // blocks // ROWS, wanted == ("q",)
    stages = STAGES if head_dim + value_dim <= NARROW else 2

    def body(
        rows: TokenArrays,
        columns: TokenArrays,
        lists: TileLists,
        outs: list[Ref],
        held: TokenArrays,
        arrived: Ref,
        ring: _Ring,
    ) -> None:
        block, head, warpgroup = map(lax.axis_index, ("block", "head", "warpgroup"))
        block = blocks - 1 - block if of_queries else block  # The longest lists go first.
        count, own = lists.length[block], pl.ds((block * warpgroups + warpgroup) * ROWS, ROWS)

        def load(arrays: TokenArrays, tokens: Any, to: TokenArrays, barrier: Ref) -> None:
            own_head = lax.div(head, heads // arrays.scalars.shape[0])
            plgpu.copy_gmem_to_smem(arrays.scored.at[tokens, own_head], to.scored, barrier)
            plgpu.copy_gmem_to_smem(arrays.mixed.at[tokens, own_head], to.mixed, barrier)
            plgpu.copy_gmem_to_smem(arrays.scalars.at[own_head, :, tokens], to.scalars, barrier)

        def fill() -> None:
            if warpgroups == 2:
                plgpu.set_max_registers(24, action="decrease")

            @pl.loop(0, count)
            def _(step: Array) -> None:
                slot, tile = lax.rem(step, stages), lists.tiles[block, step] >> 1
                pl.when(step >= stages)(lambda: plgpu.barrier_wait(ring.emptied.at[slot]))
                own = pl.ds(tile * COLUMNS, COLUMNS)
                load(columns, own, _at(ring.stages, slot), ring.filled.at[slot])

        def compute() -> None:
            if warpgroups == 2:
                plgpu.set_max_registers(240, action="increase")
            mine = _at(held, warpgroup)
            load(rows, own, mine, arrived.at[warpgroup])
            plgpu.barrier_wait(arrived.at[warpgroup])

            def fold(fn: Callable[..., Any], carry: Any) -> Any:
                def visit(step: Array, carry: Any) -> Any:
                    slot, needs_mask = lax.rem(step, stages), lists.tiles[block, step] & 1 == 1
                    plgpu.barrier_wait(ring.filled.at[slot])
                    tile = _Tile(mine, _at(ring.stages, slot), of_queries, needs_mask, window)
                    carry, emptied = fn(tile, carry), ring.emptied.at[slot]
                    pl.when(step + stages < count)(lambda: plgpu.barrier_arrive(emptied))
                    return carry

                return lax.fori_loop(0, count, visit, carry)

            if of_queries:
                dq, log_mass = _query_gradient(fold, scale, head_dim)
                mosaic.store(outs[1].at[head, own], log_mass)
                found = [dq]
            else:
                found = _key_gradients(fold, scale, {x: sizes[x] for x in wanted})
            for name, gradient, out in zip(wanted, found, outs, strict=False):
                staging = mine.mixed if name == "v" else mine.scored
                staging[...] = (gradient if name == "v" else gradient * scale).astype(out.dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(staging, out.at[own, head])
            plgpu.wait_smem_to_gmem(0)

        lax.cond(warpgroup < warpgroups, compute, fill)

    def buffers(count: int, tokens: int) -> TokenArrays:
        swizzled = mosaic.swizzled(jnp.bfloat16)
        return TokenArrays(
            plgpu.SMEM((count, tokens, head_dim), jnp.bfloat16, transforms=swizzled),
            plgpu.SMEM((count, tokens, value_dim), jnp.bfloat16, transforms=swizzled),
            plgpu.SMEM((count, 4, tokens), jnp.float32),
        )

    def barriers(count: int, arrivals: int) -> Any:
        return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)

    sizes = {"q": head_dim, "k": head_dim, "v": value_dim}
    outs = [jax.ShapeDtypeStruct((tokens, heads, sizes[x]), jnp.bfloat16) for x in wanted]
    outs += [jax.ShapeDtypeStruct((heads, tokens), jnp.float32)] * of_queries
    ring = _Ring(buffers(stages, COLUMNS), barriers(stages, 3), barriers(stages, warpgroups))
    return mosaic.launch(
        body,
        name=f"attention_d{''.join(wanted)}",
        backend=backend,
        out_type=(outs,),
        grid={"block": blocks, "head": heads},
        scratch=[buffers(warpgroups, ROWS), barriers(warpgroups, 3), ring],
        warpgroups=warpgroups + 1,
    )(rows, columns, lists)[0]


class _Tile(NamedTuple):
    """One step's operands, in shared memory."""

    rows: TokenArrays
    columns: TokenArrays
    rows_are_queries: bool
    needs_mask: Bool[Array, ""]
    window: int | None

    def products(self, with_weights: bool) -> list[Tile]:
        """The masked scores, and perhaps the cotangents of the softmax's weights."""

        def multiply(*accumulators: Ref) -> list[Tile]:
            for accumulator, x, y in zip(accumulators, self.rows, self.columns, strict=False):
                plgpu.wgmma(accumulator, x, y.transpose((1, 0)))
            return [accumulator[...] for accumulator in accumulators]

        accumulator = plgpu.ACC((ROWS, COLUMNS), jnp.float32)
        scores, *rest = pl.run_scoped(multiply, *[accumulator] * (1 + with_weights))
        return [lax.cond(self.needs_mask, self._masked, lambda x: x, scores), *rest]

    def query(self, scalar: int) -> Tile:
        return self._spread(scalar, axis=int(not self.rows_are_queries))

    def _key(self, scalar: int) -> Tile:
        return self._spread(scalar, axis=int(self.rows_are_queries))

    def _spread(self, scalar: int, axis: int) -> Tile:
        own = (self.columns if axis else self.rows).scalars.at[scalar]
        return _along(axis, mosaic.load(own, LAYOUT.reduce(1 - axis)), (ROWS, COLUMNS))

    def _masked(self, scores: Tile) -> Tile:
        query = self.query(INDEX)
        visible = (self._key(INDEX) <= query) & (query < self._key(END))
        if self.window is not None:
            visible &= self.query(POSITION) - self._key(POSITION) < self.window
        return jnp.where(visible, scores, -jnp.inf)


def _query_gradient(
    fold: Callable[..., Any], scale: float, head_dim: int
) -> tuple[Float32[Array, "rows head_dim"], Float32[Array, " rows"]]:
    """An online softmax in base 2, as in the forward pass."""

    def add(tile: _Tile, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (old_peak, mass, total), (scores, cotangents) = carry, tile.products(with_weights=True)
        peak = jnp.maximum(old_peak, scores.max(axis=1) * (scale * LOG2_E))
        decay = jnp.exp2(old_peak - peak)
        weights = jnp.exp2(scores * (scale * LOG2_E) - _along(0, peak, scores.shape))
        terms = weights * (cotangents - tile.query(DELTA)), tile.columns.scored
        [total] = _add_products([total * _along(0, decay, total.shape)], [terms])
        return peak, mass * decay + weights.sum(axis=1), total

    vectors = (mosaic.full((ROWS,), x, LAYOUT.reduce(1)) for x in (NOTHING, 0))
    peak, mass, total = fold(add, (*vectors, mosaic.full((ROWS, head_dim), 0, LAYOUT)))
    return total * _along(0, 1 / mass, total.shape), peak + jnp.log(mass) * LOG2_E


def _key_gradients(
    fold: Callable[..., Any], scale: float, sizes: dict[str, int]
) -> list[Float32[Array, "rows size"]]:
    def add(tile: _Tile, totals: list[Array]) -> list[Array]:
        scores, *cotangents = tile.products(with_weights="k" in sizes)
        weights = jnp.exp2(scores * (scale * LOG2_E) - tile.query(LOG_MASS))
        terms = [(weights * (x - tile.query(DELTA)), tile.columns.scored) for x in cotangents]
        return _add_products(totals, terms + [(weights, tile.columns.mixed)] * ("v" in sizes))

    return fold(add, [mosaic.full((ROWS, x), 0, LAYOUT) for x in sizes.values()])


def _add_products(totals: list[Array], terms: list[tuple[Tile, Ref]]) -> list[Array]:
    rounded = [(x.astype(jnp.bfloat16), y) for x, y in terms]

    def multiply(accumulators: list[Ref]) -> None:
        for accumulator, operands in zip(accumulators, rounded, strict=True):
            plgpu.wgmma(accumulator, *operands)

    return pl.run_state(multiply)(list(map(plgpu.ACC.init, totals)))


def _along(axis: int, vector: Array, shape: tuple[int, ...]) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), LAYOUT)


def _at(buffers: TokenArrays, index: Array) -> TokenArrays:
    return TokenArrays(*(x.at[index] for x in buffers))
