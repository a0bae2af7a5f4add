"""Runs the app under uvicorn, from the first connection to the end of the drain."""

import asyncio
import contextlib
import gc
import math
import signal
import socket
from typing import Any

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from fnllm.engine import followers
from fnllm.engine.async_engine import AsyncEngine
from fnllm.engine.engine import Engine
from fnllm.errors import EngineDeadError, error_context
from fnllm.server import app
from fnllm.server.options import ServerOptions
from fnllm.server.protocol import SHUTTING_DOWN
from fnllm.server.served_models import ServedModels
from fnllm.server.weight_updates import WeightUpdateHandlers

BACKLOG = 2048
UNSENT_BYTES = 2**16
# conda-forge's Python does not define it, so this is Linux's number.
TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)
AFTER_DRAIN_SECONDS = 2  # For the errors of requests that outlast the drain to be sent.
UNHEALTHY_SECONDS = 3  # For which a server across hosts answers with its failure, before it ends.


def listen(options: ServerOptions) -> socket.socket:
    with error_context(f"cannot listen on {options.host}:{options.port}"):
        listener = socket.create_server((options.host, options.port), backlog=BACKLOG)
    # Connections inherit this. Without it, a chunk waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    # Without this, the kernel takes megabytes, and no more until a third of them has been read.
    with contextlib.suppress(OSError):  # Not every system has it.
        listener.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES)
    return listener


def _with_send_timeout(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn's protocol, but it drops a connection that takes none of its reply for so long."""

    class SendTimeoutProtocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        _watch: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            transport.set_write_buffer_limits(0)  # So that a reply's last bytes are watched too.

        def pause_writing(self) -> None:
            super().pause_writing()
            self._check(math.inf)

        def resume_writing(self) -> None:
            self._stop_watching()
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_watching()
            super().connection_lost(exc)

        def _check(self, before: float) -> None:
            if (left := self.transport.get_write_buffer_size()) < before:
                self._watch = self.loop.call_later(seconds, self._check, left)
            else:
                self.transport.abort()  # `close` would wait for the buffer to be sent.

        def _stop_watching(self) -> None:
            if self._watch:
                self._watch.cancel()

    return SendTimeoutProtocol


class Server(uvicorn.Server):
    """Make it on the event loop that will run it. It has the engine until `serve` returns.

    Attributes:
      failure: Why a model that spans processes cannot go on, which ends the server.
    """

    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self._hosts = followers.hosts_of(engine)
        self.failure: Exception | None = None
        served, self.engine = ServedModels(engine, options), AsyncEngine.from_engine(engine)
        self.updates = WeightUpdateHandlers(served, self.engine)
        self._drain_seconds = options.shutdown_timeout
        config = uvicorn.Config(
            app.create(served, self.engine, self.updates),
            http=_with_send_timeout(options.client_timeout),
            ws="none",
            lifespan="off",
            backlog=BACKLOG,
            log_config=None,  # Its own would close every handler that the process has.
            log_level="warning",
            access_log=False,  # Its lines would hold clients' text.
            server_header=False,
            # Longer than clients keep an idle connection, so that none is closed as it is reused.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=math.ceil(self._drain_seconds) + AFTER_DRAIN_SECONDS,
        )
        super().__init__(config)

    async def on_tick(self, counter: int) -> bool:
        """An idle engine takes no step, so it would not notice that a process is lost."""
        if self._hosts and not self.failure:
            self.should_exit |= self._hosts.should_stop
            try:
                await self.engine.check_health()
                self._hosts.check()
            except (EngineDeadError, ConnectionError) as error:
                self.failure = error
                self.engine.fail(EngineDeadError(str(error)))
                asyncio.get_running_loop().call_later(UNHEALTHY_SECONDS, self._stop)
        return await super().on_tick(counter)

    def _stop(self) -> None:
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_seconds, self.engine.fail, SHUTTING_DOWN)
        await self.updates.end_pauses()
        try:
            await super().shutdown(sockets)
        finally:
            self.engine.fail(SHUTTING_DOWN)
            await self.engine.close()


def serve(engine: Engine, listener: socket.socket, options: ServerOptions) -> bool:
    """Prints its URL, and serves until a signal. Returns whether the engine lasted."""

    async def run() -> bool:
        server = Server(engine, options)
        # uvicorn raises the signal again after the drain, which must not end the process then.
        signal.signal(signal.SIGTERM, server.handle_exit)
        gc.freeze()  # A full collection of what JAX has loaded would pause every stream.
        print("http://{}:{}".format(*listener.getsockname()), flush=True)
        await server.serve([listener])
        if server.failure:
            raise ConnectionError(str(server.failure))
        return not server.engine.crashed

    return asyncio.run(run())
