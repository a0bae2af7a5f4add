"""Runs hooks between the layers, and reads the residual stream there. Reading changes no bit."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32, PyTree

import fnllm_kernels as kernels
from fnllm.arrays import Int
from fnllm.models import transformer
from fnllm.models.hooks import HookArrays, HookFn, HookSpec
from fnllm.models.layers.base import bind_kernel, is_looped
from fnllm.models.layers.layer import Layer, ResidualState
from fnllm.models.spec import Model
from fnllm.models.traced_function import Constants
from fnllm.models.transformer import BatchMetadata, BoundLayer, Jit, no_jit
from fnllm.models.weight_spec import Weights
from fnllm_kernels import Backend, derivatives
from fnllm_kernels.fixed_shape import isolated, map_tiles
from fnllm_kernels.paging import Arena, Tables

Stream = Float32[Array, "tokens width"]


class LayerReadings(NamedTuple):
    """For each token. They are in tuples, since a mesh takes a dict for weights."""

    hidden_states: tuple[Stream, ...] = ()  # In the order in which the layers were asked for.
    hook_outputs: tuple[Float32[Array, "tokens size"], ...] = ()  # Of the hooks that read.


class HookedLayers(NamedTuple):
    """`run_layers` with hooks, and with a way to read the stream after some of the layers."""

    layers: list[BoundLayer]
    hooks: list[tuple[HookSpec, Callable[..., PyTree]]]
    streams: dict[int, Callable[..., Stream]]

    def __call__(
        self,
        weights: Weights,
        tables: tuple[Tables, ...],
        metadata: BatchMetadata,
        arena: Arena,
        state: ResidualState,
        arrays: tuple[HookArrays, ...],
        sequence: Int32[Array, " tokens"] | None,
        wanted: Collection[int],
        keep: Callable[[Stream], PyTree] = lambda x: x,
    ) -> tuple[Arena, ResidualState, LayerReadings]:
        """`sequence` is each token's index into `arrays`. `keep` gets each stream that is read."""
        streams, outputs = {}, {}

        def after(layer: int, state: ResidualState) -> ResidualState:
            for (spec, run), own in zip(self.hooks, arrays, strict=True):
                if spec.layer == layer:
                    result = run(own, sequence, metadata.position, metadata.live, state)
                    if spec.edits:
                        state = result
                    else:
                        outputs[spec.name] = result
            if layer in wanted:
                streams[layer] = keep(self.streams[layer](metadata.live, state))
            return state

        stops = {*self.streams, *(x.layer for x, _ in self.hooks)}
        args = self.layers, weights, tables, metadata, arena, state
        arena, state = transformer.run_layers(
            *args, {i: functools.partial(after, i) for i in stops}
        )
        read = tuple(outputs[x.name] for x, _ in self.hooks if not x.edits)
        return arena, state, LayerReadings(tuple(streams[i] for i in wanted), read)


def with_hooks(
    model: Model,
    backend: Backend,
    layers: list[BoundLayer],
    hooks: tuple[HookSpec, ...],
    readable: Collection[int],
    jit: Jit = no_jit,
    differentiable: bool = False,
) -> HookedLayers:
    # A layer's last update is added by the next layer, or by the final norm.
    adders = [*model.layers[1:], model.layers[-1]]

    def bind(fn: Callable[..., PyTree], layer: int) -> Callable[..., PyTree]:
        return jit(functools.partial(fn, adders[layer], backend, differentiable))

    by_kind = {(model.layers[i], adders[i]): i for i in readable}  # Each is compiled once.
    bound = {kind: bind(_stream, i) for kind, i in by_kind.items()}
    streams = {i: bound[model.layers[i], adders[i]] for i in readable}
    runs = [(x, bind(functools.partial(_run_hook, x), x.layer)) for x in hooks]
    return HookedLayers(layers, runs, streams)


@jax.named_scope("residual_stream")
def _stream(
    adder: Layer, backend: Backend, differentiable: bool, live: Int, state: ResidualState
) -> Stream:
    return adder.add(bind_kernel(kernels.add_rms_norm, live, backend, differentiable), state)


@jax.named_scope("hook")
def _run_hook(
    spec: HookSpec,
    adder: Layer,
    backend: Backend,
    differentiable: bool,
    arrays: HookArrays,
    sequence: Int32[Array, " tokens"],
    position: Int32[Array, " tokens"],
    live: Int,
    state: ResidualState,
) -> ResidualState | Float32[Array, "tokens size"]:
    """The state that it has edited, or what it has read."""
    stream = _stream(adder, backend, differentiable, live, state)
    own = sequence if len(arrays.input) > 1 else jnp.zeros_like(sequence)
    args = arrays.constants, jnp.asarray(arrays.input), stream, position, own
    result = derivatives.constant(_map_over_tokens, spec, backend, live, *args)
    if differentiable:
        plain = jax.vmap(_of_token(spec, arrays.constants))(stream, position, args[1][own])
        result = derivatives.with_gradient_of(result, plain)
    if not spec.edits:
        return result
    if arrays.active is not None:
        result = jnp.where(arrays.active[own, None], result, stream)
    # Adding an update of zero is exact, so a token that is left alone keeps its bits.
    gain = None if state.total_gain is None else jnp.ones_like(state.total_gain)
    return state._replace(residual=result, update=jnp.zeros_like(state.update), total_gain=gain)


def _of_token(spec: HookSpec, constants: Constants) -> HookFn:
    """With a flat input and result."""

    def call(state: Array, position: Int, input: Array) -> Array:
        return spec.fn.call(constants, state, position, input.reshape(spec.input_shape)).ravel()

    return call


def _map_over_tokens(
    spec: HookSpec,
    backend: Backend,
    live: Int,
    constants: Constants,
    inputs: Float32[Array, "sequences size"],
    *by_token: Array,
) -> Float32[Array, "tokens size"]:
    def some(stream: Stream, position: Array, sequence: Array) -> Array:
        return isolated(_of_token(spec, constants), stream, position, inputs[sequence])

    if is_looped(backend):
        return kernels.map_rows(some, live, *by_token)
    return map_tiles(some, *by_token)
