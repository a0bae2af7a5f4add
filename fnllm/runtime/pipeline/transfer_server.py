"""Starts JAX's transfer server, which carries arrays between processes and needs no NCCL."""

import ipaddress
import socket
from typing import Any

import jax
from jax.experimental import transfer

from fnllm.errors import InputError, error_context

# With several streams of small pieces, copies to and from a GPU overlap the sockets' work.
STREAMS, PIECE_BYTES = 4, 4 * 2**20


def resolve(name: str, host: str) -> ipaddress.IPv4Address:
    with error_context(f"{name} {host!r}"):
        address = ipaddress.IPv4Address(socket.gethostbyname(host))
    if address.is_unspecified:
        raise InputError(f"{name} is given to peers, so it must be one address, not {host}")
    return address


def start(host: ipaddress.IPv4Address) -> Any:
    # JAX would abort the process if it could not listen.
    with error_context(f"cannot listen on transfer_host {host}"):
        socket.create_server((str(host), 0)).close()
    anywhere, client = f"{host}:0", jax.devices()[0].client
    return transfer.start_transfer_server(
        client, anywhere, [anywhere] * STREAMS, transfer_size=PIECE_BYTES
    )
