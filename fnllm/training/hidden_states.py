"""One pass of whole sequences through the layers, on the sampler's own kernels."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32, PyTree

import fnllm_kernels as kernels
from fnllm.arrays import arange, ceil_div, zeros
from fnllm.models import rope, transformer
from fnllm.models.hooked_layers import with_hooks
from fnllm.models.hooks import HookArrays, HookSpec, layer_indices
from fnllm.models.kv_layout import LayerSlot, ModelLayout
from fnllm.models.layers.base import ForwardBatch, Hidden, StateCacheSpec
from fnllm.models.layers.layer import ResidualState
from fnllm.models.layers.recurrent_groups import GroupedBatch
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.training.packing import PackedPass, PassSizes
from fnllm_kernels import Backend
from fnllm_kernels.paging import Arena, Tables


@dataclasses.dataclass(frozen=True)
class PassConfig:
    layout: ModelLayout
    backend: Backend
    sizes: PassSizes
    checkpoint_layers: bool  # Whether the backward pass computes each layer again.
    hooks: tuple[HookSpec, ...] = ()
    hidden_states: tuple[int, ...] = ()  # The layers to read, as the user numbers them.

    @property
    def model(self) -> Model:
        return self.layout.model

    @property
    def readings(self) -> dict[int | str, tuple[int, ...]]:
        """The shape of all that is read of a token: by layer, and then by hook."""
        layers: dict[int | str, tuple[int, ...]]
        layers = dict.fromkeys(self.hidden_states, (self.model.width,))
        return layers | {x.name: x.fn.shape for x in self.hooks if not x.edits}

    @property
    def state_size(self) -> int:
        return self.model.width + sum(map(math.prod, self.readings.values()))


def activation_bytes(model: Model, dtype: DTypeLike) -> int:
    """About what one token keeps for the backward pass, if no layer is computed again."""
    # A layer keeps the input and the output of two norms, and attention's inputs and output.
    elements = 7 * model.width * len(model.layers) + 3 * sum(
        x.activation_width for x in model.costs
    )
    return elements * jnp.dtype(dtype).itemsize


def embed(
    config: PassConfig, weights: Weights, ids: Int32[Array, " tokens"], dtype: DTypeLike
) -> Hidden:
    args = config.model, config.backend, weights["embedding"], ids, dtype
    return transformer.look_up(*args, differentiable=True)


def hidden_states(
    config: PassConfig,
    this: PackedPass,
    weights: Weights,
    ids: Int32[Array, " tokens"],
    embedded: Hidden,
    hooks: tuple[HookArrays, ...],
    row: Int32[Array, " tokens"],
    differentiable: bool,
) -> Float[Array, "tokens state_size"]:
    """The head's input, followed in float32 by any `readings`. `row` is each token's in the batch.

    No later pass needs the KV, so each layer overwrites the last one's.
    """
    model, backend, sizes = config.model, config.backend, config.sizes
    slots = tuple(LayerSlot(x.pool, 0) for x in config.layout.layer_slots)
    layout = dataclasses.replace(config.layout, layer_slots=slots)
    arena, tables = _scratch_arena(config, this, embedded.dtype)
    none = zeros(sizes.sequences)
    batch_type = GroupedBatch if sizes.one_level else ForwardBatch
    batch = batch_type(this.runs, replay=none, keep=this.runs.size, lora_slot=none)
    ropes = tuple(jnp.asarray(rope.table(x, sizes.longest)) for x in transformer.ropes(model))
    ropes = lax.stop_gradient(ropes)  # In a second derivative, even a constant has a tangent.
    metadata = transformer.batch_metadata(
        layout, backend, weights, arena, tables, ropes, batch, sizes.tokens
    )
    if differentiable:
        # Padding is computed too, since unspecified rows could put NaN in a weight's gradient.
        is_real = arange(sizes.tokens) < metadata.live
        last = (arena.size // math.prod(x) - 1 for x in layout.sheet_shapes)
        sheets = tuple(jnp.where(is_real, x, next(last)) for x in metadata.token_sheets)
        live = jnp.int32(sizes.tokens)
        metadata = metadata._replace(live=live, token_sheets=sheets, tree=this.tree)
    wrap: transformer.Jit = (
        _checkpointed if differentiable and config.checkpoint_layers else transformer.no_jit
    )
    layers = transformer.bind_layers(layout, backend, wrap)
    metadata, state = transformer.first_state(model, backend, weights, metadata, ids, embedded)
    read = list(layer_indices(model, config.hidden_states).values())
    hooked = with_hooks(model, backend, layers, config.hooks, read, differentiable=differentiable)
    _, state, readings = hooked(weights, tables, metadata, arena, state, hooks, row, read)
    final = transformer.final_norm(model, backend, weights, metadata.live, state, differentiable)
    return jnp.hstack([final, *jax.tree.leaves(readings)]) if config.readings else final


def _scratch_arena(
    config: PassConfig, this: PackedPass, dtype: DTypeLike
) -> tuple[Arena, tuple[Tables, ...]]:
    """Room for one layer's KV or states, and a last sheet for the padding's KV."""
    layout, sizes = config.layout, config.sizes
    caches = [x.mixer.cache for x in config.model.layers]
    states = [x.recurrence for x in caches if isinstance(x, StateCacheSpec)]
    depth = max((kernels.state_sheets(x, 0, layout.sheet_shape, dtype) for x in states), default=0)
    # A page is so many of the arena's sheets, which make whole sheets of any pool's shape.
    stride = math.lcm(*map(math.prod, layout.sheet_shapes)) // math.prod(layout.sheet_shape)
    sheets = stride * (max(sizes.pages, ceil_div(depth * sizes.sequences, stride)) + 1)
    arena = jnp.zeros((sheets, *layout.sheet_shape), kernels.storage_dtype(dtype, config.backend))
    tables = {
        slot.pool: depth * this.runs.row[:, None]
        if isinstance(x, StateCacheSpec)
        else stride * this.page_table
        for x, slot in zip(caches, layout.layer_slots, strict=True)
    }
    return arena, tuple(tables[pool] for pool in range(len(tables)))


def _checkpointed(fn: Callable[..., PyTree], donate: tuple[int, ...] = ()) -> Callable[..., PyTree]:
    """Each layer gets a new arena, which the backward pass would otherwise have to keep."""

    @jax.checkpoint
    def with_new_arena(*args: PyTree) -> ResidualState:
        *rest, arena, state = args
        return fn(*rest, jnp.zeros_like(arena), state)[1]

    return lambda *args: (args[-2], with_new_arena(*args))
