"""The tensors of MLPs and of experts."""

from typing import NamedTuple

from fnllm.models.names.source import Source, linear
from fnllm.models.spec import Experts, FeedForward, GatedMlp, Weights

_PROJECTIONS = "gate_proj", "up_proj", "down_proj"


class _Naming(NamedTuple):
    block: str
    router: str
    shared: str
    matrices: tuple[str, ...] = _PROJECTIONS  # Of each expert. None if all are in two tensors.


_NAMINGS = {
    "deepseek": _Naming("mlp", "gate", "mlp.shared_experts"),
    "granite": _Naming("block_sparse_moe", "router.layer", "shared_mlp", ()),
    "kimi": _Naming(
        "block_sparse_moe", "gate", "block_sparse_moe.shared_experts", ("w1", "w3", "w2")
    ),
    "qwen": _Naming("mlp", "gate", "mlp.shared_expert"),
}


def feed_forward_sources(prefix: str, width: int, spec: FeedForward) -> Weights:
    if isinstance(spec, Experts):
        return _experts(prefix, width, spec)
    assert isinstance(spec, GatedMlp)
    return _mlp(f"{prefix}.{'shared_mlp' if spec.fused else 'mlp'}", width, spec)


def _mlp(block: str, width: int, mlp: GatedMlp) -> Weights:
    if mlp.fused:
        up, down = {"input_linear": 2 * mlp.width}, "output_linear"
    else:
        up, down = dict.fromkeys(_PROJECTIONS[:2], mlp.width), _PROJECTIONS[2]
    return {
        "gate_up": linear(block, up, width, mlp.bias),
        "down": linear(block, {down: width}, mlp.width, mlp.bias),
    }


def _experts(prefix: str, width: int, spec: Experts) -> Weights:
    naming, count = _NAMINGS[spec.naming], spec.routing.experts
    block = f"{prefix}.{naming.block}"

    def each(matrices: tuple[str, ...], *shape: int) -> Source:
        return Source(
            {f"{block}.experts.{i}.{x}.weight": shape for i in range(count) for x in matrices}
        )

    if naming.matrices:
        gate_up = each(naming.matrices[:2], spec.width, width)
        down = each(naming.matrices[2:], width, spec.width)
    else:
        gate_up = Source({f"{block}.input_linear.weight": (count, 2 * spec.width, width)})
        down = Source({f"{block}.output_linear.weight": (count, width, spec.width)})
    router = {f"{block}.{naming.router}.weight": (count, width)}
    if spec.routing.gates_shared:
        router[f"{block}.shared_expert_gate.weight"] = 1, width
    bias = Source({f"{block}.{naming.router}.e_score_correction_bias": (count,)})
    return {
        "router": Source(router),
        **({"router_bias": bias} if spec.routing.sigmoid else {}),
        "experts": {"gate_up": gate_up, "down": down},
        **(_mlp(f"{prefix}.{naming.shared}", width, spec.shared) if spec.shared else {}),
    }
