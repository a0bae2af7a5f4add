"""One block per token, which norms its latent, rotates its key and queries, and stores in place."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16, Float, Float32, Int32

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.backend import Backend
from fnllm_kernels.paging import Arena
from fnllm_kernels.rotary.pallas import HEAD_DIMS, load_pieces, rotate_pieces, store_pieces


@functools.partial(jax.jit, static_argnames=("eps", "backend"))
def rotate_and_store(
    q: BFloat16[Array, "tokens heads query_dim"],
    projected: BFloat16[Array, "tokens columns"],
    scale: Float[Array, " rank"],
    cos_sin: Float32[Array, "tokens 2 pairs"] | None,
    arena: Arena,
    layer: Int32[Array, ""],
    sheet: Int32[Array, " tokens"],
    offset: Int32[Array, " tokens"],
    live: Int32[Array, ""],
    *,
    eps: float,
    backend: Backend,
) -> tuple[BFloat16[Array, "tokens heads rotary_dim"], Arena]:
    mosaic.require_dtype(jnp.bfloat16, q=q, projected=projected, arena=arena)
    (tokens, heads, query_dim), columns, rank = q.shape, projected.shape[1], len(scale)
    rotary, sheets = arena.shape[-1] - rank, len(arena)
    if rotary not in HEAD_DIMS or rank % 64:
        raise ValueError(
            f"The Pallas kernel takes a latent of a multiple of 64 and a rotary key of a size in "
            f"{HEAD_DIMS}, not {rank} and {rotary}."
        )
    load = functools.partial(lanes.load, layout=lanes.row_layout(rank))
    pages = jax.new_ref(arena)

    def body(
        q: Any, own: Any, scale: Any, cos_sin: Any, scalars: Any, slots: Any, pages: Any, out: Any
    ) -> None:
        mosaic.await_inputs(backend)
        token = lax.axis_index("token")
        layer, live = (ref[0] for ref in scalars)
        first, offset = (ref[token] for ref in slots)
        queries = load_pieces(q.at[token, :, query_dim - rotary :], 2)
        key = load_pieces(own.at[token, :, columns - rotary :], 2)
        latent = load(own.at[token, 0, columns - rotary - rank : columns - rotary])
        latent *= lax.rsqrt((latent * latent).sum() / rank + eps) * load(scale)
        if cos_sin is not None:
            queries, key = (rotate_pieces(x, cos_sin.at[token]) for x in (queries, key))
        store_pieces(out.at[token], queries)

        @pl.when((token < live) & (first >= 0) & (first < sheets - layer))
        def _() -> None:
            lanes.store(pages.at[first + layer, 0, 0, offset, :rank], latent)
            store_pieces(pages.at[first + layer, 0, :, offset, rank:], key)

    rotated = mosaic.launch(
        body,
        name="rotate_and_store_latent",
        backend=backend,
        out_type=jax.ShapeDtypeStruct((tokens, heads, rotary), q.dtype),
        grid={"token": tokens},
    )(q, projected[:, None], scale, cos_sin, (layer[None], live[None]), (sheet, offset), pages)
    return rotated, jax.freeze(pages)
