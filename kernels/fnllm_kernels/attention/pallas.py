"""Paged attention for Hopper.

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
from jaxtyping import Array, BFloat16, Int32

from fnllm_kernels import mosaic
from fnllm_kernels.attention import cascade, latent, work_items
from fnllm_kernels.attention.block_shapes import ROWS, choose_blocks
from fnllm_kernels.attention.combine import combine
from fnllm_kernels.attention.inner_loop import AttentionLogits
from fnllm_kernels.attention.kernel import attend, attend_after_prefixes, attend_to_prefixes
from fnllm_kernels.attention.kv_pipeline import KEYS
from fnllm_kernels.attention.work_items import AttentionWork
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.fp8 import FP8
from fnllm_kernels.paging import Arena, Ragged, Tables

LONGEST_LATENT_KEY = 576  # Three tiles of these fill shared memory.


def plan(
    batch: Ragged,
    lengths: None,
    page_ids: Tables | None,
    tokens: int,
    heads: int,
    arena: Arena,
    window: int | None,
    decoding: bool,
    backend: Backend,
) -> AttentionWork:
    parts, group = _grouping(heads, arena.shape)
    blocks = choose_blocks(tokens, group, arena, decoding)
    # Windows begin at different keys, and a latent's heads leave no rows for other tokens.
    can_share = window is None and arena.shape[1] == 2 and 2 * group <= ROWS
    with jax.enable_x64(False):  # The kernels read int32 tables.
        if page_ids is not None and can_share:
            shared = cascade.shared_blocks(tokens)
            shapes = blocks._replace(slots=shared.slots), shared
            return cascade.plan(batch, page_ids, arena.shape[3], tokens, group, parts, *shapes)
        return work_items.plan(batch, tokens, group, parts, window, blocks)


@functools.partial(jax.jit, static_argnames=("scale", "window", "decoding", "value_dim", "backend"))
def paged_attention(
    q: BFloat16[Array, "tokens heads head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    work: AttentionWork,
    bias: None,
    *,
    scale: float,
    window: int | None,
    decoding: bool,
    value_dim: int | None,
    backend: Backend,
) -> BFloat16[Array, "tokens heads value_dim"]:
    tokens, heads, head_dim = q.shape
    is_fp8 = arena.dtype == FP8 and value_dim is None
    mosaic.require_dtype(jnp.bfloat16, q=q, arena=None if is_fp8 else arena)
    parts, group = _grouping(heads, arena.shape)
    if head_dim != arena.shape[-1]:
        raise ValueError(f"Queries have head size {head_dim}, but the arena has {arena.shape[-1]}.")
    if scale <= 0:
        raise ValueError(f"The Pallas attention kernel needs a positive scale, not {scale}.")
    grouped = (
        jnp.pad(q, ((0, 0), (0, parts * group - heads), (0, 0))) if parts * group > heads else q
    )
    grouped = grouped.reshape(tokens, parts, group, head_dim)
    inputs = grouped, arena, layer, tables
    scoring = AttentionLogits(group, scale, window, backend)
    blocks = choose_blocks(tokens, group, arena, decoding)
    if work.shared:
        shared = cascade.shared_blocks(tokens)
        results = attend_to_prefixes(*inputs, work.shared, scoring, shared)
        results = attend_after_prefixes(*inputs, work.items, scoring, blocks, results)
    elif value_dim is None:
        results = attend(*inputs, work.items, scoring, blocks)
    elif value_dim in (128, 256, 512) and window is None:
        results = latent.attend(*inputs, work.items, scoring, blocks, value_dim)
    else:
        raise ValueError(
            "The Pallas attention kernel needs a latent of 128, 256 or 512 and no window, "
            f"not {value_dim} and {window}."
        )
    return combine(results, work.merges, backend)[:, :heads]


def _grouping(heads: int, arena_shape: tuple[int, ...]) -> tuple[int, int]:
    """How many sets of heads there are that share keys and a tile of rows, and how large."""
    _, parts, kv_heads, page_size, head_dim = arena_shape
    if page_size not in (16, 32) and page_size % KEYS:
        needs = f"a page size of 16, 32 or a multiple of {KEYS}, not {page_size}"
    elif parts == 1:
        if head_dim % 64 == 0 and head_dim <= LONGEST_LATENT_KEY:
            return pl.cdiv(heads, ROWS), min(heads + -heads % latent.STRIP, ROWS)
        needs = f"latent keys of a multiple of 64 up to {LONGEST_LATENT_KEY}, not {head_dim}"
    elif head_dim not in (64, 128, 256):
        needs = f"a head size of 64, 128 or 256, not {head_dim}"
    elif heads % kv_heads or heads > ROWS * kv_heads:
        needs = f"1 to {ROWS} query heads for each KV head, not {heads} for {kv_heads}"
    else:
        return kv_heads, heads // kv_heads
    raise ValueError(f"The Pallas attention kernel needs {needs}.")
