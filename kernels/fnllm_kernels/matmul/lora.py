"""How the low-rank updates of one product are held."""

import math
from typing import NamedTuple

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from fnllm_kernels.quantized import Matrix

# Ranks are summed in groups of this many, as `wgmma` takes them. A slot holds whole groups, so
# neither its place nor its padding changes which terms meet.
GROUP = 16
SPAN = 64  # The ranks of all the slots fill whole tiles of so many.


class Lora(NamedTuple):
    """A token in slot `s` sees `weight + b[:, s] @ a[s]`. All of `b` must be finite."""

    a: Float[Array, "slots rank inputs"]
    b: Float[Array, "outputs slots rank"]


def lora_shapes(outputs: int, inputs: int, slots: int, rank: int, dtype: DTypeLike) -> Lora:
    """`ShapeDtypeStruct`s with room for so many slots of that rank. Fill the rest with zeros."""
    rank += -rank % GROUP
    slots += -slots % (SPAN // math.gcd(rank, SPAN))
    shapes = (slots, rank, inputs), (outputs, slots, rank)
    return Lora._make(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)


def check_lora(x: Array, weight: Matrix, lora: Lora | None, slot: Array | None) -> None:
    if lora is None:
        return
    if slot is None or slot.shape != (len(x),) or slot.dtype != "int32":
        raise ValueError(f"`lora` needs a `slot` for each of the {len(x)} tokens, in int32.")
    outputs, inputs = weight.shape
    wanted = lora_shapes(outputs, inputs, len(lora.a), lora.a.shape[1], x.dtype)
    found, expected = ([f"{y.dtype}{list(y.shape)}" for y in pair] for pair in (lora, wanted))
    if found != expected:
        raise ValueError(f"`lora` holds {found}, where `lora_shapes` gives {expected}.")
