"""The residual sum and the RMS norm that follows it."""

from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.dispatch import HOPPER, NATIVE, PERSISTENT, PORTABLE, Backend, Kernel

KERNEL = Kernel(
    __name__,
    {
        Backend.PORTABLE: PORTABLE,
        Backend.NATIVE: NATIVE,
        Backend.PALLAS: HOPPER,
        Backend.PERSISTENT: PERSISTENT,
        Backend.DIFFERENTIABLE: PORTABLE,
    },
)


def add_rms_norm(
    residual: Float32[Array, "tokens width"],
    update: Float[Array, "tokens width"],
    scale: Float[Array, " width"],
    update_scale: Float[Array, " width"] | None = None,
    *,
    eps: float,
    scale_offset: float = 0.0,
    update_gain: float = 1.0,
    live: Int32[Array, ""] | None,
    backend: Backend,
) -> tuple[Float32[Array, "tokens width"], Float[Array, "tokens width"]]:
    """The sum, and its norm in `update`'s dtype. Rows from `live` on are unspecified.

    With `update_scale`, the update is normed before it is added, and not rounded in between. Then
    `update_gain` multiplies it. A norm multiplies by `scale_offset` plus its scale, summed in
    float32.
    """
    options = {"eps": eps, "scale_offset": scale_offset, "update_gain": update_gain}
    return KERNEL.get("add_rms_norm", backend)(
        residual, update, scale, update_scale, live, **options
    )
