"""Both sides of a broadcast, on two threads of this process."""

import concurrent.futures
import socket
import threading
import types

import jax.numpy as jnp
import numpy as np
import pytest

from fnllm.runtime import broadcast

ARRAYS = [np.arange(600_000, dtype=np.float32).reshape(-1, 3).T, np.ones(5, jnp.bfloat16)]


def transfer(sent, before_sending=lambda host, port: None):
    values, barrier = [None, None], threading.Barrier(2)

    def hosts(index):
        def gather(value):
            values[index] = value
            barrier.wait(60)
            if index == 0:
                before_sending(*values[1][:2])
            return values

        own = {"timeout": 60, "coordinator_address": address}
        return types.SimpleNamespace(gather=gather, watched=lambda fn: fn(), **own)

    filled = [np.zeros(x.shape, x.dtype) for x in ARRAYS]
    with (
        socket.create_server(("127.0.0.1", 0)) as coordinator,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        address = "{}:{}".format(*coordinator.getsockname())
        sending = threads.submit(broadcast.send, hosts(0), sent)
        broadcast.receive(hosts(1), filled)
        sending.result()
    assert values[1][0] == "127.0.0.1"
    return filled


def test_arrays_arrive_whole_and_a_connection_without_the_token_is_dropped():
    def connect_by_mistake(host, port):
        with socket.create_connection((host, port)) as connection:
            connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")

    for found, array in zip(transfer(ARRAYS, connect_by_mistake), ARRAYS, strict=True):
        np.testing.assert_array_equal(found, array, strict=True)


def test_a_transfer_that_is_cut_short_is_an_error():
    with pytest.raises(ConnectionError, match="in the middle"):
        transfer(ARRAYS[:1])
