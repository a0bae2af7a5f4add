"""Routing and the sum over a token's experts, with a block for each token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels import intrinsics, lanes, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.experts import alignment
from fnllm_kernels.experts.routing import ExpertChoice, Routing, choose
from fnllm_kernels.matmul.pallas import pad
from fnllm_kernels.matmul.portable import TILE
from fnllm_kernels.matmul.split_k import in_segments
from fnllm_kernels.mosaic import Ref


@functools.partial(jax.jit, static_argnames=("routing", "backend"))
def route(
    routing: Routing,
    x: Float[Array, "tokens width"],
    router: Float[Array, "outputs width"],
    bias: Float32[Array, " outputs"] | None,
    live: Int32[Array, ""] | None,
    *,
    backend: Backend,
    **vectors: Float32[Array, " outputs"],
) -> ExpertChoice:
    """`vectors` are the keywords of `choose`."""
    mosaic.require_half_precision(x=x, router=router)
    if any(side % 8 for side in router.shape):
        raise ValueError(f"The Pallas router needs sides in multiples of 8, not {router.shape}.")
    if bias is not None and bias.shape != router.shape[:1]:
        raise ValueError(f"A router of {len(router)} rows cannot take a bias of {bias.shape}.")
    layout = lanes.warp_layout()
    load = functools.partial(lanes.load, layout=layout)

    def body(terms: Ref, bias: Ref, index: Ref, vectors: Ref, *results: Ref) -> None:
        mosaic.await_inputs(backend)
        token = lax.axis_index("token")
        own = [load(terms.at[i, token]) for i in range(terms.shape[0])]
        bias, index = None if bias is None else load(bias), load(index.at[0])
        vectors = {name: load(ref) for name, ref in vectors.items()}
        choice = choose(routing, functools.reduce(jnp.add, own), bias, index, **vectors)
        for result, scalars in zip(results, choice, strict=True):
            for i, scalar in enumerate(scalars):
                result[token, i] = scalar

    results = (
        jax.ShapeDtypeStruct((len(x), routing.chosen), jnp.int32),
        jax.ShapeDtypeStruct((len(x), routing.chosen + 1), jnp.float32),
    )
    kernel = mosaic.launch(
        body, name="route", backend=backend, out_type=results, grid={"token": len(x)}
    )
    # XLA would make a vector of these anew in each layer, with a kernel of its own.
    index = np.arange(*lanes.padded(router.shape[:1], layout), dtype=np.float32)[None]
    return ExpertChoice(*kernel(in_segments(pad(x), router, backend), bias, index, vectors))


def align(
    expert: Int32[Array, "tokens chosen"],
    live: Int32[Array, ""] | int,
    held: int,
    experts: int,
    backend: Backend,
) -> alignment.Alignment:
    tokens, mean = len(expert), expert.size / experts
    if tokens == TILE and expert.size <= held == experts:
        return alignment.one_tile_each(expert, live)
    # A popular expert should fit one tile, as long as wider tiles cost nothing.
    size = 128 if mean > 64 else min(alignment.tile_size(min(4 * mean, tokens)), 64)
    return alignment.by_expert(expert, live, held, experts, size)


@functools.partial(jax.jit, static_argnames="backend")
def combine(
    outputs: Float[Array, "rows width"],
    row: Int32[Array, "tokens chosen"],
    weight: Float32[Array, "tokens chosen+1"],
    shared: Float[Array, "tokens width"] | None,
    live: Int32[Array, ""] | None,
    *,
    backend: Backend,
) -> Float[Array, "tokens width"]:
    (tokens, chosen), width = row.shape, outputs.shape[1]
    if shared is not None and shared.shape != (tokens, width):
        raise ValueError(f"The shared expert gave {shared.shape}, and the others {tokens, width}.")
    load = functools.partial(lanes.load, layout=lanes.row_layout(width))

    def body(outputs: Ref, row: Ref, weight: Ref, shared: Ref, total: Ref) -> None:
        mosaic.await_inputs(backend)
        token = lax.axis_index("token")
        rows = [row[token, i] for i in range(chosen)]
        terms = [jnp.where(at >= 0, load(outputs.at[jnp.maximum(at, 0)]), 0) for at in rows]
        terms += [] if shared is None else [load(shared.at[token])]
        weights = [weight[token, i] for i in range(len(terms))]
        lanes.store(total.at[token], weighted_sum(terms, weights, backend))

    total = jax.ShapeDtypeStruct((tokens, width), outputs.dtype)
    return mosaic.launch(
        body, name="combine_experts", backend=backend, out_type=total, grid={"token": tokens}
    )(outputs, row, weight, shared)


def weighted_sum(
    terms: list[Float32[Array, " width"]], weights: list[Float32[Array, ""]], backend: Backend
) -> Float32[Array, " width"]:
    layout, pairs = lanes.row_layout(len(terms[0])), zip(terms, weights, strict=True)
    return functools.reduce(jnp.add, (intrinsics.multiply(*x, layout, backend) for x in pairs))
