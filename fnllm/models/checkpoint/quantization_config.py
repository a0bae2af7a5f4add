"""Reads a config's `quantization_config`: which matrices are quantised, and how."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fnllm.errors import InputError, error_context
from fnllm.validation import JsonObject, instance_of, integer, one_of, show
from fnllm_kernels import Encoding

WHOLE = 2**30  # A block's size along an axis that it spans.


class Scheme(NamedTuple):
    encoding: Encoding
    block: tuple[int, int]  # The outputs and the inputs that share a scale.
    has_zeros: bool = False
    act_order: bool = False  # Whether a group's inputs may lie anywhere in the row.


Rule = tuple[str, Scheme | None]  # A regular expression for the start of a module's name.


class QuantizationConfig(NamedTuple):
    method: str  # The `quant_method`, or gptq_v2.
    rules: tuple[tuple[re.Pattern[str], Scheme | None], ...]  # The first that matches holds.
    scale_dtype: str  # The usual one.

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(x for _, x in self.rules if x))

    def scheme_of(self, *spellings: str) -> Scheme | None:
        """Of a linear module. Only plans go by this; loading goes by the tensors that there are."""
        matching = (x for rule, x in self.rules if any(map(rule.match, spellings)))
        return next(matching, None)


_INTEGERS = {4: Encoding.INT4, 8: Encoding.INT8}
_HEAD: Rule = r"(.*\.)?(lm_head|embed_out)$", None
_size, _list, _object = integer(1, 2**16), instance_of(list), instance_of(dict)


def read(config: JsonObject) -> QuantizationConfig | None:
    key = "quantization_config"
    if not (fields := config.get(key) or (config.get("text_config") or {}).get(key)):
        return None
    with error_context(key):
        fields = {name: x for name, x in _object("it", fields).items() if x is not None}
        if (method := fields.get("quant_method")) not in _METHODS:
            raise InputError(
                f"the quant_method {show(method)} is not supported, only {', '.join(_METHODS)}; "
                "use the checkpoint that is not quantised"
            )
        reader, scale_dtype = _METHODS[method]
        rules = tuple((re.compile(pattern), x) for pattern, x in reader(fields))
        if not any(x for _, x in rules):
            raise InputError("it quantises no weights")
    is_v2 = method == "gptq" and _gptq_format(fields) == "gptq_v2"
    return QuantizationConfig("gptq_v2" if is_v2 else method, rules, scale_dtype)


def _fp8(fields: JsonObject) -> Iterator[Rule]:
    yield _HEAD
    for key in "modules_to_not_convert", "ignored_layers":
        for name in _list(key, fields.get(key, [])):
            yield rf"(.*\.)?{re.escape(name)}(\.|$)", None
    block = fields.get("weight_block_size")
    yield "", Scheme(Encoding.E4M3, _block("weight_block_size", block) if block else (WHOLE, WHOLE))


def _mxfp4(fields: JsonObject) -> Iterator[Rule]:
    yield r".*\.experts\.", Scheme(Encoding.E2M1, (1, 32))


def _awq(fields: JsonObject) -> Iterator[Rule]:
    one_of("gemm")("version", str(fields.get("version", fields.get("format", "gemm"))).lower())
    one_of(4)("bits", fields.get("bits", 4))
    one_of(True)("zero_point", fields.get("zero_point", True))
    yield _HEAD
    for name in _list("modules_to_not_convert", fields.get("modules_to_not_convert", [])):
        yield f".*{re.escape(name)}", None
    yield "", Scheme(Encoding.INT4, _group(fields.get("group_size", 128)), has_zeros=True)


def _gptq(fields: JsonObject) -> Iterator[Rule]:
    def scheme(fields: JsonObject) -> Scheme:
        encoding = _INTEGERS[one_of(*_INTEGERS)("bits", fields.get("bits"))]
        block = _group(fields.get("group_size", 128))
        is_mixed = fields.get("desc_act") and not fields.get("static_groups") and block[1] != WHOLE
        return Scheme(encoding, block, not fields.get("sym", True), bool(is_mixed))

    one_of("gptq", "gptq_v2")("checkpoint_format", _gptq_format(fields))
    _refuse(fields, "is_marlin_format", "rotation", "adapter")
    if not fields.get("lm_head"):
        yield _HEAD
    for pattern, changes in _object("dynamic", fields.get("dynamic", {})).items():
        is_excluded = pattern.startswith("-:")
        yield re.sub("^[-+]:", "", pattern), None if is_excluded else scheme(fields | changes)
    if listed := fields.get("modules_in_block_to_quantize"):
        yield f"(?!.*({'|'.join(re.escape(x) for names in listed for x in names)})$)", None
    yield "", scheme(fields)


def _gptq_format(fields: JsonObject) -> object:
    return fields.get("checkpoint_format", fields.get("format", "gptq"))


def _compressed_tensors(fields: JsonObject) -> Iterator[Rule]:
    def patterns(names: Iterable[str]) -> Iterator[str]:
        for x in names:
            yield x[3:] if x.startswith("re:") else "" if x == "Linear" else f"{re.escape(x)}$"

    _refuse(fields, "transform_config")
    one_of("dense")(
        "the sparsity's format", (fields.get("sparsity_config") or {}).get("format", "dense")
    )
    yield from ((x, None) for x in patterns(_list("ignore", fields.get("ignore", []))))
    rules: list[Rule] = []
    for group in _object("config_groups", fields.get("config_groups", {})).values():
        if weights := group.get("weights"):
            formats = "pack-quantized", "float-quantized", "int-quantized", "naive-quantized"
            one_of(*formats)("format", group.get("format") or fields.get("format"))
            rules += ((x, _compressed_scheme(weights)) for x in patterns(group["targets"]))
    yield from sorted(rules, key=lambda rule: not rule[0])  # A name comes before a class.


def _compressed_scheme(weights: JsonObject) -> Scheme:
    encodings = {"int4": Encoding.INT4, "int8": Encoding.INT8, "float8": Encoding.E4M3}
    number = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    encoding = encodings[one_of(*encodings)("the weights' type", number)]
    strategy = one_of("tensor", "channel", "group", "block")("strategy", weights.get("strategy"))
    if strategy == "block":
        block = _block("block_structure", weights.get("block_structure"))
    else:
        group = _group(weights.get("group_size") if strategy == "group" else -1)
        block = (WHOLE, WHOLE) if strategy == "tensor" else group
    has_zeros = not weights.get("symmetric", True)
    if has_zeros and encoding is Encoding.E4M3:
        raise InputError("FP8 weights must be symmetric")
    return Scheme(encoding, block, has_zeros, weights.get("actorder") in (True, "group", "dynamic"))


def _group(size: object) -> tuple[int, int]:
    return 1, WHOLE if size == -1 else _size("group_size", size)


def _block(name: str, sizes: object) -> tuple[int, int]:
    if not isinstance(sizes, list) or len(sizes) != 2:
        raise InputError(f"{name} must be two sizes, not {show(sizes)}")
    return _size(f"each of {name}", sizes[0]), _size(f"each of {name}", sizes[1])


def _refuse(fields: JsonObject, *names: str) -> None:
    for name in filter(fields.get, names):
        raise InputError(f"{name} is not supported, and is {show(fields[name])}")


_METHODS = {
    "compressed-tensors": (_compressed_tensors, "bfloat16"),
    "awq": (_awq, "float16"),
    "gptq": (_gptq, "float16"),
    "mxfp4": (_mxfp4, "bfloat16"),
    "fp8": (_fp8, "float32"),
}
