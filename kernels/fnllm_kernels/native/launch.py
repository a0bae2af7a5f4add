"""Calls a kernel from JAX. It is built when a call is first traced."""

import functools
import hashlib
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike
from jaxtyping import Array, Int32, PyTree

from fnllm_kernels import native
from fnllm_kernels.native import compiler, ffi, target
from fnllm_kernels.native.refs import Ref

Signature = tuple[PyTreeDef, tuple[ffi.BufferType, ...]]


def launch(
    kernel: Callable[..., None],
    inputs: tuple[PyTree, ...],
    outputs: tuple[PyTree, ...],
    *,
    any_shape: bool = False,
    **options: Hashable,
) -> tuple[PyTree, ...]:
    """Runs `kernel(*inputs, *outputs, **options)`, with a `Ref` in place of each array.

    An output is a `ShapeDtypeStruct`, or an array to update in place. The sizes of the first axes
    are read as the kernel runs, so that one build serves every batch. The other sizes are
    constants, unless the kernel takes `any_shape`.
    """
    inputs = jax.tree.map(jnp.asarray, inputs)
    if jax.config.values["jax_debug_nans"] or jax.config.values["jax_debug_infs"]:
        outputs = jax.tree.map(_zeros_if_shape, outputs)  # JAX would look at unspecified rows too.
    arguments, results = jax.tree.leaves(inputs), jax.tree.leaves(outputs)
    updated = [i for i, x in enumerate(results) if not isinstance(x, jax.ShapeDtypeStruct)]
    signatures = _signature(inputs, any_shape), _signature(outputs, any_shape)
    call = jax.ffi.ffi_call(
        build(kernel, target.current(), *signatures, **options),
        [shaped(x.dtype, *x.shape) for x in results],
        vmap_method="sequential",
        input_output_aliases=dict(enumerate(updated, len(arguments))),
    )
    with jax.named_scope(kernel.__name__.lstrip("_")):
        flat = call(*arguments, *(results[i] for i in updated))
    return jax.tree.unflatten(signatures[1][0], flat)


def shaped(dtype: DTypeLike, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def live_count(x: Array, live: Int32[Array, ""] | None) -> Int32[Array, ""]:
    return jnp.int32(len(x)) if live is None else live


def check_shape(name: str, x: PyTree, shape: tuple[int, ...]) -> None:
    """A kernel trusts its arrays' shapes, so its caller checks them. None passes."""
    if x is not None and x.shape != shape:
        raise ValueError(f"`{name}` has shape {x.shape}, not {shape}.")


@functools.cache
def build(
    kernel: Callable[..., None],
    processor: target.Target,
    inputs: Signature,
    outputs: Signature,
    /,
    **options: Hashable,
) -> str:
    """Returns the FFI target's name. The name has the code's hash, for cached programs."""

    def body(arguments: list[Ref], results: list[Ref]) -> None:
        kernel(*inputs[0].unflatten(arguments), *outputs[0].unflatten(results), **options)

    text = str(ffi.handler_module(processor, body, inputs[1], outputs[1]))
    digest = hashlib.sha256(f"{processor}{text}".encode()).hexdigest()[:16]
    name = f"fnllm{kernel.__name__}_{digest}"
    native.load({name: compiler.compile_ir(text, processor)})
    return name


def _zeros_if_shape(x: PyTree) -> Array:
    return jnp.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x


def _signature(arrays: PyTree, any_shape: bool) -> Signature:
    def type_of(x: jax.Array) -> ffi.BufferType:
        shape = tuple(None if any_shape or not i else size for i, size in enumerate(x.shape))
        return np.dtype(x.dtype), shape

    leaves, structure = jax.tree.flatten(arrays)
    return structure, tuple(map(type_of, leaves))
