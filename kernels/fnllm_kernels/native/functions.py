"""Sums and transcendental functions, from operations whose results IEEE 754 fixes.

A C library's `exp`, or a processor's estimate of a reciprocal, would differ between machines.
"""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from fnllm_kernels.native.control import Variable, loop, when
from fnllm_kernels.native.refs import Ref, Slice, vectors
from fnllm_kernels.native.values import (
    Index,
    Value,
    clip,
    fma,
    full,
    iota,
    maximum,
    minimum,
    reduce_lanes,
    sqrt,
    where,
)

SUM_LANES = 16  # Of every sum, however wide the registers are. Changing it changes bits.
_LN2_HIGH = 355 / 512  # So few bits that its multiples are exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding it rounds to an integer, which lands in the low bits.

Term = Callable[[Slice], Value]


def sum_of(size: Index, term: Term) -> Value:
    """Lane `i` adds terms `i`, `i + 16` and so on. Then the lanes are added, and then the rest."""
    return _reduce(operator.add, 0.0, size, term)


def max_of(size: Index, term: Term) -> Value:
    """It ignores NaN, as `maximum` does in its second operand."""
    return _reduce(maximum, -math.inf, size, term)


def argmax(x: Ref) -> Value:
    """The first of the largest. If all are NaN, it is the last."""
    peak, place = max_of(x.length, x.__getitem__), Variable(x.length - 1)
    for i in vectors(x.length):
        with when((x[i] == peak).any()):
            places = where(x[i] == peak, iota(i.lanes) + i.start, place.value)
            place.value = minimum(place.value, reduce_lanes(minimum, places))
    return place.value


def inverse_rms(size: int, element: Term, eps: float) -> Value:
    return 1 / sqrt(sum_of(size, lambda i: square(element(i))) / size + eps)


def square(x: Value) -> Value:
    return x * x


def exp(x: Value) -> Value:
    """Within 1 ulp. It is 0 below -87.7, and infinite above 88.3."""
    x = clip(x, -88, 89)
    rounded = fma(x, math.log2(math.e), _ROUNDER + 127)
    power = rounded - (_ROUNDER + 127)
    rest = fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(i) for i in range(8)])
    return series * (rounded.view(np.uint32) << 23).view(np.float32)


def log(x: Value) -> Value:
    """Of a positive normal number, within 2 ulp. Infinity and NaN stay as they are."""
    power = (x.view(np.int32) - int(np.float32(0.5**0.5).view(np.int32))) >> 23
    near_one = (x.view(np.int32) - (power << 23)).view(np.float32)
    ratio, exponent = (near_one - 1) / (near_one + 1), power.astype(np.float32)
    series = _polynomial(square(ratio), [2 / i for i in range(3, 11, 2)]) * square(ratio)
    rest = fma(ratio, 2, fma(ratio, series, exponent * _LN2_LOW))
    return where(x < math.inf, fma(exponent, _LN2_HIGH, rest), x)


def log1p(x: Value) -> Value:
    """The last factor makes up for the rounding of `1 + x`."""
    rounded = x + 1
    return where(rounded == 1, x, log(rounded) * (x / (rounded - 1)))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def silu(x: Value) -> Value:
    return x / (1 + exp(-x))


def gelu_tanh(x: Value) -> Value:
    return x / (1 + exp(-2 * math.sqrt(2 / math.pi) * x * fma(square(x), 0.044715, 1)))


def softplus(x: Value) -> Value:
    return maximum(x, 0) + log1p(exp(-abs(x)))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = full(x.lanes, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _reduce(
    combine: Callable[[Value, Value], Value], identity: float, size: Index, term: Term
) -> Value:
    lanes, whole = Variable(full(SUM_LANES, identity)), size // SUM_LANES * SUM_LANES
    for start in loop(0, whole, SUM_LANES):
        lanes.value = combine(lanes.value, term(Slice(start, SUM_LANES)))
    total = Variable(reduce_lanes(combine, lanes.value))
    for start in loop(whole, size):
        total.value = combine(total.value, term(Slice(start, 1)))
    return total.value
