"""The last kernel: merges the segments of the tokens whose keys were split over several items."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16, Int32

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.attention import online_softmax
from fnllm_kernels.attention.grid import share_out, workers
from fnllm_kernels.attention.kernel import AttentionResults
from fnllm_kernels.attention.online_softmax import Segment, Softmax
from fnllm_kernels.attention.work_items import Merges
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref

IN_FLIGHT = 16
FIELDS = len(Merges._fields)
WORKERS = 8 * mosaic.MULTIPROCESSORS

Places = list[tuple[Array, Array]]  # Of segments, as `_locate` gives them.


def combine(
    results: AttentionResults, merges: Int32[Array, "merges fields"], backend: Backend
) -> BFloat16[Array, "tokens kv_heads group head_dim"]:
    """Completes `results.out` in place."""
    _, kv_heads, group, _ = results.out.shape
    out = jax.new_ref(results.out)
    mosaic.launch(
        functools.partial(_body, out, backend=backend),
        name="paged_attention_combine",
        backend=backend,
        out_type=(),
        grid=workers(min(len(merges) * kv_heads * group, WORKERS), backend),
    )(results.means, results.log_masses, merges)
    return jax.freeze(out)


def _body(out: Ref, means: Ref, log_masses: Ref, merges: Ref, *, backend: Backend) -> None:
    _, kv_heads, group, head_dim = out.shape

    def visit(head: Array, *fields: Array) -> None:
        *prefix, merge = (Merges(*fields[i : i + FIELDS]) for i in range(0, len(fields), FIELDS))
        kv_head, member = lax.div(head, group), lax.rem(head, group)

        def read(slot: Array, place: Array) -> Segment:
            log_mass = log_masses[slot - place, kv_head, place * group + member]
            mean = mosaic.load(means.at[slot, kv_head, member], lanes.row_layout(head_dim))
            return Segment(log_mass, mean)

        def read_all(places: Places) -> list[Segment]:
            return [read(*x) for x in places]

        mean = merge_segments(read_all, IN_FLIGHT, head_dim, merge, *prefix)
        mosaic.store(out.at[merge.token, kv_head, member], mean)

    mosaic.await_inputs(backend)
    share_out(merges, kv_heads * group, visit)


def merge_segments(
    read: Callable[[Places], list[Segment]],
    in_flight: int,
    head_dim: int,
    merge: Merges,
    *prefix: Merges,
) -> BFloat16[Array, " head_dim"]:
    """One head of one token. So many segments are `read` while those before them are merged."""
    layout = lanes.row_layout(head_dim)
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

    zeros = mosaic.full(head_dim, 0, layout)
    empty = Softmax(jnp.float32(online_softmax.NOTHING), jnp.float32(0), zeros)
    total, last = lax.fori_loop(1, pl.cdiv(total_segments, in_flight), fold, (empty, batch(0)))
    return online_softmax.mean(functools.reduce(online_softmax.merge, last, total))


def _locate(index: Array, own: Merges, prefix: Merges | None = None) -> tuple[Array, Array]:
    """The slot of a token's segment, and the token's place in the block that wrote it."""
    if prefix is None:
        return own.slot + index * own.stride, own.place
    shared, later = _locate(index, prefix), _locate(index - prefix.segments, own)
    slot, place = (jnp.where(index < prefix.segments, *x) for x in zip(shared, later, strict=True))
    return slot, place
