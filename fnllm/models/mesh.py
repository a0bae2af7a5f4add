"""Arrays on a mesh of devices, and what the devices compute together.

Each device runs the program of its own shard of the model. There are three kinds of array:

- weights, which always come in dicts, are the devices' shards end to end along the first axis;
- the arena and its pages, which alone have five axes, are sharded along the axis of heads;
- everything else is replicated.
"""

import functools
from collections.abc import Callable, Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding
from jaxtyping import Array, Float, PyTree

from fnllm.arrays import Int
from fnllm.errors import InputError
from fnllm.validation import show
from fnllm_kernels import round_to

AXIS = "fnllm"
WEIGHTS, KV_CACHE, REPLICATED = _SPECS = (
    PartitionSpec(AXIS),
    PartitionSpec(None, None, AXIS),
    PartitionSpec(),
)
Device: TypeAlias = jax.Device  # type: ignore[valid-type]
Place: TypeAlias = Mesh | Device
FEW_TOKENS = 32  # For so many, one exchange is quicker than two that move less.


def check(name: str, value: object) -> Mesh:
    """A user's mesh as a line of the same devices, whatever its axes."""
    if not isinstance(value, Mesh) or value.empty:
        raise InputError(f"{name} must be a jax.sharding.Mesh, not {show(value)}")
    if not value.local_devices:
        raise InputError(f"{name} has no device of this process")
    return Mesh(value.devices.ravel(), (AXIS,))


def of_size(devices: int) -> Mesh:
    """This process's first devices if it has enough, or else the first of all."""
    visible = jax.local_devices() if devices <= jax.local_device_count() else jax.devices()
    if devices > len(visible):
        raise InputError(
            f"tensor_parallel_size is {devices}, but JAX has {len(visible)} {visible[0].platform} "
            "device(s); for several hosts, give --coordinator_address, or call "
            "jax.distributed.initialize() first"
        )
    return check(f"the mesh of the first {devices} devices", Mesh(visible[:devices], (AXIS,)))


def of_pipeline(stages: int, each: int, given: Mesh | None) -> tuple[Mesh, ...]:
    """Each stage's devices: of those `given`, or else as in `of_size`.

    If there are too few, neighbouring stages share theirs.
    """
    visible = jax.local_devices() if stages * each <= jax.local_device_count() else jax.devices()
    visible = list(given.devices) if given else visible
    groups = min(stages, len(visible) // each)
    if not groups:
        return (of_size(each),) * stages  # It raises the error about too few devices.
    starts = (rank * groups // stages * each for rank in range(stages))
    meshes = tuple(Mesh(visible[i : i + each], (AXIS,)) for i in starts)
    check(f"the pipeline's mesh of the first {groups * each} devices", union(meshes))
    return meshes


def union(meshes: Iterable[Mesh]) -> Mesh:
    return Mesh(list(dict.fromkeys(x for mesh in meshes for x in mesh.devices)), (AXIS,))


def mesh_or_device(mesh: Mesh | None) -> Place:
    """Where a model runs."""
    return mesh or jax.local_devices()[0]


def first_device(mesh: Mesh | None) -> Device:
    """The first device that this process has, of the mesh if there is one."""
    return (mesh.local_devices if mesh else jax.local_devices())[0]


def with_shardings(place: Place, tree: PyTree) -> PyTree:
    """The arrays' `ShapeDtypeStruct`s, with the shardings that they have on a mesh or a device."""

    def like(x: Array, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        if isinstance(place, Mesh):
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(place, spec))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=make_single_device_sharding(place))

    return jax.tree.map(like, tree, _specs(tree))


def global_shapes(mesh: Mesh | None, shapes: PyTree) -> PyTree:
    """From the shapes of one device's weights to those of all."""
    if mesh is None:
        return shapes

    def whole(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = mesh.size * x.shape[0], *x.shape[1:]
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=NamedSharding(mesh, WEIGHTS))

    return jax.tree.map(whole, shapes)


def shard_map(mesh: Mesh | None, fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Makes a function of one device's arrays a function of the mesh's."""

    def on_all(*args: PyTree) -> PyTree:
        out_layout: list[PyTree] = []

        def by_kind(*args: PyTree) -> tuple[list[Array], ...]:
            """`shard_map` wants the results' specs before it traces, so they go in three lists."""
            leaves, tree = jax.tree.flatten(out := fn(*args))
            out_layout[:] = tree, (specs := jax.tree.leaves(_specs(out)))
            return tuple([x for x, y in zip(leaves, specs, strict=True) if y == z] for z in _SPECS)

        lists = jax.shard_map(
            by_kind, mesh=mesh, in_specs=_specs(args), out_specs=_SPECS, check_vma=False
        )(*args)
        tree, specs = out_layout
        return tree.unflatten([lists[_SPECS.index(spec)].pop(0) for spec in specs])

    return fn if mesh is None else on_all


def axis_index(devices: int) -> Int | int:
    return lax.axis_index(AXIS) if devices > 1 else 0


def all_reduce(x: Float[Array, "tokens width"], devices: int) -> Float[Array, "tokens width"]:
    """The sum over devices, from the first to the last in float32.

    An all-reduce picks its order by size and topology. So the exchanges here only move data.
    """
    if devices == 1:
        return x

    def add(terms: Array) -> Array:
        return round_to(functools.reduce(jnp.add, terms.astype(jnp.float32)), x.dtype)

    if len(x) <= FEW_TOKENS or len(x) % devices:
        return add(lax.all_gather(x, AXIS))
    terms = lax.all_to_all(x.reshape(devices, -1, x.shape[1]), AXIS, 0, 0)
    return lax.all_gather(add(terms), AXIS, tiled=True)


def all_gather(x: Float[Array, "tokens n"], devices: int) -> Float[Array, "tokens devices*n"]:
    return lax.all_gather(x, AXIS, axis=1, tiled=True) if devices > 1 else x


def on_device_group(
    fn: Callable[..., Array], group_size: int, *columns: Float[Array, "tokens n"]
) -> Array:
    """This device's columns of `fn`, which takes those of so many neighbours side by side."""
    groups, n = np.arange(lax.axis_size(AXIS)).reshape(-1, group_size).tolist(), columns[0].shape[1]
    gather = functools.partial(lax.all_gather, axis_index_groups=groups, axis=1, tiled=True)
    joined = (gather(x, AXIS) for x in columns)
    return lax.dynamic_slice_in_dim(fn(*joined), lax.axis_index(AXIS) % group_size * n, n, axis=1)


def _specs(tree: PyTree) -> PyTree:
    def spec(node: PyTree) -> PyTree:
        if isinstance(node, dict):
            return jax.tree.map(lambda _: WEIGHTS, node)
        return KV_CACHE if getattr(node, "ndim", 0) == 5 else REPLICATED

    return jax.tree.map(spec, tree, is_leaf=lambda node: isinstance(node, dict))
