"""Checks a checkpoint's tensors against a model, and joins them into its weights."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fnllm.arrays import HostOrDevice
from fnllm.errors import InputError
from fnllm.models import registry
from fnllm.models.checkpoint import names
from fnllm.models.checkpoint.names import Tensors
from fnllm.models.checkpoint.quantized_tensors import QuantizedTensor
from fnllm.models.spec import Model
from fnllm.models.weight_formats import Codes, StoredFormat
from fnllm.models.weight_map import Places, WeightSource, is_skipped
from fnllm.models.weight_spec import Weights, WeightSpec

Weight = TypeVar("Weight", np.ndarray, jax.Array)


def from_state_dict(model: Model, state_dict: Mapping[str, HostOrDevice]) -> Weights:
    """What `load` would give, in the arrays' own type and wherever they are: host or device."""
    tensors = names.list_arrays(state_dict, registry.get(model.family))
    sources = registry.weight_sources(model)
    check("the trainer's model", model, tensors, sources, is_multimodal=False)

    def weight(spec: WeightSpec, source: WeightSource) -> HostOrDevice:
        first, *others = (tensors[name].read() for name in source.shapes)
        if first.shape == spec.shape and source.places is None and not source.transposed:
            return first  # It is the whole weight, and needs no copy.
        dtype = functools.reduce(jnp.promote_types, (x.dtype for x in others), first.dtype)
        zeros = functools.partial(first.__array_namespace__().zeros, dtype=dtype)
        return join(tensors, source, spec.shape, zeros)

    return jax.tree.map(weight, model.unsharded.weight_specs, sources)


def check(
    holder: str, model: Model, tensors: Tensors, sources: Weights, is_multimodal: bool
) -> None:
    """A bad checkpoint fails before any weight is made. `holder` says what has the tensors."""
    wanted = {name: shape for x in jax.tree.leaves(sources) for name, shape in x.shapes.items()}
    unwanted = sorted(tensors.keys() - wanted.keys())
    strays = [
        name
        for name in unwanted
        if not (is_skipped(model, name, is_multimodal) or _is_empty_bias(tensors, name))
    ]
    # Another head comes first, since it explains a missing `lm_head`.
    stacks = {name.partition(".")[0] for name in wanted if name.count(".") > 1}
    if heads := [x for x in strays if x.partition(".")[0] not in stacks]:
        raise InputError(
            f"config.json has no place for tensor {tensors[heads[0]].name}: fnllm runs no other "
            "head than the one that architectures names, which may be a language model's or a "
            "sequence classifier's; to run without it, save the checkpoint without it"
        )
    for name, shape in wanted.items():
        if name not in tensors:
            raise InputError(f"{holder} has no tensor {name}")
        tensors[name].check(shape)
    if strays:
        raise InputError(f"config.json has no place for tensor {tensors[strays[0]].name}")


def join(
    tensors: Tensors,
    source: WeightSource,
    shape: tuple[int, ...],
    zeros: Callable[[tuple[int, ...]], Weight],
    experts: np.ndarray | None = None,
) -> Weight:
    """Fills zeros with one tensor at a time. With `experts`, it reads only the tensors of those."""
    weight = zeros(shape[::-1] if source.transposed else shape)
    for name, places in _places(source, shape, experts):
        flat = weight.reshape(-1, *source.shapes[name][1:])
        if isinstance(flat, np.ndarray):
            flat[places] = tensors[name].read()
        else:
            weight = flat.at[places].set(tensors[name].read()).reshape(weight.shape)
    return weight.T if source.transposed else weight


def join_codes(
    tensors: Tensors,
    source: WeightSource,
    shape: tuple[int, ...],
    format: StoredFormat,
    experts: np.ndarray | None = None,
) -> Codes:
    """`join` for quantised tensors of one format. Each row takes its scales with it."""
    weight = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), format.shapes(shape))
    for name, places in _places(source, shape, experts):
        tensor = tensors[name]
        assert isinstance(tensor, QuantizedTensor)
        for whole, part in zip(*map(jax.tree.leaves, (weight, tensor.read_codes())), strict=True):
            whole.reshape(-1, whole.shape[-1])[places] = part
    return weight


def _places(
    source: WeightSource, shape: tuple[int, ...], experts: np.ndarray | None
) -> Iterator[tuple[str, slice | Places]]:
    for name, (_, *row) in source.shapes.items():
        places = source.rows(name)
        if experts is not None and isinstance(places, slice):
            each = math.prod(shape[1:]) // math.prod(row)  # An expert's rows.
            if not ((places.start // each <= experts) & (experts * each < places.stop)).any():
                continue
        yield name, places


def _is_empty_bias(tensors: Tensors, name: str) -> bool:
    """AutoGPTQ gives zeros for a bias to the layers that have none."""
    matrix = tensors.get(name.removesuffix(".bias") + ".weight")
    if not isinstance(matrix, QuantizedTensor):
        return False
    tensors[name].check(matrix.shape[:1])
    return not tensors[name].read().any()
