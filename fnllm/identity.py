"""The one definition of "the same computation".

An identity names its parts, so that a refusal can say which one differs. `Engine.fingerprint` is
a digest of all of them. Workers compare those of the model, and a batch that is resumed compares
all but those of the platform.
"""

import dataclasses
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fnllm import platforms
from fnllm.device.forward import without_draft
from fnllm.device.state import DeviceConfig
from fnllm.device.user_functions import UserFunctions
from fnllm.models.checkpoint import hub, loader
from fnllm.models.checkpoint.checksum import checksum
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.outputs import Completion
from fnllm.validation import show
from fnllm.version import VERSION
from fnllm_kernels import Backend, gpu_target

Identity = dict[str, Any]

_LIBRARIES = "llguidance", "tokenizers", "transformers"
# These can change how a result is rounded, but not which model answers which request.
PLATFORM = (
    *("fnllm", "JAX", *_LIBRARIES, "architecture"),
    *("device", "kernels", "page_size", "tensor_parallel_size"),
)
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
)
# Saving a checkpoint again may change these. Those that matter show in another part.
_CONFIG_NOTES = {
    *("_name_or_path", "architectures", "transformers_version", "use_cache"),
    *("dtype", "torch_dtype", "eos_token_id"),
}


def of_weights(config: DeviceConfig, weights: Weights) -> str:
    """It reads every weight."""
    return checksum(config.model, without_draft(weights), _product_dtype(config))


def of_model(config: DeviceConfig, weights: str) -> Identity:
    """All that the logits of given token ids depend on. `weights` is from `of_weights`."""
    return {
        "fnllm": VERSION,
        "JAX": jax.__version__,
        "device": _device(config.backend),
        "dtype": config.dtype.name,
        "quantization": config.weight_format and config.weight_format.name,
        "kv_cache_dtype": "fp8" if config.layout.fp8 else "auto",
        "kernels": str(config.backend),
        "page_size": config.layout.page_size,
        "tensor_parallel_size": config.model.devices,
        "architecture": _architecture(config.model),
        "weights": weights,
    }


def of_drafts(config: DeviceConfig, draft_weights: Weights) -> Identity:
    """Drafts change no result, but they are in the pages that workers exchange."""
    drafts = [x.model for x in config.model_layouts[1:]]
    dtype = _product_dtype(config)
    return {
        "draft_model": [[_architecture(x), checksum(x, draft_weights, dtype)] for x in drafts],
        # A recurrent state has room for the drafts' inputs.
        "speculative_tokens": config.drafts if config.layout.recurrent else None,
    }


def of_user_functions(user: UserFunctions, backend: Backend) -> Identity:
    """XLA compiles them even beside the native kernels. A prefill worker has none."""
    compiled_by = Backend.PORTABLE if backend is Backend.NATIVE else backend
    return dict(user.digests) | {"device": _device(compiled_by)} if user.digests else {}


def of_settings(folder: Path, model: Model) -> Identity:
    """Of the checkpoint's files besides its weights, as far as no other part has them."""
    family, fields = loader.text_fields(hub.read_json(folder / "config.json"))
    # For a decoder the weights show whether the head is tied. For T5 the field scales the logits.
    notes = _CONFIG_NOTES | (set() if model.encoder else {"tie_word_embeddings"})
    config = {name: x for name, x in fields.items() if name not in notes}
    heads = {"pooling": dataclasses.asdict(model.pooling)} if model.pooling else {}
    return {"config.json": digest([family, config])} | heads


def of_tokenizer(folder: Path | None) -> Identity:
    return {"tokenizer": folder and _tokenizer(folder)}


def of_libraries() -> Identity:
    return {name: importlib.metadata.version(name) for name in _LIBRARIES}


def of_limit(completion: Completion, max_model_len: int, is_encoder_decoder: bool) -> Identity:
    """`max_model_len` is a part only of the results that it has ended."""
    lengths = len(completion.prompt_token_ids), len(completion.token_ids)
    is_full = sequence_length(*lengths, is_encoder_decoder) == max_model_len
    is_cut = is_full and completion.finish_reason == "length"
    return {"max_model_len": max_model_len} if is_cut else {}


def sequence_length(prompt: int, output: int, is_encoder_decoder: bool) -> int:
    """What `max_model_len` bounds. A decoder with an encoder begins from one token."""
    return (1 if is_encoder_decoder else prompt) + output


def mismatch(ours: Mapping[str, object], theirs: Mapping[str, object]) -> str | None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            return f"it differs in {name}: {show(theirs.get(name))} there, and {show(value)} here"
    return None


def digest(value: object) -> str:
    """Of anything that JSON can hold."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()


def _device(backend: Backend) -> str:
    """XLA's code for a CPU follows its vector instructions. The native kernels' bits do not."""
    if backend is Backend.NATIVE:
        return "any CPU"
    kind = f"{jax.devices()[0].device_kind} on {platform.machine()}"
    if backend is Backend.PALLAS and gpu_target.requested():
        return f"{kind}, as {gpu_target.requested()}"
    if not platforms.current().is_cpu:
        return kind
    build: Any = np.show_config("dicts")
    return " ".join([kind, *build["SIMD Extensions"].get("found", [])])


def _product_dtype(config: DeviceConfig) -> np.dtype:
    """What the kernels round a quantised weight to. If widening would too, the identity is one."""
    return np.dtype(np.float32) if config.backend is Backend.NATIVE else config.dtype


def _architecture(model: Model) -> str:
    """The layers as this release reads them from the config."""
    layers = dataclasses.replace(model.unsharded, origin=None, matrix_dtype=None, stored_formats=())
    return digest(repr(dataclasses.astuple(layers)))


def _tokenizer(folder: Path) -> str:
    files = hub.read_settings(folder)
    settings = json.loads(files.get("tokenizer_config.json", "{}"))
    settings.pop("chat_template", None)
    contents = {x: hashlib.sha256(files[x]).hexdigest() for x in _TOKENIZER_FILES if x in files}
    return digest([settings, contents])
