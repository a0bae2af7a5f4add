"""The formats of quantised matrices: those that `quantization` makes, and those of checkpoints."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int8, Shaped

from fnllm.arrays import HostOrDevice
from fnllm.errors import InputError
from fnllm.models.weight_spec import Weights
from fnllm.validation import one_of
from fnllm_kernels import Encoding, Quantized, quantized

AS_STORED, WIDENED = "auto", "none"  # Values of `quantization` that make no format of their own.


class WeightFormat(NamedTuple):
    """What the weights whose spec is `quantizable` are rounded to, as they load.

    Attributes:
      name: The value of `quantization`.
      bytes_per_weight: For the simulator.
    """

    name: str
    encoding: Encoding
    bytes_per_weight: float

    def quantize(self, shard: Float[Array, "*matrices outputs inputs"]) -> Quantized:
        """A pure function of one device's shard. Shapes and bytes follow from tracing it."""
        if self.encoding.bits == 4 and shard.shape[-1] % quantized.BLOCK:
            raise InputError(
                f"quantization {self.name} needs each matrix's inputs, on each device, to be a "
                f"multiple of {quantized.BLOCK}, but one has {shard.shape[-1]}; use int8"
            )
        return quantized.quantize(shard, self.encoding)


@dataclasses.dataclass(frozen=True)
class StoredFormat:
    """Of a matrix that is held with a checkpoint's own codes, scales and zero points."""

    encoding: Encoding
    group: int  # The adjacent inputs that share a scale.
    scale_dtype: str
    has_zeros: bool

    def fits(self, inputs: int) -> bool:
        """Whether the kernels take rows of so many inputs."""
        return not self.group % quantized.BLOCK or (self.group, self.encoding.bits) == (inputs, 8)

    def shapes(self, shape: tuple[int, ...]) -> "Codes":
        """The `ShapeDtypeStruct`s of a matrix of that shape."""
        like: Any = jax.ShapeDtypeStruct
        groups = *shape[:-1], shape[-1] // self.group
        codes = like(shape, self.encoding.dtype if self.encoding.bits == 8 else np.int8)
        return Codes(
            codes, like(groups, self.scale_dtype), like(groups, np.int8) if self.has_zeros else None
        )


class Codes(NamedTuple):
    """A quantised matrix before it is packed, which can be joined and cut like any other."""

    codes: Shaped[HostOrDevice, "*matrices outputs inputs"]
    scale: Float[HostOrDevice, "*matrices outputs groups"]
    zero: Int8[HostOrDevice, "*matrices outputs groups"] | None

    def dequantized(self, encoding: Encoding) -> Float[np.ndarray, "*matrices outputs inputs"]:
        """In float32, on the host. Unlike the kernels, it takes groups of any size."""
        codes = np.asarray(self.codes).reshape(*self.scale.shape, -1)
        is_e2m1 = encoding is Encoding.E2M1
        wide = np.array(quantized.E2M1_VALUES, "f")[codes] if is_e2m1 else codes.astype(np.float32)
        if self.zero is not None:
            wide -= np.asarray(self.zero)[..., None]
        wide *= np.asarray(self.scale, np.float32)[..., None]
        return wide.reshape(self.codes.shape)


FORMATS = {
    x.name: x
    for x in [
        WeightFormat("fp8", Encoding.FP8, 1),
        WeightFormat("int8", Encoding.INT8, 1 + 2 / quantized.GROUP),
        WeightFormat("int4", Encoding.INT4, 0.5 + 3 / quantized.GROUP),
    ]
}

check = one_of(None, AS_STORED, WIDENED, *FORMATS)


def named(quantization: str | None) -> WeightFormat | None:
    return FORMATS.get(check("quantization", quantization))


def is_quantized(node: object) -> bool:
    return isinstance(node, Quantized)


def any_quantized(weights: Weights) -> bool:
    return any(map(is_quantized, jax.tree.leaves(weights, is_quantized)))


def of_matrix(node: object) -> WeightFormat | None:
    """Of one that `quantization` has made."""
    return FORMATS.get(node.encoding) if isinstance(node, Quantized) else None


def of_weights(weights: Weights) -> WeightFormat | None:
    """The narrowest, since the LM head may be wider than the other matrices."""
    formats = filter(None, map(of_matrix, jax.tree.leaves(weights, is_quantized)))
    return min(formats, key=lambda x: x.bytes_per_weight, default=None)
