"""The portable functions on the whole batch, with tiles as large as an expert's mean load."""

import functools

import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.experts import alignment, portable

route = functools.partial(portable.route, backend=Backend.XLA)


def align(
    expert: Int32[Array, "tokens chosen"], live: Int32[Array, ""] | int, held: int, experts: int
) -> alignment.Alignment:
    size = alignment.tile_size(expert.size / experts)
    return alignment.by_expert(expert, live, held, experts, size)


def combine(
    outputs: Float[Array, "rows width"],
    row: Int32[Array | np.ndarray, "tokens chosen"],
    weight: Float32[Array, "tokens chosen+1"],
    shared: Float[Array, "tokens width"] | None,
    live: Int32[Array, ""] | None,
) -> Float[Array, "tokens width"]:
    return portable.combine(outputs, row, weight, shared, None)
