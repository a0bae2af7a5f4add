"""Prefix hits of simulated replicas on Mooncake's trace, beside one cache of their total size."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import fnllm
from experiments import shapes
from experiments.benchmark.components.simulation import BLOCK_TOKENS, SHAPE, TOKEN_BYTES, lru_hits
from experiments.benchmark.tables import Rows

# The replicas, each one's cache in GiB, and how many times as fast as recorded the requests come.
CLUSTERS = [(2, 360, 1), (3, 120, 2), (6, 360, 0.5), (8, 40, 4), (8, 40, 5)]
CLUSTERS += [(12, 120, 10), (32, 40, 16)]


def table(mooncake: Path) -> Rows:
    yield (
        *("replicas", "GiB each", "rate", "one cache's hits, %"),
        *("share kept", "busiest", "first token, s"),
        *("round robin: share kept", "busiest", "first token, s"),
    )
    with tempfile.TemporaryDirectory() as folder:
        model = shapes.write_config(SHAPE, Path(folder))
        for replicas, size, rate in CLUSTERS:
            one = lru_hits(mooncake, replicas * size * 2**30 // (BLOCK_TOKENS * TOKEN_BYTES))
            options = {"ranks": replicas, "kv_cache_memory_bytes": size * 2**30, "rate_scale": rate}
            runs = (
                fnllm.simulate(model, mooncake, progress=False, routing=x, **options)
                for x in ("prefix", "round_robin")
            )
            yield replicas, size, rate, one, *(x for run in runs for x in _figures(run, one))


def _figures(run: fnllm.Results, one_cache: float) -> Iterator[float]:
    """The second is the most tokens that any replica computed, as a multiple of the mean."""
    table, summary = run.table, run.summary()
    assert summary["completed"] == summary["requests"]
    tokens = table["input_tokens"] - table["cached_tokens"] + table["output_tokens"]
    computed = np.bincount(table["rank"], tokens, summary["ranks"])
    yield 100 * summary["prefix_hit_rate"] / one_cache
    yield float(computed.max() / computed.mean())
    yield summary["latency_seconds"]["time_to_first_token"]["mean"]
