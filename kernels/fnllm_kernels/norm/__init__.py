"""The residual sum and the RMS norm that follows it."""

from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.backend import Backend
from fnllm_kernels.norm import portable


def add_rms_norm(
    residual: Float32[Array, "tokens width"],
    update: Float[Array, "tokens width"],
    scale: Float[Array, " width"],
    *,
    eps: float,
    live: Int32[Array, ""],
    backend: Backend,
) -> tuple[Float32[Array, "tokens width"], Float[Array, "tokens width"]]:
    """The sum, and its norm in `update`'s dtype. Rows from `live` on are unspecified."""
    if backend is Backend.PORTABLE:
        return portable.add_rms_norm(residual, update, scale, eps, live)
    from fnllm_kernels.norm import pallas

    return pallas.add_rms_norm(residual, update, scale, eps=eps, backend=backend)
