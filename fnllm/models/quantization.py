"""Which weights `quantization="fp8"` holds in FP8, and how they get there."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

import fnllm_kernels as kernels
from fnllm.fields import one_of
from fnllm.models import mesh as meshes
from fnllm.models.spec import Weights

check = one_of(None, "fp8")

# The linear layers, the experts and a head of its own: nearly all that a step reads.
_MATRICES = "weight", "gate_up", "down", "head"


def is_quantized(node: Any) -> bool:
    return isinstance(node, kernels.Quantized)


def found_in(weights: Any) -> bool:
    return any(map(is_quantized, jax.tree.leaves(weights, is_quantized)))


def shapes(wide: Weights, quantized: bool) -> Weights:
    """From those of one device's weights in their dtype."""
    return _map(lambda x: x, _shape if quantized else None, wide)


def build(make: Callable[..., Any], *trees: Any, mesh: Mesh | None, quantized: bool) -> Weights:
    """`jax.tree.map`, which quantises each matrix before it makes the next."""

    def quantize(matrix: jax.Array) -> kernels.Quantized:
        with jax.set_mesh(None):
            return jax.block_until_ready(_on_each(mesh)({"": matrix})[""])

    return _map(make, quantize if quantized else None, *trees)


def _map(make: Callable[..., Any], quantize: Callable[..., Any] | None, *trees: Any) -> Weights:
    def one(path: Any, *leaves: Any) -> Any:
        made = make(*leaves)
        return quantize(made) if quantize and path[-1].key in _MATRICES else made

    return jax.tree.map_with_path(one, *trees)


@functools.lru_cache(256)
def _shape(matrix: jax.ShapeDtypeStruct) -> kernels.Quantized:
    return jax.eval_shape(kernels.quantize, matrix)


@functools.lru_cache(4)
def _on_each(mesh: Mesh | None) -> Callable[[Weights], Weights]:
    """Each device scales the rows of its own share. Weights come in dicts."""
    return jax.jit(meshes.on_each(mesh, functools.partial(jax.tree.map, kernels.quantize)))
