"""The adapters that requests name, on the host."""

import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Protocol

import jax
import numpy as np

from fnllm.errors import InputError, error_context
from fnllm.inputs import chat_template
from fnllm.inputs.chat_template import ChatTemplate
from fnllm.inputs.weight_version import WeightVersion
from fnllm.models.checkpoint import file_stats, hub
from fnllm.models.lora import lora_params, lora_slots, peft
from fnllm.models.lora.lora_slots import LoraWeights
from fnllm.models.lora.peft import LoraUpdate
from fnllm.models.spec import Model
from fnllm.models.user_weights import require_values
from fnllm.validation import show


@dataclasses.dataclass(frozen=True)
class LoraRequest:
    """An adapter as it was when it was read, whatever becomes of its folder."""

    name: str
    number: int  # The scheduler's, one for each content.
    weights: LoraWeights
    version: WeightVersion = WeightVersion()  # Of the update that gave it its name, if one did.
    template: ChatTemplate | None = None  # If its folder has one, or names special tokens.

    @property
    def digest(self) -> str:
        return self.weights.digest

    @property
    def folder(self) -> Path | None:
        return self.weights.folder


class AdapterLimits(Protocol):
    """What an adapter must fit."""

    @property
    def model(self) -> Model: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def adapter_slots(self) -> int: ...
    @property
    def adapter_rank(self) -> int: ...


def find(name: hub.ModelName) -> Path:
    """The folder of an adapter whose config is one that fnllm can run."""
    if not isinstance(name, str | os.PathLike) or not name:
        raise InputError(f"adapter must be a Hub name or a folder, not {show(name)}")
    with error_context(f"adapter {name}"):
        peft.read_config(hub.find(name))
        return hub.find(name, weights=True)


class LoraRegistry:
    """Reads a folder again whenever its files have changed. Keeps those in use, and a few more.

    Any thread may call it.
    """

    def __init__(self, config: AdapterLimits) -> None:
        self._config, self._lock = config, threading.Lock()
        in_use = weakref.WeakValueDictionary[Hashable, LoraWeights]()

        def read(
            name: str, folder: Path, version: Hashable
        ) -> tuple[LoraWeights, ChatTemplate | None]:
            found = in_use.get((name, version)) or lora_slots.read(name, config.model, config.dtype)
            in_use[name, version] = found
            return found, chat_template.of_adapter(folder)

        self._read = functools.lru_cache(4 * config.adapter_slots)(read)
        self._numbers: dict[str, int] = {}
        self._from_memory: dict[str, LoraRequest] = {}

    def put(
        self, name: str, adapter: lora_params.Tree | LoraRequest, version: WeightVersion
    ) -> LoraRequest:
        """From now on the name means this adapter, and no folder."""
        self._require_slots()
        if not isinstance(name, str) or not name:
            raise InputError(f"adapter must be a name, not {show(name)}")
        if not isinstance(adapter, LoraRequest):
            adapter = self._register(name, self._rounded(adapter))
        self._from_memory[name] = dataclasses.replace(self.get(adapter), name=name, version=version)
        return self._from_memory[name]

    def get(self, name: hub.ModelName | LoraRequest) -> LoraRequest:
        self._require_slots()
        if isinstance(name, LoraRequest):
            if self._numbers.get(name.digest) != name.number:
                raise InputError(f"adapter {name.name} was read by another engine")
            return name
        if isinstance(name, str) and name in self._from_memory:
            return self._from_memory[name]
        try:
            folder = find(name)
        except InputError as error:
            if not self._from_memory:
                raise
            raise InputError(f"{error}; in memory are {show([*self._from_memory])}") from error

        def read() -> tuple[LoraWeights, ChatTemplate | None]:
            return self._read(os.fspath(name), folder, tuple(file_stats.of_adapter(folder).items()))

        weights, template = file_stats.read_unchanged(folder, file_stats.of_adapter, read)
        return dataclasses.replace(self._register(os.fspath(name), weights), template=template)

    def _require_slots(self) -> None:
        if not self._config.adapter_slots:
            raise InputError("an adapter needs slots: set max_loras")

    def _rounded(self, tree: lora_params.Tree) -> LoraWeights:
        require_values(tree)
        model, dtype, updates = self._config.model, self._config.dtype, {}
        for matrix, halves in jax.device_get(lora_params.updates(model, tree)).items():
            rounded = (peft.rounded(f"the update of {matrix}", half, dtype) for half in halves)
            updates[matrix] = LoraUpdate._make(rounded)
        return lora_slots.identified(updates)

    def _register(self, name: str, weights: LoraWeights) -> LoraRequest:
        if weights.rank > (most := self._config.adapter_rank):
            raise InputError(f"adapter {name} has rank {weights.rank}, but max_lora_rank is {most}")
        with self._lock:
            number = self._numbers.setdefault(weights.digest, len(self._numbers) + 1)
        return LoraRequest(name, number, weights)
