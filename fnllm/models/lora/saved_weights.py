"""Checks the whole weights that PEFT saves beside an adapter, such as the embedding.

An adapter's slot holds only A and B, so each must be a copy of the base model's.
"""

import re
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from fnllm.errors import InputError, error_context
from fnllm.models import registry
from fnllm.models.checkpoint import hub, names, quantization_config
from fnllm.models.checkpoint.tensors import FileTensor
from fnllm.models.spec import Model

REMEDY = "merge the adapter with PEFT's merge_and_unload(), and give the saved result as the model"
ROWS_AT_ONCE = 4096
# What PEFT adds to a weight's name.
_WRAPPERS = re.compile(
    r"^base_model\.|\.(base_layer|original_module|modules_to_save(\.[^.]+)?)(?=\.)"
)
_LOADED_AS = np.float32, jnp.bfloat16, np.float16  # A trainer may have rounded the base model.


def module_of(name: str) -> str:
    return _WRAPPERS.sub("", name).rpartition(".")[0]


def require_unchanged(model: Model, saved: Mapping[str, FileTensor]) -> None:
    family = registry.get(model.family)
    vocabulary = *family.embedding_names, family.head_name
    with error_context(f"cannot compare {next(iter(saved))} with the base model's"):
        if not model.origin:
            raise InputError("the model was not read from a checkpoint")
        folder = hub.find(model.origin.name, weights=True)
        quantization = quantization_config.read(hub.read_json(folder / hub.CONFIG))
        base = names.list_files(folder, family, quantization)
    for name, tensor in saved.items():
        short = names.short_name(family, _WRAPPERS.sub("", name))
        # A tied head, or another name of the embedding, may be absent from the checkpoint.
        places = [short, *(family.embedding_names if short in vocabulary else ())]
        if (original := next((base[x] for x in places if x in base), None)) is None:
            raise InputError(f"tensor {name} is not a lora_A, a lora_B or a weight of this model")
        shape = original.shape
        # Trainers cut a padded embedding down to the tokenizer's size.
        is_cut = short in vocabulary and tensor.shape[1:] == shape[1:] and tensor.shape < shape
        if tensor.shape != shape and not is_cut:
            cause = f"has shape {tensor.shape}, and the base model's has {shape}"
            raise InputError(f"tensor {name} {cause}; {REMEDY}")
        if not _is_copy(tensor.read(), np.asarray(original.read())[: tensor.shape[0]]):
            cause = "differs from the base model's, and an adapter can hold only A and B"
            raise InputError(f"tensor {name} {cause}; {REMEDY}")


def _is_copy(saved: np.ndarray, original: np.ndarray) -> bool:
    pieces = [slice(i, i + ROWS_AT_ONCE) for i in range(0, len(saved), ROWS_AT_ONCE)]
    with np.errstate(over="ignore"):
        return any(
            all(
                np.array_equal(original[x].astype(dtype).astype(saved.dtype), saved[x])
                for x in pieces
            )
            for dtype in _LOADED_AS
        )
