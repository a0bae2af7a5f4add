"""Prometheus metrics. Every label's value is the server's or the operator's, never a client's."""

import functools
import time
from typing import Any

import prometheus_client as prometheus

from fnllm.server.asks import Ask
from fnllm.server.driver import Driver
from fnllm.server.inbox import Inbox

SECONDS = [x * 10.0**power for power in range(-2, 3) for x in (1, 2.5, 5)]


class Metrics:
    def __init__(self, driver: Driver) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        ours: Any = {"namespace": "fnllm", "registry": registry}
        counter = functools.partial(prometheus.Counter, **ours)
        gauge = functools.partial(prometheus.Gauge, **ours)
        histogram = functools.partial(prometheus.Histogram, buckets=SECONDS, **ours)
        self.responses = counter("responses", "HTTP responses begun.", ["status"])
        self.pending = gauge("pending_choices", "Choices queued, running or being sent.")
        self._choices = counter("choices", "Choices that have ended.", ["model", "outcome"])
        self._tokens = counter("tokens", "Tokens of requests that have ended.", ["model", "kind"])
        self._first = histogram("first_token_seconds", "From arrival to the first token.")
        self._whole = histogram("request_seconds", "From arrival to the end.")
        usage = gauge("kv_cache_usage", "The share of the fullest pool that requests hold.")
        usage.set_function(lambda: max(driver.kv_cache_usage))

    def record(self, ask: Ask, inbox: Inbox, arrived: float) -> None:
        """Counts a request that the engine accepted, however it ended."""
        model, finished = ask.terms.model, inbox.finished.values()
        for completion in finished:
            self._choices.labels(model, completion.finish_reason).inc()
        self._choices.labels(model, "cancelled").inc(ask.choices - len(finished))
        self._tokens.labels(model, "prompt").inc(sum(map(len, ask.prompts)))
        self._tokens.labels(model, "cached").inc(inbox.cached_tokens)
        self._tokens.labels(model, "output").inc(inbox.tokens)
        if inbox.first_heard is not None:
            self._first.observe(inbox.first_heard - arrived)
        self._whole.observe(time.monotonic() - arrived)

    def page(self) -> bytes:
        return prometheus.generate_latest(self._registry)
