"""A step's work for the two kernels: tables of runs and of their pieces, and who takes what."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from fnllm_kernels.mosaic import Ref
from fnllm_kernels.recurrent.spec import RecurrentRuns

PIECE = 16  # Tokens that a warpgroup convolves in one go. No fewer than the history.
LONG = 128  # Inputs. A run with more outlasts the decodes beside it.


class Run(NamedTuple):
    """The fields of `RecurrentRuns`, and where a run's rows are."""

    sheet: Array
    fresh: Array
    replay: Array
    size: Array
    keep: Array
    token: Array  # Its first row in `x` and in the output.
    row: Array  # Its first row among the prepared inputs, which include the replayed ones.

    @property
    def inputs(self) -> Array:
        return self.replay + self.size


class Work(NamedTuple):
    """In a table the rows that have inputs come first, and every row ends with their count."""

    pieces: Int32[Array, "pieces fields+2"]  # The piece's index in its run, and then the run.
    runs: Int32[Array, "runs fields+1"]  # The longest first, since a run cannot be split.
    long_runs: Int32[Array, "1"]


def plan(given: RecurrentRuns, tokens: int) -> Work:
    sheet, fresh, replay, size, keep = jax.tree.map(lambda x: x.astype(jnp.int32), given)
    inputs = replay + size
    runs = jnp.stack(Run(sheet, fresh, replay, size, keep, _starts(size), _starts(inputs)), axis=1)

    # The first piece also takes the replayed inputs, so a fold has one too.
    pieces = jnp.maximum(-(-size // PIECE), inputs > 0)
    piece = jnp.arange(len(runs) + tokens // PIECE)
    owner = jnp.searchsorted(jnp.cumsum(pieces), piece, side="right", method="compare_all")
    return Work(
        _counted(jnp.column_stack([piece - _starts(pieces)[owner], runs[owner]]), pieces.sum()),
        _counted(runs[jnp.argsort(-inputs)], jnp.sum(inputs > 0)),
        jnp.sum(inputs > LONG, keepdims=True),
    )


class Tasks(NamedTuple):
    """In a kernel: `parts` tasks for each row of a table that has inputs."""

    table: Ref
    parts: int

    def look_up(self, task: Array) -> list[Array]:
        """A task's part, and then its row's fields."""
        row, fields = lax.div(task, self.parts), range(self.table.shape[1] - 1)
        return [lax.rem(task, self.parts), *(self.table[row, field] for field in fields)]

    def share_out(self, visit: Callable[[Array, Array], None], long_rows: Array | int = 0) -> None:
        """Warpgroups take turns at `visit(task, total)`, adjacent tasks in different blocks.

        If the long rows occupy no more than half of the warpgroups, those do nothing else.
        """
        blocks, (rows, columns) = lax.axis_size("worker"), self.table.shape
        first = lax.axis_index("warpgroup") * blocks + lax.axis_index("worker")
        workers, busy = lax.axis_size("warpgroup") * blocks, long_rows * self.parts
        # Reading the count from this row brings the first task's fields into the cache.
        row = jnp.minimum(lax.div(first, self.parts), rows - 1)
        total = self.table[row, columns - 1] * self.parts
        busy = jnp.where(2 * busy <= workers, busy, 0)
        stride = jnp.where(first < busy, total, workers - busy)

        def take(task: Array) -> Array:
            visit(task, total)
            return task + stride

        lax.while_loop(lambda task: task < total, take, first)


def _starts(sizes: Int32[Array, " runs"]) -> Int32[Array, " runs"]:
    return jnp.cumsum(sizes) - sizes


def _counted(table: Int32[Array, "rows fields"], count: Array) -> Int32[Array, "rows fields+1"]:
    return jnp.column_stack([table, jnp.full(len(table), count)])
