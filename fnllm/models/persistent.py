"""Which layers of a small step run together in the persistent kernel. That changes no bit."""

import dataclasses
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
from fnllm_kernels import Activation, Backend, Lora, Quantized, gpu_target
from fnllm_kernels.paging import Arena
from fnllm_kernels.persistent import HEAD_SIZES, MAX_GROUP, MAX_LAYERS, MAX_TOKENS, Carry

# The kernel reads an expert once for each token that chose it. Larger steps share those reads.
MAX_EXPERT_TOKENS = 8
_ACTIVATIONS = Activation.SILU, Activation.GELU_TANH


def supports(layer: Layer, weights: Weights, tokens: int) -> bool:
    """Whether the kernel has all that the layer does, for a step that is padded to `tokens`."""
    mixer, limits = layer.mixer, {GatedMlp: MAX_TOKENS, Experts: MAX_EXPERT_TOKENS}
    leaves = jax.tree.leaves(weights, is_leaf=_is_lora_or_quantized)
    return (
        gpu_target.current().is_hopper
        and type(mixer) is Attention
        and mixer.head_dim in HEAD_SIZES
        and not (mixer.gated or mixer.values_from_keys or mixer.full_qk_norm or mixer.query_scaling)
        and not (mixer.soft_cap or mixer.sinks)
        and not (layer.cross or layer.embedding or layer.output_gain or layer.parallel)
        and _is_plain(layer.feed_forward)
        and not any(map(_is_lora_or_quantized, leaves))
        and all(x.shape[-1] % 64 == 0 and x.dtype != np.float16 for x in leaves)
        and mixer.heads <= MAX_GROUP * mixer.kv_heads
        and tokens % 8 == 0
        and tokens <= limits.get(type(layer.feed_forward), 0)
    )


def groups(kinds: Sequence[Hashable], is_supported: Callable[[int], bool]) -> Iterator[list[int]]:
    """The layers by launch: supported neighbours of one kind together, and the others alone."""
    for _, run in itertools.groupby(range(len(kinds)), kinds.__getitem__):
        layers = list(run)
        most = MAX_LAYERS if all(map(is_supported, layers)) else 1
        yield from (x.tolist() for x in np.array_split(layers, ceil_div(len(layers), most)))


def apply_layers(
    layer: Layer,
    weights: list[Weights],
    offsets: list[Int],
    context: BlockContext,
    arena: Arena,
    state: ResidualState,
) -> tuple[Arena, ResidualState]:
    """`layer.apply` with each of the weights and offsets in turn."""

    def apply(carry: Carry, own: PyTree) -> Carry:
        weights, offset, update_scale = own
        recording = dataclasses.replace(context, backend=Backend.PERSISTENT, layer_offset=offset)
        return layer.apply(weights, recording, arena, ResidualState(*carry, update_scale))[1][:2]

    *scales, last_scale = state.update_scale, *map(layer.update_scale, weights)
    per_layer = list(zip(weights, offsets, scales, strict=True))
    carry, arena = kernels.scan_layers(
        apply, state[:2], per_layer, arena, live=context.live, backend=context.backend
    )
    return arena, ResidualState(*carry, last_scale)


def _is_plain(block: object) -> bool:
    is_extended = isinstance(block, Experts) and (block.bias or block.gains or not block.gated)
    return not is_extended and getattr(block, "activation", None) in _ACTIVATIONS


def _is_lora_or_quantized(weight: object) -> bool:
    return isinstance(weight, Lora | Quantized)
