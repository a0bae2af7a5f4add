"""What recording a trace costs."""

import tempfile
from typing import Any

import fnllm
from experiments import prediction
from experiments.benchmark import decode_timing
from experiments.benchmark.tables import Rows

ROUNDS = {"Llama-3.1-8B": 2, "Qwen3-0.6B": 5}  # About 6 s, in which several parts are written.
WORKLOAD = "synthetic:requests=128,input=256,output=64-192"
CONCURRENCY = 64


def table() -> Rows:
    yield "shape", "no trace, tokens/s", "with a trace, tokens/s", "cost, %"
    for shape in ROUNDS:
        plain, traced = throughputs(shape, **prediction.OPTIONS)
        yield shape, plain, traced, 100 * (1 - traced / plain)


def throughputs(shape: str, **options: Any) -> tuple[float, float]:
    """Output tokens a second without a trace and with one, from engines run off, on, on, off."""
    tokens, seconds = [0, 0], [0.0, 0.0]
    for traced in 0, 1, 1, 0:
        with (
            tempfile.TemporaryDirectory() as folder,
            decode_timing.start(shape, **options, trace=folder * traced) as engine,
        ):
            engine.warm_up()
            _round(engine, 0)
            for figures in (_round(engine, seed + 1) for seed in range(ROUNDS[shape])):
                tokens[traced] += figures["output_tokens"]
                seconds[traced] += figures["duration_seconds"]
    return tokens[0] / seconds[0], tokens[1] / seconds[1]


def _round(engine: fnllm.Engine, seed: int) -> dict[str, Any]:
    return fnllm.run_workload(engine, f"{WORKLOAD},seed={seed}", concurrency=CONCURRENCY).summary()
