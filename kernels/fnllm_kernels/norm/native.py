"""The norms. A task takes a few rows."""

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
    scale: Float[Array, " width"] | None,
    update_scale: Float[Array, " width"] | None,
    bias: Float[Array, " width"] | None,
    total_gain: Float32[Array, " 1"] | None,
    live: Int32[Array, ""] | None,
    **options: float,
) -> tuple[Float32[Array, "tokens width"], Float[Array, "tokens width"]]:
    tokens, width = residual.shape
    check_shape("update", update, residual.shape)
    check_shape("scale", scale, (width,))
    check_shape("update_scale", update_scale, (width,))
    check_shape("bias", bias, (width,))
    inputs = residual, update, scale, update_scale, bias, total_gain, live_count(residual, live)
    outputs = shaped(np.float32, tokens, width), shaped(update.dtype, tokens, width)
    total, normed = launch(_add_rms_norm, inputs, outputs, **options)  # type: ignore[arg-type]
    return total, normed


def rms_norm(
    x: Float[Array, "tokens width"],
    scale: Float[Array, " width"] | None,
    live: Int32[Array, ""] | None,
    *,
    eps: float,
    scale_offset: float,
) -> Float[Array, "tokens width"]:
    tokens, width = x.shape
    check_shape("scale", scale, (width,))
    inputs, out = (x, scale, live_count(x, live)), shaped(x.dtype, tokens, width)
    return launch(_rms_norm, inputs, (out,), eps=eps, scale_offset=scale_offset)[0]


def normalize(size: int, x: Term, scale: Ref | None, eps: float, scale_offset: float = 0.0) -> Term:
    factor = functions.inverse_rms(size, x, eps)
    if scale is None:
        return lambda i: x(i) * factor
    return lambda i: x(i) * factor * (scale[i] + scale_offset if scale_offset else scale[i])


def _centred(size: int, x: Term) -> Term:
    mean = functions.sum_of(size, x) / size
    return lambda i: x(i) - mean


def _add_rms_norm(
    residual: Ref,
    update: Ref,
    scale: Ref | None,
    update_scale: Ref | None,
    bias: Ref | None,
    total_gain: Ref | None,
    live: Ref,
    total: Ref,
    normed: Ref,
    *,
    eps: float,
    scale_offset: float,
    update_gain: float,
    subtract_mean: bool,
) -> None:
    width = residual.size(1)
    for row in parallel_rows(minimum(live[()], residual.length)):
        added: Term = update.at(row).__getitem__
        if update_scale is not None:
            added = normalize(width, added, update_scale, eps, scale_offset)
        for i in vectors(width):
            both = residual[row, i] + added(i) * update_gain
            total[row, i] = both if total_gain is None else both * total_gain[0]
        result: Term = total.at(row).__getitem__
        if subtract_mean:
            result = _centred(width, result)
        if scale is not None:
            result = normalize(width, result, scale, eps, scale_offset)
        for i in vectors(width):
            normed[row, i] = result(i) if bias is None else result(i) + bias[i]


def _rms_norm(
    x: Ref, scale: Ref | None, live: Ref, normed: Ref, *, eps: float, scale_offset: float
) -> None:
    for row in parallel_rows(minimum(live[()], x.length)):
        result = normalize(x.size(1), x.at(row).__getitem__, scale, eps, scale_offset)
        for i in vectors(x.size(1)):
            normed[row, i] = result(i)
