"""What follows from a model's `WeightSpec`s: shapes, partitions, sizes, and weights on devices."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from fnllm.models import mesh
from fnllm.models.partition import Partition
from fnllm.models.spec import Model
from fnllm.models.weight_formats import (
    FORMATS,
    Codes,
    StoredFormat,
    WeightFormat,
    is_quantized,
    named,
)
from fnllm.models.weight_spec import Weights, WeightSpec, path_of
from fnllm_kernels import Encoding, pack


class _Cut(NamedTuple):
    """How a checkpoint's quantised matrix lies on each device."""

    format: StoredFormat
    groups: Partition | None  # Of its scales and zero points, if the matrix's will not do.


def weight_shapes(model: Model, dtype: DTypeLike, format: WeightFormat | None = None) -> Weights:
    """One device's weights as `ShapeDtypeStruct`s."""

    def like(spec: WeightSpec, stored: StoredFormat | None) -> PyTree:
        if stored and (cut := _cut(spec, stored)):
            return _packed_shape(cut.format, spec.shard_shape)
        shape = jax.ShapeDtypeStruct(
            spec.shard_shape, dtype if stored else _dtype(model, spec, dtype)
        )
        own = _format_of(model, spec, format)
        return _quantized_shape(own, shape) if own else shape

    return jax.tree.map(like, model.weight_specs, stored_formats(model))


def global_shapes(model: Model, dtype: DTypeLike, format: WeightFormat | None = None) -> Weights:
    """Of the arrays that go with the model: on a mesh, all the devices' shards end to end."""
    return mesh.global_shapes(model.mesh, weight_shapes(model, dtype, format))


def partitions(model: Model) -> Weights:
    return jax.tree.map(functools.partial(_partition, model), model.weight_specs)


def stored_formats(model: Model) -> Weights:
    """For each weight, its `StoredFormat` or None."""
    by_path = dict(model.stored_formats)
    return jax.tree.map_with_path(
        lambda keys, _: by_path.get(path_of(keys)) if by_path else None, model.weight_specs
    )


def in_floats(model: Model) -> Model:
    """The model with no `stored_formats`."""
    if not model.stored_formats:
        return model
    return dataclasses.replace(model.unsharded, stored_formats=()).on_mesh(model.mesh)


def float_matrices(model: Model, tree: Weights) -> list[PyTree]:
    """Of a tree like the weights, what it has for those to which `matrix_dtype` applies."""
    chosen = jax.tree.map(
        lambda spec, stored, x: x if spec.is_matrix and not stored else None,
        *(model.weight_specs, stored_formats(model), tree),
    )
    return jax.tree.leaves(chosen)


def matrix_dtype(model: Model, weights: Weights) -> str | None:
    """The 16-bit type that all the matrices have, if there is one."""
    names = {x.dtype.name for x in float_matrices(model, weights)}
    return names.pop() if names in ({"bfloat16"}, {"float16"}) else None


def active_parameters(model: Model) -> int:
    """All but those of the experts that a token is not sent to."""
    idle = sum(x.idle_parameters for x in model.costs)
    return num_parameters(weight_shapes(model, "float32")) - idle


def num_parameters(shapes: PyTree) -> int:
    return sum(math.prod(x.shape) for x in jax.tree.leaves(shapes, is_quantized))


def nbytes(shapes: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def build(
    model: Model,
    dtype: DTypeLike,
    format: WeightFormat | None,
    make: Callable[..., Array | np.ndarray | Codes],
    *trees: Weights,
) -> Weights:
    """Puts each `make(spec, held_as, *leaves)` on the devices, and quantises it, before the next.

    `held_as` is a dtype, or a `StoredFormat`, for which `make` gives `Codes`.
    """

    def place(spec: WeightSpec, stored: StoredFormat | None, *leaves: object) -> PyTree:
        made = make(spec, stored or _dtype(model, spec, dtype), *leaves)
        if isinstance(made, Codes):
            assert stored
            return from_codes(model, spec, stored, made, dtype)
        weight = _device_put(model, _partition(model, spec), made)
        own = _format_of(model, spec, format)
        return _on_each_device(model, own.quantize, weight) if own else weight

    return jax.tree.map(place, model.weight_specs, stored_formats(model), *trees)


def from_codes(
    model: Model, spec: WeightSpec, stored: StoredFormat, whole: Codes, dtype: DTypeLike
) -> PyTree:
    """A matrix on its devices. It is widened to `dtype` if the kernels cannot take its shards."""
    rows = _partition(model, spec)
    if not (cut := _cut(spec, stored)):
        return _device_put(model, rows, whole.dequantized(stored.encoding).astype(dtype))
    by_group = functools.partial(_device_put, model, cut.groups or rows)
    shards = Codes(_device_put(model, rows, whole.codes), *jax.tree.map(by_group, whole[1:]))
    return _on_each_device(model, _packer(stored.encoding), shards)


def dummy_weights(model: Model, dtype: DTypeLike, format: WeightFormat | None = None) -> Weights:
    """For benchmarks. They are always the same, on any mesh, before rounding."""
    draw, numbers = jax.jit(_uniform, static_argnums=(1, 2, 3, 4)), itertools.count()
    seeds = model.own(jax.tree.map(lambda _: next(numbers), model.whole.weight_specs))

    def make(spec: WeightSpec, held_as: np.dtype | StoredFormat, seed: int) -> Array | Codes:
        centre, radius = spec.dummy or (0, (3 / spec.shape[-1]) ** 0.5)
        if not isinstance(held_as, StoredFormat):
            return draw(seed, spec.shape, held_as, centre, radius)
        like = held_as.shapes(spec.shape)
        # The codes of E2M1 are bits, which stand for numbers as large as 6.
        codes = draw(
            seed, spec.shape, like.codes.dtype, 8 * (held_as.encoding is Encoding.E2M1), 7.9
        )
        scale = np.full(like.scale.shape, 2.0 ** round(math.log2(radius / 7)), like.scale.dtype)
        return Codes(codes, scale, np.zeros(scale.shape, np.int8) if held_as.has_zeros else None)

    return build(model, dtype, format, make, seeds)


def _uniform(
    seed: int, shape: tuple[int, ...], dtype: DTypeLike, centre: float, radius: float
) -> Array:
    noise = jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -1, 1)
    return (centre + noise * radius).astype(dtype)


def _dtype(model: Model, spec: WeightSpec, dtype: DTypeLike) -> np.dtype:
    narrow = model.matrix_dtype if spec.is_matrix else None
    return np.dtype(np.float32 if spec.always_float32 else narrow or dtype)


def _format_of(model: Model, spec: WeightSpec, format: WeightFormat | None) -> WeightFormat | None:
    """Integers hold the LM head in 8 bits, even a tied one: it is much of a small model's step."""
    is_head = model.generates and spec is model.weight_specs.get(model.head_name)
    if format and is_head and format.encoding.is_integer:
        return FORMATS["int8"]
    return (format or named(spec.default_format)) if spec.quantizable else None


def _partition(model: Model, spec: WeightSpec) -> Partition:
    return spec.partition or Partition.replicated(spec.shape[0], model.devices)


@functools.lru_cache(256)
def _quantized_shape(format: WeightFormat, matrix: jax.ShapeDtypeStruct) -> PyTree:
    return jax.eval_shape(format.quantize, matrix)


@functools.lru_cache(256)
def _packed_shape(format: StoredFormat, shape: tuple[int, ...]) -> PyTree:
    return jax.eval_shape(_packer(format.encoding), format.shapes(shape))


@functools.cache
def _packer(encoding: Encoding) -> Callable[[Codes], PyTree]:
    return lambda codes: pack(encoding, *codes)


def _cut(spec: WeightSpec, stored: StoredFormat) -> _Cut | None:
    """Where devices split a group, each has smaller ones. None if the kernels cannot take those."""
    if not spec.partition or spec.partition.axis < len(spec.shape) - 1:
        return _Cut(stored, None)
    groups = spec.partition.indices // stored.group  # `PADDING` stays so.
    starts = 1 + np.flatnonzero(np.diff(groups).any(axis=0))
    format = dataclasses.replace(stored, group=math.gcd(groups.shape[1], *starts))
    by_group = Partition(spec.partition.axis, groups[:, :: format.group])
    return _Cut(format, by_group) if format.fits(groups.shape[1]) else None


def _device_put(model: Model, partition: Partition, weight: Array | np.ndarray) -> Array:
    if model.mesh:
        return partition.device_put(weight, model.mesh)
    if isinstance(weight, np.ndarray) or model.device:
        # Waiting frees the other copy before the next.
        return jax.device_put(weight, model.device).block_until_ready()
    return weight


def _on_each_device(model: Model, fn: Callable[[PyTree], PyTree], shards: PyTree) -> PyTree:
    with jax.set_mesh(None):
        return jax.block_until_ready(_mapped(fn, model.mesh)({"": shards})[""])


@functools.lru_cache(8)
def _mapped(fn: Callable[[PyTree], PyTree], devices: Mesh | None) -> Callable[[Weights], Weights]:
    """`mesh.shard_map` knows weights by their dict."""
    return jax.jit(mesh.shard_map(devices, lambda x: {"": fn(x[""])}))
