"""Prometheus metrics. Every label's value is the server's or the operator's, never a client's."""

import time
from typing import Any

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

from fnllm.engine.async_engine import AsyncEngine
from fnllm.server.generation import GenerationRequest
from fnllm.server.pooling import PoolingRequest
from fnllm.server.reply_queue import ReplyQueue

SECONDS = [x * 10.0**power for power in range(-2, 3) for x in (1, 2.5, 5)]


class Metrics:
    def __init__(self, engine: AsyncEngine) -> None:
        self.registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=self.registry)
        own: Any = {"namespace": "fnllm", "registry": self.registry}
        timed = own | {"buckets": SECONDS}
        self.responses = Counter("responses", "HTTP responses begun.", ["status"], **own)
        self.pending = Gauge("pending_choices", "Choices queued, running or being sent.", **own)
        self._choices = Counter("choices", "Choices that ended.", ["model", "outcome"], **own)
        self._tokens = Counter("tokens", "Tokens of requests that ended.", ["model", "kind"], **own)
        self._first = Histogram("first_token_seconds", "From arrival to the first token.", **timed)
        self._whole = Histogram("request_seconds", "From arrival to the end.", **timed)
        usage = Gauge("kv_cache_usage", "The share of the fullest pool that requests hold.", **own)
        usage.set_function(lambda: max(engine.kv_cache_usage))

    def record(
        self, request: GenerationRequest | PoolingRequest, queue: ReplyQueue, arrived: float
    ) -> None:
        """Counts a request that the engine accepted, however it ended."""
        model = request.model.name
        for completion in queue.finished:
            self._choices.labels(model, completion.finish_reason).inc()
        self._choices.labels(model, "cancelled").inc(request.num_choices - len(queue.finished))
        self._tokens.labels(model, "prompt").inc(sum(map(len, request.prompts)))
        self._tokens.labels(model, "cached").inc(queue.cached_tokens)
        self._tokens.labels(model, "output").inc(queue.tokens)
        if queue.first_token_time is not None:
            self._first.observe(queue.first_token_time - arrived)
        self._whole.observe(time.monotonic() - arrived)
