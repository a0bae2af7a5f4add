"""Finds a checkpoint's files, and reads those that are JSON."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.models.checkpoint import atomic, download
from fnllm.validation import JsonObject, instance_of, show

ModelName = str | os.PathLike[str]

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
TEMPLATES = "additional_chat_templates"
MODULES, POOLING = "modules.json", "1_Pooling/config.json"  # sentence-transformers' files.
SENTENCE_CONFIG = "sentence_bert_config.json"
_OF_MODULES = POOLING, SENTENCE_CONFIG, "config_sentence_transformers.json"
VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json"
SETTINGS = (
    "generation_config.json",
    *VOCABULARIES,
    "tokenizer_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATES}/default.jinja",
    f"{TEMPLATES}/tool_use.jinja",
    MODULES,
)


def find(name: ModelName, *, weights: bool = False) -> Path:
    """The folder of that name, or else the Hub model's, downloaded once, its weights on request.

    A Hub name may end in `@` and a revision.
    """
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"model must be a Hub name or a folder, not {show(name)}")
    if (folder := Path(name).expanduser()).is_dir():
        with error_context(f"cannot finish the interrupted save in {folder}"):
            atomic.recover(folder)
        return folder
    name = os.fspath(name)
    with error_context(f"model {name!r} is not a folder, and the Hub did not provide it"):
        return (_download_weights if weights else _download_settings)(name)


def find_tokenizer(name: ModelName) -> Path:
    """Like `find`, for a Hub repository that may hold no model."""
    if Path(name).expanduser().is_dir():
        return find(name)
    with error_context(
        f"tokenizer {os.fspath(name)!r} is not a folder, and the Hub did not provide it"
    ):
        return _download_tokenizer(os.fspath(name))


def at_revision(name: ModelName, revision: str | None) -> ModelName:
    """The name by which `find` takes a branch, a tag or a commit of a Hub model."""
    if revision is None or revision == "" or not isinstance(name, str | os.PathLike):
        return name
    instance_of(str)("revision", revision)
    if Path(name).expanduser().is_dir():
        raise InputError(f"revision has no effect with the folder {name}; it is for a Hub name")
    if "@" in os.fspath(name):
        raise InputError(f"{name} names a revision already")
    return f"{os.fspath(name)}@{revision}"


def split_revision(name: str) -> tuple[str, str | None]:
    """A Hub repository and its revision. A folder's absolute name has none."""
    repository, _, revision = name.partition("@")
    return (name, None) if os.path.isabs(name) else (repository, revision or None)


def absolute_name(name: ModelName) -> str:
    """A name that `find` still takes once the working directory has changed."""
    folder = Path(name).expanduser()
    return os.fspath(folder.absolute() if folder.is_dir() else name)


def settings_in(folder: Path) -> list[str]:
    """The files, other than configs and weights, that are loaded with a folder's model."""
    templates = (f"{TEMPLATES}/{x.name}" for x in folder.glob(f"{TEMPLATES}/*.jinja"))
    return sorted(x for x in {*SETTINGS, *_OF_MODULES, *templates} if (folder / x).exists())


def read_settings(folder: Path) -> dict[str, bytes]:
    with error_context(f"cannot read {folder}"):
        return {x: (folder / x).read_bytes() for x in (*settings_in(folder), CONFIG)}


def holds_only_an_adapter(folder: Path) -> bool:
    """Some adapters come with a copy of their base model's config."""
    files = CONFIG, WEIGHTS, INDEX, ADAPTER_CONFIG, ADAPTER_WEIGHTS
    has = {x for x in files if (folder / x).exists()}
    only_adapter_weights = ADAPTER_WEIGHTS in has and not has & {WEIGHTS, INDEX}
    return ADAPTER_CONFIG in has and (CONFIG not in has or only_adapter_weights)


def weight_files(folder: Path) -> list[str]:
    """Only the files that transformers would read count, so a stray one changes nothing."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    listing = read_json(folder / INDEX)
    with error_context(f"{folder / INDEX} has no usable weight_map"):
        return sorted({os.fspath(shard) for shard in listing["weight_map"].values()})


def require_weights(folder: Path) -> None:
    if missing := [x for x in weight_files(folder) if not (folder / x).exists()]:
        others = ", and fnllm reads neither pytorch_model.bin nor GGUF" * (missing[0] == WEIGHTS)
        raise InputError(f"{missing[0]} is missing{others}")


@functools.cache
def _download_settings(name: str) -> Path:
    name, revision = split_revision(name)
    if not (folder := download.snapshot_with(name, revision, [CONFIG, ADAPTER_CONFIG])):
        raise FileNotFoundError("found no config.json, nor an adapter's")
    download.add_files(name, folder, [CONFIG, ADAPTER_CONFIG, *SETTINGS])
    download.add_files(name, folder, _OF_MODULES * (folder / MODULES).exists())
    if (folder / CONFIG).exists() and (folder / ADAPTER_CONFIG).exists():
        # Only its weights tell an adapter from a model that has kept an adapter's files.
        download.add_files(name, folder, [ADAPTER_WEIGHTS, INDEX])
        download.add_files(name, folder, [WEIGHTS] * holds_only_an_adapter(folder))
    return folder


@functools.cache
def _download_tokenizer(name: str) -> Path:
    name, revision = split_revision(name)
    if not (folder := download.snapshot_with(name, revision, VOCABULARIES)):
        raise FileNotFoundError(f"found no {VOCABULARIES[0]}")
    download.add_files(name, folder, [CONFIG, *SETTINGS])  # The config may imply its class.
    return folder


@functools.cache
def _download_weights(name: str) -> Path:
    folder, name = _download_settings(name), split_revision(name)[0]
    if (folder / ADAPTER_CONFIG).exists():
        download.add_files(name, folder, [ADAPTER_WEIGHTS])
    if (folder / CONFIG).exists():
        download.add_files(name, folder, [WEIGHTS])
        download.add_files(name, folder, [] if (folder / WEIGHTS).exists() else [INDEX])
    if not holds_only_an_adapter(folder):
        download.add_files(name, folder, weight_files(folder))
        require_weights(folder)
    return folder


def read_json(path: Path) -> JsonObject:
    with error_context(f"cannot read {path}"):
        content = json.loads(path.read_bytes(), object_hook=_special_float)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def _special_float(fields: JsonObject) -> Any:
    """transformers writes infinity as `{"__float__": "Infinity"}`."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields
