"""The part of a layer that takes each token alone: an MLP, or a mixture of them."""

import jax

import fnllm_kernels as kernels
from fnllm.models import mesh
from fnllm.models.context import Context, Hidden, LayerConfig, linear
from fnllm.models.spec import Experts, GatedMlp, ReluMlp, Weights


def feed_forward(kind: LayerConfig, weights: Weights, context: Context, x: Hidden) -> Hidden:
    spec = kind.spec.feed_forward
    if isinstance(spec, Experts):
        return mesh.total(_mixture(spec, kind, weights, context, x), kind.devices)
    return mesh.total(_mlp(spec, kind, weights, context, x), kind.devices)


def _mlp(
    spec: GatedMlp | ReluMlp, kind: LayerConfig, weights: Weights, context: Context, x: Hidden
) -> Hidden:
    if isinstance(spec, ReluMlp):  # It rounds nothing, so needs no kernel.
        inner = jax.nn.relu(linear(kind, context, x, **weights["up"]))
    else:
        inner = kernels.gated_matmul(
            x,
            **weights["gate_up"],
            activation=spec.activation,
            slot=context.slot,
            live=context.live,
            backend=kind.backend,
        )
    return linear(kind, context, inner, **weights["down"])


def _mixture(
    spec: Experts, kind: LayerConfig, weights: Weights, context: Context, x: Hidden
) -> Hidden:
    """Every device routes every token, and adds up the experts that it holds."""
    router = weights["router"], weights.get("router_bias")
    return kernels.mix_experts(
        spec.routing,
        x,
        kernels.route(spec.routing, x, *router, live=context.live, backend=kind.backend),
        **weights["experts"],
        shared=_mlp(spec.shared, kind, weights, context, x) if spec.shared else None,
        first=mesh.index(kind.devices) * spec.held,
        activation=spec.activation,
        live=context.live,
        backend=kind.backend,
    )
