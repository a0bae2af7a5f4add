"""What lies between a mixer and its output projection: a gate, and perhaps an RMS norm."""

from jaxtyping import Array, Float, Int32

from fnllm_kernels.dispatch import NATIVE, PALLAS, PORTABLE_OR_XLA, Backend, Kernel
from fnllm_kernels.output_gate.kinds import OutputGate

__all__ = ["OutputGate", "gate_output"]

KERNEL = Kernel(
    __name__,
    {
        Backend.PORTABLE: PORTABLE_OR_XLA,
        Backend.XLA: PORTABLE_OR_XLA,
        Backend.NATIVE: NATIVE,
        Backend.PALLAS: PALLAS,
        Backend.DIFFERENTIABLE: PORTABLE_OR_XLA,
    },
)


def gate_output(
    x: Float[Array, "tokens groups size"],
    projected: Float[Array, "tokens columns"],
    scale: Float[Array, " scales"] | None = None,
    *,
    gate: OutputGate,
    eps: float,
    live: Int32[Array, ""] | None,
    backend: Backend,
) -> Float[Array, "tokens groups size"]:
    """Gates `x` by the last columns of `projected`, in float32, and rounds once.

    Each group is normed by itself. `scale` is as long as a group, or as all of them. Rows from
    `live` on are unspecified.
    """
    _check(x, projected, scale, gate)
    return KERNEL.get("gate_output", backend)(x, projected, scale, live, gate=gate, eps=eps)


def _check(x: Array, projected: Array, scale: Array | None, gate: OutputGate) -> None:
    tokens, groups, size = x.shape
    if len(projected) != tokens or projected.shape[1] < groups * size:
        raise ValueError(f"Rows of shape {projected.shape} hold no gates for {x.shape}.")
    shape = None if scale is None else scale.shape
    if shape not in ([None] if gate is OutputGate.SIGMOID else [(size,), (groups * size,)]):
        raise ValueError(f"The gate {gate} of {x.shape} cannot take a scale of shape {shape}.")
