"""Attention in the persistent kernel: a task for each item and KV head, and then the merges.

Tiles of keys and values are loaded ahead of time, before this step's tokens are in them. So a task
rotates those tokens itself, and writes them to its tiles as well as to the arena.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.attention import combine, inner_loop, online_softmax, segments
from fnllm_kernels.attention.block_shapes import ROWS, choose_blocks
from fnllm_kernels.attention.differentiable import check_sinks
from fnllm_kernels.attention.grid import read_row, row_count
from fnllm_kernels.attention.kv_pipeline import Fp8KvStream, KvPages, operand_dtype, wide_tile
from fnllm_kernels.attention.mma_layouts import product_buffers
from fnllm_kernels.attention.online_softmax import Segment
from fnllm_kernels.attention.segments import KEYS
from fnllm_kernels.attention.work_items import AttentionWork, Items, Merges
from fnllm_kernels.fp8 import FP8
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.paging import Arena, Tables
from fnllm_kernels.persistent import sync
from fnllm_kernels.persistent.block import Block
from fnllm_kernels.persistent.program import Buffer, Index, Operation, PerLayer, View
from fnllm_kernels.rotary.pallas import store_pieces
from fnllm_kernels.rotary.persistent import Heads

QUERIES, NEW_TOKENS = 0, 1  # A task's steps in the ring of inputs.
SEGMENTS_IN_FLIGHT = 8
STRIP = 8  # The fewest rows of a tile that can be rewritten.


def paged_attention(
    q: Heads,
    arena: Arena,
    layer: PerLayer,
    tables: Tables,
    work: AttentionWork,
    bias: None,
    sinks: PerLayer | None,
    *,
    scale: float,
    soft_cap: float | None,
    window: int | None,
    decoding: bool,
    value_dim: None,
) -> Buffer:
    attend = Attend(q, layer, tables, work, sinks, scale, soft_cap, window, decoding)
    Combine(attend, work)
    return attend.out


class Attend(Operation):
    def __init__(
        self,
        q: Heads,
        layer: PerLayer,
        tables: Tables,
        work: AttentionWork,
        sinks: PerLayer | None,
        scale: float,
        soft_cap: float | None,
        window: int | None,
        decoding: bool,
    ) -> None:
        super().__init__(program := q.qkv.program)
        arena, tokens, head_dim = program.arena, program.tokens, q.qkv.shape[2]
        check_sinks(None if sinks is None else sinks.arrays[0], q.heads)
        self.q, self.group, self.sinks = q, q.heads // q.kv_heads, program.operand(sinks)
        self.scoring = functools.partial(
            inner_loop.AttentionLogits, self.group, scale, window, soft_cap
        )
        blocks = choose_blocks(tokens, self.group, arena, decoding)
        if blocks.rows == ROWS or work.shared:
            raise ValueError("The persistent kernel needs the decode layout, with no cascade.")
        self.layer, self.tables, self.items = map(program.operand, (layer, tables, work.items))
        self.out = program.buffer(q.qkv.dtype, q.heads, head_dim)
        # All of a block's rows, at the slot of its first token. That is too large for each layer to
        # have its own, so a task clears its slots, and counts itself before anyone polls them.
        shape = blocks.slots, q.kv_heads, blocks.rows
        self.means = program.global_memory((*shape, head_dim), q.qkv.dtype)
        self.log_masses = program.global_memory(shape, jnp.float32)
        self.cleared = program.buffer(jnp.int32, 1)

        is_fp8, tile = arena.dtype == FP8, (KEYS, head_dim)
        self.kv_views = [program.view("tiles", tile, arena.dtype, x) for x in (True, not is_fp8)]
        self.query_view = program.view("inputs", (blocks.rows, head_dim), q.qkv.dtype, False)
        self.new_rows = tokens + STRIP  # For the keys, and then for the values.
        self.new_view = program.view("inputs", (2 * self.new_rows, head_dim), arena.dtype, False)
        rows = plgpu.SMEM((blocks.rows, head_dim), q.qkv.dtype)
        products = product_buffers(blocks.rows, head_dim, operand_dtype(arena))
        wide = wide_tile(head_dim) if is_fp8 else None
        self.scratch = program.shared_memory((rows, products, wide))

    def tasks(self, block: Block) -> Index:
        return row_count(block[self.items]) * self.q.kv_heads

    def stages(self, block: Block, task: Index) -> tuple[Index, Index]:
        item, _ = self._locate(block, task)
        return _step(item, pl.cdiv(item.stop, KEYS), 0), 1 + _has_new(item).astype(jnp.int32)

    def load(self, block: Block, task: Index) -> None:
        (item, head), layer = self._locate(block, task), block[self.layer][...]

        @pl.loop(lax.div(item.start, KEYS), pl.cdiv(item.stop, KEYS))
        def _(tile: Index) -> None:
            for part, view in enumerate(self.kv_views):
                pages = KvPages(block.arena, (layer, part, head), block[self.tables], item)
                sheets, step = pages.sheets(tile), _step(item, tile, part)
                with block.tiles.copying(step, len(sheets)) as filled:
                    pages.copy(tile, sheets, block.tiles.stage(view, step), filled)

    def prepare(self, block: Block, task: Index) -> None:
        item, head = self._locate(block, task)
        pl.when(item.stride > 0)(lambda: self._clear_slots(block, item, head))
        with block.inputs.storing(QUERIES):

            @pl.loop(0, item.size)
            def _(i: Index) -> None:
                rows = block.inputs.stage(self.query_view, QUERIES)
                queries = self.q.queries(block, item.token + i, head)
                store_pieces(rows.at[pl.ds(i * self.group, self.group)], queries)

        pl.when(_has_new(item))(lambda: self._prepare_new_tokens(block, item, head))
        sync.signal(block.at(self.cleared, 0), block.backend)

    def _clear_slots(self, block: Block, item: Items, head: Index) -> None:
        block.await_layer_input()  # So the layer before has merged its segments.

        @pl.loop(*segments.between(item.start, item.stop))
        def _(index: Index) -> None:
            slot = item.slot + index * item.stride
            sync.clear(block[self.means].at[slot, head], lanes.strip_layout())
            sync.clear(block[self.log_masses].at[slot, head], online_softmax.LAYOUT.reduce(0))

    def _prepare_new_tokens(self, block: Block, item: Items, head: Index) -> None:
        first, stage = _first_new(item), block.inputs.stage(self.new_view, NEW_TOKENS)
        layout, page_size = lanes.row_layout(stage.shape[1]), block.arena.shape[-2]

        def rows(position: Index) -> list[Index]:
            return [part * self.new_rows + position - _strip_start(first) for part in range(2)]

        def rotate(position: Index) -> None:
            kv = self.q.key_and_value(block, item.token + position - item.first, head)
            for row, pieces in zip(rows(position), kv, strict=True):
                store_pieces(stage.at[pl.ds(row, 1)], pieces)

        def store(position: Index) -> None:
            page, offset = lax.div(position, page_size), lax.rem(position, page_size)
            sheet, layer = block[self.tables][item.row, page], block[self.layer][...]

            @pl.when((sheet >= 0) & (sheet < block.arena.shape[0] - layer))
            def _() -> None:
                for part, row in enumerate(rows(position)):
                    target = block.arena.at[sheet + layer, part, head, offset]
                    mosaic.store(target, mosaic.load(stage.at[row], layout))

        with block.inputs.storing(NEW_TOKENS):
            pl.loop(first, item.stop)(rotate)
        pl.loop(first, item.stop)(store)  # Last, since handing over the stage waits for all stores.

    def multiply(self, block: Block, task: Index) -> None:
        (item, head), (rows, products, wide) = self._locate(block, task), block[self.scratch]
        head_dim, new = self.out.shape[2], block.inputs.stage(self.new_view, NEW_TOKENS)
        keys, values = (
            RingKvStream(
                block, item, part, view, new.at[pl.ds(part * self.new_rows, self.new_rows)]
            )
            for part, view in enumerate(self.kv_views)
        )

        def keep(index: Index, segment: Segment, _: object) -> None:
            slot = item.slot + index * item.stride
            mosaic.store(block[self.log_masses].at[slot, head], segment.log_mass)
            mosaic.store_transposed(block[self.means].at[slot, head], segment.mean)

        def send(row: Index) -> None:
            token, member = item.token + lax.div(row, self.group), lax.rem(row, self.group)
            target = block.at(self.out, token, (head * self.group + member) * head_dim, head_dim)
            mosaic.store(target, mosaic.load(rows.at[row], lanes.row_layout(head_dim)))

        sinks = inner_loop.sinks_of_rows(block[self.sinks], head, self.group, rows.shape[0])
        block.inputs.wait(QUERIES)
        total = inner_loop.attend_to_item(
            block.inputs.stage(self.query_view, QUERIES),
            products,
            keys,
            values if wide is None else Fp8KvStream(values, wide),
            self.scoring(block.backend),
            sinks,
            keep,
        )

        @pl.when(item.stride == 0)
        def _() -> None:
            products.store(rows, online_softmax.mean(total, rows.dtype))
            pl.loop(0, item.size * self.group)(send)

        block.inputs.release(QUERIES)
        pl.when(_has_new(item))(lambda: block.inputs.release(NEW_TOKENS))

    def _locate(self, block: Block, task: Index) -> tuple[Items, Index]:
        item = Items(*read_row(block[self.items], lax.div(task, self.q.kv_heads)))
        return item, lax.rem(task, self.q.kv_heads)


class Combine(Operation):
    """A task for each head of each token whose keys were split."""

    def __init__(self, attend: Attend, work: AttentionWork) -> None:
        super().__init__(program := attend.out.program)
        self.attend, self.merges = attend, program.operand(work.merges)

    def tasks(self, block: Block) -> Index:
        return row_count(block[self.merges]) * self.attend.q.heads

    def prepare(self, block: Block, task: Index) -> None:
        attend, (_, heads, head_dim) = self.attend, self.attend.out.shape
        merge = Merges(*read_row(block[self.merges], lax.div(task, heads)))
        head = lax.rem(task, heads)
        kv_head, member = lax.div(head, attend.group), lax.rem(head, attend.group)

        def reads(slot: Index, place: Index) -> list[sync.Read]:
            at, row = (slot - place, kv_head), place * attend.group + member
            log_mass, mean = block[attend.log_masses].at[at], block[attend.means].at[(*at, row)]
            return [sync.Read(log_mass.at[pl.ds(row, 1)]), sync.Read(mean, layout)]

        def read_all(places: combine.Places) -> list[Segment]:
            found = sync.poll([x for place in places for x in reads(*place)], block.backend)
            return list(map(Segment, found[::2], found[1::2]))

        layout = lanes.row_layout(head_dim)
        sink = attend.sinks and block[attend.sinks][head].astype(jnp.float32)
        sync.await_signals(block.at(attend.cleared, 0), attend.tasks(block), block.backend)
        statistics = jnp.float32(online_softmax.NOTHING), jnp.float32(0)
        empty = online_softmax.Softmax(*statistics, mosaic.full(head_dim, 0, layout))
        total = online_softmax.with_sinks(empty, sink)
        mean = combine.merge_segments(read_all, SEGMENTS_IN_FLIGHT, total, merge)
        mosaic.store(block.at(attend.out, merge.token, head * head_dim, head_dim), mean)


@dataclasses.dataclass(frozen=True)
class RingKvStream:
    """An item's keys or values in the ring of tiles, which another warpgroup fills."""

    block: Block
    item: Items
    part: int
    view: View
    new: Ref  # This step's tokens, from the start of the first one's strip.
    strips: int = 1

    @property
    def width(self) -> int:
        return self.new.shape[1]

    def look_ahead(self, tile: Index) -> list[Index]:
        return []

    def prepare(self, tile: Index) -> None:
        pass

    def wait(self, tile: Index) -> Ref:
        step, first = _step(self.item, tile, self.part), _first_new(self.item)
        self.block.tiles.wait(step)
        stage = self.block.tiles.stage(self.view, step)
        start, stop = (
            jnp.maximum(first, tile * KEYS),
            jnp.minimum(self.item.stop, (tile + 1) * KEYS),
        )

        @pl.when(start < stop)
        def _() -> None:
            if self.part == 0:  # The keys come first.
                pl.when(start == first)(lambda: self.block.inputs.wait(NEW_TOKENS))
            layout = lanes.strip_layout()

            @pl.loop(lax.div(start, STRIP), pl.cdiv(stop, STRIP))
            def _(strip: Index) -> None:
                target = stage.at[pl.ds(lax.rem(strip, KEYS // STRIP) * STRIP, STRIP)]
                source = self.new.at[pl.ds((strip - lax.div(first, STRIP)) * STRIP, STRIP)]
                row = plgpu.broadcasted_iota(jnp.int32, target.shape, 0, layout=layout)
                wide = operand_dtype(self.block.arena)  # Mosaic cannot select in FP8.
                new, old = (mosaic.load(x, layout).astype(wide) for x in (source, target))
                merged = jnp.where(row >= first - strip * STRIP, new, old)
                mosaic.store(target, merged.astype(target.dtype))

            plgpu.commit_smem()

        return stage

    def refill(self, tile: Index, sheets: list[Index]) -> None:
        self.block.tiles.release(_step(self.item, tile, self.part))


def _step(item: Items, tile: Index, part: int) -> Index:
    """In the ring of tiles."""
    return 2 * (tile - lax.div(item.start, KEYS)) + part


def _first_new(item: Items) -> Index:
    """The first of the item's keys that this step computes, unless that is past its last."""
    return jnp.maximum(item.run_first, item.start)


def _has_new(item: Items) -> Array:
    return _first_new(item) < item.stop


def _strip_start(position: Index) -> Index:
    return lax.div(position, STRIP) * STRIP
