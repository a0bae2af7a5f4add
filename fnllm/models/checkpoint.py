"""Reads a Hugging Face checkpoint, one tensor at a time."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from jax.typing import DTypeLike

from fnllm.errors import InputError, blame
from fnllm.fields import one_of
from fnllm.models import families, hub
from fnllm.models.names import Source, embedding_names, needs_a_place, sources
from fnllm.models.spec import Model, Origin, Weights, weight_shapes

_PREFIXES = re.compile(r"^(model\.|language_model\.)+")
# For a `text_config` that names no type.
_TEXT_DECODERS: dict[Any, str] = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text"}
_FLOATS = "F64", "F32", "F16", "BF16"

# For each tensor's name without prefixes: its file, and its name there.
Tensors = dict[str, tuple[Path, str]]


def load(name: hub.ModelName, dtype: DTypeLike = "auto") -> tuple[Model, Weights]:
    """Reads a Hub model or a folder of safetensors onto the default device.

    `dtype` is float32 or bfloat16; "auto" is the former on a CPU and the latter elsewhere.
    """
    dtype, model = resolve_dtype(dtype), read_model(hub.find(name))
    embedding = embedding_names(model)
    tensors = _merge_aliases(_list_tensors(hub.find(name, weights=True)), embedding)
    if asks_for_tie(model):
        model = dataclasses.replace(model, tied_head=not _has_own_head(tensors, embedding[0]))
    settings = hub.read_settings(hub.find(name))
    model = dataclasses.replace(model, origin=Origin(hub.lasting_name(name), settings))
    shapes = weight_shapes(model, dtype)
    wanted = sources(model)
    _check(model, tensors, jax.tree.leaves(wanted))
    return model, jax.tree.map(lambda like, source: _read(tensors, source, like), shapes, wanted)


def asks_for_tie(model: Model) -> bool:
    """Whether the head may be absent. transformers takes every T5 config to ask for that."""
    return model.tied_head or model.encoder is not None


def check_dtype(name: str, value: Any) -> str:
    with blame(name):
        value = value if isinstance(value, str) else np.dtype(value).name
    return one_of("auto", "float32", "bfloat16")(name, value)


def resolve_dtype(dtype: DTypeLike) -> np.dtype:
    name = check_dtype("dtype", dtype)
    if name == "auto":
        name = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return np.dtype(name)


def read_model(folder: Path) -> Model:
    """The structure that `config.json` describes. Of a multimodal model, the text decoder."""
    path = folder / "config.json"
    outer = hub.read_json(path)
    with blame(str(path)):
        family, fields = text_fields(outer)
        if outer.get("quantization_config") or fields.get("quantization_config"):
            raise InputError("quantised checkpoints are not supported; use the unquantised one")
        if family not in families.FAMILIES:
            known = ", ".join(families.FAMILIES)
            raise InputError(f"model_type {family!r} is not supported; these are: {known}")
        import transformers

        return families.FAMILIES[family](transformers.AutoConfig.for_model(family, **fields))


def text_fields(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The text decoder's family, and the rest of its config."""
    fields = dict(config.get("text_config") or config)
    family: Any = fields.pop("model_type", None) or config.get("model_type")
    if config.get("tie_word_embeddings") is True:
        fields["tie_word_embeddings"] = True
    return _TEXT_DECODERS.get(family, family), fields


def origin(model: Model) -> Origin:
    if not model.origin:
        raise InputError("the model has no config or tokenizer, as it is not from fnllm.load")
    return model.origin


def _list_tensors(folder: Path) -> Tensors:
    tensors: Tensors = {}
    for file in map(folder.joinpath, hub.weight_files(folder)):
        with blame(f"cannot read {file}"), safetensors.safe_open(file, "np") as opened:
            tensors |= {_PREFIXES.sub("", name): (file, name) for name in opened.keys()}  # noqa: SIM118
    return tensors


def _merge_aliases(tensors: Tensors, names: tuple[str, ...]) -> Tensors:
    """Lists a tensor that may be stored under any or all of `names` by the first alone."""
    copies = [tensors[name] for name in names if name in tensors]
    for copy in copies[1:]:
        if not np.array_equal(_tensor(*copy), _tensor(*copies[0])):
            raise InputError(f"tensor {copy[1]} must equal {copies[0][1]}, but differs")
    others = {name: stored for name, stored in tensors.items() if name not in names}
    return others | {names[0]: copies[0]} if copies else others


def _has_own_head(tensors: Tensors, embedding_name: str) -> bool:
    """As in transformers, a stored head that differs from the embedding beats the config's tie."""
    names = "lm_head.weight", embedding_name
    if not all(name in tensors for name in names):
        return False
    head, embedding = (_tensor(*tensors[name]) for name in names)
    return not np.array_equal(head, embedding)


def _check(model: Model, tensors: Tensors, sources: list[Source]) -> None:
    """Reads headers alone, so a bad checkpoint fails before any weight is loaded."""
    wanted = {name: shape for source in sources for name, shape in source.shapes.items()}
    for name, shape in wanted.items():
        if name not in tensors:
            raise InputError(f"the checkpoint has no tensor {name}")
        file, stored = tensors[name]
        with safetensors.safe_open(file, "np") as opened:
            header = opened.get_slice(stored)
            dtype, found = header.get_dtype(), tuple(header.get_shape())
        if dtype not in _FLOATS:
            raise InputError(f"tensor {stored} is {dtype}: quantised weights are not supported")
        if found != shape:
            raise InputError(f"tensor {stored} has shape {found}, but config.json implies {shape}")
    for name in sorted(tensors.keys() - wanted.keys()):
        if needs_a_place(model, name):
            raise InputError(f"config.json has no place for tensor {tensors[name][1]}")


def _read(tensors: Tensors, source: Source, like: jax.ShapeDtypeStruct) -> jax.Array:
    weight = np.zeros(like.shape[::-1] if source.transposed else like.shape, like.dtype)
    for name, (_, *row) in source.shapes.items():
        weight.reshape(-1, *row)[source.rows(name)] = _tensor(*tensors[name])
    # Waiting lets the host's copy go before the next one is made.
    return jax.device_put(weight.T if source.transposed else weight).block_until_ready()


def _tensor(file: Path, name: str) -> np.ndarray:
    # A file that stayed open would keep every page read from it resident.
    with safetensors.safe_open(file, "np") as opened:
        return opened.get_tensor(name)
