"""RMS norm, fused with the residual sum before it."""

import dataclasses

from jaxtyping import Array, Float, Float32

import fnllm_kernels as kernels
from fnllm.arrays import Int
from fnllm.models.layers.base import Hidden
from fnllm.models.weight_spec import WeightSpec
from fnllm_kernels import Backend


@dataclasses.dataclass(frozen=True)
class RmsNorm:
    eps: float
    offset: float = 0.0  # It multiplies by its weight plus this.

    def weight(self, *shape: int) -> WeightSpec:
        return WeightSpec(shape, dummy=(1 - self.offset, 1 / 4))

    def apply(
        self,
        scale: Float[Array, " width"],
        residual: Float32[Array, "tokens width"],
        update: Hidden,
        update_scale: Float[Array, " width"] | None = None,
        *,
        update_gain: float = 1.0,
        live: Int | None,
        backend: Backend,
    ) -> tuple[Float32[Array, "tokens width"], Hidden]:
        """The sum and its norm. With `update_scale`, the update is normed before it is added."""
        return kernels.add_rms_norm(
            residual,
            update,
            scale,
            update_scale,
            eps=self.eps,
            scale_offset=self.offset,
            update_gain=update_gain,
            live=live,
            backend=backend,
        )
