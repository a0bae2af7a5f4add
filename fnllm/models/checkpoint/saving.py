"""Writes weights and adapters as checkpoints that transformers and PEFT load."""

import contextlib
import functools
import importlib
import itertools
import json
import logging
import math
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import jax
import numpy as np
from safetensors.numpy import save_file

from fnllm.errors import InputError, error_context
from fnllm.models import registry, user_weights
from fnllm.models.checkpoint import atomic, heads, hub, loader, names, stacked_experts
from fnllm.models.lora import lora_params, peft
from fnllm.models.registry import weight_sources
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.models.weights import partitions
from fnllm.validation import JsonObject, show

Folder = str | os.PathLike[str]

log = logging.getLogger("fnllm")

SHARD_BYTES = 5 * 10**9  # The host holds one shard at a time.
_ADAPTER_FILES = hub.ADAPTER_CONFIG, hub.ADAPTER_WEIGHTS, "adapter_model.bin"
# transformers keeps the vision tower of such a model, and nests the decoder beside it.
_NESTED_DECODER_TYPES = "gemma3", "gemma4", "gemma4_unified", "kimi_k25", "mistral3"


class _LazyTensor(NamedTuple):
    nbytes: int
    read: Callable[[], np.ndarray]


def save(folder: Folder, model: Model, weights: Weights) -> None:
    """Writes the weights in their own dtype, with the config and tokenizer that `load` found.

    They replace a checkpoint in the folder, all at once. Other files that would be loaded with
    them move to a subfolder. Of a multimodal model, the text decoder is written.
    """
    weights, origin = user_weights.checked(model, weights), loader.origin(model)
    config = _config(model, weights["embedding"].dtype)
    tensors = _lazy_tensors(model, weights)
    shards = huggingface_hub.split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    with _staged(folder) as (target, new, removed):
        if (target / hub.CONFIG).exists() and "text_config" in hub.read_json(target / hub.CONFIG):
            raise InputError(
                "it holds a multimodal model, of which only the text decoder would remain"
            )
        removed.update({hub.INDEX, *hub.weight_files(target)} & set(os.listdir(target)))
        for file, content in origin.settings.items():
            (new / file).parent.mkdir(exist_ok=True)
            (new / file).write_bytes(content)
        for file, listed in shards.filename_to_tensors.items():
            save_file({x: tensors[x].read() for x in listed}, new / file, {"format": "pt"})
        if shards.is_sharded:
            index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
            _write_json(new / hub.INDEX, index)
        _write_json(new / hub.CONFIG, config)
        strays = [x for x in hub.settings_in(target) if x not in origin.settings]
        if (target / hub.ADAPTER_CONFIG).exists():  # transformers would add it to the new weights.
            strays += (x for x in _ADAPTER_FILES if (target / x).exists())
        kept = _keep_copies(target, new, strays)
        removed.update(strays)
    if strays:
        log.warning("%s now holds %s, which this model does not have", kept, ", ".join(strays))


def save_adapter(folder: Folder, model: Model, adapter: lora_params.Tree) -> None:
    """Writes a PEFT adapter for the checkpoint that `load` read. Nothing scales its `b @ a`."""
    updates = lora_params.updates(model, adapter)
    nested = _read_config(model).get("model_type") in _NESTED_DECODER_TYPES
    tensors, ranks = {}, {}
    for matrix, (a, b) in updates.items():
        stored = _stored_name(model, "language_model." * nested + matrix)
        module = peft.module_of(stored.replace("backbone.", "model."))  # Nemotron-H's live name.
        ranks[module] = len(a)
        for half, x in ("A", a), ("B", b):
            values = peft.finite(f"the update of {matrix}", np.asarray(x))
            tensors[f"base_model.model.{module}.lora_{half}.weight"] = np.ascontiguousarray(values)
    rank = max(ranks.values())
    others = {module: r for module, r in ranks.items() if r != rank}
    base, revision = hub.split_revision(loader.origin(model).name)
    task = "SEQ_2_SEQ_LM" if model.encoder else "CAUSAL_LM"
    config = {
        "peft_type": "LORA",
        # With SEQ_CLS, PEFT would want a copy of the classifier's head among the tensors.
        "task_type": task if model.generates else None,
        "base_model_name_or_path": base,
        **({"revision": revision} if revision else {}),
        "target_modules": list(ranks),
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": others,
        "alpha_pattern": others,
    }
    with _staged(folder) as (_, new, _):
        save_file(tensors, new / hub.ADAPTER_WEIGHTS, {"format": "pt"})
        _write_json(new / hub.ADAPTER_CONFIG, config)


def _lazy_tensors(model: Model, weights: Weights) -> dict[str, _LazyTensor]:
    """The checkpoint's tensors by name. The host keeps one weight, for the tensors cut from it."""
    if model.mesh and model.mesh.is_multi_process:
        raise InputError("weights that several processes share cannot be saved")
    trees = weights, weight_sources(model), model.weight_specs, partitions(model)
    leaves, sources, specs, splits = map(jax.tree.leaves, trees)

    @functools.lru_cache(1)
    def fetch(i: int) -> np.ndarray:
        weight = np.asarray(leaves[i].copy())  # A copy takes the host's cached one with it.
        weight = splits[i].unshard(weight, specs[i].shape) if model.mesh else weight
        return weight.T if sources[i].transposed else weight

    def read(i: int, name: str) -> np.ndarray:
        _, *row = sources[i].shapes[name]
        return fetch(i).reshape(-1, *row)[sources[i].rows(name)].copy()

    tensors = {
        name: _LazyTensor(
            math.prod(shape) * leaves[i].dtype.itemsize, functools.partial(read, i, name)
        )
        for i, source in enumerate(sources)
        for name, shape in source.shapes.items()
    }
    if (layout := registry.get(model.family).expert_layout) != "separate":
        shapes = {name: shape for x in sources for name, shape in x.shapes.items()}
        for name, shape in stacked_experts.stacks(shapes, layout == "interleaved").items():
            places = stacked_experts.parts(name, shape, *[layout == "interleaved"] * 2)
            parts = [(tensors.pop(x), place) for x, place in places]
            size = sum(x.nbytes for x, _ in parts)
            tensors[name] = _LazyTensor(size, functools.partial(_stack, shape, parts))
    return {_stored_name(model, name): x for name, x in tensors.items()}


def _stack(
    shape: tuple[int, ...], parts: list[tuple[_LazyTensor, stacked_experts.Place]]
) -> np.ndarray:
    stacked = np.empty(shape, parts[0][0].read().dtype)
    for tensor, (expert, rows, transposed) in parts:
        (stacked[expert].T if transposed else stacked[expert])[rows] = tensor.read()
    return stacked


def _config(model: Model, dtype: np.dtype) -> JsonObject:
    # Without torch, the package's attribute of that name is only a placeholder.
    modeling_auto = importlib.import_module("transformers.models.auto.modeling_auto")

    outer = _read_config(model)
    family, fields = loader.text_fields(outer)
    fields.pop("torch_dtype", None)
    fields.pop("transformers_weights", None)  # It would name a file of the source's.
    if family in modeling_auto.MODEL_MAPPING_NAMES:
        fields.pop("auto_map", None)  # It names the source's code, which is not copied.
    if outer.get("text_config"):
        task = "FOR_SEQUENCE_CLASSIFICATION_" if model.labels else "FOR_CAUSAL_LM_"
        classes = getattr(modeling_auto, f"MODEL_{task * (not heads.is_bare(outer))}MAPPING_NAMES")
        fields["architectures"] = (
            [classes[family]] if family in classes else heads.architectures(outer)
        )
        kept = "eos_token_id", *heads.OF_CLASSIFIERS * bool(model.labels)
        fields |= {x: outer[x] for x in kept if outer.get(x) is not None}
    if model.generates and not model.encoder:  # T5's field says whether the logits are scaled.
        fields["tie_word_embeddings"] = model.tied_head
    return fields | {"model_type": family, "dtype": dtype.name}


def _read_config(model: Model) -> JsonObject:
    return json.loads(loader.origin(model).settings[hub.CONFIG])


def _stored_name(model: Model, name: str) -> str:
    return (
        name
        if _is_bare(loader.origin(model).settings[hub.CONFIG])
        else names.stored_name(model, name)
    )


@functools.lru_cache(1)
def _is_bare(config: bytes) -> bool:
    return heads.is_bare(json.loads(config))


def _write_json(path: Path, content: JsonObject) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _keep_copies(target: Path, new: Path, files: list[str]) -> Path:
    """Makes copies of the target's files part of the save, in a subfolder that it returns."""
    choices = (f"previous-{i}" for i in itertools.count(1))
    name = next(x for x in choices if not os.path.lexists(target / x))
    for file in files:
        (new / name / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(target / file, new / name / file)
    return target / name


@contextlib.contextmanager
def _staged(folder: Folder) -> Iterator[tuple[Path, Path, set[str]]]:
    """The folder, and what `atomic.replacing` gives for it."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise InputError(f"folder must be a path, not {show(folder)}")
    target = Path(folder).expanduser()
    with error_context(f"cannot save to {folder}"):
        target.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(target) as (new, removed):
            yield target, new, removed
            config = next(new.glob("*config.json"))
            for file in new.glob("*.safetensors"):
                shutil.copymode(config, file)  # safetensors would let no one else read its files.
