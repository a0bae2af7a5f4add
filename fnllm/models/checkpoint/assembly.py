"""Checks a checkpoint's tensors against a model, and joins them into its weights."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fnllm.arrays import HostOrDevice
from fnllm.errors import InputError
from fnllm.models import registry
from fnllm.models.checkpoint.tensors import ArrayTensor, Tensor, list_arrays
from fnllm.models.spec import Model
from fnllm.models.weight_map import WeightSource, is_skipped
from fnllm.models.weight_spec import Weights, WeightSpec

AnyTensors = Mapping[str, Tensor | ArrayTensor]
Weight = TypeVar("Weight", np.ndarray, jax.Array)


def from_state_dict(model: Model, state_dict: Mapping[str, HostOrDevice]) -> Weights:
    """What `load` would give, in the arrays' own type and wherever they are: host or device."""
    tensors, sources = list_arrays(state_dict), registry.weight_sources(model)
    check("the trainer's model", model, tensors, sources, is_multimodal=False)

    def weight(spec: WeightSpec, source: WeightSource) -> HostOrDevice:
        first, *others = (tensors[name].array for name in source.shapes)
        if first.shape == spec.shape and source.places is None and not source.transposed:
            return first  # It is the whole weight, and needs no copy.
        dtype = functools.reduce(jnp.promote_types, (x.dtype for x in others), first.dtype)
        zeros = functools.partial(first.__array_namespace__().zeros, dtype=dtype)
        return join(tensors, source, spec.shape, zeros)

    return jax.tree.map(weight, model.unsharded.weight_specs, sources)


def check(
    holder: str, model: Model, tensors: AnyTensors, sources: Weights, is_multimodal: bool
) -> None:
    """A bad checkpoint fails before any weight is made. `holder` says what has the tensors."""
    wanted = {name: shape for x in jax.tree.leaves(sources) for name, shape in x.shapes.items()}
    unwanted = sorted(tensors.keys() - wanted.keys())
    strays = [name for name in unwanted if not is_skipped(model, name, is_multimodal)]
    # Another head comes first, since it explains a missing `lm_head`.
    stacks = ("encoder.", "decoder.") if model.encoder else "layers."
    if heads := [x for x in strays if not x.startswith(stacks)]:
        raise InputError(
            f"config.json has no place for tensor {tensors[heads[0]].name}: it is no part of a "
            "language model, and fnllm runs no other head, such as a classifier's or a value "
            "head; to run without it, save the checkpoint without it"
        )
    for name, shape in wanted.items():
        if name not in tensors:
            raise InputError(f"{holder} has no tensor {name}")
        tensors[name].check(shape)
    if strays:
        raise InputError(f"config.json has no place for tensor {tensors[strays[0]].name}")


def join(
    tensors: AnyTensors,
    source: WeightSource,
    shape: tuple[int, ...],
    zeros: Callable[[tuple[int, ...]], Weight],
    experts: np.ndarray | None = None,
) -> Weight:
    """Fills zeros with one tensor at a time. With `experts`, it reads only the tensors of those."""
    weight = zeros(shape[::-1] if source.transposed else shape)
    for name, (_, *row) in source.shapes.items():
        flat, places = weight.reshape(-1, *row), source.rows(name)
        if experts is not None and isinstance(places, slice):
            first, last = (x * len(weight) // len(flat) for x in (places.start, places.stop - 1))
            if not ((first <= experts) & (experts <= last)).any():
                continue
        if isinstance(flat, np.ndarray):
            flat[places] = tensors[name].read()
        else:
            weight = flat.at[places].set(tensors[name].read()).reshape(weight.shape)
    return weight.T if source.transposed else weight
