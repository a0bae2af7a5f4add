"""Makes a model's weights from a Hugging Face checkpoint's tensors in memory."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from fnllm.errors import InputError
from fnllm.models import registry
from fnllm.models.checkpoint.tensors import _DENSE, _PREFIXES, _STACKED
from fnllm.models.spec import Model
from fnllm.models.weight_map import WeightSource, is_skipped
from fnllm.models.weight_spec import Weights, WeightSpec

StateDict = Mapping[str, Any]  # NumPy or JAX arrays, under the names that they are saved with.


def to_weights(model: Model, state_dict: StateDict) -> Weights:
    """What `load` would give, in the tensors' own type and wherever they are: host or device."""
    tensors = {name: x for pair in state_dict.items() for name, x in _renamed(*pair)}
    sources = registry.weight_sources(model)
    wanted = {name: shape for x in jax.tree.leaves(sources) for name, shape in x.shapes.items()}
    for name, shape in wanted.items():
        if name not in tensors:
            raise InputError(f"the trainer's model has no tensor {name}")
        if (found := tensors[name].shape) != shape:
            raise InputError(f"the trainer's {name} has shape {found}, but must have {shape}")
    for name in sorted(tensors.keys() - wanted.keys()):
        if not is_skipped(model, name, is_multimodal=False):
            raise InputError(f"the trainer's {name} has no place in the model")

    def join(spec: WeightSpec, source: WeightSource) -> Any:
        parts = [tensors[name] for name in source.shapes]
        xp = parts[0].__array_namespace__()
        rows = xp.concat(parts) if len(parts) > 1 else parts[0]
        shape = spec.shape[::-1] if source.transposed else spec.shape
        num_rows = np.prod(shape) // np.prod(rows.shape[1:], dtype=int)
        if source.places is not None or len(rows) != num_rows:
            index = np.full(num_rows, len(rows))  # Padding takes a row of zeros.
            index[slice(len(rows)) if source.places is None else source.places] = range(len(rows))
            rows = xp.concat([rows, xp.zeros_like(rows[:1])])[index]
        return rows.reshape(shape).T if source.transposed else rows.reshape(shape)

    return jax.tree.map(join, model.unsharded.weight_specs, sources)


def _renamed(name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    """Under the names that weight maps use, with a tensor for each matrix of each expert."""
    name = _DENSE.sub(".mlp", _PREFIXES.sub("", name))
    if not (match := _STACKED.fullmatch(name)):
        yield name, tensor
        return
    matrices = match[2].removesuffix("_proj").split("_")
    for expert, stacked in enumerate(
        tensor.reshape(len(tensor), len(matrices), -1, tensor.shape[2])
    ):
        for matrix, x in zip(matrices, stacked, strict=True):
            yield f"{match[1]}.{expert}.{matrix}_proj.weight", x
