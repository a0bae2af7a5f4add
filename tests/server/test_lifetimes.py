"""Clients that leave or lag, a full queue, an engine that fails, and the end of a server."""

import contextlib
import http.client
import json
import socket
import sys
import threading
import time

import numpy as np
import openai
import pytest

import fnllm
from fnllm.server import launcher
from fnllm.server.options import ServerOptions
from tests import engines
from tests.engines import greedy
from tests.server import servers
from tests.server.servers import ENDLESS, events, until

SHORT = {"prompt": [5], "max_tokens": 2}


@contextlib.contextmanager
def held(engine):
    """The engine's next step lasts until the block ends. Yields whether it has begun."""
    begun, released, step = threading.Event(), threading.Event(), engine.step

    def wait_and_step(timeout):
        begun.set()
        released.wait()
        return step(timeout)

    engine.step = wait_and_step
    try:
        yield begun
    finally:
        released.set()


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def is_served(connection, server):
    return connection.getsockname() in [x.client for x in list(server.server_state.connections)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_the_work(engine, stream):
    with servers.threaded(engine) as (client, _):
        with held(engine) as begun:
            with client.unread(ENDLESS | {"stream": stream, "n": 2}):
                assert begun.wait(servers.PATIENCE)
            until(lambda: client.metric("choices_total", outcome="cancelled") == 2)
        client.complete([5], max_tokens=1)
    left = engine.decisions[0].request_id
    assert [engine.explain(left, i).outcome for i in range(2)] == ["cancelled"] * 2


def test_a_server_process_stops_a_stream_that_its_client_closes(client):
    with client.complete([5], ENDLESS, n=8, stream=True) as chunks:
        path = f"/v1/explanations/{next(chunks).id}?index=7"
    client.wait_until_idle()
    assert client.http.get(path).json()["outcome"] == "cancelled"


def test_a_slow_reader_stalls_no_one_and_loses_nothing(engine):
    [out] = engine.generate([[5]], greedy(600, logprobs=20))
    body = ENDLESS | {"max_tokens": 600, "temperature": 0, "logprobs": 20, "stream": True}
    with servers.threaded(engine) as (client, _), client.unread(body) as connection:
        response = response_on(connection)
        assert client.complete([6], {"ignore_eos": True}).usage.completion_tokens == 16
        until(lambda: not engine.busy)
        assert client.metric("pending_choices") == 1
        chunks = events(response.read().decode())
    pieces = [x["choices"][0]["logprobs"]["token_logprobs"] for x in chunks]
    assert [x for piece in pieces for x in piece] == out.logprobs
    assert max(map(len, pieces)) > 100  # What it had missed came as one chunk.


def test_the_server_answers_during_a_step_and_refuses_what_the_queue_cannot_hold(engine):
    def status(path="/v1/completions", **fields):
        return client.http.post(path, json=fields).status_code

    with (
        servers.threaded(engine, max_pending_choices=3) as (client, _),
        contextlib.ExitStack() as stack,
    ):
        with held(engine) as begun:
            connection = stack.enter_context(client.unread(SHORT | {"n": 2}))
            assert begun.wait(servers.PATIENCE)
            assert client.http.get("/health").status_code == 200
            assert status("/tokenize", prompt="a") == 200
            assert status(prompt=[-1]) == status(**SHORT, n=4) == 400
            assert status(**SHORT, structured_outputs={"regex": "("}) == 400
            with pytest.raises(openai.RateLimitError):
                client.complete("a", n=2, stream=True)
        assert response_on(connection).status == 200
        client.wait_until_idle()
        assert status(**SHORT, n=3) == 200


def test_an_engine_failure_fails_health_and_every_waiting_request(tiny, caplog):
    def fail(*_):
        raise RuntimeError("a secret of the operator's")

    with (
        engines.make(tiny) as engine,
        servers.threaded(engine) as (client, server),
        contextlib.ExitStack() as stack,
    ):
        with held(engine) as begun:
            streaming = response_on(stack.enter_context(client.unread(ENDLESS | {"stream": True})))
            assert begun.wait(servers.PATIENCE)
            queued = [
                stack.enter_context(client.unread(SHORT | {"stream": x})) for x in (True, False)
            ]
            until(lambda: client.metric("pending_choices") == 3)
            engines.runner(engine).execute = fail
        [event] = events(streaming.read().decode())
        assert event["error"]["code"] == "engine_failed"
        assert [response_on(x).status for x in queued] == [503, 503]
        health, later = client.http.get("/health"), client.http.post("/v1/completions", json=SHORT)
        assert health.status_code == later.status_code == 503
        assert server.engine.crashed
        assert "secret" in caplog.text
        assert "secret" not in f"{event} {health.text} {later.text}"


def test_logits_that_are_not_finite_fail_their_request_alone(tiny):
    with engines.make(tiny) as engine:
        own = engines.runner(engine).weights
        own["embedding"] = own["embedding"].at[7].set(np.nan)
        with servers.threaded(engine) as (client, _):
            for fields in {}, {"echo": True, "logprobs": 1}:
                with pytest.raises(openai.InternalServerError, match="not finite"):
                    client.complete([5, 7, 5], **fields)
            with pytest.raises(openai.APIError, match="not finite"):
                list(client.complete([7], stream=True))
            assert client.complete([5], max_tokens=1).usage.completion_tokens == 1
            assert client.http.get("/health").status_code == 200
        engines.assert_clean(engine)


def test_a_drain_lets_a_request_finish_and_takes_no_more(engine):
    with (
        servers.threaded(engine, shutdown_timeout=servers.PATIENCE) as (client, server),
        contextlib.ExitStack() as stack,
    ):
        with held(engine) as begun:
            body = SHORT | {"stream": True, "ignore_eos": True}
            connection = stack.enter_context(client.unread(body))
            assert begun.wait(servers.PATIENCE)
            server.should_exit = True
            until(lambda: not server.servers[0].is_serving())
        chunks = events(response_on(connection).read().decode())
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"


def test_requests_that_outlast_the_drain_get_an_error(tiny):
    with (
        engines.make(tiny) as engine,
        servers.threaded(engine, shutdown_timeout=0) as (client, server),
        held(engine) as begun,
        client.unread(ENDLESS) as connection,
    ):
        assert begun.wait(servers.PATIENCE)
        server.should_exit = True
        response = response_on(connection)
        assert (response.status, b"shutting_down" in response.read()) == (503, True)


@pytest.mark.slow
def test_sigterm_lets_requests_finish_and_completes_the_trace(tiny, tmp_path):
    flags = f"--trace={tmp_path}", f"--shutdown_timeout={servers.PATIENCE}"
    with servers.process(tiny, *flags) as (client, child):
        chunks = client.complete([5], {"ignore_eos": True}, max_tokens=200, n=8, stream=True)
        child.terminate()
        chunks = list(chunks)
        assert [x.choices[0].finish_reason for x in chunks].count("length") == 8
        assert child.wait(servers.PATIENCE) == 0
    assert fnllm.explain(tmp_path, chunks[0].id, 7).output_tokens == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_loses_its_places_and_its_connection(engine, stream):
    body = {"prompt": engines.prompt(70), "n": 8, "echo": True, "logprobs": 20, "stream": stream}
    limits = {"client_timeout": 0.2, "max_echo_logprobs": 8 * 70 * 21}
    with servers.threaded(engine, **limits) as (client, server):
        assert client.http.post("/v1/completions", json=body | {"n": 9}).status_code == 400
        with client.unread(body) as connection:
            response = response_on(connection)
            client.wait_until_idle()
            assert not is_served(connection, server)
            with pytest.raises(http.client.IncompleteRead):
                response.read()


def test_a_reply_whose_end_is_never_read_loses_its_connection(engine):
    body = {"prompt": engines.prompt(50), "echo": True, "logprobs": 20}  # Less than a slice.
    with (
        servers.threaded(engine, client_timeout=0.2) as (client, server),
        client.unread(body) as connection,
    ):
        response = response_on(connection)
        until(lambda: not is_served(connection, server))
        with pytest.raises(http.client.IncompleteRead):
            response.read()


def test_a_client_that_reads_less_than_a_slice_in_each_timeout_gets_everything(engine):
    body = {"prompt": engines.prompt(70), "n": 8, "echo": True, "logprobs": 20}
    with (
        servers.threaded(engine, client_timeout=1) as (client, _),
        client.unread(body) as connection,
    ):
        response, raw = response_on(connection), b""
        for _ in range(30):
            raw += response.read(2000)
            time.sleep(0.05)
        assert len(json.loads(raw + response.read())["choices"]) == 8


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may lack the option")
def test_the_kernel_keeps_little_unsent_so_that_slow_reading_shows():
    with (
        launcher.listen(ServerOptions(port=0, served_model_name=servers.NAME)) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        most = accepted.getsockopt(socket.IPPROTO_TCP, launcher.TCP_NOTSENT_LOWAT)
    assert most == launcher.UNSENT_BYTES


def test_a_body_that_stalls_times_out(engine):
    with (
        servers.threaded(engine, client_timeout=0.2) as (client, server),
        socket.create_connection(server.servers[0].sockets[0].getsockname()) as connection,
    ):
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        assert response_on(connection).status == 408
        assert client.metric("pending_choices") == 0
