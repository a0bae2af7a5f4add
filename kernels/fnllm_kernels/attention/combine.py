"""The last kernel: merges the segments of the tokens whose keys were split over several items."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from fnllm_kernels import gpu_target, lanes, mosaic
from fnllm_kernels.attention import online_softmax
from fnllm_kernels.attention.grid import share_out, workers
from fnllm_kernels.attention.kernel import AttentionResults
from fnllm_kernels.attention.online_softmax import Segment, Softmax
from fnllm_kernels.attention.work_items import Merges
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref

FIELDS = len(Merges._fields)

Places = list[tuple[Array, Array]]  # Of segments, as `_locate` gives them.


def combine(
    results: AttentionResults,
    merges: Int32[Array, "merges fields"],
    sinks: Float[Array, " heads"] | None,
    backend: Backend,
) -> Float[Array, "tokens heads head_dim"]:
    """Completes `results.out` in place."""
    *_, group, width = results.out.shape
    most = 8 * gpu_target.current().multiprocessors
    out, means = (lax.collapse(x, 1, 3) for x in (results.out, results.means))
    # With more heads than workers, a task takes one for each warp.
    by_warps = len(merges) * out.shape[1] > most and width.bit_count() == 1
    rows = math.gcd(out.shape[1], lanes.WARPS) if by_warps else 1
    ref = jax.new_ref(out)
    mosaic.launch(
        functools.partial(_body, ref, rows, group, backend=backend),
        name="paged_attention_combine",
        backend=backend,
        out_type=(),
        grid=workers(min(len(merges) * out.shape[1] // rows, most), backend),
    )(means, results.log_masses, merges, sinks)
    return jax.freeze(ref)


def _body(
    out: Ref,
    rows: int,
    group: int,
    means: Ref,
    log_masses: Ref,
    merges: Ref,
    sinks: Ref | None,
    *,
    backend: Backend,
) -> None:
    _, heads, head_dim = out.shape
    shape: tuple[int, ...]
    if rows > 1:
        shape, layout = (rows, head_dim), lanes.matrix_layout(rows, head_dim)
        by_row = functools.partial(mosaic.full, (rows,), layout=layout.reduce(1))
    else:
        shape, layout, by_row = (head_dim,), lanes.row_layout(head_dim), jnp.float32

    def visit(task: Array, *fields: Array) -> None:
        *prefix, merge = (Merges(*fields[i : i + FIELDS]) for i in range(0, len(fields), FIELDS))
        own = pl.ds(task * rows, rows) if rows > 1 else task

        def by_head(scalar: Callable[[Array], Array]) -> Array:
            first, *others = (scalar(task * rows + row) for row in range(rows))
            found = by_row(first)
            for row, other in enumerate(others, 1):
                index = plgpu.broadcasted_iota(jnp.int32, (rows,), 0, layout=layout.reduce(1))
                found = jnp.where(index == row, other, found)
            return found

        def read(slot: Array, place: Array) -> Segment:
            def log_mass(head: Array) -> Array:
                at = slot - place, lax.div(head, group), place * group + lax.rem(head, group)
                return log_masses[at]

            return Segment(by_head(log_mass), mosaic.load(means.at[slot, own], layout))

        empty = Softmax(by_row(online_softmax.NOTHING), by_row(0), mosaic.full(shape, 0, layout))
        if sinks is not None:
            empty = online_softmax.with_sinks(
                empty, by_head(lambda x: sinks[x].astype(jnp.float32))
            )

        def read_all(places: Places) -> list[Segment]:
            return [read(*x) for x in places]

        in_flight = 16 if rows == 1 and head_dim.bit_count() == 1 else 8  # As registers allow.
        mean = merge_segments(read_all, in_flight, empty, merge, *prefix)
        mosaic.store(out.at[merge.token, own], mean)

    mosaic.await_inputs(backend)
    share_out(merges, heads // rows, visit)


def merge_segments(
    read: Callable[[Places], list[Segment]],
    in_flight: int,
    empty: Softmax,
    merge: Merges,
    *prefix: Merges,
) -> Float[Array, "*heads head_dim"]:
    """Some heads of one token. So many segments are `read` while those before them are merged."""
    total_segments = sum((x.segments for x in prefix), merge.segments)

    def batch(step: Array | int) -> list[Segment]:
        indices = [step * in_flight + i for i in range(in_flight)]
        found = read([_locate(jnp.minimum(i, total_segments - 1), merge, *prefix) for i in indices])
        return [
            Segment(jnp.where(i < total_segments, log_mass, online_softmax.NOTHING), mean)
            for i, (log_mass, mean) in zip(indices, found, strict=True)
        ]

    def fold(step: Array, carry: tuple[Softmax, list[Segment]]) -> Any:
        following, (total, segments) = batch(step), carry
        return functools.reduce(online_softmax.merge, segments, total), following

    total, last = lax.fori_loop(1, pl.cdiv(total_segments, in_flight), fold, (empty, batch(0)))
    total = functools.reduce(online_softmax.merge, last, total)
    return online_softmax.mean(total, last[0].mean.dtype)


def _locate(index: Array, own: Merges, prefix: Merges | None = None) -> tuple[Array, Array]:
    """The slot of a token's segment, and the token's place in the block that wrote it."""
    if prefix is None:
        return own.slot + index * own.stride, own.place
    shared, later = _locate(index, prefix), _locate(index - prefix.segments, own)
    slot, place = (jnp.where(index < prefix.segments, *x) for x in zip(shared, later, strict=True))
    return slot, place
