"""Paged attention for Hopper, in two launches.

A row's keys are taken in tiles of `KEYS` and segments of `KV_SPLIT`, both fixed by position. Each
segment is attended to from scratch, and the results are merged from left to right. `attend` does
all of that for most tokens; for a few long decodes it spreads the segments over the GPU, and
`combine` merges them. The bits are the same either way. A window skips the tiles and segments
before it, and moves none of the others.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Int32

from fnllm_kernels import mosaic
from fnllm_kernels.attention import work as planning
from fnllm_kernels.attention.attend import attend
from fnllm_kernels.attention.combine import combine
from fnllm_kernels.attention.stream import KEYS
from fnllm_kernels.attention.tiles import Scoring
from fnllm_kernels.attention.work import ROWS, Work
from fnllm_kernels.backend import Backend
from fnllm_kernels.paging import Arena, Ragged, Tables


def plan(
    batch: Ragged, tokens: int, heads: int, arena_shape: tuple[int, ...], window: int | None
) -> Work:
    _check_shapes(heads, arena_shape)
    with jax.enable_x64(False):  # The kernels read int32 tables.
        return planning.plan(batch, tokens, heads, kv_heads=arena_shape[2], window=window)


@functools.partial(jax.jit, static_argnames=("scale", "window", "backend"))
def paged_attention(
    q: BFloat16[Array, "tokens heads head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    work: Work,
    *,
    scale: float,
    window: int | None,
    backend: Backend,
) -> BFloat16[Array, "tokens heads head_dim"]:
    tokens, heads, head_dim = q.shape
    mosaic.require_dtype(jnp.bfloat16, q=q, arena=arena)
    _check_shapes(heads, arena.shape)
    if head_dim != arena.shape[-1]:
        raise ValueError(f"Queries have head size {head_dim}, but the arena has {arena.shape[-1]}.")
    if scale <= 0:
        raise ValueError(f"The Pallas attention kernel needs a positive scale, not {scale}.")
    grouped = q.reshape(tokens, arena.shape[2], -1, head_dim)
    scoring = Scoring(grouped.shape[2], scale, window)
    results = attend(grouped, arena, layer, tables, work.items, scoring, backend)
    return combine(results, work.merges, backend).reshape(q.shape)


def _check_shapes(heads: int, arena_shape: tuple[int, ...]) -> None:
    kv_heads, page_size, head_dim = arena_shape[2:]
    if head_dim not in (64, 128, 256):
        needs = f"a head size of 64, 128 or 256, not {head_dim}"
    elif page_size not in (16, 32) and page_size % KEYS:
        needs = f"a page size of 16, 32 or a multiple of {KEYS}, not {page_size}"
    elif heads % kv_heads or heads > ROWS * kv_heads:
        needs = f"1 to {ROWS} query heads for each KV head, not {heads} for {kv_heads}"
    else:
        return
    raise ValueError(f"The Pallas attention kernel needs {needs}.")
