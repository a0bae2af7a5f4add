"""What follows from a model's `WeightSpec`s: shapes, partitions, sizes, and weights on devices."""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from fnllm.models import mesh
from fnllm.models.partition import Partition
from fnllm.models.spec import Model
from fnllm.models.weight_formats import WeightFormat
from fnllm.models.weight_spec import Weights, WeightSpec


def weight_shapes(model: Model, dtype: DTypeLike, format: WeightFormat | None = None) -> Weights:
    """One device's weights as `ShapeDtypeStruct`s."""

    def like(spec: WeightSpec) -> PyTree:
        shape = jax.ShapeDtypeStruct(spec.shard_shape, _dtype(model, spec, dtype))
        return _quantized_shape(format, shape) if format and spec.quantizable else shape

    return jax.tree.map(like, model.weight_specs)


def global_shapes(model: Model, dtype: DTypeLike, format: WeightFormat | None = None) -> Weights:
    """Of the arrays that go with the model: on a mesh, all the devices' shards end to end."""
    return mesh.global_shapes(model.mesh, weight_shapes(model, dtype, format))


def partitions(model: Model) -> Weights:
    return jax.tree.map(functools.partial(_partition, model), model.weight_specs)


def matrix_dtype(model: Model, weights: Weights) -> str | None:
    """The 16-bit type that all the matrices have, if there is one."""
    pairs = zip(*map(jax.tree.leaves, (model.weight_specs, weights)), strict=True)
    names = {x.dtype.name for spec, x in pairs if spec.is_matrix}
    return names.pop() if names in ({"bfloat16"}, {"float16"}) else None


def active_parameters(model: Model) -> int:
    """All but those of the experts that a token is not sent to."""
    idle = sum(x.idle_parameters for x in model.costs)
    return num_parameters(weight_shapes(model, "float32")) - idle


def num_parameters(shapes: PyTree) -> int:
    return sum(math.prod(x.shape) for x in jax.tree.leaves(shapes))


def nbytes(shapes: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def build(
    model: Model,
    dtype: DTypeLike,
    format: WeightFormat | None,
    make: Callable[..., Array | np.ndarray],
    *trees: Weights,
) -> Weights:
    """Puts each `make(spec, dtype, *leaves)` on the devices, and quantises it, before the next."""

    def place(spec: WeightSpec, *leaves: object) -> PyTree:
        weight = make(spec, _dtype(model, spec, dtype), *leaves)
        if model.mesh:
            weight = _partition(model, spec).device_put(weight, model.mesh)
        elif isinstance(weight, np.ndarray):  # Waiting frees the host's copy before the next.
            weight = jax.device_put(weight).block_until_ready()
        if not (format and spec.quantizable):
            return weight
        with jax.set_mesh(None):
            return jax.block_until_ready(_quantizer(format, model.mesh)({"": weight})[""])

    return jax.tree.map(place, model.weight_specs, *trees)


def dummy_weights(model: Model, dtype: DTypeLike, format: WeightFormat | None = None) -> Weights:
    """For benchmarks. They are always the same, on any mesh, before rounding."""
    draw, seeds = jax.jit(_uniform, static_argnums=(1, 2, 3, 4)), itertools.count()

    def make(spec: WeightSpec, dtype: DTypeLike) -> Array:
        centre, radius = spec.dummy or (0, (3 / spec.shape[-1]) ** 0.5)
        return draw(next(seeds), spec.shape, dtype, centre, radius)

    return build(model, dtype, format, make)


def _uniform(
    seed: int, shape: tuple[int, ...], dtype: DTypeLike, centre: float, radius: float
) -> Array:
    noise = jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -1, 1)
    return (centre + noise * radius).astype(dtype)


def _dtype(model: Model, spec: WeightSpec, dtype: DTypeLike) -> np.dtype:
    narrow = model.matrix_dtype if spec.is_matrix else None
    return np.dtype(np.float32 if spec.always_float32 else narrow or dtype)


def _partition(model: Model, spec: WeightSpec) -> Partition:
    return spec.partition or Partition.replicated(spec.shape[0], model.devices)


@functools.lru_cache(256)
def _quantized_shape(format: WeightFormat, matrix: jax.ShapeDtypeStruct) -> PyTree:
    return jax.eval_shape(format.quantize, matrix)


@functools.lru_cache(4)
def _quantizer(format: WeightFormat, devices: Mesh | None) -> Callable[[Weights], Weights]:
    """Each device quantises its own shard. `mesh.shard_map` knows weights by their dict."""
    return jax.jit(mesh.shard_map(devices, functools.partial(jax.tree.map, format.quantize)))
