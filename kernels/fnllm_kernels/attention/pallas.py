"""Paged attention for NVIDIA GPUs.

A row's keys are taken in tiles of `KEYS` and in `segments`, both fixed by position. Each
segment is attended to from scratch, and the results are merged from left to right. `attend` does
all of that for most tokens; for a few decodes it spreads the segments over the GPU, and
`combine` merges them. The bits are the same either way. A window skips the tiles and segments
before it, and moves none of the others. Given page ids, `attend_to_prefixes` first does the keys
that several runs share.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels import gpu_target, mosaic
from fnllm_kernels.attention import block_shapes, cascade, latent, work_items
from fnllm_kernels.attention.block_shapes import ROWS, WIDEST_HEAD, BlockShapes, suits_latent_kernel
from fnllm_kernels.attention.combine import combine
from fnllm_kernels.attention.inner_loop import AttentionLogits, ScoreBias
from fnllm_kernels.attention.kernel import (
    AttentionResults,
    Operands,
    attend,
    attend_after_prefixes,
    attend_to_prefixes,
)
from fnllm_kernels.attention.segments import KEYS
from fnllm_kernels.attention.work_items import AttentionWork
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.fp8 import FP8
from fnllm_kernels.paging import Arena, Ragged, Tables


def plan(
    batch: Ragged,
    lengths: Int32[Array, " runs"] | None,
    page_ids: Tables | None,
    tokens: int,
    heads: int,
    arena: Arena,
    window: int | None,
    decoding: bool,
    backend: Backend,
) -> AttentionWork:
    sets, group, blocks = _arrange(tokens, heads, arena, window, decoding)
    # Windows begin at different keys, and a latent's heads leave no rows for other tokens.
    can_share = window is None and lengths is None and arena.shape[1] == 2
    can_share &= 2 * group <= ROWS == block_shapes.most_rows(arena)
    with jax.enable_x64(False):  # The kernels read int32 tables.
        if page_ids is not None and can_share:
            shared = cascade.shared_blocks(tokens, group, arena)
            shapes = blocks._replace(slots=shared.slots), shared
            return cascade.plan(batch, page_ids, arena.shape[3], tokens, group, sets, *shapes)
        return work_items.plan(batch, tokens, group, sets, window, blocks, lengths)


@functools.partial(
    jax.jit, static_argnames=("scale", "soft_cap", "window", "decoding", "value_dim", "backend")
)
def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    work: AttentionWork,
    bias: Float32[Array, "2*reach+1 heads"] | None,
    sinks: Float32[Array, " heads"] | None,
    *,
    scale: float,
    soft_cap: float | None,
    window: int | None,
    decoding: bool,
    value_dim: int | None,
    backend: Backend,
) -> Float[Array, "tokens heads value_dim"]:
    (tokens, heads, head_dim), kv_heads = q.shape, arena.shape[2]
    is_fp8 = arena.dtype == FP8 and value_dim is None
    mosaic.require_half_precision(q=q, arena=None if is_fp8 else arena)
    sets, group, blocks = _arrange(tokens, heads, arena, window, decoding)
    if head_dim != arena.shape[-1]:
        raise ValueError(f"Queries have head size {head_dim}, but the arena has {arena.shape[-1]}.")
    if scale <= 0:
        raise ValueError(f"The Pallas attention kernel needs a positive scale, not {scale}.")
    if value_dim is not None and not 0 < value_dim <= min(head_dim, WIDEST_HEAD):
        raise ValueError(
            f"The Pallas attention kernel needs a latent of at most {WIDEST_HEAD} that is a part of"
            f" the key, not {value_dim} of {head_dim}."
        )

    def in_sets(x: Float[Array, "n heads size"]) -> Float[Array, "n sets group size"]:
        if spare := (sets * group - heads) // kv_heads:
            x = jnp.pad(
                x.reshape(len(x), kv_heads, -1, x.shape[2]), [(0, 0), (0, 0), (0, spare), (0, 0)]
            )
        return x.reshape(len(x), sets, group, -1)

    table = (
        None if bias is None else ScoreBias(in_sets(bias.astype(jnp.float32).T[None] / scale)[0])
    )
    sinks = None if sinks is None else in_sets(sinks[None, :, None]).ravel()
    operands = Operands(in_sets(q), arena, layer[None], tables, table, sinks)
    scoring = AttentionLogits(group, scale, window, soft_cap, backend, causal=work.lengths is None)
    if value_dim and suits_latent_kernel(arena, window):
        results = latent.attend(operands, work.items, scoring, blocks, value_dim)
    else:
        results = _attend(operands, work, scoring, blocks, value_dim)
    out = combine(results, work.merges, sinks, backend)[..., : value_dim or head_dim]
    out = out.reshape(tokens, kv_heads, -1, out.shape[2])[:, :, : heads // kv_heads]
    return out.reshape(tokens, heads, -1)


def _attend(
    operands: Operands,
    work: AttentionWork,
    scoring: AttentionLogits,
    blocks: BlockShapes,
    value_dim: int | None,
) -> AttentionResults:
    shared = work.shared and cascade.shared_blocks(len(operands.q), scoring.group, operands.arena)
    with gpu_target.for_shapes(block_shapes.suits_tma(operands.arena)):
        if not (work.shared and shared):
            return attend(operands, work.items, scoring, blocks, value_dim)
        results = attend_to_prefixes(operands, work.shared, scoring, shared)
        return attend_after_prefixes(operands, work.items, scoring, blocks, results)


def _arrange(
    tokens: int, heads: int, arena: Arena, window: int | None, decoding: bool
) -> tuple[int, int, BlockShapes]:
    """The number and size of the sets of heads that share a tile of rows, and their blocks."""
    _check_sizes(heads, arena.shape)
    if suits_latent_kernel(arena, window):  # Its block takes a whole multiprocessor.
        blocks = BlockShapes(at_once=gpu_target.current().multiprocessors)
        return pl.cdiv(heads, ROWS), min(heads + -heads % latent.STRIP, ROWS), blocks
    kv_heads = arena.shape[2]
    sets = kv_heads * pl.cdiv(heads // kv_heads, block_shapes.most_rows(arena))
    group = pl.cdiv(heads, sets)
    return sets, group, block_shapes.choose_blocks(tokens, group, arena, decoding)


def _check_sizes(heads: int, arena_shape: tuple[int, ...]) -> None:
    _, parts, kv_heads, page_size, head_dim = arena_shape
    longest = block_shapes.LONGEST_LATENT_KEY if parts == 1 else WIDEST_HEAD
    if page_size not in (16, 32) and page_size % KEYS:
        needs = f"a page size of 16, 32 or a multiple of {KEYS}, not {page_size}"
    elif head_dim % 16 or head_dim > longest:
        what = "latent keys" if parts == 1 else "a head size"
        needs = f"{what} of a multiple of 16 up to {longest}, not {head_dim}"
    elif heads % kv_heads:
        needs = f"as many query heads for each KV head, not {heads} for {kv_heads}"
    else:
        return
    raise ValueError(f"The Pallas attention kernel needs {needs}.")
