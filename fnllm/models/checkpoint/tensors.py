"""Tensors in safetensors files or in memory, which are read only when they are needed."""

import json
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
import safetensors

from fnllm.arrays import HostOrDevice
from fnllm.errors import InputError
from fnllm.models.checkpoint.stacked_experts import Place

Shape = tuple[int, ...]

FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_OTHERS = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": jnp.float8_e8m0fnu}
_OTHERS |= {"I64": np.int64, "I32": np.int32, "I8": np.int8, "U8": np.uint8}
DTYPES = {name: np.dtype(x) for name, x in (FLOATS | _OTHERS).items()}


class Tensor(Protocol):
    @property
    def name(self) -> str:
        """As it is stored."""

    @property
    def shape(self) -> Shape: ...

    def check(self, shape: Shape) -> None:
        """Raises unless `read` can give floats of that shape."""

    def read(self) -> HostOrDevice: ...

    def part(self, place: Place) -> "Tensor":
        """Of a tensor that has all the experts."""


class FileTensor(NamedTuple):
    file: Path
    name: str
    dtype: str
    stored_shape: Shape
    offset: int  # In bytes.
    transposed: bool = False
    rows: slice = slice(None)  # Those that count, once it is transposed.

    @property
    def shape(self) -> Shape:
        shape = self.stored_shape[::-1] if self.transposed else self.stored_shape
        return shape and (len(range(shape[0])[self.rows]), *shape[1:])

    def check(self, shape: Shape, dtypes: Collection[str] = FLOATS) -> None:
        if self.dtype not in dtypes:
            cause = "quantised weights need their scales, and a quantization_config in config.json"
            cause = cause if dtypes is FLOATS else f"config.json implies {' or '.join(dtypes)}"
            raise InputError(f"tensor {self.name} is {self.dtype}: {cause}")
        check_shape(self, shape)

    def read(self) -> np.ndarray:
        # safetensors' own reader gives NumPy no FP8.
        dtype, shape = DTYPES[self.dtype], self.stored_shape
        stored = np.fromfile(self.file, dtype, math.prod(shape), offset=self.offset).reshape(shape)
        return (stored.T if self.transposed else stored)[self.rows if shape else ...]

    def part(self, place: Place) -> "FileTensor":
        shape = self.stored_shape[1:]
        size = math.prod(shape) * DTYPES.get(self.dtype, np.dtype(np.uint8)).itemsize
        offset = self.offset + place.expert * size
        return self._replace(
            stored_shape=shape, offset=offset, transposed=place.transposed, rows=place.rows
        )


class ArrayTensor(NamedTuple):
    """On the host or on a device."""

    name: str
    array: HostOrDevice

    @property
    def shape(self) -> Shape:
        return self.array.shape

    def check(self, shape: Shape) -> None:
        check_shape(self, shape)

    def read(self) -> HostOrDevice:
        return self.array

    def part(self, place: Place) -> "ArrayTensor":
        expert = self.array[place.expert]
        return self._replace(array=(expert.T if place.transposed else expert)[place.rows])


def check_shape(tensor: Tensor, shape: Shape) -> None:
    if tensor.shape != shape:
        implied = f"config.json implies {shape}"
        raise InputError(f"tensor {tensor.name} has shape {tensor.shape}, but {implied}")


def in_file(file: Path) -> Iterator[FileTensor]:
    with safetensors.safe_open(file, "np") as checked, file.open("rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        for name in checked.keys():  # noqa: SIM118
            dtype, shape, (start, _) = (header[name][x] for x in ("dtype", "shape", "data_offsets"))
            yield FileTensor(file, name, dtype, tuple(shape), opened.tell() + start)
