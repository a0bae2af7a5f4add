"""A mixture of experts that drops no token: routing, and the weighted sum of the chosen MLPs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels import derivatives
from fnllm_kernels.dispatch import (
    NATIVE,
    PALLAS,
    PERSISTENT,
    PORTABLE,
    XLA,
    Backend,
    Kernel,
)
from fnllm_kernels.experts.differentiable import routing_weights
from fnllm_kernels.experts.routing import ExpertChoice, Routing
from fnllm_kernels.matmul import Activation, AnyActivation, grouped_matmul
from fnllm_kernels.matmul.differentiable import widened
from fnllm_kernels.quantized import Quantized

__all__ = [
    "ExpertChoice",
    "Routing",
    "mix_experts",
    "route",
]

KERNEL = Kernel(
    __name__,
    {
        Backend.PORTABLE: PORTABLE,
        Backend.XLA: XLA,
        Backend.NATIVE: NATIVE,
        Backend.PALLAS: PALLAS,
        Backend.PERSISTENT: PERSISTENT,
        Backend.DIFFERENTIABLE: XLA,
    },
)


def route(
    routing: Routing,
    x: Float[Array, "tokens width"],
    router: Float[Array, "outputs width"],
    bias: Float32[Array, " outputs"] | None = None,
    *,
    logit_bias: Float[Array, " outputs"] | None = None,
    gains: Float[Array, " outputs"] | None = None,
    live: Int32[Array, ""] | None,
    backend: Backend,
) -> ExpertChoice:
    """Each token's experts, from float32 logits. Rows from `live` on are unspecified.

    The router has a row for each expert, then perhaps one for the shared expert, then any padding.
    `bias` only steers the choice, while `logit_bias` is part of the logits. An expert's weight is
    multiplied by its own of the `gains`, after any normalisation.
    """
    if len(router) < routing.experts + routing.gates_shared:
        raise ValueError(f"A router of {len(router)} rows cannot serve {routing}.")
    optional = {"logit_bias": logit_bias, "gains": gains}
    vectors = {name: vector for name, vector in optional.items() if vector is not None}
    for name, vector in vectors.items():
        if vector.shape != (len(router),):
            raise ValueError(f"`{name}` has shape {vector.shape}, not {(len(router),)}.")
    return KERNEL.get("route", backend)(routing, x, router, bias, live, **vectors)


@derivatives.differentiates(route)
def _differentiable_route(
    routing: Routing,
    x: Float[Array, "tokens width"],
    router: Float[Array, "outputs width"],
    bias: Float32[Array, " outputs"] | None = None,
    *,
    logit_bias: Float[Array, " outputs"] | None = None,
    gains: Float[Array, " outputs"] | None = None,
    live: Int32[Array, ""],
    backend: Backend,
) -> ExpertChoice:
    """The weights have derivatives, at the experts that the exact kernel chose."""
    exact = functools.partial(route, routing, live=live, backend=backend)
    expert, weight = derivatives.constant(
        exact, x, router, bias, logit_bias=logit_bias, gains=gains
    )
    plain = derivatives.recomputed(routing_weights, routing, x, router, expert, logit_bias, gains)
    return ExpertChoice(expert, derivatives.with_gradient_of(weight, plain))


def mix_experts(
    routing: Routing,
    x: Float[Array, "tokens width"],
    choice: ExpertChoice,
    gate_up: Float[Array, "held parts*inner width"] | Quantized,
    down: Float[Array, "held width inner"] | Quantized,
    shared: Float[Array, "tokens width"] | None = None,
    *,
    up_bias: Float[Array, "held parts*inner"] | None = None,
    down_bias: Float[Array, "held width"] | None = None,
    first: Int32[Array, ""] | int = 0,
    activation: AnyActivation = Activation.SILU,
    live: Int32[Array, ""] | None,
    backend: Backend,
) -> Float[Array, "tokens width"]:
    """The weighted sum of each token's experts, in the order chosen, and then of `shared`.

    `gate_up` has the gates' rows and then the values'. Experts with only `inner` rows have no gate.
    The weights may be of only some experts, from number `first` on. The others add nothing. Each
    expert's output is rounded to the type of `x`, and the sum is float32 until its end. Rows from
    `live` on cost nothing, and are unspecified.
    """
    for name, bias, weight in ("up_bias", up_bias, gate_up), ("down_bias", down_bias, down):
        if bias is not None and bias.shape != weight.shape[:2]:
            raise ValueError(f"`{name}` has shape {bias.shape}, not {weight.shape[:2]}.")
    ungated = gate_up.shape[1] == down.shape[2]
    real = len(x) if live is None else live
    align = KERNEL.get("align", backend)
    local = choice.expert if isinstance(first, int) and not first else choice.expert - first
    groups, token, row = align(local, real, len(down), routing.experts)
    aligned = x if token is None else x[token]
    product = functools.partial(grouped_matmul, groups=groups, backend=backend)
    inner = product(aligned, gate_up, bias=up_bias, activation=activation, ungated=ungated)
    outputs = product(inner, down, bias=down_bias)
    return KERNEL.get("combine", backend)(outputs, row, choice.weight, shared, live)


@derivatives.differentiates(mix_experts)
def _differentiable_mix_experts(
    routing: Routing,
    x: Float[Array, "tokens width"],
    choice: ExpertChoice,
    gate_up: Float[Array, "held parts*inner width"] | Quantized,
    down: Float[Array, "held width inner"] | Quantized,
    shared: Float[Array, "tokens width"] | None = None,
    *,
    up_bias: Float[Array, "held parts*inner"] | None = None,
    down_bias: Float[Array, "held width"] | None = None,
    first: Int32[Array, ""] | int = 0,
    activation: AnyActivation = Activation.SILU,
    live: Int32[Array, ""],
    backend: Backend,
) -> Float[Array, "tokens width"]:
    """In plain JAX each tile of rows has a copy of its expert, so a GPU has its own kernels."""
    biases = up_bias, down_bias
    args = x, choice._replace(expert=choice.expert - first), gate_up, down, shared, biases

    def mix(*args: Any, **options: Any) -> Array:
        options["up_bias"], options["down_bias"] = args[-1]
        return mix_experts(routing, *args[:-1], activation=activation, **options)

    if not backend.is_pallas:
        return derivatives.by_recomputing(mix)(*args, live=live, backend=backend)
    from fnllm_kernels.experts.backward import mix_backward  # Mosaic is slow to import.

    def backward(args: Any, _: Array, cotangent: Array) -> Any:
        x, choice, *matrices, shared, biases = args
        up, down = (widened(matrix, x.dtype) for matrix in matrices)
        d_x, d_choice, *found, d_shared, d_biases = mix_backward(
            routing, x, choice, up, down, shared, cotangent, activation, backend, biases
        )
        found = [
            jax.tree.map(jnp.zeros_like, matrix) if isinstance(matrix, Quantized) else d_matrix
            for matrix, d_matrix in zip(matrices, found, strict=True)
        ]
        return d_x, d_choice, *found, d_shared, d_biases

    return derivatives.with_backward_kernel(
        lambda args: mix(*args, live=None, backend=Backend.DIFFERENTIABLE),
        backward,
        args,
        derivatives.constant(mix, *args, live=live, backend=backend),
    )
