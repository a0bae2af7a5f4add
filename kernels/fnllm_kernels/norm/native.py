"""RMS norm. A task takes a few rows."""

import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.native import functions
from fnllm_kernels.native.control import parallel_rows
from fnllm_kernels.native.functions import Term
from fnllm_kernels.native.launch import check_shape, launch, live_count, shaped
from fnllm_kernels.native.refs import Ref, vectors
from fnllm_kernels.native.values import minimum


def add_rms_norm(
    residual: Float32[Array, "tokens width"],
    update: Float[Array, "tokens width"],
    scale: Float[Array, " width"],
    update_scale: Float[Array, " width"] | None,
    live: Int32[Array, ""] | None,
    **options: float,
) -> tuple[Float32[Array, "tokens width"], Float[Array, "tokens width"]]:
    tokens, width = residual.shape
    check_shape("update", update, residual.shape)
    check_shape("scale", scale, (width,))
    check_shape("update_scale", update_scale, (width,))
    inputs = residual, update, scale, update_scale, live_count(residual, live)
    outputs = shaped(np.float32, tokens, width), shaped(update.dtype, tokens, width)
    total, normed = launch(_add_rms_norm, inputs, outputs, **options)  # type: ignore[arg-type]
    return total, normed


def rms_norm(size: int, x: Term, scale: Ref, eps: float, scale_offset: float = 0.0) -> Term:
    factor = functions.inverse_rms(size, x, eps)
    return lambda i: x(i) * factor * (scale[i] + scale_offset if scale_offset else scale[i])


def _add_rms_norm(
    residual: Ref,
    update: Ref,
    scale: Ref,
    update_scale: Ref | None,
    live: Ref,
    total: Ref,
    normed: Ref,
    *,
    eps: float,
    scale_offset: float,
    update_gain: float,
) -> None:
    width = residual.size(1)
    for row in parallel_rows(minimum(live[()], residual.length)):
        added: Term = update.at(row).__getitem__
        if update_scale is not None:
            added = rms_norm(width, added, update_scale, eps, scale_offset)
        for i in vectors(width):
            total[row, i] = residual[row, i] + added(i) * update_gain
        result = rms_norm(width, total.at(row).__getitem__, scale, eps, scale_offset)
        for i in vectors(width):
            normed[row, i] = result(i)
