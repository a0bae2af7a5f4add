"""Products with few outputs on a GPU: a router's, and the first half of LoRA."""

import functools

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.fixed_order import round_to
from fnllm_kernels.matmul import kernel
from fnllm_kernels.matmul.tiles import choose_tiles

# One accumulator takes as long to walk the inputs for a few outputs as for many, so they
# are cut into segments. These fix the order of the sum: changing them changes bits.
SEGMENT_UNIT = 512
MAX_SEGMENTS = 16


def segment_length(inputs: int) -> int:
    return min(inputs, SEGMENT_UNIT * pl.cdiv(inputs, SEGMENT_UNIT * MAX_SEGMENTS))


def in_segments(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "outputs inputs"], backend: Backend
) -> Float32[Array, "segments tokens outputs"]:
    """The terms of a product with few outputs, to be added from left to right."""
    outputs, inputs = weight.shape
    length = segment_length(inputs)
    with kernel.for_sizes(outputs, inputs):
        tiles = choose_tiles(len(x), outputs, length, 1, products=pl.cdiv(inputs, length))
        return kernel.segment_products(x, weight, length, tiles=tiles, backend=backend)


def lora_shrink(
    x: Float[Array, "tokens inputs"],
    a: Float[Array, "slots rank inputs"],
    slot: Int32[Array, " tokens"],
    backend: Backend,
) -> Float[Array, "tokens slots*rank"]:
    """Each token times its own slot's `a`, among zeros for the other slots."""
    slots, rank, inputs = a.shape
    sums = in_segments(x, a.reshape(-1, inputs), backend)
    total = functools.reduce(jnp.add, sums)  # Unlike `sum`, this has one order.
    own = slot[:, None] == jnp.arange(slots * rank, dtype=jnp.int32) // rank
    return round_to(jnp.where(own, total, 0), x.dtype)
