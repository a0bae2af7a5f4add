"""Lists a checkpoint's tensors by the names in its family's weight map, and names them back."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from fnllm.arrays import HostOrDevice
from fnllm.errors import InputError, error_context
from fnllm.models import registry
from fnllm.models.checkpoint import hub, quantized_tensors, stacked_experts, tensors
from fnllm.models.checkpoint.quantization_config import QuantizationConfig
from fnllm.models.checkpoint.quantized_tensors import QuantizedTensor
from fnllm.models.checkpoint.tensors import ArrayTensor, FileTensor, Tensor
from fnllm.models.registry import Family
from fnllm.models.spec import Model
from fnllm.models.weight_map import SCORE

Tensors = dict[str, Tensor]

# When transformers saves Kimi Linear, it gives the dense MLP the name of the experts' block.
_DENSE = re.compile(r"\.block_sparse_moe(?=\.(gate|up|down)_proj\.)")


def list_files(folder: Path, family: Family, quantization: QuantizationConfig | None) -> Tensors:
    """Reads little more than headers, unless a tensor is stored twice."""
    stored: list[FileTensor] = []
    with error_context(f"cannot read {folder}"):
        hub.require_weights(folder)
    for file in map(folder.joinpath, hub.weight_files(folder)):
        with error_context(f"cannot read {file}"):
            stored += tensors.in_file(file)
    listed: Mapping[str, Tensor] = _without_copies((x.name, x) for x in stored)
    if quantization:
        listed = quantized_tensors.group(listed, quantization)  # type: ignore[arg-type]
    else:
        quantized_tensors.refuse_packed(listed)
    return _without_copies(_renamed(listed, family))


def list_arrays(state_dict: Mapping[str, HostOrDevice], family: Family) -> Tensors:
    """`list_files` for a live model's arrays, or those that it would save."""
    return dict(_renamed({name: ArrayTensor(name, x) for name, x in state_dict.items()}, family))


def short_name(family: Family, name: str) -> str:
    """The weight map's name for a tensor or a module."""
    prefixes = "|".join(map(re.escape, {"model.", "language_model.", family.prefix} - {""}))
    name = _DENSE.sub(".mlp", re.sub(f"^({prefixes})+", "", name))
    return functools.reduce(lambda x, pair: x.replace(*pair), family.aliases.items(), name)


def stored_name(model: Model, name: str) -> str:
    """The name with which transformers saves a tensor of a model that has a head."""
    family = registry.get(model.family)
    is_head = name.partition(".")[0] in (x.partition(".")[0] for x in (family.head_name, SCORE))
    return name if model.encoder or is_head else family.prefix + name


def _renamed(listed: Mapping[str, Tensor], family: Family) -> Iterator[tuple[str, Tensor]]:
    interleaved = family.expert_layout == "interleaved"
    for name, tensor in listed.items():
        transposed = interleaved and not isinstance(tensor, QuantizedTensor)
        places = stacked_experts.parts(name, tensor.shape, interleaved, transposed)
        parts = {x: tensor.part(place) for x, place in places} or {name: tensor}
        yield from ((short_name(family, x), part) for x, part in parts.items())


def _without_copies(pairs: Iterable[tuple[str, Tensor]]) -> Tensors:
    listed: Tensors = {}
    for name, tensor in pairs:
        first = listed.setdefault(name, tensor)
        if first is not tensor and not _are_equal(first, tensor):
            places = (
                f"as {x.name} in {x.file.name}" if isinstance(x, FileTensor) else f"as {x.name}"
                for x in (first, tensor)
            )
            raise InputError(
                f"tensor {name} is stored twice with different values: {', and '.join(places)}"
            )
    return listed


def _are_equal(a: Tensor, b: Tensor) -> bool:
    is_readable = all(isinstance(x, FileTensor) and x.dtype in tensors.DTYPES for x in (a, b))
    return is_readable and np.array_equal(a.read(), b.read())
