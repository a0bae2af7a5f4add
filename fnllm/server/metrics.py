"""Prometheus metrics. Every label's value is the server's or the operator's, never a client's."""

import functools
import time

import prometheus_client as prometheus

from fnllm.server.asks import Ask
from fnllm.server.driver import Driver
from fnllm.server.inbox import Inbox

SECONDS = [x * 10.0**power for power in range(-2, 3) for x in (1, 2.5, 5)]


class Metrics:
    def __init__(self, driver: Driver) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        counter, gauge, histogram = (
            functools.partial(kind, namespace="fnllm", registry=registry)
            for kind in (prometheus.Counter, prometheus.Gauge, prometheus.Histogram)
        )
        self.responses = counter("responses", "HTTP responses begun.", ["status"])
        self.pending = gauge("pending_choices", "Choices queued, running or being sent.")
        self._choices = counter("choices", "Choices that have ended.", ["model", "outcome"])
        self._tokens = counter("tokens", "Tokens of requests that have ended.", ["model", "kind"])
        self._first = histogram("first_token_seconds", "From a request's arrival.", buckets=SECONDS)
        self._whole = histogram("request_seconds", "From arrival to the end.", buckets=SECONDS)
        usage = gauge("kv_cache_usage", "The share of pages that requests hold.", ["pool"])
        for pool in range(len(driver.kv_cache_usage)):
            usage.labels(pool).set_function(lambda pool=pool: driver.kv_cache_usage[pool])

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
