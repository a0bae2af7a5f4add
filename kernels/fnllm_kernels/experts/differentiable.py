"""The portable functions on whole arrays, with tiles as large as an expert's mean load."""

import functools

from jaxtyping import Array, Int32

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.experts import alignment, portable

route = functools.partial(portable.route, backend=Backend.DIFFERENTIABLE)
combine = portable.combine


def align(
    expert: Int32[Array, "tokens chosen"], live: Int32[Array, ""] | int, held: int, experts: int
) -> alignment.Alignment:
    size = alignment.tile_size(expert.size / experts)
    return alignment.by_expert(expert, live, held, experts, size)
