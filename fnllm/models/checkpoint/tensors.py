"""A checkpoint's tensors, in files or in memory, as floats and by the names in weight maps."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
import safetensors

from fnllm.arrays import HostOrDevice, ceil_div
from fnllm.errors import InputError, error_context
from fnllm.models.checkpoint import hub
from fnllm.validation import JsonObject, integer, show

BlockShape = tuple[int, int]

_PREFIXES = re.compile(r"^(model\.|language_model\.)+")
# When transformers saves Kimi Linear, it gives the dense MLP the name of the experts' block.
_DENSE = re.compile(r"\.block_sparse_moe(?=\.(gate|up|down)_proj\.)")
_STACKED = re.compile(r"(.*\.mlp\.experts)\.(gate_up_proj|down_proj)")
_FP8, _SCALES = "F8_E4M3", "_scale_inv"
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_DTYPES = {name: np.dtype(x) for name, x in (_FLOATS | {_FP8: jnp.float8_e4m3fn}).items()}


class Tensor(NamedTuple):
    file: Path
    name: str  # In the file.
    dtype: str
    shape: tuple[int, ...]
    offset: int  # In bytes.
    scales: "tuple[Tensor, BlockShape] | None" = None  # One for each block of an FP8 matrix.

    def check(self, shape: tuple[int, ...]) -> None:
        if self.dtype not in _FLOATS and not (self.dtype == _FP8 and self.scales):
            raise InputError(
                f"tensor {self.name} is {self.dtype}: quantised weights are supported only as "
                f"{_FP8}, with a weight{_SCALES} and a weight_block_size"
            )
        if self.scales and len(shape) < 2:
            raise InputError(f"tensor {self.name} has scales for blocks, but is no matrix")
        _check_shape(self, shape)
        if self.scales:
            scales, block = self.scales
            scales.check((*shape[:-2], *map(ceil_div, shape[-2:], block)))

    def read(self) -> np.ndarray:
        # safetensors' own reader gives NumPy no FP8.
        dtype, size = _DTYPES[self.dtype], math.prod(self.shape)
        stored = np.fromfile(self.file, dtype, size, offset=self.offset).reshape(self.shape)
        if not self.scales:
            return stored
        (scales, (height, width)), (rows, columns) = self.scales, self.shape[-2:]
        wide = scales.read().astype(np.float32).repeat(width, -1)[..., :columns]
        return stored.astype(np.float32) * wide.repeat(height, -2)[..., :rows, :]

    def part(self, expert: int, index: int, parts: int) -> "Tensor":
        """Of a tensor that has all the experts: one of an expert's equal groups of rows."""
        shape = self.shape[1] // parts, self.shape[2]
        size = math.prod(shape) * _DTYPES[self.dtype].itemsize
        return self._replace(shape=shape, offset=self.offset + (expert * parts + index) * size)


class ArrayTensor(NamedTuple):
    """A `Tensor` that is in memory, on the host or on a device."""

    name: str
    array: HostOrDevice

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def check(self, shape: tuple[int, ...]) -> None:
        _check_shape(self, shape)

    def read(self) -> HostOrDevice:
        return self.array

    def part(self, expert: int, index: int, parts: int) -> "ArrayTensor":
        rows = self.shape[1] // parts
        return self._replace(array=self.array[expert, index * rows : (index + 1) * rows])


Tensors = dict[str, Tensor]
AnyTensor = TypeVar("AnyTensor", Tensor, ArrayTensor)


def block_size(config: JsonObject) -> BlockShape | None:
    """The elements that share a scale, if the config says that the matrices are FP8."""
    key = "quantization_config"
    quantisation = config.get(key) or (config.get("text_config") or {}).get(key)
    if not quantisation:
        return None
    fields = quantisation if isinstance(quantisation, dict) else {}
    block = fields.get("weight_block_size") if fields.get("quant_method") == "fp8" else None
    if not isinstance(block, list) or len(block) != 2:
        raise InputError(
            "quantised checkpoints are supported only with the quant_method fp8 and a "
            f"weight_block_size, not {show(quantisation)}; use the unquantised one"
        )
    height, width = (integer(1, 2**16)("each of weight_block_size", x) for x in block)
    return height, width


def list_tensors(folder: Path, block: BlockShape | None) -> Tensors:
    """Reads headers alone, unless a tensor is stored twice."""
    stored: list[Tensor] = []
    for file in map(folder.joinpath, hub.weight_files(folder)):
        with error_context(f"cannot read {file}"):
            stored += _in_file(file)
    tensors = _by_name((_short_name(x.name), x) for x in stored)
    if block:
        for name in [x for x in tensors if x + _SCALES in tensors]:
            tensors[name] = tensors[name]._replace(scales=(tensors.pop(name + _SCALES), block))
    each = (
        _unstacked(name, x) if x.dtype in _FLOATS else [(name, x)] for name, x in tensors.items()
    )
    return _by_name(itertools.chain.from_iterable(each))


def list_arrays(state_dict: Mapping[str, HostOrDevice]) -> dict[str, ArrayTensor]:
    """`list_tensors` for arrays that have the names which they would be saved with."""
    each = (_unstacked(_short_name(name), ArrayTensor(name, x)) for name, x in state_dict.items())
    return dict(itertools.chain.from_iterable(each))


def _check_shape(tensor: Tensor | ArrayTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        implied = f"config.json implies {shape}"
        raise InputError(f"tensor {tensor.name} has shape {tensor.shape}, but {implied}")


def _short_name(name: str) -> str:
    return _DENSE.sub(".mlp", _PREFIXES.sub("", name))


def _by_name(pairs: Iterable[tuple[str, Tensor]]) -> Tensors:
    tensors: Tensors = {}
    for name, tensor in pairs:
        first = tensors.setdefault(name, tensor)
        if first is not tensor and not (
            {first.dtype, tensor.dtype} <= _DTYPES.keys()
            and np.array_equal(first.read(), tensor.read())
        ):
            raise InputError(
                f"tensor {name} is stored twice with different values: as {first.name} in "
                f"{first.file.name}, and as {tensor.name} in {tensor.file.name}"
            )
    return tensors


def _in_file(file: Path) -> Iterator[Tensor]:
    with safetensors.safe_open(file, "np") as checked, file.open("rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        for name in checked.keys():  # noqa: SIM118
            dtype, shape, (start, _) = (header[name][x] for x in ("dtype", "shape", "data_offsets"))
            yield Tensor(file, name, dtype, tuple(shape), opened.tell() + start)


def _unstacked(name: str, tensor: AnyTensor) -> Iterator[tuple[str, AnyTensor]]:
    """Some checkpoints have all the experts in two tensors."""
    match = _STACKED.fullmatch(name)
    if not match or len(tensor.shape) != 3:
        yield name, tensor
        return
    matrices = match[2].removesuffix("_proj").split("_")
    for expert, (i, matrix) in itertools.product(range(tensor.shape[0]), enumerate(matrices)):
        yield f"{match[1]}.{expert}.{matrix}_proj.weight", tensor.part(expert, i, len(matrices))
