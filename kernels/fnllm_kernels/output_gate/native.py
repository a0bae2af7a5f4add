"""The gate and its norm. A task takes a few rows."""

from jaxtyping import Array, Float, Int32

from fnllm_kernels.native.control import loop, parallel_rows
from fnllm_kernels.native.functions import Term, sigmoid, silu
from fnllm_kernels.native.launch import launch, live_count, shaped
from fnllm_kernels.native.refs import Ref, Slice, scratch, vectors
from fnllm_kernels.native.values import minimum
from fnllm_kernels.norm.native import normalize
from fnllm_kernels.output_gate.kinds import OutputGate


def gate_output(
    x: Float[Array, "tokens groups size"],
    projected: Float[Array, "tokens columns"],
    scale: Float[Array, " scales"] | None,
    live: Int32[Array, ""] | None,
    *,
    gate: OutputGate,
    eps: float,
) -> Float[Array, "tokens groups size"]:
    inputs, out = (x, projected, scale, live_count(x, live)), shaped(x.dtype, *x.shape)
    return launch(_gate_output, inputs, (out,), gate=gate, eps=eps)[0]


def _gate_output(
    x: Ref, projected: Ref, scale: Ref | None, live: Ref, out: Ref, *, gate: OutputGate, eps: float
) -> None:
    groups, size = x.size(1), x.size(2)
    gated = scratch(size)
    for row in parallel_rows(minimum(live[()], x.length)):
        for group in loop(groups):
            raw = projected.at(row, Slice(projected.size(1) - (groups - group) * size, size))
            source = x.at(row, group)
            if gate is OutputGate.SILU_THEN_NORM:
                for i in vectors(size):
                    gated[i] = source[i] * silu(raw[i])
                source = gated
            normed: Term = source.__getitem__
            if scale is not None:
                own = scale.at(Slice(group * size % scale.length, size))
                normed = normalize(size, normed, own, eps)
            after = {OutputGate.SILU_THEN_NORM: None, OutputGate.NORM_THEN_SILU: silu}.get(
                gate, sigmoid
            )
            for i in vectors(size):
                out[row, group, i] = normed(i) * after(raw[i]) if after else normed(i)
