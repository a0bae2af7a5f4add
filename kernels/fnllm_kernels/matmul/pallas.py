"""The plain and the gated product, as two epilogues of one kernel."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Int32

from fnllm_kernels import mosaic
from fnllm_kernels.backend import Backend
from fnllm_kernels.matmul import kernel
from fnllm_kernels.matmul.activations import Activation
from fnllm_kernels.matmul.lora import Lora
from fnllm_kernels.matmul.shrink import shrink
from fnllm_kernels.matmul.tiles import ROWS, choose_tiles


@functools.partial(jax.jit, static_argnames=("dtype", "backend"))
def matmul(
    x: BFloat16[Array, "tokens inputs"],
    weight: BFloat16[Array, "outputs inputs"],
    bias: Float[Array, " outputs"] | None,
    lora: Lora | None,
    slot: Int32[Array, " tokens"] | None,
    *,
    dtype: DTypeLike,
    backend: Backend,
) -> Float[Array, "tokens outputs"]:
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float32):
        raise ValueError(f"The Pallas matmul returns bfloat16 or float32, not {jnp.dtype(dtype)}.")
    return _product(x, weight, bias, lora, slot, 1, lambda sums: sums, dtype, backend)


@functools.partial(jax.jit, static_argnames=("activation", "backend"))
def gated_matmul(
    x: BFloat16[Array, "tokens inputs"],
    weight: BFloat16[Array, "2*outputs inputs"],
    bias: Float[Array, " 2*outputs"] | None,
    lora: Lora | None,
    slot: Int32[Array, " tokens"] | None,
    *,
    activation: Activation,
    backend: Backend,
) -> BFloat16[Array, "tokens outputs"]:
    return _product(x, weight, bias, lora, slot, 2, _GATES[activation], x.dtype, backend)


def _swiglu(gate: kernel.Accumulator, up: kernel.Accumulator) -> kernel.Accumulator:
    return gate / (1 + jnp.exp(-gate)) * up


def _geglu(gate: kernel.Accumulator, up: kernel.Accumulator) -> kernel.Accumulator:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u. The GPU's fast tanh has only 11 good bits.
    slope = -2 * math.sqrt(2 / math.pi)
    return gate / (1 + jnp.exp(gate * (slope + slope * 0.044715 * gate * gate))) * up


_GATES = {Activation.SILU: _swiglu, Activation.GELU_TANH: _geglu}


def _product(
    x: Array,
    weight: Array,
    bias: Array | None,
    lora: Lora | None,
    slot: Array | None,
    parts: int,
    combine: Callable[..., kernel.Accumulator],
    dtype: DTypeLike,
    backend: Backend,
) -> Float[Array, "tokens outputs"]:
    _check(x, weight, bias, parts)
    padded = _pad(x)
    tiles = choose_tiles(len(padded), len(weight) // parts, x.shape[1], parts)
    tail = None
    if lora is not None and slot is not None:
        # Every slot's ranks become further inputs of the product, zero but for a token's own.
        low = shrink(padded, lora.a, _pad(slot), backend)
        tail = kernel.Tail(low, lora.b.reshape(len(weight), -1))
    return kernel.product(
        padded,
        weight,
        bias,
        tail,
        parts=parts,
        combine=combine,
        dtype=dtype,
        tiles=tiles,
        backend=backend,
    )[: len(x)]


def _pad(x: Array) -> Array:
    return jnp.pad(x, [(0, -len(x) % 8)] + [(0, 0)] * (x.ndim - 1)) if len(x) % 8 else x


def _check(x: Array, weight: Array, bias: Array | None, parts: int) -> None:
    mosaic.require_dtype(jnp.bfloat16, x=x, weight=weight)
    rows, inputs = weight.shape
    if rows % (parts * ROWS) or inputs % 64:
        raise ValueError(
            "The Pallas matmul needs inputs and outputs in multiples of 64, "
            f"not {inputs} and {rows / parts:g}."
        )
    if x.shape[1:] != (inputs,):
        raise ValueError(f"A weight of shape {weight.shape} cannot take rows of shape {x.shape}.")
    if bias is not None and bias.shape != (rows,):
        raise ValueError(f"A weight of shape {weight.shape} cannot take a bias of {bias.shape}.")
