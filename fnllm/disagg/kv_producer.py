"""A prefill worker's side of transfers."""

import datetime
import functools
import time
from pathlib import Path

import numpy as np
import zmq
from jax.experimental import transfer

from fnllm.arrays import OUT_OF_RANGE
from fnllm.core.engine_core import EngineCore
from fnllm.disagg import transport
from fnllm.disagg.transport import Failed, Message, Prefill, Ready, Send, Welcome
from fnllm.errors import InputError, error_context
from fnllm.inputs.lora_registry import LoraRegistry
from fnllm.requests.sequence import Sequence
from fnllm.runtime.pipeline import transfer_server
from fnllm.sampling import request_checks
from fnllm.sampling.params import SamplingParams
from fnllm.scheduler.state import Route
from fnllm.validation import INT_MAX, integer

Job = tuple[bytes, int]  # A decode worker, and its number for the job.

PING_SECONDS = 0.25
_ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0, seed=0)  # Which no one reads.


class KvProducer:
    def __init__(self, core: EngineCore, host: str, port: int, buffer_bytes: int) -> None:
        here = transfer_server.resolve("transfer_host", host)
        self._core, self._buffer_bytes = core, buffer_bytes
        self._lora_registry = LoraRegistry(core.model_runner.config.device)
        self._server = transfer_server.start(here)
        self._identity = transport.identity_of(core)
        self.jobs: dict[Job, Sequence] = {}
        self._pinged = time.monotonic()
        self._socket = transport.open_socket(zmq.ROUTER)
        self._socket.router_mandatory = True
        with error_context(f"cannot listen on {here}:{port}"):
            self._socket.bind(f"tcp://{here}:{port or '*'}")
        self.address = self._socket.get_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")

    def close(self) -> None:
        self._socket.close()

    def step(self) -> None:
        """Answers what has arrived, and then computes a step, or waits a little for more."""
        for peer, message in transport.inbox(self._socket):
            self._handle(peer, message)
        if time.monotonic() - self._pinged > PING_SECONDS:
            self._pinged = time.monotonic()
            for peer in self._peers():
                self._send(peer, transport.Ping())
        for sequence in self._core.step().finished if self.jobs else ():
            self._report(sequence)
        if not self.jobs or self._core.idle:
            self._socket.poll(round(1000 * PING_SECONDS))

    def _handle(self, peer: bytes, message: Message) -> None:
        match message:
            case transport.Hello():
                self._send(peer, Welcome(identity=self._identity, address=self._server.address()))
            case Prefill() if (peer, message.job) not in self.jobs:
                try:
                    self.jobs[peer, message.job] = sequence = self._make_sequence(peer, message)
                    self._core.add([sequence])
                except InputError as error:
                    self._send(peer, Failed(job=message.job, why=str(error)))
            case Send():
                self._offer(peer, message)
            case transport.Release():
                self._drop((peer, message.job))

    def _make_sequence(self, peer: bytes, message: Prefill) -> Sequence:
        config, adapter = self._core.model_runner.config, None
        vocab, longest = config.device.model.vocab_size, config.scheduler.max_model_len - 1
        tokens = request_checks.token_ids("prompt", message.tokens, vocab, longest)
        if message.adapter:
            with error_context("adapter"):  # A peer's word downloads nothing.
                adapter = self._lora_registry.get(Path(message.adapter).resolve(strict=True))
            if adapter.digest != message.adapter_digest:
                raise InputError(f"its adapter {message.adapter} has other weights")
        return Sequence(
            request_id=(peer, message.job),
            prompt=tokens,
            params=_ONE_TOKEN,
            limit=len(tokens) + 1,
            priority=integer(-INT_MAX)("priority", message.priority),
            cache_salt=message.cache_salt,
            whole_pages=message.whole_pages,
            adapter=adapter,
            route=Route.SEND,
            recomputes=False,
        )

    def _report(self, sequence: Sequence) -> None:
        job: Job = sequence.request_id  # type: ignore[assignment]
        if job not in self.jobs:
            return
        (peer, number), result = job, sequence.completion
        assert result
        if result.finish_reason == "error":
            del self.jobs[job]
            self._send(peer, Failed(job=number, why=str(result.stop_reason)))
        else:
            window = self._buffer_bytes // len(self._peers())
            self._send(peer, Ready(job=number, cached_tokens=result.cached_tokens, window=window))

    def _offer(self, peer: bytes, message: Send) -> None:
        """A pull that is never answered keeps its memory, so even a bad one gets an error."""
        runner, sequence = self._core.model_runner, self.jobs.get((peer, message.job))
        try:
            if not (sequence and sequence.completion and sequence.row is not None):
                raise InputError("it no longer holds the pages")
            held = self._core.scheduler.holdings(sequence.row)[0]
            pool = integer(0, len(held) - 1)("pool", message.pool)
            most = runner.executables.copies_at_once[pool]
            integer(1, most)("pages at once", len(message.places))
            check = functools.partial(integer(0, held.shape[1] - 1), "place")
            sheets = held[pool, list(map(check, message.places))]
            if np.any(sheets == OUT_OF_RANGE):
                raise InputError("it has no such pages")
            pages = runner.read_pages(pool, sheets)
        except InputError as error:
            pages = [transfer.make_error_array(runner.executables.page(0), error)]
        expiry = datetime.datetime.now() + datetime.timedelta(minutes=1)
        self._server.await_pull(message.ticket % 2**62, pages, timeout=expiry)

    def _peers(self) -> set[bytes]:
        return {peer for peer, _ in self.jobs}

    def _send(self, peer: bytes, message: Message) -> None:
        try:
            self._socket.send_multipart([peer, transport.encode(message)])
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            for job in [job for job in self.jobs if job[0] == peer]:
                self._drop(job)

    def _drop(self, job: Job) -> None:
        if sequence := self.jobs.pop(job, None):
            self._core.cancel([sequence])
