"""What a product may apply to its float32 sums. Every back end runs these formulas."""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

# Abramowitz and Stegun's formula 7.1.26 for erfc, which is within 1.5e-7.
_ERFC_SLOPE = 0.3275911
_ERFC_SERIES = 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429

Floats = Any  # A JAX array, or a native kernel's `Value`.


class Activation(enum.StrEnum):
    SILU = "silu"
    GELU_TANH = "gelu_tanh"
    GELU = "gelu"  # With the error function.
    RELU = "relu"
    RELU2 = "relu2"  # Its square.


@dataclasses.dataclass(frozen=True)
class SoftCap:
    """`cap * tanh(x / cap)`."""

    cap: float


@dataclasses.dataclass(frozen=True)
class ClampedSwiglu:
    """`(up + 1) * gate * sigmoid(alpha * gate)`, with `gate` and `abs(up)` cut at `limit`."""

    limit: float
    alpha: float


AnyActivation = Activation | SoftCap | ClampedSwiglu


class Ops(NamedTuple):
    """What a back end supplies, beside arithmetic and comparisons."""

    exp: Callable[[Floats], Floats]
    where: Callable[[Floats, Floats, Floats], Floats]
    silu: Callable[[Floats], Floats]
    gelu_tanh: Callable[[Floats], Floats]


def apply(activation: AnyActivation, x: Floats, ops: Ops) -> Floats:
    match activation:
        case Activation.SILU:
            return ops.silu(x)
        case Activation.GELU_TANH:
            return ops.gelu_tanh(x)
        case Activation.GELU:
            return x * _normal_cdf(x, ops)
        case Activation.RELU:
            return ops.where(x <= 0.0, 0.0, x)
        case Activation.RELU2:
            return ops.where(x <= 0.0, 0.0, x * x)
        case SoftCap(cap):
            return _tanh(x * (1 / cap), ops) * float(cap)
    raise ValueError(f"{activation} is no activation for a product without a gate.")


def gate(activation: AnyActivation, gate: Floats, up: Floats, ops: Ops) -> Floats:
    if not isinstance(activation, ClampedSwiglu):
        return apply(activation, gate, ops) * up
    limit, alpha = float(activation.limit), float(activation.alpha)
    gate = ops.where(gate > limit, limit, gate)
    up = ops.where(up > limit, limit, ops.where(up < -limit, -limit, up))
    return ops.silu(gate * alpha) * (1 / alpha) * (up + 1.0)


def _normal_cdf(x: Floats, ops: Ops) -> Floats:
    t = 1.0 / (1.0 + ops.where(x < 0.0, -x, x) * (_ERFC_SLOPE / math.sqrt(2)))
    series = t * (_ERFC_SERIES[-1] / 2)
    for coefficient in reversed(_ERFC_SERIES[:-1]):
        series = (series + coefficient / 2) * t
    tail = series * ops.exp(x * x * -0.5)
    return ops.where(x < 0.0, tail, 1.0 - tail)


def _tanh(x: Floats, ops: Ops) -> Floats:
    """The exponent is never positive, so neither this nor its derivative overflows."""
    decay = ops.exp(ops.where(x < 0.0, x, -x) * 2.0)
    size = (1.0 - decay) / (1.0 + decay)
    return ops.where(x < 0.0, -size, size)
