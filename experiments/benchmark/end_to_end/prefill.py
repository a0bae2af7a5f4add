"""Prefill through the Engine, beside the PyTorch stack with each kind of attention."""

import statistics
import time

import numpy as np

import fnllm
from experiments.benchmark import roofline, shared_engine
from experiments.benchmark.tables import Rows

SHAPE, BATCH, LENGTH, ROUNDS = shared_engine.LARGE, 4, 4096, 3


def baseline() -> dict[str, float]:
    from experiments.benchmark.baselines import torch_stack

    return torch_stack.prefill_ms(SHAPE, BATCH, LENGTH)


def table(theirs: dict[str, float]) -> Rows:
    baselines = (f"with {name}, ms" for name in theirs)
    yield "prefill", *baselines, "fnllm, ms", "fnllm, TFLOP/s", "speed"
    ms = prefill_ms(shared_engine.engine(SHAPE), BATCH, LENGTH)
    rate = roofline.prefill_flops(SHAPE, [LENGTH] * BATCH) / ms / 1e9
    yield f"{SHAPE}, {BATCH} x {LENGTH}", *theirs.values(), ms, rate, min(theirs.values()) / ms


def prefill_ms(engine: fnllm.Engine, batch: int, length: int) -> float:
    """The median time of `generate` to the first tokens of new prompts."""
    params, rng = fnllm.SamplingParams(max_tokens=1, temperature=0), np.random.default_rng(0)

    def once() -> float:
        prompts = rng.integers(engine.vocab_size, size=(batch, length)).tolist()
        began = time.perf_counter()
        engine.generate(prompts, params, progress=False)
        return 1e3 * (time.perf_counter() - began)

    once()
    return statistics.median(once() for _ in range(ROUNDS))
