"""Finds a checkpoint's files, and reads those that are JSON."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fnllm.errors import InputError, blame
from fnllm.fields import show

ModelName = str | os.PathLike[str]

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
INDEX = "model.safetensors.index.json"
SETTINGS = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)


def find(name: ModelName, *, weights: bool = False) -> Path:
    """The folder of that name, or else the Hub model's, downloaded once, its weights on request."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"model must be a Hub name or a folder, not {show(name)}")
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    with blame(f"model {os.fspath(name)!r} is not a folder, and the Hub did not provide it"):
        return (_download_weights if weights else _download_settings)(os.fspath(name))


def lasting_name(name: ModelName) -> str:
    """One that `find` still takes once the working directory has changed."""
    folder = Path(name).expanduser()
    return os.fspath(folder.absolute() if folder.is_dir() else name)


def read_settings(folder: Path) -> dict[str, bytes]:
    with blame(f"cannot read {folder}"):
        files = (x for x in (*SETTINGS, "config.json") if (folder / x).exists())
        return {x: (folder / x).read_bytes() for x in files}


def weight_files(folder: Path) -> list[str]:
    """Only the files that transformers would read count, so a stray one changes nothing."""
    if (folder / "model.safetensors").exists() or not (folder / INDEX).exists():
        return ["model.safetensors"]
    listing = read_json(folder / INDEX)
    with blame(f"{folder / INDEX} has no usable weight_map"):
        return sorted({os.fspath(shard) for shard in listing["weight_map"].values()})


# Files are asked for by name, as in transformers: `snapshot_download` needs a listing of the
# commit, which some mirrors do not serve.
@functools.cache
def _download_settings(name: str) -> Path:
    import huggingface_hub.errors

    try:
        config = huggingface_hub.hf_hub_download(name, "config.json")
    except huggingface_hub.errors.EntryNotFoundError:
        with blame("found no config.json, nor an adapter's"):
            config = huggingface_hub.hf_hub_download(name, ADAPTER_CONFIG)
    _download(name, folder := Path(config).parent, (ADAPTER_CONFIG, *SETTINGS))
    return folder


@functools.cache
def _download_weights(name: str) -> Path:
    folder = _download_settings(name)
    _download(name, folder, ["model.safetensors", INDEX, ADAPTER_WEIGHTS])
    if not (folder / ADAPTER_WEIGHTS).exists() or (folder / INDEX).exists():
        _download(name, folder, files := weight_files(folder))
        if missing := [file for file in files if not (folder / file).exists()]:
            raise FileNotFoundError(f"{missing[0]} is missing, or the Hub is out of reach")
    return folder


def _download(name: str, snapshot: Path, files: Sequence[str]) -> None:
    """Adds to a snapshot those of `files` that its commit has."""
    import huggingface_hub.errors

    def download(file: str) -> None:
        # The cache also knows which files do not exist, so a second start needs no more requests.
        if huggingface_hub.try_to_load_from_cache(name, file, revision=snapshot.name) is None:
            with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
                huggingface_hub.hf_hub_download(name, file, revision=snapshot.name)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(download, files))


def fingerprint(folder: Path, weights: bool = True) -> str:
    """Tells checkpoints apart by their settings and 256 samples of each shard, not by path."""
    digest = hashlib.blake2b(digest_size=16)
    for name in "config.json", "generation_config.json", ADAPTER_CONFIG:
        content = read_json(folder / name) if (folder / name).exists() else {}
        digest.update(json.dumps(content, sort_keys=True).encode())
    shards = [*weight_files(folder), ADAPTER_WEIGHTS] if weights else []
    for path in filter(Path.exists, map(folder.joinpath, shards)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for i in range(256):
                file.seek(i * size // 256)
                digest.update(file.read(4096))
    return digest.hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    with blame(f"cannot read {path}"):
        content = json.loads(path.read_bytes(), object_hook=_special_float)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def _special_float(fields: dict[str, Any]) -> Any:
    """transformers writes infinity as `{"__float__": "Infinity"}`."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields
