"""A prefill worker's side of transfers."""

import datetime
import functools
import time
from pathlib import Path

import numpy as np
import zmq
from jax.experimental import transfer

from fnllm.arrays import NOWHERE
from fnllm.engine.adapters import Library
from fnllm.engine.loop import Loop
from fnllm.engine.sequence import Sequence
from fnllm.engine.workers import handshake, messages, wire
from fnllm.engine.workers.messages import Failed, Message, Prefill, Ready, Send
from fnllm.errors import InputError, blame
from fnllm.fields import INT_MAX, integer
from fnllm.sampling import request
from fnllm.sampling.params import SamplingParams
from fnllm.scheduler.control import Route

Job = tuple[bytes, int]  # A decode worker, and its number for the job.

PING_SECONDS = 0.25
_ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0, seed=0)  # Which no one reads.


class Sender:
    def __init__(self, loop: Loop, library: Library, host: str, port: int, buffer: int) -> None:
        here = wire.resolve("transfer_host", host)
        self._loop, self._library, self._buffer = loop, library, buffer
        self._server = wire.page_server(here)
        self._identity = handshake.identity_of(loop)
        self.jobs: dict[Job, Sequence] = {}
        self._pinged = time.monotonic()
        self._socket = wire.open_socket(zmq.ROUTER)
        self._socket.router_mandatory = True
        with blame(f"cannot listen on {here}:{port}"):
            self._socket.bind(f"tcp://{here}:{port or '*'}")
        self.address = self._socket.get_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")

    def close(self) -> None:
        self._socket.close()

    def turn(self) -> None:
        """Answers what has arrived, and then computes a step, or waits a little for more."""
        for peer, message in wire.inbox(self._socket):
            self._hear(peer, message)
        if time.monotonic() - self._pinged > PING_SECONDS:
            self._pinged = time.monotonic()
            for peer in self._peers():
                self._say(peer, messages.Ping())
        for x in self._loop.turn()[1] if self.jobs else ():
            self._report(x)
        if not self.jobs or self._loop.idle:
            self._socket.poll(round(1000 * PING_SECONDS))

    def _hear(self, peer: bytes, message: Message) -> None:
        match message:
            case messages.Hello():
                self._say(peer, messages.Welcome(self._identity, self._server.address()))
            case Prefill() if (peer, message.job) not in self.jobs:
                try:
                    self.jobs[peer, message.job] = x = self._sequence(peer, message)
                    self._loop.add([x])
                except InputError as error:
                    self._say(peer, Failed(message.job, str(error)))
            case Send():
                self._offer(peer, message)
            case messages.Release():
                self._drop((peer, message.job))

    def _sequence(self, peer: bytes, asked: Prefill) -> Sequence:
        config, adapter = self._loop.runner.config, None
        vocab, longest = config.device.model.vocab_size, config.scheduler.max_model_len - 1
        tokens = request.token_ids("prompt", asked.tokens, vocab, longest)
        if asked.adapter:
            with blame("adapter"):  # A peer's word downloads nothing.
                adapter = self._library.get(Path(asked.adapter).resolve(strict=True))
            if adapter.digest != asked.adapter_digest:
                raise InputError(f"its adapter {asked.adapter} has other weights")
        return Sequence(
            request_id=(peer, asked.job),
            prompt=tokens,
            params=_ONE_TOKEN,
            limit=len(tokens) + 1,
            priority=integer(-INT_MAX)("priority", asked.priority),
            cache_salt=asked.cache_salt,
            whole_pages=asked.whole_pages,
            adapter=adapter,
            route=Route.SEND,
            recomputes=False,
        )

    def _report(self, x: Sequence) -> None:
        job: Job = x.request_id  # type: ignore[assignment]
        assert x.completion
        if job not in self.jobs:
            return
        if x.completion.finish_reason == "error":
            del self.jobs[job]
            self._say(job[0], Failed(job[1], str(x.completion.stop_reason)))
        else:
            window = self._buffer // len(self._peers())
            self._say(job[0], Ready(job[1], x.completion.cached_tokens, window))

    def _offer(self, peer: bytes, asked: Send) -> None:
        """A pull that is never answered keeps its memory, so even a bad one gets an error."""
        runner, x = self._loop.runner, self.jobs.get((peer, asked.job))
        try:
            if not (x and x.completion and x.row is not None):
                raise InputError("it no longer holds the pages")
            held = runner.scheduler.holdings(x.row)[0]
            pool = integer(0, len(held) - 1)("pool", asked.pool)
            integer(1, runner.programs.copies_at_once[pool])("pages at once", len(asked.places))
            check = functools.partial(integer(0, held.shape[1] - 1), "place")
            sheets = held[pool, list(map(check, asked.places))]
            if np.any(sheets == NOWHERE):
                raise InputError("it has no such pages")
            pages = runner.read(pool, sheets)
        except InputError as error:
            pages = [transfer.make_error_array(runner.programs.page(0), error)]
        expiry = datetime.datetime.now() + datetime.timedelta(minutes=1)
        self._server.await_pull(asked.ticket % 2**62, pages, timeout=expiry)

    def _peers(self) -> set[bytes]:
        return {peer for peer, _ in self.jobs}

    def _say(self, peer: bytes, message: Message) -> None:
        try:
            self._socket.send_multipart([peer, messages.encode(message)])
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            for job in [job for job in self.jobs if job[0] == peer]:
                self._drop(job)

    def _drop(self, job: Job) -> None:
        if x := self.jobs.pop(job, None):
            self._loop.cancel([x])
