"""The formats in which `quantization` holds a model's matrices."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from fnllm.models.weight_spec import Weights
from fnllm.validation import one_of
from fnllm_kernels import fp8

Matrix = Float[Array, "*matrices outputs inputs"]


class WeightFormat(NamedTuple):
    """It applies to the weights whose spec is `quantizable`.

    Attributes:
      name: The value of `quantization`.
      container: The pytree class of a quantised matrix, which the matmul kernels must take.
      quantize: A pure function of one device's shard. Shapes and bytes follow from tracing it.
      dequantize: The values that the kernels multiply by, in the given dtype.
      bytes_per_weight: For the simulator.
    """

    name: str
    container: type
    quantize: Callable[[Matrix], PyTree]
    dequantize: Callable[[PyTree, DTypeLike], Matrix]
    bytes_per_weight: float


FORMATS = {x.name: x for x in [WeightFormat("fp8", fp8.Quantized, fp8.quantize, fp8.dequantize, 1)]}

check = one_of(None, *FORMATS)


def named(quantization: str | None) -> WeightFormat | None:
    return FORMATS.get(check("quantization", quantization))


def of_matrix(node: object) -> WeightFormat | None:
    return next((x for x in FORMATS.values() if isinstance(node, x.container)), None)


def is_quantized(node: object) -> bool:
    return of_matrix(node) is not None


def of_weights(weights: Weights) -> WeightFormat | None:
    return next(filter(None, map(of_matrix, jax.tree.leaves(weights, is_quantized))), None)
