"""A mixture of experts that drops no token: routing, and the weighted sum of the chosen MLPs."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.backend import Backend
from fnllm_kernels.experts import portable
from fnllm_kernels.experts.alignment import align_to_tiles
from fnllm_kernels.experts.routing import Choice, Routing
from fnllm_kernels.fp8 import Quantized
from fnllm_kernels.matmul import Activation, grouped_matmul, matmul

__all__ = ["Choice", "Routing", "mix_experts", "route"]


def route(
    routing: Routing,
    x: Float[Array, "tokens width"],
    router: Float[Array, "outputs width"],
    bias: Float32[Array, " outputs"] | None = None,
    *,
    live: Int32[Array, ""] | None,
    backend: Backend,
) -> Choice:
    """Each token's experts, from float32 logits. Rows from `live` on are unspecified.

    The router has a row for each expert, then perhaps one for the shared expert, then any padding.
    """
    if len(router) < routing.experts + routing.gates_shared:
        raise ValueError(f"A router of {len(router)} rows cannot serve {routing}.")
    if backend in (Backend.PORTABLE, Backend.PLAIN):
        logits = matmul(x, router, dtype=jnp.float32, live=live, backend=backend)
        return portable.route(routing, logits, bias, live)
    from fnllm_kernels.experts import pallas

    return pallas.route(routing, x, router, bias, backend=backend)


def mix_experts(
    routing: Routing,
    x: Float[Array, "tokens width"],
    choice: Choice,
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
    groups, token, row = align_to_tiles(
        choice.expert - first, real, len(down), routing.experts, backend
    )
    aligned = x if token is None else x[token]
    inner = grouped_matmul(aligned, gate_up, groups, activation=activation, backend=backend)
    args = grouped_matmul(inner, down, groups, backend=backend), row, choice.weight, shared
    if backend in (Backend.PORTABLE, Backend.PLAIN):
        return portable.combine(*args, live)
    from fnllm_kernels.experts import pallas

    return pallas.combine(*args, backend=backend)
