"""Copies arrays from the first process's memory to the others', over TCP.

The store of `jax.distributed` compresses whatever it carries, at under 10 MB a second. A collective
would need device memory, and a GPU for each process.
"""

import contextlib
import hmac
import secrets
import socket
from collections.abc import Iterable

import numpy as np

from fnllm.runtime.multihost import MultiHost

TOKEN_BYTES = 16


def send(hosts: MultiHost, arrays: list[np.ndarray]) -> None:
    """In the first process. It is a round, in which each of the others must `receive`."""

    def send_to_all() -> None:
        for host, port, token in hosts.gather(None)[1:]:
            try:
                _send_to((host, port), bytes.fromhex(token), arrays, hosts.timeout)
            except OSError as error:  # A command would take a `BrokenPipeError` for its output's.
                raise ConnectionError(f"cannot send weights to {host}:{port}: {error}") from error

    hosts.watched(send_to_all)


def receive(hosts: MultiHost, arrays: Iterable[np.ndarray]) -> None:
    """Fills contiguous arrays. It listens only until the first process has connected."""

    def receive_all() -> None:
        token = secrets.token_bytes(TOKEN_BYTES)
        with _listen_towards(hosts.coordinator_address) as listener:
            hosts.gather([*listener.getsockname()[:2], token.hex()])
            connection = _accept(listener, token, hosts.timeout)
        with connection, connection.makefile("rb") as stream:
            for array in arrays:
                if stream.readinto(_as_bytes(array)) < array.nbytes:
                    raise ConnectionError("the first process stopped in the middle of some weights")

    hosts.watched(receive_all)


def _send_to(
    address: tuple[str, int], token: bytes, arrays: list[np.ndarray], timeout: float
) -> None:
    with socket.create_connection(address, timeout) as connection:
        connection.settimeout(None)  # A large array takes long, and heartbeats are watched.
        connection.sendall(token)
        for array in arrays:
            connection.sendall(_as_bytes(np.ascontiguousarray(array)))


def _listen_towards(address: str) -> socket.socket:
    """On the interface by which this host reaches that address."""
    host, _, port = address.rpartition(":")
    family, kind, *_, target = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # It sends nothing.
        return socket.create_server((probe.getsockname()[0], 0), family=family)


def _accept(listener: socket.socket, token: bytes, timeout: float) -> socket.socket:
    """The first connection that begins with the token."""
    while True:
        connection, _ = listener.accept()
        connection.settimeout(timeout)
        with contextlib.suppress(OSError):
            if hmac.compare_digest(connection.recv(TOKEN_BYTES, socket.MSG_WAITALL), token):
                connection.settimeout(None)
                return connection
        connection.close()


def _as_bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
