"""The second launch: finds each row's top-k and top-p threshold without sorting.

A search bisects a shortlist of large logits, held in registers. If a logit left off the list could
change the answer, sweeps of the whole row close in on it, and a new list starts from there.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fnllm_kernels import mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.sampler import block_stats, tiles
from fnllm_kernels.sampler.launch_args import SamplerArgs, SamplingCutoff, scale
from fnllm_kernels.sampler.spec import BLOCK, INFINITY_BITS
from fnllm_kernels.sampler.tiles import PATCH, TILE, Int, LogitsRow, Scalar, Tile

SPAN = 32  # A shortlist has the `RANKS` largest logits at each place in so many slots.
RANKS = 3
WAYS = 8  # A sweep cuts the range of thresholds into so many parts,
SWEEPS = 3  # and so many come before each new shortlist.

Sweep = Callable[[Callable[[Any, Tile], Any], Any], Any]  # Takes a fold and its first state.
Weigh = Callable[[Tile], Any]


class Range(NamedTuple):
    """Of a threshold's magnitude, as bit patterns, which are ordered as the floats are."""

    low: Int
    high: Int


class Shortlist(NamedTuple):
    ranks: list[Tile]
    best_omitted: Scalar
    tally: Scalar


def find_cutoff(args: SamplerArgs, peaks: Array, backend: Backend) -> SamplingCutoff:
    def body(args: SamplerArgs, peaks: Ref, out: SamplingCutoff) -> None:
        sample = lax.axis_index("sample")
        row, rule = args.row(sample), functools.partial(args.rule, sample=sample)
        temperature, top_k, top_p = map(rule, ("temperature", "top_k", "top_p"))
        own = block_stats.load(peaks.at[sample], row.slots, -jnp.inf)
        peak, best, _ = block_stats.descend(row.block, block_stats.above_all(own))
        draws = (args.samples.position[sample] >= 0) & (jnp.abs(peak) < jnp.inf)
        sweep = functools.partial(_sweep, row, lambda x: scale(x, peak, temperature))
        floor = lax.cond(
            draws & (temperature != 0) & ((top_k > 0) | (top_p < 1)),
            lambda: _truncate(sweep, row.vocab, top_k, top_p),
            lambda: jnp.float32(-jnp.inf),
        )
        floor = jnp.where(draws, jnp.maximum(floor, rule("log_min_p")), jnp.inf)
        for column, value in zip(out, SamplingCutoff(temperature, peak, best, floor), strict=True):
            column[sample] = value

    floats, ints = (jax.ShapeDtypeStruct((len(peaks),), x) for x in (jnp.float32, jnp.int32))
    [found] = mosaic.launch(
        body,
        name="cut_logits",
        backend=backend,
        out_type=(SamplingCutoff(floats, floats, ints, floats),),
        grid={"sample": len(peaks)},
    )(args, peaks)
    return found


def _truncate(sweep: Sweep, vocab: int, top_k: Int, top_p: Scalar) -> Scalar:
    first = _shortlist(sweep, jnp.float32(0), jnp.exp)
    floor = lax.cond(
        top_k > 0,
        lambda: _search(sweep, first, lambda _: 1.0, top_k.astype(jnp.float32), -jnp.inf),
        lambda: jnp.float32(-jnp.inf),
    )

    def nucleus() -> Scalar:
        mass = lax.cond(
            floor > first.best_omitted,
            lambda: tiles.total(*(jnp.where(x >= floor, jnp.exp(x), 0) for x in first.ranks)),
            lambda: lax.cond(
                floor > -jnp.inf, lambda: _weights(sweep, jnp.exp, [floor])[0], lambda: first.tally
            ),
        )
        # All the tokens below this hold less than what top-p drops.
        negligible = jnp.log((1 - top_p) * mass / (2 * vocab))
        return _search(sweep, first, jnp.exp, top_p * mass, jnp.maximum(floor, negligible))

    return lax.cond(top_p < 1, nucleus, lambda: floor)


def _search(sweep: Sweep, first: Shortlist, weigh: Weigh, goal: Scalar, least: Any) -> Scalar:
    """The highest threshold that keeps `goal` of the weight, or `least` if none above it does."""

    def close_in(_: Int, within: Range) -> Range:
        step = jnp.maximum(lax.div(within.high - within.low, WAYS), 1)
        trials = [within.low + i * step - 1 for i in range(1, WAYS)]
        weights = _weights(sweep, weigh, list(map(_threshold, trials)))
        for trial, weight in zip(trials, weights, strict=True):
            within = _narrow(within, trial, weight >= goal)
        return within

    def retry(within: Range) -> Range:
        within = lax.fori_loop(0, SWEEPS, close_in, within)
        ceiling = _threshold(within.low)
        rest = _shortlist(sweep, ceiling, lambda x: jnp.where(x > ceiling, weigh(x), 0))
        return _bisect(rest, weigh, goal - rest.tally, within)

    within = _bisect(first, weigh, goal, Range(jnp.int32(0), _magnitude(jnp.float32(least))))
    return _threshold(lax.while_loop(_is_open, retry, within).high)


def _bisect(listed: Shortlist, weigh: Weigh, goal: Scalar, within: Range) -> Range:
    """The answer is the list's own, or lies between that and the best logit omitted."""
    weighed = [(x, weigh(x)) for x in listed.ranks]

    def halve(within: Range) -> Range:
        trial = within.low + ((within.high - within.low) >> 1)
        kept = (jnp.where(x >= _threshold(trial), weight, 0.0) for x, weight in weighed)
        return _narrow(within, trial, tiles.total(*kept) >= goal)

    high = lax.while_loop(_is_open, halve, within).high
    return Range(jnp.minimum(jnp.maximum(_magnitude(listed.best_omitted), within.low), high), high)


def _shortlist(sweep: Sweep, ceiling: Scalar, tally: Weigh) -> Shortlist:
    """Of the logits up to `ceiling`. The same sweep sums `tally` over all."""

    def insert(state: tuple[list[Tile], Tile], tile: Tile) -> tuple[list[Tile], Tile]:
        ranks, sums = state
        for start in range(0, TILE, SPAN):
            x, better = tile[start : start + SPAN], []
            x = jnp.where(x <= ceiling, x, -jnp.inf)
            for rank in ranks:
                better.append(jnp.maximum(rank, x))
                x = jnp.minimum(rank, x)
            ranks = better
        return ranks, sum(tiles.patches(tally(tile)), sums)

    empty = [tiles.full((SPAN, BLOCK), -jnp.inf)] * (RANKS + 1), tiles.full(PATCH, 0)
    (*ranks, omitted), sums = sweep(insert, empty)
    return Shortlist(ranks, omitted.max(axis=1).max(), tiles.total(sums))


def _weights(sweep: Sweep, weigh: Weigh, thresholds: list[Scalar]) -> list[Scalar]:
    """The weight at or above each threshold. One order of summation keeps them monotonic."""

    def add(sums: list[Tile], tile: Tile) -> list[Tile]:
        for x in tiles.patches(tile):
            weight, pairs = weigh(x), zip(thresholds, sums, strict=True)
            sums = [jnp.where(x >= least, own + weight, own) for least, own in pairs]
        return sums

    return list(map(tiles.total, sweep(add, [tiles.full(PATCH, 0)] * len(thresholds))))


def _sweep(row: LogitsRow, scaled: Weigh, fold: Callable[[Any, Tile], Any], state: Any) -> Any:
    """Folds each logit into `state` once. A tile is on its way while the last is worked on."""

    def visit(tile: Int, carry: tuple[Any, Tile]) -> tuple[Any, Tile]:
        (state, x), following = carry, row.tile(jnp.minimum(tile + 1, row.tiles - 1) * TILE)
        return fold(state, row.without_repeats(tile * TILE, scaled(x))), following

    return lax.fori_loop(0, row.tiles, visit, (state, row.tile(0)))[0]


def _narrow(within: Range, trial: Int, is_enough: Array) -> Range:
    low = jnp.where(is_enough, within.low, jnp.minimum(trial + 1, within.high))
    return Range(low, jnp.where(is_enough, jnp.minimum(trial, within.high), within.high))


def _is_open(within: Range) -> Array:
    return within.low < within.high


def _threshold(bits: Int) -> Scalar:
    return -lax.bitcast_convert_type(jnp.minimum(bits, INFINITY_BITS), jnp.float32)


def _magnitude(x: Scalar) -> Int:
    return lax.bitcast_convert_type(jnp.abs(x), jnp.int32)
