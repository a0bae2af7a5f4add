"""Hybrid models through the Engine, and the share of a prefill that their recurrence takes."""

import statistics
import time

import numpy as np

import fnllm
from experiments.benchmark import decode, recurrent

LAYERS = {"Qwen3.5-9B": 24, "Granite-4.0-H-Micro": 36}  # The recurrent ones.
PROMPT, PROMPTS, ROUNDS = 4096, 8, 3
OPTIONS = {"kv_cache_memory_bytes": "10GiB", "host_cache_bytes": 0, "max_model_len": 2 * PROMPT}


def start(shape: str) -> fnllm.Engine:
    return decode.start(shape, enable_rebalancing=False, num_scheduler_steps=4, **OPTIONS)


def prefill_ms(engine: fnllm.Engine) -> float:
    """For each of several queued prompts, so that the host's delays do not count."""
    params = fnllm.SamplingParams(max_tokens=1, temperature=0)

    def once() -> float:
        prompts = np.random.default_rng().integers(0, 100_000, (PROMPTS, PROMPT))
        began = time.perf_counter()
        engine.generate(prompts, params, progress=False)
        return 1e3 * (time.perf_counter() - began) / PROMPTS

    once()
    return statistics.median(once() for _ in range(ROUNDS))


def recurrence_ms(shape: str) -> float:
    step = recurrent.measure_fnllm(recurrent.SHAPES[shape], 1, recurrent.PROMPT)
    return 1e3 * LAYERS[shape] * step * PROMPT / recurrent.PROMPT
