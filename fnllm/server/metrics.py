"""Prometheus metrics. Every label's value is the server's or the operator's, never a client's."""

import time
from typing import Any

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

from fnllm.server.engine_thread import EngineThread
from fnllm.server.generation_request import GenerationRequest
from fnllm.server.output_queue import OutputQueue

SECONDS = [x * 10.0**power for power in range(-2, 3) for x in (1, 2.5, 5)]


class Metrics:
    def __init__(self, engine_thread: EngineThread) -> None:
        self._registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=self._registry)
        own: Any = {"namespace": "fnllm", "registry": self._registry}
        timed = own | {"buckets": SECONDS}
        self.responses = Counter("responses", "HTTP responses begun.", ["status"], **own)
        self.pending = Gauge("pending_choices", "Choices queued, running or being sent.", **own)
        self._choices = Counter("choices", "Choices that ended.", ["model", "outcome"], **own)
        self._tokens = Counter("tokens", "Tokens of requests that ended.", ["model", "kind"], **own)
        self._first = Histogram("first_token_seconds", "From arrival to the first token.", **timed)
        self._whole = Histogram("request_seconds", "From arrival to the end.", **timed)
        usage = Gauge("kv_cache_usage", "The share of the fullest pool that requests hold.", **own)
        usage.set_function(lambda: max(engine_thread.kv_cache_usage))

    def record(
        self, generation: GenerationRequest, output_queue: OutputQueue, arrived: float
    ) -> None:
        """Counts a request that the engine accepted, however it ended."""
        model, finished = generation.options.model.name, output_queue.finished.values()
        for completion in finished:
            self._choices.labels(model, completion.finish_reason).inc()
        self._choices.labels(model, "cancelled").inc(generation.choices - len(finished))
        self._tokens.labels(model, "prompt").inc(sum(map(len, generation.prompts)))
        self._tokens.labels(model, "cached").inc(output_queue.cached_tokens)
        self._tokens.labels(model, "output").inc(output_queue.tokens)
        if output_queue.first_heard is not None:
            self._first.observe(output_queue.first_heard - arrived)
        self._whole.observe(time.monotonic() - arrived)

    def page(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)
