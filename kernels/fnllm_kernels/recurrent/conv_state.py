"""Reads a run's raw inputs from its window and from `x`, and writes its new window."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.mosaic import Ref, RegisterLayout
from fnllm_kernels.recurrent.input_sections import Section, sections, stretch
from fnllm_kernels.recurrent.spec import Recurrence
from fnllm_kernels.recurrent.work_items import PIECE, Run

Row = Float[Array, " width"]


class ConvBlock(NamedTuple):
    """Some columns of a piece of a run.

    Only a run's first piece reads the window, and that piece rewrites it, so no two blocks meet.
    """

    spec: Recurrence
    max_drafts: int
    x: Ref
    sheets: Ref
    sheet: Array  # The window's first.
    run: Run
    piece: Array
    section: Section
    offset: Array  # In the section.

    @property
    def layout(self) -> RegisterLayout:
        width, head_dim = self.section.width, self.section.head_dim
        if head_dim is None:
            return lanes.row_layout(width)
        return lanes.flat_matrix_layout(width // head_dim, head_dim)

    def columns(self, start: int) -> Any:
        """The block's, in an array where its section begins at `start`."""
        return pl.ds(start + self.offset, self.section.width)

    def sweep(self, taps: int, visit: Callable[..., None]) -> None:
        """Calls `visit(i, *rows)` with the `taps` rows up to each input, then renews the window."""
        run, history = self.run, self.spec.history
        start = jnp.where(self.piece == 0, 0, run.replay + self.piece * PIECE)
        stop = jnp.minimum(run.replay + (self.piece + 1) * PIECE, run.inputs)

        def step(i: Array, rows: list[Row]) -> list[Row]:
            following = self._read(history + i + 1)  # On its way during this input's arithmetic.
            visit(i, *(row.astype(jnp.float32) for row in rows))
            return [*rows[1:], following]

        rows = [self._read(history + start + i) for i in range(1 - taps, 1)]
        lax.fori_loop(start, stop, step, rows)

        @pl.when(self.piece == 0)
        def _() -> None:
            rows = [self._read(run.keep + i) for i in range(history + self.max_drafts)]
            for i, row in enumerate(rows):
                lanes.store(self._window(i), row)

    def _read(self, row: Array) -> Row:
        """A row of the history, the replayed inputs and the tokens, end to end, or else zeros."""
        run = self.run
        own = row - self.spec.history - run.replay
        token = self.x.at[run.token + own, self.columns(self.section.start)]
        value = mosaic.full(self.section.width, 0, self.layout, self.x.dtype)
        value = self._load_if((own < 0) & (run.fresh == 0), self._window(row), value)
        return self._load_if((own >= 0) & (own < run.size), token, value)

    def _load_if(self, wanted: Array, ref: Ref, otherwise: Row) -> Row:
        return lax.cond(wanted, functools.partial(mosaic.load, ref, self.layout), lambda: otherwise)

    def _window(self, row: Array | int) -> Ref:
        before = sections(self.spec).before(self.section) * (self.spec.history + self.max_drafts)
        offset = before + row * self.section.size + self.offset
        return stretch(self.sheets, self.sheet, offset, self.section.width)
