"""The sockets: ZeroMQ's for messages, and JAX's transfer server for pages. None of it blocks."""

import ipaddress
import logging
import socket
from collections.abc import Iterator
from typing import Any

import jax
import zmq
from jax.experimental import transfer

from fnllm.disagg import protocol
from fnllm.disagg.protocol import Message
from fnllm.errors import InputError, error_context

log = logging.getLogger("fnllm")

# With several streams of small pieces, copies to and from a GPU overlap the sockets' work.
STREAMS, PIECE_BYTES = 4, 4 * 2**20


def resolve(name: str, host: str) -> ipaddress.IPv4Address:
    with error_context(f"{name} {host!r}"):
        address = ipaddress.IPv4Address(socket.gethostbyname(host))
    if address.is_unspecified:
        raise InputError(f"{name} is given to peers, so it must be one address, not {host}")
    return address


def page_server(host: ipaddress.IPv4Address) -> Any:
    # JAX would abort the process if it could not listen.
    with error_context(f"cannot listen on transfer_host {host}"):
        socket.create_server((str(host), 0)).close()
    anywhere, client = f"{host}:0", jax.devices()[0].client
    return transfer.start_transfer_server(
        client, anywhere, [anywhere] * STREAMS, transfer_size=PIECE_BYTES
    )


def open_socket(kind: int) -> zmq.Socket:
    opened: zmq.Socket = zmq.Context.instance().socket(kind)
    # What waits to be sent is bounded by the requests in transfer.
    opened.linger, opened.sndhwm, opened.maxmsgsize = 0, 0, protocol.MOST_BYTES
    return opened


def frames(source: zmq.Socket) -> Iterator[list[bytes]]:
    """What has arrived."""
    while source.poll(0):
        yield source.recv_multipart()


def inbox(source: zmq.Socket) -> Iterator[tuple[bytes, Message]]:
    """The same as messages, each with its sender's name if the socket has many peers."""
    for parts in frames(source):
        try:
            yield parts[0], protocol.decode(parts[-1])
        except InputError as error:
            log.warning("%s", error)
