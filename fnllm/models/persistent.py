"""Which layers of a small step run together in the persistent kernel. That changes no bit."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
import numpy as np
from jaxtyping import PyTree

import fnllm_kernels as kernels
from fnllm.arrays import Int, ceil_div
from fnllm.models.layers.attention import Attention
from fnllm.models.layers.base import BlockContext
from fnllm.models.layers.experts import Experts
from fnllm.models.layers.layer import Layer, ResidualState
from fnllm.models.layers.mlp import GatedMlp
from fnllm.models.weight_spec import Weights
from fnllm_kernels import Backend, Lora, Quantized, gpu_target
from fnllm_kernels.matmul import persistent_limits
from fnllm_kernels.paging import Arena
from fnllm_kernels.persistent import HEAD_SIZES, MAX_GROUP, MAX_LAYERS, MAX_TOKENS, Carry

# The kernel reads an expert once for each token that chose it. Larger steps share those reads.
MAX_EXPERT_TOKENS = 8


def supports(layer: Layer, weights: Weights, tokens: int) -> bool:
    """Whether the kernel has all that the layer does, for a step that is padded to `tokens`."""
    mixer, limits = layer.mixer, {GatedMlp: MAX_TOKENS, Experts: MAX_EXPERT_TOKENS}
    others = {name: x for name, x in weights.items() if name != "sinks"}
    return (
        gpu_target.current().is_hopper
        and type(mixer) is Attention
        and mixer.head_dim in HEAD_SIZES
        and not (mixer.gated or mixer.edits_projection)
        and not (layer.cross or layer.embedding or layer.output_gain or layer.parallel)
        and all(map(_is_readable, jax.tree.leaves(others, is_leaf=_is_lora_or_quantized)))
        and mixer.heads <= MAX_GROUP * mixer.kv_heads
        and tokens % 8 == 0
        and tokens <= limits.get(type(layer.feed_forward), 0)
    )


def capacity(weights: Weights) -> int:
    """How many layers with such weights fit one launch."""
    own = jax.tree.leaves(weights, _is_lora_or_quantized)
    matrices = [x for x in own if len(x.shape) > 1 and x.shape[-2] > 2]  # Not the QK norm's pair.
    return min(MAX_LAYERS, persistent_limits.MAX_ARRAYS // len(jax.tree.leaves(matrices)))


def groups(kinds: Sequence[Hashable], capacity: Callable[[int], int]) -> Iterator[list[int]]:
    """The layers by launch: repeats of one kind, or of a pair, together, and the others alone."""
    first = 0
    while first < len(kinds):
        period = period_of(kinds[first:])
        others = (i for i in range(first + period, len(kinds)) if kinds[i] != kinds[i - period])
        repeats = (next(others, len(kinds)) - first) // period
        layers = np.arange(first, first + repeats * period).reshape(repeats, period)
        if repeats < 2 or (most := min(map(capacity, layers.ravel().tolist())) // period) < 2:
            layers, most = np.array([[first]]), 1
        yield from (x.ravel().tolist() for x in np.array_split(layers, ceil_div(len(layers), most)))
        first += layers.size


def period_of(kinds: Sequence[Hashable]) -> int:
    return len(set(kinds[:2]))


def apply_layers(
    layers: Sequence[Layer],
    contexts: Sequence[BlockContext],
    weights: list[Weights],
    offsets: list[Int],
    arena: Arena,
    state: ResidualState,
) -> tuple[Arena, ResidualState]:
    """`Layer.apply` with each of the weights and offsets in turn. The `layers` take turns."""

    def apply(layer: Layer, context: BlockContext, carry: Carry, own: PyTree) -> Carry:
        weights, offset, update_scale = own
        recording = dataclasses.replace(context, backend=Backend.PERSISTENT, layer_offset=offset)
        return layer.apply(weights, recording, arena, ResidualState(*carry, update_scale))[1][:2]

    later = (layer.update_scale(x) for layer, x in zip(itertools.cycle(layers), weights))
    *scales, last_scale = state.update_scale, *later
    kinds = [functools.partial(apply, *x) for x in zip(layers, contexts, strict=True)]
    per_layer = list(zip(weights, offsets, scales, strict=True))
    carry, arena = kernels.scan_layers(
        kinds, state[:2], per_layer, arena, live=contexts[0].live, backend=contexts[0].backend
    )
    return arena, ResidualState(*carry, last_scale)


def _is_readable(weight: PyTree) -> bool:
    if isinstance(weight, Lora) or weight.shape[-1] % 64:
        return False
    if isinstance(weight, Quantized):
        return persistent_limits.takes(weight)
    return weight.dtype != np.float16


def _is_lora_or_quantized(weight: object) -> bool:
    return isinstance(weight, Lora | Quantized)
