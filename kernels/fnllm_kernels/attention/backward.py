"""Flash attention's backward pass, over sequences that may share their prefixes.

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
from jaxtyping import Array, Bool, Float, Float32, Int32

from fnllm_kernels import copies, gpu_target, mosaic, tensor_cores
from fnllm_kernels.attention.block_shapes import ROWS, STRIP, WIDEST_FULL_TILE, WIDEST_HEAD, padded
from fnllm_kernels.attention.online_softmax import LAYOUT, LOG2_E, NOTHING
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.gpu_target import KIB
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.paging import TokenTree

NARROW = 256  # For a key and a value of so many elements, registers hold both their gradients.
# What `TokenArrays.scalars` holds. A key has no `DELTA` or `LOG_MASS`, and a query no `END`.
INDEX, POSITION, END, DELTA, LOG_MASS = 0, 1, 2, 2, 3

Heads = Float[Array, "tokens heads size"]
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


class _Blocks(NamedTuple):
    """The shape of the thread blocks."""

    columns: int = 64  # In a tile.
    stages: int = 2
    warpgroups: int = 1  # That multiply. Each has `ROWS` rows.
    has_loader: bool = False  # A further warpgroup, which only fills the ring.
    holds_rows: bool = True  # In shared memory. Otherwise each tile reads them from global memory.


class _Ring(NamedTuple):
    stages: TokenArrays
    filled: Ref
    emptied: Ref  # None without a loader.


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
    mosaic.require_half_precision(q=q, k=k, v=v, cotangent=cotangent)
    (tokens, heads, _), kv_heads, sizes = q.shape, k.shape[1], (k.shape[2], v.shape[2])
    if max(sizes) > WIDEST_HEAD:
        raise ValueError(f"Attention's gradient needs heads of up to {WIDEST_HEAD}, not {sizes}.")

    def pad(x: Array) -> Array:
        of_heads = [(0, 0), (0, _width(x.shape[2]) - x.shape[2])] if x.ndim == 3 else []
        return jnp.pad(x, [(0, -tokens % (2 * ROWS)), *of_heads])

    def scalars(heads: int, *columns: Array) -> Float32[Array, "heads 4 tokens"]:
        rows = [jnp.broadcast_to(x, (heads, len(index))).astype(jnp.float32) for x in columns]
        return jnp.stack(rows, axis=1)

    q, k, v, out, cotangent, position = map(pad, (q, k, v, out, cotangent, tree.position))
    index = jnp.arange(len(q), dtype=jnp.int32)
    end = jnp.maximum(pad(tree.end), index + 1)
    delta = jnp.sum(out.astype(jnp.float32) * cotangent.astype(jnp.float32), axis=2).T
    keys = TokenArrays(k, v, scalars(kv_heads, index, position, end, end))
    queries = TokenArrays(q, cotangent, scalars(heads, index, position, delta, delta))
    width = k.shape[2] + v.shape[2]
    with gpu_target.for_shapes(max(sizes) <= WIDEST_FULL_TILE):
        shape = _choose_blocks(width)
        launch = functools.partial(
            _launch, shape=shape, scale=scale, window=window, backend=backend
        )
        rows, columns = shape.warpgroups * ROWS, shape.columns
        lists = _list_tiles(*_visible_tiles(position, end, window, rows, columns))
        dq, log_mass = launch(("q",), queries, keys, lists)
        queries = queries._replace(scalars=scalars(heads, index, position, delta, log_mass))
        lists = _list_tiles(*(x.T for x in _visible_tiles(position, end, window, columns, rows)))
        launches = [("k", "v")] if width <= NARROW else [("k",), ("v",)]
        by_query_head = [x for wanted in launches for x in launch(wanted, keys, queries, lists)]
    dk, dv = (
        x.reshape(len(q), kv_heads, heads // kv_heads, -1).sum(axis=2, dtype=jnp.float32)
        for x in by_query_head
    )
    found = zip((dq, dk, dv), (sizes[0], *sizes), strict=True)
    dq, dk, dv = (x[:tokens, :, :size].astype(q.dtype) for x, size in found)
    return dq, dk, dv


def _width(size: int) -> int:
    """A head with its padding of zeros. Two blocks share the gradient of a wide one."""
    return padded(size) if size <= WIDEST_FULL_TILE else size + -size % (2 * STRIP)


def _choose_blocks(width: int) -> _Blocks:
    """For a key and a value of so many elements."""
    gpu = gpu_target.current()
    if gpu.is_hopper:  # Only there can a loader leave its registers to the others.
        stages, warpgroups = (4, 2) if width <= NARROW else (2, 1)  # Wide heads fill shared memory.
        return _Blocks(64, stages, warpgroups, has_loader=True)

    def fit(count: int, shape: _Blocks) -> bool:
        tokens = shape.holds_rows * ROWS + shape.stages * shape.columns
        return count * (tokens * (2 * width + 16) + KIB) <= gpu.shared_memory

    held = [_Blocks(columns) for columns in (64, 32, 16)]
    alone = held + [x._replace(holds_rows=False) for x in held]
    return ([x for x in held[:2] if fit(2, x)] or [x for x in alone if fit(1, x)])[0]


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
    shape: _Blocks,
    scale: float,
    window: int | None,
    backend: Backend,
) -> list[Array]:
    """The `wanted` gradients by query head, and after that of "q" the log denominators."""
    (tokens, _, head_dim), value_dim = rows.scored.shape, rows.mixed.shape[2]
    heads, blocks = max(len(rows.scalars), len(columns.scalars)), len(lists.length)
    stages, warpgroups, of_queries = shape.stages, shape.warpgroups, wanted == ("q",)
    sizes, dtype = {x: value_dim if x == "v" else head_dim for x in wanted}, rows.scored.dtype
    parts = pl.cdiv(max(sizes.values()), WIDEST_FULL_TILE)  # Of the gradient, each in a block.
    widths = {name: size // parts for name, size in sizes.items()}

    def body(
        rows: TokenArrays,
        columns: TokenArrays,
        lists: TileLists,
        outs: list[Ref],
        held: tuple[TokenArrays, Ref] | None,
        ring: _Ring,
    ) -> None:
        block, head, warpgroup = map(lax.axis_index, ("block", "head", "warpgroup"))
        head, part = (lax.div(head, parts), lax.rem(head, parts)) if parts > 1 else (head, 0)
        block = blocks - 1 - block if of_queries else block  # The longest lists go first.
        count, own = lists.length[block], pl.ds((block * warpgroups + warpgroup) * ROWS, ROWS)
        slices = {name: pl.Slice(part * width, width) for name, width in widths.items()}

        def select(arrays: TokenArrays, tokens: Any) -> TokenArrays:
            own_head = lax.div(head, heads // arrays.scalars.shape[0])
            scored, mixed = (x.at[tokens, own_head] for x in arrays[:2])
            return TokenArrays(scored, mixed, arrays.scalars.at[own_head, :, tokens])

        def load(arrays: TokenArrays, to: TokenArrays, barrier: Ref) -> None:
            for source, target in zip(arrays, to, strict=True):
                copies.load(source, target, barrier)

        def fetch(step: Array) -> None:
            slot, tile = lax.rem(step, stages), lists.tiles[block, step] >> 1
            if shape.has_loader:
                pl.when(step >= stages)(lambda: copies.wait_for_room(ring.emptied.at[slot]))
            own = pl.ds(tile * shape.columns, shape.columns)
            load(select(columns, own), _at(ring.stages, slot), ring.filled.at[slot])

        def fill() -> None:
            if warpgroups == 2:
                plgpu.set_max_registers(24, action="decrease")
            pl.loop(0, count)(fetch)

        def compute() -> None:
            if warpgroups == 2:
                plgpu.set_max_registers(240, action="increase")
            if not shape.has_loader:
                pl.loop(0, jnp.minimum(count, stages))(fetch)
            mine = _at(held[0], warpgroup) if held else select(rows, own)
            if held:
                load(select(rows, own), mine, held[1].at[warpgroup])
                plgpu.barrier_wait(held[1].at[warpgroup])

            def fold(fn: Callable[..., Any], carry: Any) -> Any:
                def visit(step: Array, carry: Any) -> Any:
                    slot, needs_mask = lax.rem(step, stages), lists.tiles[block, step] & 1 == 1
                    plgpu.barrier_wait(ring.filled.at[slot])
                    theirs = _at(ring.stages, slot)
                    tile = _Tile(mine, theirs, of_queries, shape.holds_rows, needs_mask, window)
                    carry = fn(tile, carry)

                    @pl.when(step + stages < count)
                    def _() -> None:
                        if shape.has_loader:
                            plgpu.barrier_arrive(ring.emptied.at[slot])
                        else:
                            copies.commit()
                            fetch(step + stages)

                    return carry

                return lax.fori_loop(0, count, visit, carry)

            if of_queries:
                dq, log_mass = _query_gradient(fold, scale, slices["q"])
                pl.when(part == 0)(lambda: mosaic.store(outs[1].at[head, own], log_mass))
                found = [dq]
            else:
                found = _key_gradients(fold, scale, slices)
            for name, gradient, out in zip(wanted, found, outs, strict=False):
                rounded = (gradient if name == "v" else gradient * scale).astype(dtype)
                target = out.at[own, head, slices[name]]
                if held:
                    staging = (mine.mixed if name == "v" else mine.scored).at[:, : widths[name]]
                    staging[...] = rounded
                    copies.commit()
                    copies.store(staging, target)
                else:
                    mosaic.store(target, rounded)
            copies.finish()

        lax.cond(warpgroup < warpgroups, compute, fill) if shape.has_loader else compute()

    def buffers(count: int, tokens: int) -> TokenArrays:
        swizzled = mosaic.swizzled(dtype)
        return TokenArrays(
            plgpu.SMEM((count, tokens, head_dim), dtype, transforms=swizzled),
            plgpu.SMEM((count, tokens, value_dim), dtype, transforms=swizzled),
            plgpu.SMEM((count, 4, tokens), jnp.float32),
        )

    def barriers(count: int, arrivals: int) -> Any:
        return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)

    outs = [jax.ShapeDtypeStruct((tokens, heads, sizes[x]), dtype) for x in wanted]
    outs += [jax.ShapeDtypeStruct((heads, tokens), jnp.float32)] * of_queries
    held = (buffers(warpgroups, ROWS), barriers(warpgroups, 3)) if shape.holds_rows else None
    emptied = barriers(stages, warpgroups) if shape.has_loader else None
    return mosaic.launch(
        body,
        name=f"attention_d{''.join(wanted)}",
        backend=backend,
        out_type=(outs,),
        grid={"block": blocks, "head": heads * parts},
        scratch=[held, _Ring(buffers(stages, shape.columns), barriers(stages, 3), emptied)],
        warpgroups=warpgroups + shape.has_loader,
        reduction_scratch_bytes=0,
    )(rows, columns, lists)[0]


class _Tile(NamedTuple):
    """One step's operands."""

    rows: TokenArrays
    columns: TokenArrays
    rows_are_queries: bool
    rows_are_held: bool  # In shared memory, as the columns are.
    needs_mask: Bool[Array, ""]
    window: int | None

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
        return [lax.cond(self.needs_mask, self._masked, lambda x: x, scores), *rest]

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
        if self.window is not None:
            visible &= self.query(POSITION) - self._key(POSITION) < self.window
        return jnp.where(visible, scores, -jnp.inf)


def _query_gradient(
    fold: Callable[..., Any], scale: float, part: pl.Slice
) -> tuple[Float32[Array, "rows part"], Float32[Array, " rows"]]:
    """An online softmax in base 2, as in the forward pass."""

    def add(tile: _Tile, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (old_peak, mass, total), (scores, cotangents) = carry, tile.products(with_weights=True)
        peak = jnp.maximum(old_peak, scores.max(axis=1) * (scale * LOG2_E))
        decay = jnp.exp2(old_peak - peak)
        weights = jnp.exp2(scores * (scale * LOG2_E) - _along(0, peak, scores.shape))
        terms = weights * (cotangents - tile.query(DELTA)), tile.columns.scored.at[:, part]
        [total] = _add_products([total * _along(0, decay, total.shape)], [terms])
        return peak, mass * decay + weights.sum(axis=1), total

    vectors = (mosaic.full((ROWS,), x, LAYOUT.reduce(1)) for x in (NOTHING, 0))
    peak, mass, total = fold(add, (*vectors, mosaic.full((ROWS, part.size), 0, LAYOUT)))
    return total * _along(0, 1 / mass, total.shape), peak + jnp.log(mass) * LOG2_E


def _key_gradients(
    fold: Callable[..., Any], scale: float, parts: dict[str, pl.Slice]
) -> list[Float32[Array, "rows part"]]:
    def add(tile: _Tile, totals: list[Array]) -> list[Array]:
        scores, *cotangents = tile.products(with_weights="k" in parts)
        weights = jnp.exp2(scores * (scale * LOG2_E) - tile.query(LOG_MASS))
        terms = [
            (weights * (x - tile.query(DELTA)), tile.columns.scored.at[:, parts["k"]])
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


def _at(buffers: TokenArrays, index: Array) -> TokenArrays:
    return TokenArrays(*(x.at[index] for x in buffers))
