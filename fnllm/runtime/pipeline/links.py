"""Carries activations from each pipeline stage to the next, and results to every process.

Each device sends its own shard to the device in the same place of the next stage. No collective is
used, so processes can share a GPU.
"""

import base64
import socket
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from fnllm.errors import InputError
from fnllm.models import mesh
from fnllm.models.partition import local_shards
from fnllm.runtime.multihost import MultiHost, SingleHost
from fnllm.runtime.pipeline import transfer_server

Shards = dict[int, list[jax.Array]]  # A tree's leaves, by the device's index in its stage.
Arrays = list[np.ndarray]


class PipelineLinks:
    """A stage is known by its rank, and a batch by a number that all the processes agree on."""

    def __init__(self, devices: Sequence[Mesh], hosts: SingleHost, transfer_host: str) -> None:
        self._devices, self._hosts = devices, hosts
        self._server: Any = None
        self._connections: dict[int, Any] = {}  # By process.
        if isinstance(hosts, MultiHost):
            self._connect(transfer_host)

    def send(self, rank: int, batch: int, tree: PyTree) -> Shards:
        """From that stage. Returns the shards that stay in this process, for `receive`."""
        leaves, kept = jax.tree.leaves(tree), {}
        for i in local_shards(self._devices[rank]):
            here, there = (self._devices[x].devices[i] for x in (rank, rank + 1))
            own = [y.data for x in leaves for y in x.addressable_shards if y.device == here]
            if there.process_index == here.process_index:
                kept[i] = jax.device_put(own, there)
            else:
                self._server.await_pull(self._ticket(rank, batch, i), own)
        return kept

    def receive(self, rank: int, batch: int, like: PyTree, kept: Shards) -> PyTree:
        """On that stage. The arrays may still be on their way."""
        (leaves, tree), devices = jax.tree.flatten(like), self._devices[rank]

        def pulled(i: int) -> list[jax.Array]:
            connection = self._connections[self._devices[rank - 1].devices[i].process_index]
            shapes = mesh.with_shardings(devices.devices[i], leaves)
            return connection.pull(self._ticket(rank - 1, batch, i), shapes)

        shards = [kept.get(i) or pulled(i) for i in local_shards(devices)]
        if devices.size == 1:
            return jax.tree.unflatten(tree, shards[0])
        whole = (
            jax.make_array_from_single_device_arrays(x.shape, x.sharding, own)
            for x, *own in zip(mesh.with_shardings(devices, leaves), *shards, strict=True)
        )
        return jax.tree.unflatten(tree, whole)

    def share(self, own: dict[Any, Arrays]) -> dict[Any, Arrays]:
        """The entries of all the processes. Their keys are numbers, text or None."""
        if not self._server:
            return own
        encoded = [(key, list(map(_encode, arrays))) for key, arrays in own.items()]
        entries = (entry for process in self._hosts.gather(encoded) for entry in process)
        return {key: [_decode(*x) for x in arrays] for key, arrays in entries}

    def share_from(self, rank: int, get: Callable[[], Arrays]) -> Arrays:
        """What `get` gives in a process of that stage."""
        return self.share({rank: get()} if self._devices[rank].local_devices else {})[rank]

    def _connect(self, transfer_host: str) -> None:
        here = transfer_server.resolve("transfer_host", transfer_host)
        self._server = transfer_server.start(here)
        own = jax.process_index(), self._server.address(), socket.gethostname(), here.is_loopback
        processes, addresses, names, on_loopback = zip(*self._hosts.gather(own), strict=True)
        if len(set(names)) > 1 and any(on_loopback):
            raise InputError(
                "the pipeline spans hosts, so each process needs a transfer_host that the others "
                "can reach"
            )
        self._connections = {
            process: self._server.connect(address)
            for process, address in zip(processes, addresses, strict=True)
            if process != jax.process_index()
        }

    def _ticket(self, rank: int, batch: int, shard: int) -> int:
        return (batch * len(self._devices) + rank) * self._devices[rank].size + shard


def _encode(x: np.ndarray) -> tuple[str, tuple[int, ...], str]:
    return x.dtype.name, x.shape, base64.b64encode(x.tobytes()).decode()


def _decode(dtype: str, shape: list[int], data: str) -> np.ndarray:
    return np.frombuffer(bytearray(base64.b64decode(data)), dtype).reshape(shape)
