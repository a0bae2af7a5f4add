"""The last launch: a block for each row finds its token, its sum and its largest logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fnllm_kernels import mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.sampler import block_stats
from fnllm_kernels.sampler.block_stats import BlockStats, ReadBlock, TopKCursor, Vector
from fnllm_kernels.sampler.gumbel import TileWinners, winner
from fnllm_kernels.sampler.launch_args import SamplerArgs, SamplingCutoff
from fnllm_kernels.sampler.tiles import Int, LogitsRow, Scalar


class SamplerOutput(NamedTuple):
    """By row. The last two are None without `top`, and written only as far as a row asks."""

    token: Ref
    logit: Ref
    total: Ref
    top_ids: Ref
    top_logits: Ref


def of_given(
    logits: Array, raw: BlockStats, token: Array | None, top: int, backend: Backend
) -> SamplerOutput:
    def body(
        sample: Int, logits: Ref, raw: BlockStats, given: Ref | None, out: SamplerOutput
    ) -> None:
        row = LogitsRow(logits.at[sample])
        peaks, masses = _load(raw, sample, row.slots)
        if given is None:
            logit, token, _ = block_stats.descend(row.block, block_stats.above_all(peaks))
        else:
            token = given[sample]
            logit = row.logit(jnp.minimum(jnp.maximum(token, 0), row.vocab - 1))
        _write(out, sample, token, logit, peaks, masses, row.block, top)

    return _over_rows(body, len(logits), top, "rate_tokens", backend, logits, raw, token)


def of_drawn(
    args: SamplerArgs,
    cut: SamplingCutoff,
    winners: TileWinners,
    summaries: tuple[BlockStats, BlockStats],
    top: int,
    backend: Backend,
) -> SamplerOutput:
    """`summaries` are of the raw logits and of the processed ones."""

    def body(
        sample: Int,
        args: SamplerArgs,
        cut: SamplingCutoff,
        winners: TileWinners,
        summaries: Any,
        out: SamplerOutput,
    ) -> None:
        row, cut, processed = args.row(sample), cut.at(sample), args.rule("processed", sample) != 0
        row = row._replace(is_adjusted=row.is_adjusted & processed)

        def reported(x: Array, ids: Array) -> Array:
            return jnp.where(processed, cut.processed(x, ids), x)

        def read(slot: Int) -> tuple[Array, Array]:
            x, ids = row.block(slot)
            return reported(x, ids), ids

        peaks, masses = lax.cond(
            processed,
            lambda: _load(summaries[1], sample, row.slots),
            lambda: _load(summaries[0], sample, row.slots),
        )
        token = winner(winners, sample, row.tiles)
        wanted = jnp.minimum(args.rule("logprobs", sample), top)
        _write(out, sample, token, reported(row.logit(token), token), peaks, masses, read, wanted)

    inputs = args, cut, winners, summaries
    return _over_rows(body, len(args.logits), top, "rate_draws", backend, *inputs)


def _load(given: BlockStats, sample: Int, slots: int) -> tuple[Vector, Vector]:
    peaks, masses = (x.at[sample] for x in given)
    return block_stats.load(peaks, slots, -jnp.inf), block_stats.load(masses, slots, 0)


def _write(
    out: SamplerOutput,
    sample: Int,
    token: Int,
    logit: Scalar,
    peaks: Vector,
    masses: Vector,
    read: ReadBlock,
    top: Int | int,
) -> None:
    total = block_stats.log_sum_exp(peaks, masses)
    out.token[sample], out.logit[sample], out.total[sample] = token, logit, total

    def list_next(rank: Int, last: TopKCursor) -> TopKCursor:
        found = block_stats.descend(read, last)
        out.top_ids[sample, rank], out.top_logits[sample, rank] = found.token, found.logit
        return found

    if out.top_ids is not None:
        lax.fori_loop(0, top, list_next, block_stats.above_all(peaks))


def _over_rows(
    body: Callable[..., None], rows: int, top: int, name: str, backend: Backend, *inputs: Any
) -> SamplerOutput:
    def on_row(*refs: Ref) -> None:
        body(lax.axis_index("sample"), *refs)

    like, types = jax.ShapeDtypeStruct, (jnp.int32, jnp.float32)
    token, scalar = (like((rows,), x) for x in types)
    out = SamplerOutput(
        token, scalar, scalar, *(like((rows, top), x) if top else None for x in types)
    )
    [report] = mosaic.launch(
        on_row, name=name, backend=backend, out_type=(out,), grid={"sample": rows}
    )(*inputs)
    return report
