"""A mixture of experts that drops no token: routing, and the weighted sum of the chosen MLPs."""

import functools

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
from fnllm_kernels.fp8 import Quantized
from fnllm_kernels.matmul import Activation, grouped_matmul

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
    live: Int32[Array, ""] | None,
    backend: Backend,
) -> ExpertChoice:
    """Each token's experts, from float32 logits. Rows from `live` on are unspecified.

    The router has a row for each expert, then perhaps one for the shared expert, then any padding.
    """
    if len(router) < routing.experts + routing.gates_shared:
        raise ValueError(f"A router of {len(router)} rows cannot serve {routing}.")
    return KERNEL.get("route", backend)(routing, x, router, bias, live)


@derivatives.differentiates(route)
def _differentiable_route(
    routing: Routing,
    x: Float[Array, "tokens width"],
    router: Float[Array, "outputs width"],
    bias: Float32[Array, " outputs"] | None = None,
    *,
    live: Int32[Array, ""],
    backend: Backend,
) -> ExpertChoice:
    """The weights have derivatives, at the experts that the exact kernel chose."""
    expert, weight = derivatives.constant(
        route, routing, x, router, bias, live=live, backend=backend
    )
    plain = derivatives.recomputed(routing_weights, routing, x, router, expert)
    return ExpertChoice(expert, derivatives.with_gradient_of(weight, plain))


def mix_experts(
    routing: Routing,
    x: Float[Array, "tokens width"],
    choice: ExpertChoice,
    gate_up: Float[Array, "held 2*inner width"] | Quantized,
    down: Float[Array, "held width inner"] | Quantized,
    shared: Float[Array, "tokens width"] | None = None,
    *,
    first: Int32[Array, ""] | int = 0,
    activation: Activation = Activation.SILU,
    live: Int32[Array, ""] | None,
    backend: Backend,
) -> Float[Array, "tokens width"]:
    """The weighted sum of each token's experts, in the order chosen, and then of `shared`.

    The weights may be of only some experts, from number `first` on. The others add nothing. Each
    expert's output is rounded to the type of `x`, and the sum is float32 until its end. Rows from
    `live` on cost nothing, and are unspecified.
    """
    real = len(x) if live is None else live
    align = KERNEL.get("align", backend)
    local = choice.expert if isinstance(first, int) and not first else choice.expert - first
    groups, token, row = align(local, real, len(down), routing.experts)
    aligned = x if token is None else x[token]
    inner = grouped_matmul(aligned, gate_up, groups, activation=activation, backend=backend)
    outputs = grouped_matmul(inner, down, groups, backend=backend)
    return KERNEL.get("combine", backend)(outputs, row, choice.weight, shared, live)


@derivatives.differentiates(mix_experts)
def _differentiable_mix_experts(
    routing: Routing,
    x: Float[Array, "tokens width"],
    choice: ExpertChoice,
    gate_up: Float[Array, "held 2*inner width"],
    down: Float[Array, "held width inner"],
    shared: Float[Array, "tokens width"] | None = None,
    *,
    first: Int32[Array, ""] | int = 0,
    activation: Activation = Activation.SILU,
    live: Int32[Array, ""],
    backend: Backend,
) -> Float[Array, "tokens width"]:
    """In plain JAX each tile of rows has a copy of its expert, so a GPU has its own kernels."""
    args = x, choice._replace(expert=choice.expert - first), gate_up, down, shared
    mix = functools.partial(mix_experts, routing, activation=activation)
    if not backend.is_pallas:
        return derivatives.by_recomputing(mix)(*args, live=live, backend=backend)
    from fnllm_kernels.experts.backward import mix_backward  # Mosaic is slow to import.

    return derivatives.with_backward_kernel(
        lambda args: mix(*args, live=None, backend=Backend.DIFFERENTIABLE),
        lambda args, _, cotangent: mix_backward(routing, *args, cotangent, activation, backend),
        args,
        derivatives.constant(mix, *args, live=live, backend=backend),
    )
