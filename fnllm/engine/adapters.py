"""The adapters that requests name, on the host."""

import dataclasses
import functools
import os
from collections.abc import Hashable
from pathlib import Path

from fnllm.device.state import DeviceConfig
from fnllm.errors import InputError, blame
from fnllm.models import adapters, hub
from fnllm.models.adapters import Adapter


@dataclasses.dataclass(frozen=True)
class Named:
    """A request's adapter. It stays as it was when submitted, whatever becomes of its folder."""

    name: str
    number: int  # The scheduler's, one for each content.
    weights: Adapter

    @property
    def digest(self) -> str:
        return self.weights.digest

    @property
    def folder(self) -> Path:
        return self.weights.folder


class Library:
    """Reads a folder again whenever its files have changed, and remembers the latest few."""

    def __init__(self, config: DeviceConfig) -> None:
        def read(name: str, stamps: Hashable) -> Adapter:
            return adapters.read(name, config.model, config.dtype)

        self._config, self._read = config, functools.lru_cache(4 * config.adapter_slots)(read)
        self._numbers: dict[str, int] = {}

    def get(self, name: hub.ModelName) -> Named:
        if not self._config.adapter_slots:
            raise InputError("an adapter needs slots: set max_loras")
        with blame("adapter"):
            stats = map(os.stat, sorted(hub.find(name).glob("adapter_*")))
            stamps = tuple((x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in stats)
        weights, most = self._read(os.fspath(name), stamps), self._config.adapter_rank
        if weights.rank > most:
            raise InputError(f"adapter {name} has rank {weights.rank}, but max_lora_rank is {most}")
        number = self._numbers.setdefault(weights.digest, len(self._numbers) + 1)
        return Named(os.fspath(name), number, weights)
