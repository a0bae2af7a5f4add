"""The prefill worker."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from typing import Self

from fnllm import platforms
from fnllm.config import options
from fnllm.core import model_source, startup
from fnllm.models.checkpoint import hub
from fnllm.tracing import recorder


class PrefillWorker:
    """Computes prompts for Engines that list its `address` in `prefill_workers`.

    It serves from a thread of its own until it is closed. The options are in docs/distributed.md.
    """

    def __init__(self, model: hub.ModelName, **keywords: object) -> None:
        from fnllm.disagg.kv_producer import KvProducer

        given = options.parse(keywords, options.PrefillOptions)
        assert isinstance(given, options.PrefillOptions)
        startup.check_devices()
        source = model_source.find(model, given)
        recorder.claim(given.trace)
        with contextlib.ExitStack() as resources:
            core, self.sizing, lora_registry = startup.start(source, given, resources)
            if platforms.current().warm_up:  # Or the first requests would time out.
                core.warm_up(prefill_only=True)
            place = given.transfer_host, given.transfer_port
            producer = KvProducer(core, lora_registry, *place, self.sizing.link_buffer_bytes)
            resources.callback(producer.close)
            serving = [producer.step, resources.pop_all()]
        self.address, self._closing = producer.address, threading.Event()
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        threading.Thread(target=self._serve, args=serving, daemon=True).start()

    def wait(self) -> None:
        """Returns once the worker is closed, or raises what stopped it."""
        self._ended.result()

    def close(self) -> None:
        """Drops every job, and frees the weights and the KV cache."""
        self._closing.set()
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _serve(self, step: Callable[[], None], resources: contextlib.ExitStack) -> None:
        try:
            with resources:
                while not self._closing.is_set():
                    step()
        except Exception as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)
