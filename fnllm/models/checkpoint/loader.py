"""Reads a Hugging Face checkpoint, one tensor at a time."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from fnllm import huge_pages, platforms
from fnllm.errors import InputError, error_context
from fnllm.models import mesh as meshes
from fnllm.models import partition, registry, weight_formats, weights
from fnllm.models.checkpoint import (
    assembly,
    file_stats,
    heads,
    hub,
    names,
    quantization_config,
    stored_formats,
)
from fnllm.models.checkpoint.names import Tensors
from fnllm.models.hf_config import HfConfig
from fnllm.models.mtp import head_of
from fnllm.models.spec import Model, Origin
from fnllm.models.weight_formats import AS_STORED, Codes, StoredFormat
from fnllm.models.weight_map import WeightSource
from fnllm.models.weight_spec import Weights, WeightSpec
from fnllm.validation import JsonObject, one_of

log = logging.getLogger("fnllm")

# For a `text_config` that names no type.
_TEXT_DECODERS = {
    x: f"{x}_text" for x in ("gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe")
}
_TEXT_DECODERS |= {"kimi_k25": "kimi_k2", "mistral3": "mistral"}
_NARROW = {"BF16": "bfloat16", "F16": "float16"}

check_load_format = one_of("auto", "dummy")

# It says that "models won't be available", and means its own.
logging.getLogger("transformers").addFilter(lambda x: "PyTorch was not found" not in str(x.msg))


def load(
    name: hub.ModelName,
    dtype: DTypeLike = "auto",
    *,
    revision: str | None = None,
    mesh: Mesh | None = None,
    quantization: str | None = None,
    load_format: str = "auto",
) -> tuple[Model, Weights]:
    """Reads a Hub model or a folder of safetensors onto the default device, or shared by a `mesh`.

    `dtype` is float32, bfloat16 or float16; "auto" is float32 on a CPU and bfloat16 elsewhere.
    `revision` is a branch, a tag or a commit on the Hub. A quantised checkpoint is widened to
    `dtype`, so that it can be trained. With a `quantization` of "auto", "fp8", "int8" or "int4",
    the matrices are as an Engine with that option holds them, and serve `fnllm.step` alone. The
    `load_format` "dummy" makes random weights, always the same, from the config alone.
    """
    quantization = weight_formats.check("quantization", quantization)
    dtype, mesh = resolve_dtype(dtype), None if mesh is None else meshes.check("mesh", mesh)
    name = hub.at_revision(name, revision)
    if check_load_format("load_format", load_format) == "auto":
        return read(name, dtype, mesh, quantization)
    model = read_model(folder := hub.find(name), quantization)
    origin = Origin(hub.absolute_name(name), hub.read_settings(folder))
    model = dataclasses.replace(model, origin=origin).on_mesh(mesh)
    return model, weights.dummy_weights(model, dtype, weight_formats.named(quantization))


def read(
    name: hub.ModelName,
    dtype: np.dtype,
    mesh: Mesh | None,
    quantization: str | None,
    widen: bool = True,
    mtp: bool = False,
    part: Callable[[Model], Model] | None = None,
) -> tuple[Model, Weights]:
    """Without `widen`, matrices that all have one 16-bit type are kept in that type.

    With `mtp`, it reads only the model's head for multi-token prediction. With `part`, it reads
    only the slice that this gives of the model.
    """
    read_model(hub.find(name), quantization).on_mesh(mesh)  # So that a refusal downloads nothing.
    if ((folder := hub.find(name, weights=True)) / hub.ADAPTER_WEIGHTS).exists():
        log.warning("%s also holds an adapter, which applies only if named as one", folder)
    arguments = hub.absolute_name(name), folder, dtype, mesh, quantization, widen, mtp, part
    return file_stats.read_unchanged(folder, file_stats.of_model, lambda: _load(*arguments))


def _load(
    name: str,
    folder: Path,
    dtype: np.dtype,
    mesh: Mesh | None,
    quantization: str | None,
    widen: bool,
    mtp: bool,
    part: Callable[[Model], Model] | None,
) -> tuple[Model, Weights]:
    model, config = read_model(folder), hub.read_json(folder / hub.CONFIG)
    family, format = registry.get(model.family), weight_formats.named(quantization)
    tensors = names.list_files(folder, family, quantization_config.read(config))
    tensors = _merge_aliases(tensors, family.embedding_names)
    model = with_head(model, _has_own_head(model, tensors))
    model = dataclasses.replace(model, origin=Origin(name, hub.read_settings(folder)))
    model = head_of(model) if mtp else model
    sources = registry.weight_sources(model)
    assembly.check("the checkpoint", model, tensors, sources, "text_config" in config)
    model = stored_formats.of_tensors(model, tensors, keep=quantization == AS_STORED).on_mesh(mesh)
    if not widen:
        floats = weights.float_matrices(model, sources)
        stored = {getattr(tensors[name], "dtype", "") for x in floats for name in x.shapes}
        model = model.with_matrix_dtype(_NARROW.get(stored.pop()) if len(stored) == 1 else None)
    if part:
        model = part(model)
        mesh, sources = model.mesh, model.own(sources)
    # A CPU device uses such arrays where they lie, and reads them a tenth faster from huge pages.
    is_in_place = not (widen or mesh or format or model.stored_formats)
    size = weights.nbytes(weights.weight_shapes(model, dtype)) if is_in_place else 0
    read_weight = functools.partial(_read_weight, tensors, mesh, huge_pages.allocator(size))
    return model, weights.build(model, dtype, format, read_weight, sources)


def unwidened(model: Model, name: hub.ModelName) -> Model:
    """The model with the `matrix_dtype` that `config.json` implies. The files may differ."""
    config = hub.read_json(hub.find(name) / hub.CONFIG)
    dtype = config.get("dtype") or config.get("torch_dtype")
    is_dequantized = quantization_config.read(config) and not model.stored_formats
    is_narrow = dtype in _NARROW.values() and not is_dequantized
    return model.with_matrix_dtype(dtype if is_narrow else None)


def with_head(model: Model, has_head: bool) -> Model:
    """A config's model, once it is known whether the weights have an LM head of their own.

    As in transformers, such a head beats the config's tie. An embedding model needs none.
    """
    if model.generates and asks_for_tie(model):
        return dataclasses.replace(model, tied_head=not has_head)
    if model.pooling and not has_head:
        return dataclasses.replace(model, tied_head=True, generates=False)
    return model


def asks_for_tie(model: Model) -> bool:
    """Whether the head may be absent. transformers takes every T5 config to ask for that."""
    return model.tied_head or model.encoder is not None


def check_dtype(name: str, value: Any) -> str:
    with error_context(name):
        value = value if isinstance(value, str) else np.dtype(value).name
    return one_of("auto", "float32", "bfloat16", "float16")(name, value)


def resolve_dtype(dtype: DTypeLike) -> np.dtype:
    name = check_dtype("dtype", dtype)
    return np.dtype(platforms.current().dtype if name == "auto" else name)


def read_model(folder: Path, quantization: str | None = None) -> Model:
    """The structure that `config.json` describes. Of a multimodal model, the text decoder.

    With the `quantization` "auto", it has the `stored_formats` that the config implies.
    """
    if hub.holds_only_an_adapter(folder):
        base = hub.read_json(folder / hub.ADAPTER_CONFIG).get("base_model_name_or_path")
        raise InputError(
            f"{folder} holds an adapter, not a model; give its base model"
            f"{f', {base},' if base else ''} as the model, and this as adapter= or --adapter, "
            "with max_loras"
        )
    outer = hub.read_json(path := folder / hub.CONFIG)
    with error_context(str(path)):
        family, fields = text_fields(outer)
        quantized = quantization_config.read(outer)
        model = registry.get(family).read_config(_transformers_config(family, fields))
        model = heads.with_heads(model, outer, folder)
        if quantized and quantization == AS_STORED:
            return stored_formats.of_config(model, quantized)
        return model


def text_fields(config: JsonObject) -> tuple[str, JsonObject]:
    """The text decoder's family, and the rest of its config once it is in floats."""
    fields = dict(config.get("text_config") or config)
    fields.pop("quantization_config", None)
    family = str(fields.pop("model_type", None) or config.get("model_type"))
    if config.get("tie_word_embeddings") is True:
        fields["tie_word_embeddings"] = True
    return _usual_name(_TEXT_DECODERS.get(family, family)), fields


def origin(model: Model) -> Origin:
    if not model.origin:
        raise InputError("the model has no config or tokenizer, as it is not from fnllm.load")
    return model.origin


def _usual_name(model_type: str) -> str:
    """Of a family that only renames one of transformers', such as kimi_k2, that one's name."""
    family = registry.get(model_type) if model_type in registry.model_types() else None
    if not family or family.config_type not in registry.model_types():
        return model_type
    usual = family.config_type or model_type
    return usual if registry.get(usual) == family._replace(config_type=None) else model_type


def _transformers_config(family: str, fields: JsonObject) -> HfConfig:
    """With its class's defaults. Without a class, RoPE's fields still get their usual form."""
    import transformers

    class Config(transformers.PreTrainedConfig):
        rope_parameters: dict | None = None
        tie_word_embeddings: bool = False

    kind = registry.get(family).config_type or family
    is_known = kind in transformers.CONFIG_MAPPING or kind != family
    config: HfConfig = (
        transformers.AutoConfig.for_model(kind, **fields) if is_known else Config(**fields)
    )
    config.model_type = family
    return config


def _merge_aliases(tensors: Tensors, names: tuple[str, ...]) -> Tensors:
    """Lists a tensor that may be stored under any or all of `names` by the first alone."""
    copies = [tensors[name] for name in names if name in tensors]
    for copy in copies:
        copy.check(copy.shape)
    for copy in copies[1:]:
        if not np.array_equal(copy.read(), copies[0].read()):
            raise InputError(f"tensor {copy.name} must equal {copies[0].name}, but differs")
    others = {name: stored for name, stored in tensors.items() if name not in names}
    return others | {names[0]: copies[0]} if copies else others


def _has_own_head(model: Model, tensors: Tensors) -> bool:
    """A copy of the embedding is none, if the config ties the two."""
    family = registry.get(model.family)
    head, embedding = map(tensors.get, (family.head_name, family.embedding_names[0]))
    if head is None or embedding is None or not (model.generates and asks_for_tie(model)):
        return head is not None
    head.check(embedding.shape)
    return not np.array_equal(head.read(), embedding.read())


def _read_weight(
    tensors: Tensors,
    mesh: Mesh | None,
    zeros: huge_pages.Zeros,
    spec: WeightSpec,
    held_as: np.dtype | StoredFormat,
    source: WeightSource,
) -> np.ndarray | Codes:
    """A whole weight. Other processes' experts are not read, and their zeros take no memory."""
    experts = None
    if mesh and spec.partition and spec.partition.axis == 0 and len(spec.shape) == 3:
        experts = spec.partition.indices[partition.local_shards(mesh)]
    if isinstance(held_as, StoredFormat):
        return assembly.join_codes(tensors, source, spec.shape, held_as, experts)
    return assembly.join(tensors, source, spec.shape, lambda x: zeros(x, held_as), experts)
