"""Where in the arena each layer keeps its keys and values, or its state."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.typing import DTypeLike

import fnllm_kernels as kernels
from fnllm.arrays import ceil_div
from fnllm.cache.layout import Layout, LayoutSlice
from fnllm.errors import InputError
from fnllm.models.layers.base import KvCacheSpec
from fnllm.models.spec import Model
from fnllm_kernels.paging import Arena, Tables

CROSS = -1  # The pool of cross attention's keys and values.


class LayerSlot(NamedTuple):
    pool: int
    offset: int  # Of the layer's first sheet within a page.


@dataclasses.dataclass(frozen=True)
class ModelLayout:
    """A model in the arena, which each layer sees as cut into sheets of its own shape."""

    model: Model
    sheet_shapes: tuple[tuple[int, ...], ...]  # For each pool.
    layer_slots: tuple[LayerSlot, ...]
    max_drafts: int  # Whose inputs a recurrent layer can keep.

    @property
    def sheet_shape(self) -> tuple[int, ...]:
        """The smallest, which is also that of the pools of states and of cross attention."""
        return self.sheet_shapes[-1]

    @property
    def encoder(self) -> "ModelLayout":
        """An encoder's layer needs its keys and values only while it runs.

        So each in turn borrows the first sheet of the cross pages, which are filled after the last.
        """
        encoder = self.model.encoder
        assert encoder
        slots = (LayerSlot(CROSS, 0),) * len(encoder.layers)
        return dataclasses.replace(self, model=encoder, layer_slots=slots)


def view(
    sheet_shape: tuple[int, ...], arena: Arena, tables: tuple[Tables, ...]
) -> tuple[Arena, tuple[Tables, ...]]:
    """The same memory in sheets of another shape, and the same pages by their numbers there."""
    old_size, new_size = math.prod(arena.shape[1:]), math.prod(sheet_shape)
    grain = math.lcm(old_size, new_size)
    if new_size != old_size:
        tables = tuple(x // (grain // old_size) * (grain // new_size) for x in tables)
    return arena.reshape(-1, *sheet_shape), tables


def arrange(
    models: Sequence[Model],
    page_size: int,
    dtype: DTypeLike,
    max_drafts: int = 0,
    fp8: bool = False,
) -> tuple[Layout, tuple[ModelLayout, ...]]:
    """A pool for each window in the order that layers have them, and then one for states.

    The arena has the first model's smallest sheets. A draft model's layers follow in the same
    pages, so they are cached, copied and moved with them.

    An encoder-decoder has a cross pool too, where a layer has the same offset as in its own.
    """
    caches = [[x.mixer.cache for x in model.layers] for model in models]
    paged = [[x for x in stack if isinstance(x, KvCacheSpec)] for stack in caches]
    cross = any(model.encoder for model in models)
    if cross and len(models) > 1:
        raise InputError("with draft_model, neither model can be an encoder-decoder")
    if fp8 and cross:
        raise InputError("kv_cache_dtype fp8 is not supported for an encoder-decoder model")
    if fp8 and paged != caches:
        raise InputError(
            "kv_cache_dtype fp8 is not supported with recurrent layers, whose float32 state lies "
            "in the same arena"
        )
    windows = tuple(dict.fromkeys(x.window for stack in paged for x in stack))
    shapes = [_sheet_shapes(stack, windows, page_size) for stack in paged]
    arena_shape = shapes[0][-1]
    # A page is a whole number of the arena's sheets, and of those of each model in its pool.
    grains = [math.lcm(*map(math.prod, (arena_shape, *x))) for x in zip(*shapes, strict=True)]
    ends, layouts = [0] * len(grains), []  # In elements.
    for model, stack, own in zip(models, caches, shapes, strict=True):
        slots = []
        for cache in stack:
            if isinstance(cache, KvCacheSpec):
                pool, sheets = windows.index(cache.window), int(not cache.reused)
            else:
                pool = len(windows)
                sheets = kernels.state_sheets(cache.recurrence, max_drafts, own[pool], dtype)
            size = math.prod(own[pool])
            slots.append(LayerSlot(pool, ends[pool] // size - (sheets == 0)))
            ends[pool] += sheets * size
        ends = list(map(_round_up, ends, grains))
        layouts.append(ModelLayout(model, own, tuple(slots), max_drafts))
    *depths, state = (end // math.prod(arena_shape) for end in ends)
    if state:  # A little padding makes a unit one state, where it could be many.
        depths.append(_round_up(state, math.lcm(*depths)))
    if cross:
        depths.append(len(models[0].layers))
    parts, kv_heads, _, head_dim = arena_shape
    layout = Layout(tuple(depths), kv_heads, head_dim, page_size, windows, cross, parts, fp8)
    return layout, tuple(layouts)


def of_slice(
    part: Model, layout: Layout, whole: ModelLayout, dtype: DTypeLike
) -> tuple[LayoutSlice, ModelLayout]:
    """From what `arrange` gives for the whole model. A page has its layers in their order.

    A layer that reuses the KV of an earlier stage stores it again, so both have that sheet.
    """
    slots = whole.layer_slots[part.first_layer :][: len(part.layers)]
    base, sizes = math.prod(layout.sheet_shape), list(map(math.prod, whole.sheet_shapes))
    if any(x % base for x in sizes):
        raise InputError(
            "pipeline_parallel_size needs each layer's KV to be a multiple of the smallest in size"
        )
    spans: list[list[int]] = [[] for _ in layout.depths]  # In each pool's own sheets.
    for layer, (pool, offset) in zip(part.layers, slots, strict=True):
        cache, sheets = layer.mixer.cache, 1
        if not isinstance(cache, KvCacheSpec):
            shape = whole.sheet_shapes[pool]
            sheets = kernels.state_sheets(cache.recurrence, whole.max_drafts, shape, dtype)
        spans[pool] += offset, offset + sheets
    firsts, scales = [min(x, default=0) for x in spans], [x // base for x in sizes]
    depths = [max(x, default=0) - first for x, first in zip(spans, firsts, strict=True)]
    fields: dict[str, Any] = vars(layout) | {"depths": tuple(map(operator.mul, depths, scales))}
    own = LayoutSlice(
        **fields,
        whole=layout,
        starts=tuple(map(operator.mul, firsts, scales)),
        alignment=math.lcm(*scales),
    )
    slots = tuple(LayerSlot(pool, offset - firsts[pool]) for pool, offset in slots)
    return own, dataclasses.replace(whole, model=part, layer_slots=slots)


def unit_bytes(layout: Layout, whole: ModelLayout, dtype: DTypeLike, stages: int) -> int:
    """The most that a unit takes on any of so many pipeline stages."""
    if stages == 1:
        return layout.unit_bytes(dtype)
    parts = whole.model.slices(stages)
    return max(of_slice(x, layout, whole, dtype)[0].unit_bytes(dtype) for x in parts)


def _sheet_shapes(
    caches: list[KvCacheSpec], windows: tuple[int | None, ...], page_size: int
) -> tuple[tuple[int, ...], ...]:
    """One model's, for each window and then for the last pool. Where it has none, its smallest."""
    shapes = {x.window: x.sheet_shape(page_size) for x in caches}
    if not caches or any(x.sheet_shape(page_size) != shapes[x.window] for x in caches):
        raise InputError("a model needs attention layers, whose KV has one shape for each window")
    smallest = min(shapes.values(), key=math.prod)
    return *(shapes.get(x, smallest) for x in windows), smallest


def _round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
