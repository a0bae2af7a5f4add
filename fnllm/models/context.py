"""What the blocks of a layer are told: about the batch, and about the layer."""

import dataclasses
from typing import Any, NamedTuple

from jaxtyping import Array, Float, Float32, Int32

import fnllm_kernels as kernels
from fnllm.models.spec import Layer
from fnllm_kernels import AttentionPlan, Backend
from fnllm_kernels.paging import Tables

Hidden = Float[Array, "tokens width"]


class Context(NamedTuple):
    """What the layers need to know about the batch. One whole sequence needs only the first."""

    cos_sin: tuple[Float32[Array, "tokens 2 pairs"], ...]  # For each of `ropes`.
    live: Any = None  # How many tokens are real.
    sheets: tuple[Int32[Array, " tokens"], ...] = ()  # Where its page begins, for each pool.
    offset: Any = None  # Of each token in its page.
    plans: tuple[AttentionPlan, ...] = ()  # For each distinct pattern of attention.
    turns: Any = None  # The plan of the recurrent layers, if there are any.
    slot: Int32[Array, " tokens"] | None = None  # Of each token's adapter. Past the last is none.
    bias: Float32[Array, "distances heads"] | None = None  # Of self attention's scores.
    cross_table: Tables | None = None


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    """All that is static in a layer. Layers of one kind are traced and lowered once."""

    spec: Layer
    eps: float
    norm_offset: float
    update_gain: float
    rope: int | None
    plan: int | None
    cross_plan: int | None
    pool: int
    tape: int
    devices: int
    backend: Backend


def linear(kind: LayerConfig, context: Context, x: Hidden, weight: Array, **more: Any) -> Hidden:
    more |= {"slot": context.slot, "live": context.live}
    return kernels.matmul(x, weight, **more, dtype=x.dtype, backend=kind.backend)
