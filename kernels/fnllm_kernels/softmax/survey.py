"""The first launch: one pass that summarizes the raw logits, and adjusts the rows that need it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from fnllm_kernels import mosaic
from fnllm_kernels.backend import Backend
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.softmax import tiles
from fnllm_kernels.softmax.job import SamplerArgs
from fnllm_kernels.softmax.spec import BLOCK, penalize
from fnllm_kernels.softmax.summary import Summary, summarize, table
from fnllm_kernels.softmax.tiles import TILE, Int, LogitsRow, Tile

Blocks = Float32[Array, "n blocks 64"]


def survey(logits: Blocks, backend: Backend) -> Summary:
    def body(sample: Int, start: Int, logits: Ref, raw: Summary) -> None:
        row = LogitsRow(logits.at[sample])
        summarize(raw, sample, row, start, row.tile(start))

    [raw] = over_tiles(body, logits, [blank_summary(logits)], "survey_logits", backend)(logits)
    return raw


def adjust(job: SamplerArgs, seen: Array, backend: Backend) -> tuple[SamplerArgs, Summary, Array]:
    """`survey`, and besides the job with its adjusted logits, and the peaks of their blocks."""

    def body(
        sample: Int,
        start: Int,
        job: SamplerArgs,
        seen: Ref,
        raw: Summary,
        adjusted: Ref,
        peaks: Ref,
    ) -> None:
        row = LogitsRow(job.logits.at[sample])
        x, adjusts = row.tile(start), job.adjusts(sample)
        summarize(raw, sample, row, start, x)

        def rewrite() -> Array:
            new = x if job.changed is None else LogitsRow(job.changed.at[sample]).tile(start)
            new = _adjust(job, seen, sample, start, new)
            tiles.store(adjusted.at[sample], start, new)
            return new.max(axis=1)

        unchanged = x.max(axis=1)
        peak = lax.cond(adjusts, rewrite, lambda: unchanged)
        tiles.store(peaks.at[sample], start, row.without_repeats(start, peak))

    summary, shape = blank_summary(job.logits), (len(job.logits), like(job.logits).slots, BLOCK)
    outputs = summary, jax.ShapeDtypeStruct(shape, jnp.float32), summary.peaks
    kernel = over_tiles(body, job.logits, outputs, "adjust_logits", backend)
    raw, adjusted, peaks = kernel(job, seen)
    return job._replace(adjusted=adjusted), raw, peaks


def blank_summary(logits: Blocks) -> Summary:
    return Summary(*[table(len(logits), like(logits).slots)] * 2)


def like(logits: Blocks) -> LogitsRow:
    """For its sizes alone."""
    return LogitsRow(jax.ShapeDtypeStruct(logits.shape[1:], logits.dtype))


def over_tiles(
    body: Callable[..., None], logits: Blocks, outputs: Any, name: str, backend: Backend
) -> Callable[..., Any]:
    """Launches `body(sample, first slot, *inputs, *outputs)` for each tile of each row."""

    def on_tile(*refs: Any) -> None:
        body(lax.axis_index("sample"), lax.axis_index("tile") * TILE, *refs)

    grid = {"sample": len(logits), "tile": like(logits).tiles}
    return mosaic.launch(
        on_tile, name=name, backend=backend, out_type=tuple(outputs), grid=grid, approx_math=True
    )


def _adjust(job: SamplerArgs, seen: Ref, sample: Int, start: Int, x: Tile) -> Tile:
    rules, row = job.rules, job.samples.row[sample]
    edit = functools.partial(_edit, LogitsRow(job.logits.at[sample]), start)
    x = edit(rules.bias_ids.at[row], x, lambda i, x: x + rules.bias[row, i])
    x = edit(rules.stop_ids.at[row], x, lambda i, x: -jnp.inf, job.too_soon(sample))

    def penalized() -> Tile:
        counts = LogitsRow(seen.at[row]).tile(start)
        if job.samples.drafted is not None:
            counts = edit(job.samples.drafted.at[sample], counts, lambda i, counts: counts + 2)
        return penalize(x, counts, *job.penalties(sample))

    return lax.cond(job.penalizes(sample), penalized, lambda: x)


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
