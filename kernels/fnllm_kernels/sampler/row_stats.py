"""The first launch: one pass that summarizes the raw logits, and adjusts the rows that need it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from fnllm_kernels import mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.sampler import tiles
from fnllm_kernels.sampler.block_stats import BlockStats, summarize, table
from fnllm_kernels.sampler.launch_args import SamplerArgs
from fnllm_kernels.sampler.spec import BLOCK, penalize
from fnllm_kernels.sampler.tiles import TILE, Int, LogitsRow, Tile

Blocks = Float32[Array, "n blocks 64"]


def summarize_rows(logits: Blocks, backend: Backend) -> BlockStats:
    def body(sample: Int, start: Int, logits: Ref, raw: BlockStats) -> None:
        row = LogitsRow(logits.at[sample])
        summarize(raw, sample, row, start, row.tile(start))

    [raw] = over_tiles(body, logits, [blank_stats(logits)], "row_stats", backend)(logits)
    return raw


def adjust(
    args: SamplerArgs, seen: Array, backend: Backend
) -> tuple[SamplerArgs, BlockStats, Array]:
    """`summarize_rows`, and besides `args` with adjusted logits, and the peaks of their blocks."""

    def body(
        sample: Int,
        start: Int,
        args: SamplerArgs,
        seen: Ref,
        raw: BlockStats,
        adjusted: Ref,
        peaks: Ref,
    ) -> None:
        row = LogitsRow(args.logits.at[sample])
        x, adjusts = row.tile(start), args.adjusts(sample)
        summarize(raw, sample, row, start, x)

        def rewrite() -> Array:
            new = x if args.changed is None else LogitsRow(args.changed.at[sample]).tile(start)
            new = _adjust(args, seen, sample, start, new)
            tiles.store(adjusted.at[sample], start, new)
            return new.max(axis=1)

        unchanged = x.max(axis=1)
        peak = lax.cond(adjusts, rewrite, lambda: unchanged)
        tiles.store(peaks.at[sample], start, row.without_repeats(start, peak))

    stats, shape = blank_stats(args.logits), (len(args.logits), like(args.logits).slots, BLOCK)
    outputs = stats, jax.ShapeDtypeStruct(shape, jnp.float32), stats.peaks
    kernel = over_tiles(body, args.logits, outputs, "adjust_logits", backend)
    raw, adjusted, peaks = kernel(args, seen)
    return args._replace(adjusted=adjusted), raw, peaks


def blank_stats(logits: Blocks) -> BlockStats:
    return BlockStats(*[table(len(logits), like(logits).slots)] * 2)


def like(logits: Blocks) -> LogitsRow:
    """For its sizes alone."""
    return LogitsRow(jax.ShapeDtypeStruct(logits.shape[1:], logits.dtype))


def over_tiles(
    body: Callable[..., None], logits: Blocks, outputs: Ref, name: str, backend: Backend
) -> Callable[..., Any]:
    """Launches `body(sample, first slot, *inputs, *outputs)` for each tile of each row."""

    def on_tile(*refs: Ref) -> None:
        body(lax.axis_index("sample"), lax.axis_index("tile") * TILE, *refs)

    grid = {"sample": len(logits), "tile": like(logits).tiles}
    return mosaic.launch(on_tile, name=name, backend=backend, out_type=tuple(outputs), grid=grid)


def _adjust(args: SamplerArgs, seen: Ref, sample: Int, start: Int, x: Tile) -> Tile:
    rules, row = args.rules, args.samples.row[sample]
    edit = functools.partial(_edit, LogitsRow(args.logits.at[sample]), start)
    x = edit(rules.bias_ids.at[row], x, lambda i, x: x + rules.bias[row, i])
    x = edit(rules.stop_ids.at[row], x, lambda i, x: -jnp.inf, args.too_soon(sample))

    def penalized() -> Tile:
        counts = LogitsRow(seen.at[row]).tile(start)
        if args.samples.drafted is not None:
            counts = edit(args.samples.drafted.at[sample], counts, lambda i, counts: counts + 2)
        return penalize(x, counts, *args.penalties(sample))

    return lax.cond(args.penalizes(sample), penalized, lambda: x)


def _edit(
    row: LogitsRow, start: Int, listed: Ref, x: Array, new: Callable[..., Any], wanted: Any = True
) -> Array:
    """Gives the `i`th listed token the value `new(i, x)`, where it lies in this tile."""
    [size] = listed.shape

    def has_more(state: tuple[Int, Array]) -> Array:
        return wanted & (state[0] < size) & (listed[jnp.minimum(state[0], size - 1)] < row.vocab)

    def apply(state: tuple[Int, Array]) -> tuple[Int, Array]:
        i, x = state
        token, first = listed[i], row.block_in(start) * BLOCK

        def edited() -> Array:
            return jnp.where(row.ids(start) == token, new(i, x), x)

        return i + 1, lax.cond((token >= first) & (token < first + TILE * BLOCK), edited, lambda: x)

    return lax.while_loop(has_more, apply, (jnp.int32(0), x))[1]
