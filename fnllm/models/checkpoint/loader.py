"""Reads a Hugging Face checkpoint, one tensor at a time."""

import dataclasses
import functools
import logging
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from fnllm import huge_pages, platforms
from fnllm.errors import InputError, error_context
from fnllm.models import mesh as meshes
from fnllm.models import partition, registry, weight_formats, weights
from fnllm.models.checkpoint import assembly, file_stats, hub
from fnllm.models.checkpoint.tensors import BlockShape, Tensors, block_size, list_tensors
from fnllm.models.spec import Model, Origin
from fnllm.models.weight_formats import WeightFormat
from fnllm.models.weight_map import WeightSource
from fnllm.models.weight_spec import Weights, WeightSpec
from fnllm.validation import JsonObject, one_of

log = logging.getLogger("fnllm")

# For a `text_config` that names no type.
_TEXT_DECODERS: dict[str, str] = {x: f"{x}_text" for x in ("gemma3", "qwen3_5", "qwen3_5_moe")}
_NARROW = {"BF16": "bfloat16", "F16": "float16"}
_GENERATING = re.compile("CausalLM|ConditionalGeneration|LMHead")  # In transformers' class names.

# It says that "models won't be available", and means its own.
logging.getLogger("transformers").addFilter(lambda x: "PyTorch was not found" not in str(x.msg))


def load(
    name: hub.ModelName,
    dtype: DTypeLike = "auto",
    *,
    mesh: Mesh | None = None,
    quantization: str | None = None,
) -> tuple[Model, Weights]:
    """Reads a Hub model or a folder of safetensors onto the default device, or shared by a `mesh`.

    `dtype` is float32, bfloat16 or float16; "auto" is float32 on a CPU and bfloat16 elsewhere. With
    `quantization="fp8"` the matrices are as an Engine holds them, and serve `fnllm.step` alone.
    """
    format = weight_formats.named(quantization)
    dtype, mesh = resolve_dtype(dtype), None if mesh is None else meshes.check("mesh", mesh)
    return read(name, dtype, mesh, format)


def read(
    name: hub.ModelName,
    dtype: np.dtype,
    mesh: Mesh | None,
    format: WeightFormat | None,
    widen: bool = True,
) -> tuple[Model, Weights]:
    """Without `widen`, matrices that all have one 16-bit type are kept in that type."""
    read_model(hub.find(name)).on_mesh(mesh)  # So that a refusal downloads no weights.
    if ((folder := hub.find(name, weights=True)) / hub.ADAPTER_WEIGHTS).exists():
        log.warning("%s also holds an adapter, which applies only if named as one", folder)
    attempt = functools.partial(_load, hub.absolute_name(name), folder, dtype, mesh, format, widen)
    return file_stats.read_unchanged(folder, file_stats.of_model, attempt)


def _load(
    name: str,
    folder: Path,
    dtype: np.dtype,
    mesh: Mesh | None,
    format: WeightFormat | None,
    widen: bool,
) -> tuple[Model, Weights]:
    model = read_model(folder)
    embedding = registry.get(model.family).embedding_names
    tensors = _merge_aliases(list_tensors(folder, fp8_block(folder)), embedding)
    if asks_for_tie(model):
        model = dataclasses.replace(model, tied_head=not _has_own_head(tensors, embedding[0]))
    origin = Origin(name, hub.read_settings(folder))
    model = dataclasses.replace(model, origin=origin).on_mesh(mesh)
    sources = registry.weight_sources(model)
    is_multimodal = "text_config" in hub.read_json(folder / hub.CONFIG)
    assembly.check("the checkpoint", model, tensors, sources, is_multimodal)
    if not widen:
        pairs = zip(*map(jax.tree.leaves, (model.weight_specs, sources)), strict=True)
        stored = {tensors[name].dtype for spec, x in pairs if spec.is_matrix for name in x.shapes}
        model = model.with_matrix_dtype(_NARROW.get(stored.pop()) if len(stored) == 1 else None)
    # A CPU device uses such arrays where they lie, and reads them a tenth faster from huge pages.
    is_in_place = not (widen or mesh or format)
    size = weights.nbytes(weights.weight_shapes(model, dtype)) if is_in_place else 0
    read_weight = functools.partial(_read_weight, tensors, mesh, huge_pages.allocator(size))
    return model, weights.build(model, dtype, format, read_weight, sources)


def unwidened(model: Model, name: hub.ModelName) -> Model:
    """The model with the `matrix_dtype` that `config.json` implies. The files may differ."""
    config = hub.read_json(hub.find(name) / hub.CONFIG)
    dtype = config.get("dtype") or config.get("torch_dtype")
    is_narrow = dtype in _NARROW.values() and not block_size(config)
    return model.with_matrix_dtype(dtype if is_narrow else None)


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


def read_model(folder: Path) -> Model:
    """The structure that `config.json` describes. Of a multimodal model, the text decoder."""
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
        block_size(outer)
        read_config = registry.get(family).read_config
        _check_architectures(outer.get("architectures") or [])
        import transformers

        return read_config(transformers.AutoConfig.for_model(family, **fields))


def fp8_block(folder: Path) -> BlockShape | None:
    """The elements that share a scale, if the checkpoint's matrices are FP8."""
    return block_size(hub.read_json(folder / hub.CONFIG))


def text_fields(config: JsonObject) -> tuple[str, JsonObject]:
    """The text decoder's family, and the rest of its config once it is in floats."""
    fields = dict(config.get("text_config") or config)
    fields.pop("quantization_config", None)
    family = str(fields.pop("model_type", None) or config.get("model_type"))
    if config.get("tie_word_embeddings") is True:
        fields["tie_word_embeddings"] = True
    return _TEXT_DECODERS.get(family, family), fields


def origin(model: Model) -> Origin:
    if not model.origin:
        raise InputError("the model has no config or tokenizer, as it is not from fnllm.load")
    return model.origin


def _check_architectures(classes: object) -> None:
    names = classes if isinstance(classes, list) else [classes]
    if names and not any(_GENERATING.search(str(x)) for x in names):
        raise InputError(
            f"architectures names {names[0]!r}, which does not generate text: fnllm runs "
            "language models, and has no place for another head, such as score.weight; if these "
            "are a language model's weights, name its class there"
        )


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


def _has_own_head(tensors: Tensors, embedding_name: str) -> bool:
    """As in transformers, a stored head that differs from the embedding beats the config's tie."""
    names = "lm_head.weight", embedding_name
    if not all(name in tensors for name in names):
        return False
    head, embedding = (tensors[name] for name in names)
    head.check(embedding.shape)
    return not np.array_equal(head.read(), embedding.read())


def _read_weight(
    tensors: Tensors,
    mesh: Mesh | None,
    zeros: huge_pages.Zeros,
    spec: WeightSpec,
    dtype: np.dtype,
    source: WeightSource,
) -> np.ndarray:
    """A whole weight. Other processes' experts are not read, and their zeros take no memory."""
    experts = None
    if mesh and spec.partition and spec.partition.axis == 0 and len(spec.shape) == 3:
        experts = spec.partition.indices[partition.local_shards(mesh)]
    return assembly.join(tensors, source, spec.shape, lambda x: zeros(x, dtype), experts)
