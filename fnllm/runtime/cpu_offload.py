"""The host tier's memory, and the copies to and from it.

Each page is an array, because `jax.device_put` is the one kind of copy that runs beside the
accelerator's compute: it waits for the work queued before it, but later work does not wait for it.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from fnllm.arrays import OUT_OF_RANGE
from fnllm.runtime.model_executables import ModelExecutables
from fnllm.scheduler.plan import Copies
from fnllm_kernels.paging import Arena


class PendingLoad(NamedTuple):
    pool: int
    sheets: np.ndarray
    pages: list[jax.Array]


class CpuOffloader:
    """At most half of `buffer_bytes` on the accelerator is on its way out, and half in.

    Both sizes are for each device.
    """

    def __init__(self, executables: ModelExecutables, buffer_bytes: int, pinned_bytes: int) -> None:
        self._executables = executables
        self._device = executables.page(0).sharding
        self._room = self._device.num_devices * buffer_bytes // 2
        self._host = self._device.with_memory_kind("pinned_host") if pinned_bytes else self._device
        self._pages: dict[tuple[int, int], jax.Array] = {}
        self._leaving: collections.deque[tuple[jax.Array, int]] = collections.deque()
        self._unpinned = pinned_bytes

    def pin(self) -> None:
        """This takes seconds, and most short runs store no page, so it waits for the first."""
        if self._unpinned:
            _pin(self._unpinned, self._host)
            self._unpinned = 0

    def store(self, arena: Arena, copies: Copies) -> None:
        self.pin()
        for pool, sheets, numbers in self._groups(copies):
            most = self._executables.copies_at_once[pool]
            self._await_room(most * self._executables.page(pool).size * arena.dtype.itemsize)
            pages = self._executables.read_pages(arena, pool, sheets)
            keys = [(pool, number) for number in numbers.tolist()]
            for key in keys:  # First, so that the new pages take the old ones' memory.
                self._pages.pop(key, None)
            stored = jax.device_put(pages, self._host)
            self._pages.update(zip(keys, stored, strict=True))
            self._leaving.append((stored[-1], sum(x.nbytes for x in stored)))

    def clear(self) -> None:
        self._pages.clear()

    def begin_loads(self, copies: Copies) -> list[PendingLoad]:
        """Sets as many pages off as the buffer holds. Call it just before the step's compute."""
        loads, room = [], self._room
        for pool, numbers, sheets in self._groups(copies):
            pages = [self._pages[pool, number] for number in numbers.tolist()]
            room -= sum(x.nbytes for x in pages)
            loads.append(PendingLoad(pool, sheets, self._fetch(pages) if room >= 0 else pages))
        return loads

    def finish_loads(self, arena: Arena, loads: list[PendingLoad]) -> Arena:
        """Empties `loads` as it goes, which frees the buffer for the rest."""
        while loads:
            pool, sheets, pages = loads.pop(0)
            arena = self._executables.write_pages(arena, pool, sheets, self._fetch(pages))
        return arena

    def _fetch(self, pages: list[jax.Array]) -> list[jax.Array]:
        is_on_device = pages[0].sharding.memory_kind == self._device.memory_kind
        return pages if is_on_device else jax.device_put(pages, self._device)

    def _await_room(self, size: int) -> None:
        while self._leaving and size + sum(nbytes for _, nbytes in self._leaving) > self._room:
            self._leaving.popleft()[0].block_until_ready()

    def _groups(self, copies: Copies) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        pools = zip(self._executables.copies_at_once, *copies, strict=True)
        for pool, (size, *columns) in enumerate(pools):
            source, destination = np.stack(columns)[:, columns[0] != OUT_OF_RANGE]
            for start in range(0, len(source), size):
                yield pool, source[start : start + size], destination[start : start + size]


def _pin(size: int, host: jax.sharding.Sharding) -> None:
    """XLA's allocator keeps the region, for pages to reuse."""
    # The allocator rounds up to `size`, or to what its cap leaves. One axis could not be so long.
    shape = size // 256, 240, host.num_devices
    jax.jit(lambda: lax.empty(shape, np.uint8), out_shardings=host)().block_until_ready()
