"""Finds a checkpoint's files, and reads those that are JSON."""

import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from fnllm.errors import InputError, blame
from fnllm.fields import show

ModelName = str | os.PathLike[str]

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
# The shards of Qwen3.5 have names like "model.safetensors-00001-of-00004.safetensors".
_WEIGHT_FILES = ["model.safetensors", "model*-of-*.safetensors", "adapter_model.safetensors"]


def find(name: ModelName, *, weights: bool = False) -> Path:
    """The folder of that name, or else the Hub model's, downloaded once, its weights on request."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"model must be a Hub name or a folder, not {show(name)}")
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    return _download(os.fspath(name), weights)


@functools.cache
def _download(name: str, weights: bool) -> Path:
    import huggingface_hub

    with blame(f"model {name!r} is not a folder, and the Hub did not provide it"):
        patterns = _WEIGHT_FILES if weights else _SMALL_FILES
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))


def fingerprint(folder: Path) -> str:
    """Tells checkpoints apart by their settings and 256 samples of each shard, not by path."""
    digest = hashlib.blake2b(digest_size=16)
    for name in "config.json", "generation_config.json", "adapter_config.json":
        content = read_json(folder / name) if (folder / name).exists() else {}
        digest.update(json.dumps(content, sort_keys=True).encode())
    for path in sorted(path for pattern in _WEIGHT_FILES for path in folder.glob(pattern)):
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
