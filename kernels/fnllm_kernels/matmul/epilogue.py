"""What a GPU applies to a product's sums, before it stores them."""

import functools
import math
import operator
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float32

from fnllm_kernels.matmul import activations
from fnllm_kernels.matmul.activations import Activation, AnyActivation

GELU_SLOPE = -2 * math.sqrt(2 / math.pi)

Sums = Float32[Array, "*tile"]


def _gelu_exponent(x: Sums) -> Sums:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u. The GPU's fast tanh has only 11 good bits.
    return x * (GELU_SLOPE + GELU_SLOPE * 0.044715 * x * x)


# Each of these is `x / (1 + exp(exponent(x)))`.
EXPONENTS: dict[AnyActivation, Callable[[Sums], Sums]] = {
    Activation.SILU: operator.neg,
    Activation.GELU_TANH: _gelu_exponent,
}


def _times_sigmoid(activation: Activation, x: Sums) -> Sums:
    return x / (1 + jnp.exp(EXPONENTS[activation](x)))


OPS = activations.Ops(
    jnp.exp,
    jnp.where,
    silu=functools.partial(_times_sigmoid, Activation.SILU),
    gelu_tanh=functools.partial(_times_sigmoid, Activation.GELU_TANH),
)


def activate(activation: AnyActivation | None, sums: Sums, up: Sums | None = None) -> Sums:
    """With `up`, the sums are its gates."""
    if activation is None:
        return sums
    if up is None:
        return activations.apply(activation, sums, OPS)
    return activations.gate(activation, sums, up, OPS)
