"""Scalars and vectors in registers, with Python's operators.

A scalar or a Python number is broadcast to the vector beside it. Integers of two types meet in the
narrower one. Floats and integers never mix, except through `astype` and `view`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import overload

import numpy as np
from jax.typing import DTypeLike
from llvmlite import ir

from fnllm_kernels.native.builder import I32, builder

Binary = Callable[["Value", "Operand"], "Value"]

_FLOATS = {2: ir.HalfType(), 4: ir.FloatType()}


def llvm_type(dtype: DTypeLike, lanes: int = 1) -> ir.Type:
    dtype = np.dtype(dtype)
    bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize
    element = _FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(bits)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _operator(reverse: bool = False, **instructions: str) -> Binary:
    """`instructions` are LLVM's, by NumPy's kind of dtype."""

    def apply(self: "Value", other: "Operand") -> "Value":
        x, y = promote(other, self) if reverse else promote(self, other)
        if x.dtype.kind not in instructions:
            raise TypeError(f"{x.dtype} has none of the operations {list(instructions.values())}")
        return Value(getattr(builder(), instructions[x.dtype.kind])(x.llvm, y.llvm), x.dtype)

    return apply


def _comparison(symbol: str) -> Binary:
    def apply(self: "Value", other: "Operand") -> "Value":
        (x, y), b = promote(self, other), builder()
        of_floats = b.fcmp_unordered if symbol == "!=" else b.fcmp_ordered
        by_kind = {"f": of_floats, "i": b.icmp_signed, "u": b.icmp_unsigned}
        compare = by_kind[x.dtype.kind]
        return Value(compare(symbol, x.llvm, y.llvm), np.bool_)

    return apply


class Value:
    """Integer division truncates, so it is for operands that are not negative."""

    def __init__(self, llvm: ir.Value, dtype: DTypeLike) -> None:
        self.llvm, self.dtype = llvm, np.dtype(dtype)
        self.lanes: int = llvm.type.count if isinstance(llvm.type, ir.VectorType) else 1

    __add__ = __radd__ = _operator(f="fadd", i="add", u="add")
    __mul__ = __rmul__ = _operator(f="fmul", i="mul", u="mul")
    __sub__ = _operator(f="fsub", i="sub", u="sub")
    __rsub__ = _operator(reverse=True, f="fsub", i="sub", u="sub")
    __truediv__, __rtruediv__ = _operator(f="fdiv"), _operator(reverse=True, f="fdiv")
    __floordiv__, __rfloordiv__ = _operator(i="sdiv"), _operator(reverse=True, i="sdiv")
    __mod__ = _operator(i="srem")
    __lshift__, __rshift__ = _operator(i="shl", u="shl"), _operator(i="ashr", u="lshr")
    __and__, __or__ = _operator(i="and_", u="and_", b="and_"), _operator(i="or_", u="or_", b="or_")
    __xor__ = _operator(i="xor", u="xor", b="xor")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return self * -1

    def __invert__(self) -> "Value":
        return self ^ (True if self.dtype.kind == "b" else -1)

    def __abs__(self) -> "Value":
        return _intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known until it runs; use `when` or `where`")

    def __getitem__(self, lanes: Sequence[int]) -> "Value":
        return shuffle(self, self, lanes)

    def astype(self, dtype: DTypeLike) -> "Value":
        """To a float or between integers."""
        new, b = np.dtype(dtype), builder()
        if new.kind == "f":
            convert = {"f": b.fpext, "i": b.sitofp, "u": b.uitofp}[self.dtype.kind]
        elif new.itemsize < self.dtype.itemsize:
            convert = b.trunc
        else:
            convert = b.sext if self.dtype.kind == "i" else b.zext
        return Value(convert(self.llvm, llvm_type(new, self.lanes)), new)

    def view(self, dtype: DTypeLike) -> "Value":
        """The same bits, as another type."""
        lanes = self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize
        return Value(builder().bitcast(self.llvm, llvm_type(dtype, lanes)), dtype)

    def any(self) -> "Value":
        bits = builder().bitcast(self.llvm, ir.IntType(self.lanes))
        return Value(builder().icmp_unsigned("!=", bits, bits.type(0)), np.bool_)


Operand = Value | int | float
Index = Value | int  # A scalar integer, which Python may know already.


def full(lanes: int, x: Operand, dtype: DTypeLike | None = None) -> Value:
    """By default a Python number becomes a float32 or an int64."""
    if isinstance(x, Value):
        x = x if dtype is None or x.dtype == dtype else x.astype(dtype)
        return x if x.lanes == lanes else _vector_of([x])[[0] * lanes]
    dtype = np.dtype(dtype or {float: np.float32, int: np.int64, bool: np.bool_}[type(x)])
    if isinstance(x, float) and dtype.kind != "f":
        raise TypeError(f"{x} is no {dtype}")
    element = llvm_type(dtype)(float(x) if dtype.kind == "f" else int(x))
    return Value(element if lanes == 1 else llvm_type(dtype, lanes)([element] * lanes), dtype)


def iota(lanes: int) -> Value:
    return Value(llvm_type(np.int32, lanes)(list(range(lanes)) if lanes > 1 else 0), np.int32)


def promote(*operands: Operand) -> list[Value]:
    values = [x for x in operands if isinstance(x, Value)] or [full(1, operands[0])]
    dtypes, lanes = [x.dtype for x in values], max(x.lanes for x in values)
    if len({x.kind.replace("u", "i") for x in dtypes}) > 1:
        raise TypeError(f"cannot mix {' and '.join(map(str, dtypes))}")
    if any(x.lanes not in (1, lanes) for x in values):
        raise TypeError(f"cannot mix vectors of {[x.lanes for x in values]} lanes")
    return [full(lanes, x, min(dtypes, key=lambda x: x.itemsize)) for x in operands]


def where(condition: Value, x: Operand, y: Operand) -> Value:
    first, second = promote(x, y)
    lanes = max(condition.lanes, first.lanes)
    chosen = builder().select(condition.llvm, full(lanes, first).llvm, full(lanes, second).llvm)
    return Value(chosen, first.dtype)


def maximum(x: Operand, y: Operand) -> Value:
    """A NaN in `x` stays, and one in `y` is ignored. So it is in `minimum` and `clip`."""
    first, second = promote(x, y)
    return where(second > first, second, first)


def minimum(x: Operand, y: Operand) -> Value:
    first, second = promote(x, y)
    return where(second < first, second, first)


def clip(x: Operand, low: Operand, high: Operand) -> Value:
    return maximum(minimum(x, high), low)


@overload
def ceil_div(x: int, y: int) -> int: ...
@overload
def ceil_div(x: Index, y: Index) -> Index: ...
def ceil_div(x: Index, y: Index) -> Index:
    return (x + y - 1) // y


def fma(x: Operand, y: Operand, z: Operand) -> Value:
    """`x * y + z`, rounded once."""
    return _intrinsic("fma", *promote(x, y, z))


def sqrt(x: Value) -> Value:
    return _intrinsic("sqrt", x)


def shuffle(x: Value, y: Value, lanes: Sequence[int]) -> Value:
    """Those lanes of `x` and `y`, end to end."""
    if len(lanes) == 1:
        source, lane = (x, y)[lanes[0] // x.lanes], lanes[0] % x.lanes
        return Value(builder().extract_element(source.llvm, I32(lane)), x.dtype)
    mask = ir.VectorType(I32, len(lanes))(list(lanes))
    return Value(builder().shuffle_vector(x.llvm, y.llvm, mask), x.dtype)


def concatenate(parts: Sequence[Value]) -> Value:
    """Of scalars, or of a power of two of equal vectors."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].lanes == 1:
        return _vector_of(parts)
    low, high = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.lanes))


def reduce_lanes(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Combines the two halves of a vector, and so on until one lane is left."""
    while x.lanes > 1:
        x = combine(x[range(x.lanes // 2)], x[range(x.lanes // 2, x.lanes)])
    return x


def _vector_of(scalars: Sequence[Value]) -> Value:
    def insert(vector: ir.Value, lane: int) -> ir.Value:
        return builder().insert_element(vector, scalars[lane].llvm, I32(lane))

    empty = llvm_type(scalars[0].dtype, max(len(scalars), 2))(ir.Undefined)
    return Value(functools.reduce(insert, range(len(scalars)), empty), scalars[0].dtype)


def _intrinsic(name: str, *operands: Value) -> Value:
    first = operands[0]
    suffix = "f32" if first.lanes == 1 else f"v{first.lanes}f32"
    args = (x.llvm for x in operands)
    return Value(builder().call_named(f"llvm.{name}.{suffix}", first.llvm.type, *args), first.dtype)
