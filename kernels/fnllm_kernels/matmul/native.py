"""A task multiplies a block of rows by a few outputs' weights, read as they are stored."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from fnllm_kernels.matmul import activations
from fnllm_kernels.matmul.activations import AnyActivation
from fnllm_kernels.matmul.groups import Groups
from fnllm_kernels.matmul.lora import Lora, check_lora
from fnllm_kernels.native import functions, gemm, quantized_gemm
from fnllm_kernels.native.control import Variable, loop, parallel, when
from fnllm_kernels.native.launch import check_shape, launch, live_count, shaped
from fnllm_kernels.native.refs import ALL, Ref, Slice, copy, fill, scratch, vectors
from fnllm_kernels.native.values import Index, Value, ceil_div, minimum, where
from fnllm_kernels.quantized import BLOCK, Encoding, Matrix, Quantized

ROWS, COLUMNS = 64, 48  # Of a task's sums. They change no bit.

_OPS = activations.Ops(functions.exp, where, functions.silu, functions.gelu_tanh)

Rows = Float[Array, "tokens columns"]
MatrixRef = Any  # A `Ref`, or a `Quantized` of them.
Bias = Float[Array, " outputs"] | None


class _Epilogue(NamedTuple):
    activation: AnyActivation | None = None
    parts: int = 1  # With 2, a task's sums hold its outputs' gates and then their values.

    @property
    def width(self) -> int:
        """A task's outputs."""
        return COLUMNS // self.parts


def matmul(x: Rows, *args: Any, dtype: DTypeLike, activation: AnyActivation | None = None) -> Rows:
    return _product(x, *args, dtype=dtype, epilogue=_Epilogue(activation))[0]


def gated_matmul(x: Rows, *args: Any, activation: AnyActivation) -> Rows:
    return _product(x, *args, dtype=x.dtype, epilogue=_Epilogue(activation, 2))[0]


def gated_matmul_and_sums(x: Rows, *args: Any, activation: AnyActivation) -> tuple[Rows, ...]:
    return _product(x, *args, dtype=x.dtype, epilogue=_Epilogue(activation, 2), keeps_sums=True)


def _product(
    x: Rows,
    weight: Matrix,
    bias: Bias,
    lora: Lora | None,
    slot: Int32[Array, " tokens"] | None,
    live: Int32[Array, ""] | None,
    *,
    dtype: DTypeLike,
    epilogue: _Epilogue,
    keeps_sums: bool = False,
) -> tuple[Rows, ...]:
    check_lora(x, weight, lora, slot)
    check_shape("bias", bias, (len(weight),))
    out, live = _output(x, weight, epilogue, dtype, ndim=2), live_count(x, live)
    update = None
    if lora is not None and slot is not None:
        low = grouped_matmul(x, lora.a, Groups(slot, live, size=1, least=1), activation=None)
        update = low.astype(jnp.float32), lora.b, slot
    inputs = *_operands(x, weight, epilogue), bias, update, live
    outputs = out, shaped(dtype, len(x), len(weight)) if keeps_sums else None
    return launch(_matmul, inputs, outputs, any_shape=True, epilogue=epilogue)


def grouped_matmul(
    x: Rows,
    weights: Matrix,
    groups: Groups,
    *,
    activation: AnyActivation | None,
    bias: Float[Array, "matrices outputs"] | None = None,
    ungated: bool = False,
) -> Rows:
    """Adjacent tiles with one matrix are multiplied together. Tiles with none are skipped."""
    check_shape("x", x, (len(groups.owner) * groups.size, x.shape[1]))
    check_shape("bias", bias, weights.shape[:2])
    epilogue = _Epilogue(activation, 2 if activation and not ungated else 1)
    out = _output(x, weights, epilogue, x.dtype, ndim=3)
    owner = groups.owner if groups.size == 1 else groups.owner.repeat(groups.size)
    inputs = *_operands(x, weights, epilogue), bias, owner, groups.count * groups.size
    return launch(_grouped_matmul, inputs, (out,), any_shape=True, epilogue=epilogue)[0]


def head_matmul(
    x: Float[Array, "tokens heads columns"],
    weights: Float[Array, "heads all_rows width"],
    live: Int32[Array, ""] | None,
    *,
    rows: range,
    transposed: bool,
) -> Float[Array, "tokens heads outputs"]:
    heads, all_rows, width = weights.shape
    inputs, outputs = (len(rows), width) if transposed else (width, len(rows))
    if x.shape[1] != heads or x.shape[2] < inputs or not 0 <= rows.start < rows.stop <= all_rows:
        raise ValueError(f"Rows {rows} of {weights.shape} cannot take heads of shape {x.shape}.")
    args, out = (x.astype(jnp.float32), weights, live_count(x, live)), (len(x), heads, outputs)
    options = {"own": Slice(rows.start, len(rows)), "transposed": transposed}
    return launch(_head_matmul, args, (shaped(x.dtype, *out),), **options)[0]  # type: ignore[arg-type]


class _Columns(NamedTuple):
    """A task's outputs."""

    block: Value
    outputs: Index  # Of the whole product.
    epilogue: _Epilogue

    @property
    def own(self) -> Slice:
        first = self.block * self.epilogue.width
        return Slice(first, minimum(self.outputs - first, self.epilogue.width))

    def weight_row(self, column: Value) -> Value:
        """Columns past the last output repeat it."""
        width = self.epilogue.width
        half = where(column >= width, 1, 0)
        return half * self.outputs + minimum(
            self.own.start + column - half * width, self.outputs - 1
        )

    def multiply(self, x: Ref, weight: MatrixRef) -> Ref:
        sums = scratch(ROWS, COLUMNS).at(Slice(0, x.length))
        if isinstance(weight, Ref):
            gemm.dot_products(sums, x, lambda j: weight.at(self.weight_row(j)))
        elif weight.encoding is Encoding.FP8:
            gemm.dot_products(sums, x, lambda j: weight.values.at(self.weight_row(j)))
            for row, column, factor in self.paired(sums, weight.scale):
                row[column] *= factor  # A power of two, so it may as well come last.
        else:
            sizes = {"room": ROWS, "width": self.epilogue.width}
            quantized_gemm.dot_products(sums, x, weight, self.weight_row, **sizes)
        return sums

    def paired(self, sums: Ref, vector: Ref) -> Iterator[tuple[Ref, Slice, Value]]:
        """A loop over the sums, with the elements of a vector that has one for each weight row."""
        own = scratch(COLUMNS)
        for j in loop(COLUMNS):
            own[j] = vector[self.weight_row(j)]
        for i in loop(sums.length):
            for column in vectors(COLUMNS):
                yield sums.at(i), column, own[column]

    def add_bias(self, sums: Ref, bias: Ref | None) -> None:
        if bias is not None:
            for row, column, term in self.paired(sums, bias):
                row[column] += term

    def store(self, sums: Ref, out: Ref) -> None:
        for i in loop(sums.length):
            for j in vectors(self.own.size, gemm.DOT_LANES):
                result, activation = sums[i, j], self.epilogue.activation
                if activation and self.epilogue.parts == 2:
                    up = sums[i, j.shifted(COLUMNS // 2)]
                    result = activations.gate(activation, result, up, _OPS)
                elif activation:
                    result = activations.apply(activation, result, _OPS)
                out.at(i, self.own)[j] = result

    def store_halves(self, sums: Ref, out: Ref) -> None:
        """The gates and the values, before the activation."""
        for i in loop(sums.length):
            for j in vectors(self.own.size, gemm.DOT_LANES):
                for half in range(2):
                    own = Slice(half * self.outputs + self.own.start, self.own.size)
                    out.at(i, own)[j] = sums[i, j.shifted(half * COLUMNS // 2)]


def _matmul(
    x: Ref,
    weight: MatrixRef,
    bias: Ref | None,
    update: tuple[Ref, Ref, Ref] | None,
    live: Ref,
    out: Ref,
    kept_sums: Ref | None,
    *,
    epilogue: _Epilogue,
) -> None:
    rows, columns = _task(live, out, epilogue)
    sums = columns.multiply(x.at(rows), weight)
    if update is not None:
        low, b, slots = update
        for run, slot in _runs(slots.at(rows), b.shape[1]):
            added = columns.multiply(low.at(rows).at(run), b.at(ALL, slot))
            for i in loop(run.size):
                for j in vectors(COLUMNS):
                    sums[run.start + i, j] += added[i, j]
    columns.add_bias(sums, bias)
    columns.store(sums, out.at(rows))
    if kept_sums is not None:
        columns.store_halves(sums, kept_sums.at(rows))


def _grouped_matmul(
    x: Ref,
    weights: MatrixRef,
    bias: Ref | None,
    owners: Ref,
    live: Ref,
    out: Ref,
    *,
    epilogue: _Epilogue,
) -> None:
    rows, columns = _task(live, out, epilogue)
    for run, owner in _runs(owners.at(rows), weights.shape[0]):
        own = jax.tree.map(operator.methodcaller("at", owner), weights)
        sums = columns.multiply(x.at(rows).at(run), own)
        columns.add_bias(sums, bias and bias.at(owner))
        columns.store(sums, out.at(rows).at(run))


def _head_matmul(
    x: Ref, weights: Ref, live: Ref, out: Ref, *, own: Slice, transposed: bool
) -> None:
    tokens, outputs = minimum(live[()], x.length), out.size(2)
    head, block = parallel(x.shape[1], ceil_div(tokens, ROWS))
    rows, matrix = _block(block, tokens), weights.at(head, own)
    if transposed:
        sums = scratch(ROWS, outputs)
        for i in loop(rows.size):
            fill(sums.at(i), 0.0)
        gemm.multiply_add(sums, x.at(rows, head, Slice(0, own.size)), matrix)
        for i in loop(rows.size):
            copy(out.at(rows.start + i, head), sums.at(i))
    else:
        for index in loop(ceil_div(outputs, COLUMNS)):
            columns = _Columns(index, outputs, _Epilogue())
            sums = columns.multiply(x.at(rows, head, Slice(0, matrix.shape[1])), matrix)
            columns.store(sums, out.at(rows, head))


def _task(live: Ref, out: Ref, epilogue: _Epilogue) -> tuple[Slice, _Columns]:
    """Neighbouring tasks share their weights."""
    tokens, outputs = minimum(live[()], out.length), out.shape[1]
    column, row = parallel(ceil_div(outputs, epilogue.width), ceil_div(tokens, ROWS))
    return _block(row, tokens), _Columns(column, outputs, epilogue)


def _block(index: Value, tokens: Value) -> Slice:
    return Slice(index * ROWS, minimum(tokens - index * ROWS, ROWS))


def _runs(owners: Ref, count: Index) -> Iterator[tuple[Slice, Value]]:
    """A loop over the runs of equal `owners`, without those that are not in `range(count)`."""
    start = Variable(0)
    for i in loop(owners.length):
        owner, is_last = owners[i], i + 1 == owners.length
        with when(is_last | (owners[where(is_last, i, i + 1)] != owner)):
            with when((owner >= 0) & (owner < count)):
                yield Slice(start.value, i + 1 - start.value), owner
            start.value = i + 1


def _operands(x: Rows, weight: Matrix, epilogue: _Epilogue) -> tuple[Rows, Matrix]:
    """Zeros fill out sizes that the quantised kernel's loads do not divide. Few models have any."""
    x = x.astype(jnp.float32)
    if not isinstance(weight, Quantized):
        return x, weight
    weight.check()
    if weight.encoding is Encoding.FP8:
        return x, weight
    inputs, at_once = -x.shape[1] % BLOCK, quantized_gemm.SCALES_AT_ONCE
    outputs = at_once if weight.shape[-2] % (epilogue.parts * at_once) else 0
    scale, zero = jax.tree.map(lambda y: _pad(y, outputs), (weight.scale, weight.zero))
    return _pad(x, inputs), Quantized(_pad(weight.values, inputs), scale, zero, weight.encoding)


def _pad(x: Array, columns: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, columns)]) if columns else x


def _output(x: Rows, weight: Matrix, epilogue: _Epilogue, dtype: DTypeLike, ndim: int) -> Array:
    parts = epilogue.parts
    if len(weight.shape) != ndim or weight.shape[-1:] != x.shape[1:] or weight.shape[-2] % parts:
        raise ValueError(f"A weight of shape {weight.shape} cannot take rows of shape {x.shape}.")
    return shaped(dtype, len(x), weight.shape[-2] // parts)  # type: ignore[return-value]
