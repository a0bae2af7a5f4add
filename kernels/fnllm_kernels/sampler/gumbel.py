"""The third launch: each tile's best token after noise, which is drawn only where one can win."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32

from fnllm_kernels import lanes
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.sampler import block_stats, tiles
from fnllm_kernels.sampler.block_stats import BlockStats
from fnllm_kernels.sampler.launch_args import SamplerArgs, SamplingCutoff, scale
from fnllm_kernels.sampler.row_stats import blank_stats, like, over_tiles
from fnllm_kernels.sampler.spec import BLOCK, HOPELESS, uniform
from fnllm_kernels.sampler.tiles import TILE, Int, Tile
from fnllm_kernels.threefry import threefry

PIECE = 16  # The slots that are drawn for, or skipped, together.


class TileWinners(NamedTuple):
    """By sample and tile."""

    score: Ref
    token: Ref


def draw_per_tile(
    args: SamplerArgs, peaks: Array, cut: SamplingCutoff, backend: Backend
) -> tuple[TileWinners, BlockStats]:
    """The stats are of processed logits, and written only for the samples that report those."""

    def body(
        sample: Int,
        start: Int,
        args: SamplerArgs,
        peaks: Ref,
        cut: SamplingCutoff,
        out: TileWinners,
        processed: BlockStats,
    ) -> None:
        row, cut = args.row(sample), cut.at(sample)
        seed = [args.rules.seed[args.samples.row[sample], i] for i in range(2)]
        position = args.samples.position[sample].astype(jnp.uint32)

        def contest(first: Int, best: TileWinners) -> TileWinners:
            x, ids = row.tile(first, PIECE), row.ids(first, PIECE)
            noise = _gumbel(uniform(threefry(seed, position, ids.astype(jnp.uint32))[0]))
            score = cut.kept(x, ids) + noise
            token = jnp.where(score > best.score, ids, best.token)
            return TileWinners(jnp.maximum(score, best.score), token)

        def visit(piece: Int, best: TileWinners) -> TileWinners:
            first = start + piece * PIECE
            peak = lanes.load(peaks.at[sample, pl.ds(first, PIECE)], tiles.BY_SLOT).max()
            can_win = scale(peak, cut.peak, cut.temperature) >= jnp.maximum(cut.floor, HOPELESS)
            return lax.cond(can_win, lambda: contest(first, best), lambda: best)

        shape = PIECE, BLOCK
        nobody = TileWinners(tiles.full(shape, -jnp.inf), tiles.full(shape, 0, jnp.int32))
        best = lax.fori_loop(0, TILE // PIECE, visit, nobody)
        score, place = best.score.max(axis=1).max(), (sample, lax.axis_index("tile"))
        out.score[place], out.token[place] = (
            score,
            block_stats.first_best(best.score, score, best.token),
        )

        @pl.when(args.rule("processed", sample) != 0)
        def _() -> None:
            x = cut.processed(row.tile(start), row.ids(start))
            block_stats.summarize(processed, sample, row, start, x)

    shape = len(args.logits), like(args.logits).tiles
    winners = TileWinners(block_stats.table(*shape), block_stats.table(*shape, jnp.int32))
    outputs = winners, blank_stats(args.logits)
    return over_tiles(body, args.logits, outputs, "draw_tokens", backend)(args, peaks, cut)


def winner(winners: TileWinners, sample: Int, count: int) -> Int:
    score = block_stats.load(winners.score.at[sample], count, -jnp.inf)
    token = block_stats.load(winners.token.at[sample], count, 0)
    return block_stats.first_best(score, score.max(), token)


def _gumbel(u: Tile) -> Float32[Array, "blocks 64"]:
    # Mosaic has no `log1p`. Near 0 its series takes over from `log`.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -jnp.log(jnp.where(u < 1 / 16, series, -jnp.log(1 - u)))
