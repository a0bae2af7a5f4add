"""Where in the arena each layer keeps its keys and values, or its state."""

import dataclasses
import math
from collections.abc import Sequence

from jax.typing import DTypeLike

import fnllm_kernels as kernels
from fnllm.arrays import ceil_div
from fnllm.cache.layout import Layout
from fnllm.errors import InputError
from fnllm.models.spec import Model, Recurrent
from fnllm_kernels.paging import Arena, Tables

CROSS = -1  # The pool of the source's keys and values.


@dataclasses.dataclass(frozen=True)
class Placement:
    """A model in the arena, which it sees as cut into sheets of its own shape."""

    model: Model
    sheet_shape: tuple[int, ...]
    homes: tuple[tuple[int, int], ...]  # Each layer's pool, and its first sheet's place in a page.
    tape: int  # The drafts whose inputs a recurrent layer can keep.

    def view(self, arena: Arena, tables: tuple[Tables, ...]) -> tuple[Arena, tuple[Tables, ...]]:
        """The same memory, and the same pages by the numbers that their sheets have here."""
        theirs, ours = math.prod(arena.shape[1:]), math.prod(self.sheet_shape)
        grain = math.lcm(theirs, ours)
        if ours != theirs:
            tables = tuple(x // (grain // theirs) * (grain // ours) for x in tables)
        return arena.reshape(-1, *self.sheet_shape), tables

    @property
    def encoder(self) -> "Placement":
        """An encoder's layer needs its keys and values only while it runs.

        So each in turn borrows the first sheet of the cross pages, which are filled after the last.
        """
        encoder = self.model.encoder
        assert encoder
        return dataclasses.replace(self, model=encoder, homes=((CROSS, 0),) * len(encoder.layers))


def arrange(
    models: Sequence[Model], page_size: int, dtype: DTypeLike, tape: int = 0, fp8: bool = False
) -> tuple[Layout, tuple[Placement, ...]]:
    """A pool for each window in the order that layers have them, and then one for states.

    The arena has the first model's sheets. A draft model's layers follow in the same pages, so they
    are cached, copied and moved with them.

    An encoder-decoder has a cross pool too, where a layer has the same place as in its own.
    """
    cross = any(model.encoder for model in models)
    if cross and len(models) > 1:
        raise InputError("with draft_model, neither model can be an encoder-decoder")
    if fp8 and cross:
        raise InputError("kv_cache_dtype fp8 is not supported for an encoder-decoder model")
    if fp8 and any(isinstance(x.mixer, Recurrent) for model in models for x in model.layers):
        raise InputError(
            "kv_cache_dtype fp8 is not supported with recurrent layers, whose float32 state lies "
            "in the same arena"
        )
    attention = [[x.mixer for x in m.layers if not isinstance(x.mixer, Recurrent)] for m in models]
    windows = tuple(dict.fromkeys(x.window for mixers in attention for x in mixers))
    shapes = [x.sheet_shape(page_size) for x, *_ in attention]
    grain = math.lcm(*map(math.prod, shapes))
    ends, placements = [0] * (len(windows) + 1), []  # In elements.
    for model, shape in zip(models, shapes, strict=True):
        homes, size = [], math.prod(shape)
        for mixer in (layer.mixer for layer in model.layers):
            if not isinstance(mixer, Recurrent):
                pool, sheets = windows.index(mixer.window), 1
            else:
                pool = len(windows)
                sheets = kernels.state_sheets(mixer.recurrence, tape, shape, dtype)
            homes.append((pool, ends[pool] // size))
            ends[pool] += sheets * size
        ends = [_round_up(end, grain) for end in ends]
        placements.append(Placement(model, shape, tuple(homes), tape))
    *depths, state = (end // math.prod(shapes[0]) for end in ends)
    if state:  # A little padding makes a unit one state, where it could be many.
        depths.append(_round_up(state, math.lcm(*depths)))
    if cross:
        depths.append(len(models[0].layers))
    parts, kv_heads, _, head_dim = shapes[0]
    layout = Layout(tuple(depths), kv_heads, head_dim, page_size, windows, cross, parts, fp8)
    return layout, tuple(placements)


def _round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
