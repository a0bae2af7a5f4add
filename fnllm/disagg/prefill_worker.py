"""The prefill worker."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Self

from fnllm import platforms
from fnllm.config import options
from fnllm.core import model_source, startup
from fnllm.models.checkpoint import hub
from fnllm.threads import in_background
from fnllm.tracing import recorder


class PrefillWorker:
    """Computes prompts for Engines that list its `address` in `prefill_workers`.

    It serves from a thread of its own until it is closed. The options are in docs/distributed.md.
    """

    def __init__(self, model: hub.ModelName, **keywords: object) -> None:
        from fnllm.disagg.kv_producer import KvProducer

        settings = options.parse(keywords, options.PrefillOptions)
        assert isinstance(settings, options.PrefillOptions)
        startup.check_devices()
        source = model_source.find(model, settings)
        recorder.claim(settings.trace)
        with contextlib.ExitStack() as resources:
            core, self.sizing = startup.start(source, settings, resources)
            if platforms.current().warm_up:  # Or the first requests would time out.
                core.warm_up(prefill_only=True)
            host, port = settings.transfer_host, settings.transfer_port
            producer = KvProducer(core, host, port, self.sizing.link_buffer_bytes)
            resources.callback(producer.close)
            serve = functools.partial(self._serve, producer.step, resources.pop_all())
        self.address, self._closing = producer.address, threading.Event()
        self._ended = in_background(serve)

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
        with resources:
            while not self._closing.is_set():
                step()
