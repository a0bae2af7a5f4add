"""Arrays in memory. Floats are read as float32, and rounded to the array's dtype when written.

Nothing checks an index. A kernel clips every index that comes from data, as XLA does.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from llvmlite import ir

from fnllm_kernels.fp8 import FP8
from fnllm_kernels.native import formats
from fnllm_kernels.native.builder import BYTE, I32, VOID, builder
from fnllm_kernels.native.control import loop
from fnllm_kernels.native.values import Index, Operand, Value, ceil_div, full, llvm_type

CACHE_LINE = 64


class Slice(NamedTuple):
    start: Index
    size: Index  # A load or a store needs a Python integer, which is its number of lanes.

    @property
    def lanes(self) -> int:
        assert isinstance(self.size, int)
        return self.size

    def shifted(self, by: Index) -> "Slice":
        return Slice(self.start + by, self.size)


AxisKey = Index | Slice | slice
Key = AxisKey | tuple[AxisKey, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Ref:
    """`ref[i, j]` is a scalar and `ref[i, Slice(j, 8)]` a vector. The last axis is contiguous."""

    pointer: ir.Value
    dtype: np.dtype
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]  # In elements.

    @classmethod
    def dense(cls, pointer: ir.Value, dtype: DTypeLike, *shape: Index) -> Self:
        strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))  # type: ignore[arg-type]
        return cls(pointer, np.dtype(dtype), shape, strides)

    @property
    def length(self) -> Index:
        return self.shape[0]

    def size(self, axis: int) -> int:
        """Of an axis whose size is a constant of the kernel."""
        size = self.shape[axis]
        assert isinstance(size, int)
        return size

    def at(self, *key: AxisKey) -> "Ref":
        """A part of the array. An index drops an axis, and `ALL` keeps one whole."""
        offset: Index = 0
        axes = []
        for item, size, stride in zip(key, self.shape[: len(key)], self.strides, strict=False):
            item = Slice(0, size) if isinstance(item, slice) else item
            offset += (item.start if isinstance(item, Slice) else item) * stride
            axes += [(item.size, stride)] if isinstance(item, Slice) else []
        axes += zip(self.shape[len(key) :], self.strides[len(key) :], strict=True)
        element = ir.IntType(8 * self.dtype.itemsize)
        pointer = builder().gep(self.pointer, [full(1, offset).llvm], source_etype=element)
        return Ref(pointer, self.dtype, tuple(x for x, _ in axes), tuple(x for _, x in axes))

    def view(self, dtype: DTypeLike, *shape: Index) -> "Ref":
        """The bytes from its first on, as another array."""
        return Ref.dense(self.pointer, dtype, *shape)

    def __getitem__(self, key: Key) -> Value:
        part, lanes, stored = self._access(key)
        x = Value(builder().load(part.pointer, typ=llvm_type(stored, lanes), align=1), stored)
        if jnp.issubdtype(self.dtype, jnp.floating):
            return x if stored == np.float32 else formats.decode(x, self.dtype)
        if self.dtype == np.bool_:
            return x != 0
        return x.astype(np.int64) if self.dtype == np.int32 and lanes == 1 else x

    def __setitem__(self, key: Key, x: Operand) -> None:
        part, lanes, stored = self._access(key)
        if jnp.issubdtype(self.dtype, jnp.floating) and stored != np.float32:
            x = formats.encode(full(lanes, x, np.float32), self.dtype)
        builder().store(full(lanes, x, stored).llvm, part.pointer, align=1)

    def prefetch(self) -> None:
        """Of the first cache line, into L2. It never faults, so it may lie past an array's end."""
        builder().call_named("llvm.prefetch.p0", VOID, self.pointer, I32(0), I32(2), I32(1))

    def _access(self, key: Key) -> tuple["Ref", int, np.dtype]:
        part = self.at(*key) if type(key) is tuple else self.at(key)  # type: ignore[arg-type]
        if part.strides not in ((), (1,)):
            raise TypeError("only a scalar or a slice of the last axis fits in a register")
        is_raw = self.dtype.itemsize < 4
        stored = np.dtype(f"u{self.dtype.itemsize}") if is_raw else self.dtype
        return part, part.size(0) if part.shape else 1, stored


ALL = slice(None)


def as_floats(arena: Ref) -> Ref:
    """An arena may hold the bits of bfloat16 or FP8 as unsigned integers."""
    floats = {"uint16": jnp.bfloat16, "uint8": FP8}.get(arena.dtype.name, arena.dtype)
    return dataclasses.replace(arena, dtype=np.dtype(floats))


def choose(condition: Value, x: Ref, y: Ref) -> Ref:
    """One of two arrays of the same layout."""
    return dataclasses.replace(x, pointer=builder().select(condition.llvm, x.pointer, y.pointer))


def scratch(*shape: int, dtype: DTypeLike = np.float32) -> Ref:
    """Memory of the task's own, which starts out undefined."""
    b, size = builder(), math.prod(shape) * np.dtype(dtype).itemsize
    pointer = b.gep(b.function.args[2], [full(1, b.scratch_bytes).llvm], source_etype=BYTE)
    b.scratch_bytes += ceil_div(size, CACHE_LINE) * CACHE_LINE
    return Ref.dense(pointer, dtype, *shape)


def vectors(size: Index, lanes: int | None = None) -> Iterator[Slice]:
    """A loop over slices that cover `range(size)`. By default each fills a register."""
    lanes = lanes or builder().target.lanes
    whole = size // lanes * lanes
    for start in loop(0, whole, lanes):
        yield Slice(start, lanes)
    for start in loop(whole, size):
        yield Slice(start, 1)


def fill(vector: Ref, x: Operand) -> None:
    for i in vectors(vector.length):
        vector[i] = x


def copy(destination: Ref, source: Ref) -> None:
    for i in vectors(destination.length):
        destination[i] = source[i]
