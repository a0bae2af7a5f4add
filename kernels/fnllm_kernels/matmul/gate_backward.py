"""The backward pass of `activation(gate) * up` for Hopper.

XLA would write the two halves of the result apart, and then copy them side by side.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.matmul.activations import Activation
from fnllm_kernels.matmul.pallas import EXPONENTS, GELU_SLOPE, pad
from fnllm_kernels.mosaic import Ref

STRIP = 8  # The rows of `lanes.strip_layout`.


@functools.partial(jax.jit, static_argnums=(0, 1))
def gate_backward(
    activation: Activation,
    backend: Backend,
    sums: BFloat16[Array, "tokens 2*outputs"],
    cotangent: BFloat16[Array, "tokens outputs"],
) -> BFloat16[Array, "tokens 2*outputs"]:
    (tokens, outputs), sums = cotangent.shape, pad(sums)
    width = math.gcd(outputs, 256)
    load = functools.partial(lanes.load, layout=lanes.strip_layout())

    def body(sums: Ref, cotangent: Ref, out: Ref) -> None:
        rows, column = pl.ds(lax.axis_index("rows") * STRIP, STRIP), lax.axis_index("columns")
        left, right = ((rows, pl.ds(half + column * width, width)) for half in (0, outputs))
        gate, up, given = load(sums.at[left]), load(sums.at[right]), load(cotangent.at[left])
        exponent = EXPONENTS[activation](gate)
        sigmoid = 1 / (1 + jnp.exp(exponent))
        # `gate` times the exponent's derivative. The exponent has a linear and a cubic term.
        slope = exponent if activation is Activation.SILU else 3 * exponent - 2 * GELU_SLOPE * gate
        lanes.store(out.at[left], given * up * sigmoid * (1 - (1 - sigmoid) * slope))
        lanes.store(out.at[right], given * gate * sigmoid)

    grid = {"rows": len(sums) // STRIP, "columns": outputs // width}
    like = jax.ShapeDtypeStruct(sums.shape, sums.dtype)
    kernel = mosaic.launch(body, name="gate_backward", backend=backend, out_type=like, grid=grid)
    return kernel(sums, pad(cotangent))[:tokens]
