"""The tensors in which each library stores a quantised matrix: its codes, scales and zeros."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np

from fnllm.arrays import ceil_div
from fnllm.errors import InputError
from fnllm.models.checkpoint.quantization_config import QuantizationConfig, Scheme
from fnllm.models.checkpoint.stacked_experts import Place
from fnllm.models.checkpoint.tensors import DTYPES, FLOATS, FileTensor, Shape, Tensor, check_shape
from fnllm.models.weight_formats import Codes, StoredFormat

# For each of a matrix's tensors: the dtypes that it may have, and its shape.
Layouts = dict[str, tuple[tuple[str, ...], Shape]]

_SCALES, _WORDS = (*FLOATS, "F8_E8M0"), ("I32",)
# fnllm rounds neither activations nor, by a checkpoint's scales, keys and values.
_OF_ACTIVATIONS = re.compile(r".*[._](input|output|activation|q|k|v|kv)_(scale|zero_point)")


@dataclasses.dataclass(frozen=True)
class QuantizedTensor:
    """A matrix, or a stack of experts, whose codes take a byte each. Subclasses pack theirs."""

    # The ends of its tensors' names, with the codes first.
    SUFFIXES: ClassVar[dict[str, tuple[str, ...]]] = {
        "codes": ("",),
        "scale": ("_scale_inv", "_scale"),
        "zero": ("_zero_point",),
        "groups": ("_g_idx",),
    }
    ENDING: ClassVar[str] = ""  # What the matrix's name has in place of such an end.

    stored: Mapping[str, FileTensor]
    scheme: Scheme
    place: Place | None = None

    @property
    def name(self) -> str:
        return self.stored["codes"].name

    @property
    def shape(self) -> Shape:
        shape = self._stored_shape()
        return (len(range(shape[-2])[self.place.rows]), shape[-1]) if self.place else shape

    @property
    def format(self) -> StoredFormat:
        scale = DTYPES[self.stored["scale"].dtype]
        is_narrow = scale.itemsize <= 2  # bfloat16 holds any power of two.
        dtype = "float16" if scale == np.float16 else "bfloat16" if is_narrow else "float32"
        return format_of(self.scheme, self.shape[-1], dtype)

    def check(self, shape: Shape) -> None:
        if len(self._stored_shape()) < 2:
            raise InputError(f"tensor {self.name} has scales, but is no matrix")
        check_shape(self, shape)
        layouts = self._layouts()
        if "zero" in self.stored.keys() - layouts.keys() and self.stored["zero"].read().any():
            raise self._zeros_error()
        for role in layouts.keys() - self.stored.keys() - {"groups"}:
            raise InputError(f"tensor {self.name} has no {self.SUFFIXES[role][0].strip('._')}")
        for role in layouts.keys() & self.stored.keys():
            (dtypes, wanted), tensor = layouts[role], self.stored[role]
            is_one = math.prod(tensor.shape) == math.prod(wanted) == 1  # Of any rank.
            tensor.check(tensor.shape if is_one else wanted, dtypes)

    def has_act_order(self) -> bool:
        """Whether some group's inputs are not adjacent."""
        if "groups" not in self.stored:
            return False
        groups, in_order = self._read("groups"), np.arange(self.shape[-1]) // self.scheme.block[1]
        return not ((groups == in_order).all() or (groups == -1).all())  # -1 is "not set".

    def read(self) -> np.ndarray:
        if not self.has_act_order():
            return self.read_codes().dequantized(self.scheme.encoding)
        groups = self._read("groups")
        if groups.min() < 0 or groups.max() >= self._blocks()[-1]:
            raise InputError(f"tensor {self.stored['groups'].name} names groups that do not exist")
        return self._by_group(groups).dequantized(self.scheme.encoding)

    def read_codes(self) -> Codes:
        """With a scale for each row, and for each group of `format`."""
        return self._by_group(
            np.arange(0, self.shape[-1], self.format.group) // self.scheme.block[1]
        )

    def part(self, place: Place) -> Self:
        return dataclasses.replace(self, place=place)

    def _by_group(self, groups: np.ndarray) -> Codes:
        codes, scale, zero = self._decode()
        if zero is not None and not self.scheme.has_zeros and zero.any():
            raise self._zeros_error()
        own = self.place.rows if self.place else slice(None)
        rows = np.arange(len(codes))[own] // self.scheme.block[0]
        scale = scale.astype(self.format.scale_dtype)[rows][:, groups]
        zero = zero[rows][:, groups] if zero is not None and self.scheme.has_zeros else None
        return Codes(codes[own], scale, zero)

    def _zeros_error(self) -> InputError:
        return InputError(f"tensor {self.name} has zero points, but its config says symmetric")

    def _read(self, role: str) -> np.ndarray:
        tensor = self.stored[role]
        return (tensor.part(self.place._replace(rows=slice(None))) if self.place else tensor).read()

    def _blocks(self) -> Shape:
        """The number of scales along each axis."""
        *experts, outputs, inputs = self._stored_shape()
        return *experts, *map(ceil_div, (outputs, inputs), self.scheme.block)

    def _stored_shape(self) -> Shape:
        return self.stored["codes"].shape

    def _layouts(self) -> Layouts:
        shape, is_integer = self._stored_shape(), self.scheme.encoding.is_integer
        return {
            "codes": (("I8",) if is_integer else ("F8_E4M3",), shape),
            "scale": (_SCALES, self._blocks()),
            "groups": (_WORDS, (*shape[:-2], shape[-1])),
        } | ({"zero": (("I8",), self._blocks())} if self.scheme.has_zeros else {})

    def _decode(self) -> Codes:
        """Signed codes, with a scale and a zero point for each block."""
        blocks, has_zeros = self._blocks()[-2:], self.scheme.has_zeros
        zero = self._read("zero").reshape(blocks) if has_zeros else None
        return Codes(self._read("codes"), self._read("scale").reshape(blocks), zero)


class _Packed(QuantizedTensor):
    """compressed-tensors packs codes into words along the inputs, and zeros along the outputs."""

    SUFFIXES: ClassVar = QuantizedTensor.SUFFIXES | {"codes": ("_packed",), "shape": ("_shape",)}

    def _stored_shape(self) -> Shape:
        if "shape" not in self.stored:
            raise InputError(f"tensor {self.name} has no weight_shape")
        self.stored["shape"].check((len(self.stored["codes"].shape),), ("I64", "I32"))
        return tuple(self.stored["shape"].read().tolist())

    def _layouts(self) -> Layouts:
        *experts, outputs, inputs = self._stored_shape()
        per_word, layouts = 32 // self.scheme.encoding.bits, super()._layouts()
        layouts["codes"] = _WORDS, (*experts, outputs, ceil_div(inputs, per_word))
        if self._packs_zeros():
            layouts["zero"] = _WORDS, (*experts, ceil_div(outputs, per_word), self._blocks()[-1])
        return layouts

    def _packs_zeros(self) -> bool:
        """Zero points are int8 if a matrix has just one, and in the library's earlier releases."""
        zero = self.stored.get("zero")
        return self.scheme.has_zeros and zero is not None and zero.dtype != "I8"

    def _decode(self) -> Codes:
        bits, blocks = self.scheme.encoding.bits, self._blocks()[-2:]
        codes = _unpack(self._read("codes"), bits, axis=1)[:, : self.shape[-1]]
        zero = self._read("zero").reshape(-1, blocks[1]) if self.scheme.has_zeros else None
        if zero is not None and self._packs_zeros():
            zero = _unpack(zero, bits, axis=0)
        return Codes(codes, self._read("scale").reshape(blocks), zero)


class _Awq(QuantizedTensor):
    """Everything is transposed, and each word has 8 outputs: the even ones, and then the odd."""

    SUFFIXES: ClassVar = {"codes": (".qweight",), "scale": (".scales",), "zero": (".qzeros",)}
    ENDING = ".weight"

    def _stored_shape(self) -> Shape:
        shape = self.stored["codes"].shape
        return (8 * shape[1], shape[0]) if len(shape) == 2 else ()

    def _layouts(self) -> Layouts:
        outputs, groups = self._blocks()
        return {
            "codes": (_WORDS, self.stored["codes"].shape),
            "scale": (_SCALES, (groups, outputs)),
            "zero": (_WORDS, (groups, outputs * self.scheme.encoding.bits // 32)),
        }

    def _decode(self) -> Codes:
        order = 0, 4, 1, 5, 2, 6, 3, 7
        codes, zero = (_unpack(self._read(x).T, 4, 0, order) for x in ("codes", "zero"))
        return Codes(codes, self._read("scale").T, zero)


class _GptqV2(_Awq):
    """Transposed too, with codes packed along the inputs, and zeros along the outputs."""

    SUFFIXES: ClassVar = _Awq.SUFFIXES | {"groups": (".g_idx",)}

    def _stored_shape(self) -> Shape:
        shape = self.stored["codes"].shape
        return (shape[1], shape[0] * 32 // self.scheme.encoding.bits) if len(shape) == 2 else ()

    def _layouts(self) -> Layouts:
        return super()._layouts() | {"groups": (_WORDS, self.shape[1:])}

    def _decode(self) -> Codes:
        bits = self.scheme.encoding.bits
        codes, zero = _unpack(self._read("codes").T, bits, 1), _unpack(self._zeros().T, bits, 0)
        return Codes(codes, self._read("scale").T, zero)

    def _zeros(self) -> np.ndarray:
        return self._read("zero")


class _Gptq(_GptqV2):
    def _zeros(self) -> np.ndarray:
        """Each is stored less 1, and one of 0 borrows from its neighbour in the word."""
        ones = 0x11111111 if self.scheme.encoding.bits == 4 else 0x01010101
        return self._read("zero") + np.int32(ones)


class _Mxfp4(QuantizedTensor):
    """Blocks of 32 codes in 16 bytes, each with the exponent of its scale."""

    SUFFIXES: ClassVar = {"codes": ("_blocks",), "scale": ("_scales",)}

    def _stored_shape(self) -> Shape:
        shape = self.stored["codes"].shape
        return (*shape[:-2], 32 * shape[-2]) if len(shape) > 2 else ()

    def _layouts(self) -> Layouts:
        return {"codes": (("U8",), (*self._blocks(), 16)), "scale": (("U8",), self._blocks())}

    def _decode(self) -> Codes:
        pairs = self._read("codes")
        codes = np.stack([pairs & 0xF, pairs >> 4], axis=-1).reshape(len(pairs), -1)
        return Codes(codes.view(np.int8), self._read("scale").view(jnp.float8_e8m0fnu), None)


_KINDS: dict[str, tuple[type[QuantizedTensor], ...]] = {
    "compressed-tensors": (_Packed, QuantizedTensor),
    "awq": (_Awq,),
    "gptq": (_Gptq,),
    "gptq_v2": (_GptqV2,),
    "mxfp4": (_Mxfp4,),
    "fp8": (QuantizedTensor,),
}


def format_of(scheme: Scheme, inputs: int, scale_dtype: str) -> StoredFormat:
    """If the last block overhangs a row, smaller groups repeat the scales."""
    group = inputs if scheme.block[1] >= inputs else math.gcd(scheme.block[1], inputs)
    return StoredFormat(scheme.encoding, group, scale_dtype, scheme.has_zeros)


def group(tensors: Mapping[str, FileTensor], config: QuantizationConfig) -> dict[str, Tensor]:
    """Lists the tensors of each quantised matrix as one, under the name that it has in floats."""
    rest = {name: x for name, x in tensors.items() if not _OF_ACTIVATIONS.fullmatch(name)}
    matrices: dict[str, Tensor] = {}
    for kind in _KINDS[config.method]:
        for stem, stored in list(_matrices(rest, kind)):
            for tensor in stored.values():
                del rest[tensor.name]
            matrices[stem + kind.ENDING] = _fitting([kind(stored, x) for x in config.schemes])
    for name in rest.keys() & matrices.keys():
        raise InputError(f"tensor {name} is stored twice: in floats, and as {matrices[name].name}")
    return {**rest, **matrices}


def refuse_packed(names: Iterable[str]) -> None:
    """For a config that states no quantisation. Codes that are not packed fail the dtype check."""
    if packed := [x for x in names if x.endswith((".qweight", ".weight_packed"))]:
        raise InputError(
            f"tensor {packed[0]} is quantised, but config.json has no quantization_config; copy it "
            "there from quantize_config.json or compression_config, and give it a quant_method"
        )


def _matrices(
    tensors: Mapping[str, FileTensor], kind: type[QuantizedTensor]
) -> Iterator[tuple[str, dict[str, FileTensor]]]:
    [suffix] = kind.SUFFIXES["codes"]
    for name, codes in tensors.items():
        if name.endswith(suffix) and codes.dtype not in FLOATS:
            stem = name.removesuffix(suffix)
            names = ((role, stem + x) for role, ends in kind.SUFFIXES.items() for x in ends)
            if "scale" in (stored := {role: tensors[x] for role, x in names if x in tensors}):
                yield stem, stored


def _fitting(candidates: list[QuantizedTensor]) -> QuantizedTensor:
    """The first of a config's schemes that the shapes fit. Modules' names differ by release."""

    def preference(x: QuantizedTensor) -> tuple[bool, int]:
        # Unpacked int4 codes have int8's shape and dtype. Reading either as int8 loses nothing.
        return x.scheme.has_zeros != ("zero" in x.stored), -x.scheme.encoding.bits

    for tensor in sorted(candidates, key=preference):
        try:
            tensor.check(tensor.shape)
        except InputError:
            continue
        return tensor
    return candidates[0]


def _unpack(words: np.ndarray, bits: int, axis: int, order: tuple[int, ...] = ()) -> np.ndarray:
    """Signed codes. Each is stored plus half its range, from a word's low bits up or in `order`."""
    words, shape = np.ascontiguousarray(words), list(words.shape)
    fields = [(words >> bits * i).astype(np.uint8) for i in order or range(32 // bits)]
    shape[axis] *= len(fields)
    unsigned = np.stack(fields, axis + 1).reshape(shape) & np.uint8(2**bits - 1)
    return (unsigned - np.uint8(2 ** (bits - 1))).view(np.int8)
