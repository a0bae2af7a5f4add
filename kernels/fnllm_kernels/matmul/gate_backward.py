"""The backward pass of `activation(gate) * up` on a GPU.

XLA would write the two halves of the result apart, and then copy them side by side. The kernel
saves that copy for SiLU and tanh-GELU, and XLA differentiates the rarer gates.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.matmul import differentiable
from fnllm_kernels.matmul.activations import Activation, AnyActivation
from fnllm_kernels.matmul.epilogue import EXPONENTS, GELU_SLOPE
from fnllm_kernels.matmul.pallas import pad
from fnllm_kernels.mosaic import Ref

STRIP = 8  # The rows of `lanes.strip_layout`.


@functools.partial(jax.jit, static_argnums=(0, 1))
def gate_backward(
    activation: AnyActivation,
    backend: Backend,
    sums: Float[Array, "tokens 2*outputs"],
    cotangent: Float[Array, "tokens outputs"],
) -> Float[Array, "tokens 2*outputs"]:
    if activation not in EXPONENTS:
        return jax.vjp(functools.partial(differentiable.gated, activation), sums)[1](cotangent)[0]
    tokens, outputs = cotangent.shape
    if spare := -outputs % 64:  # A strip has 64 columns.

        def widen(x: Array) -> Array:
            halves = x.reshape(tokens, -1, outputs)
            return jnp.pad(halves, ((0, 0), (0, 0), (0, spare))).reshape(tokens, -1)

        found = gate_backward(activation, backend, widen(sums), widen(cotangent))
        return found.reshape(tokens, 2, -1)[..., :outputs].reshape(tokens, -1)
    sums = pad(sums)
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
