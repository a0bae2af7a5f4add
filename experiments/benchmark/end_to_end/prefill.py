"""Prefill through the Engine, beside the PyTorch stack with each kind of attention."""

import statistics
import time

import numpy as np

import fnllm
from experiments.benchmark import decode_timing, roofline, shared_engine
from experiments.benchmark.tables import Rows

SHAPE, BATCH, LENGTH, ROUNDS = shared_engine.LARGE, 4, 4096, 3
# A single prompt takes milliseconds, so the host's noise calls for more rounds.
SINGLE_SHAPE, SINGLE_LENGTHS, SINGLE_ROUNDS = "Qwen2.5-7B", (128, 1500), 15


def baseline() -> dict[str, float]:
    from experiments.benchmark.baselines import torch_stack

    return torch_stack.prefill_ms(SHAPE, BATCH, LENGTH, ROUNDS)


def first_token_baseline() -> dict[int, float]:
    from experiments.benchmark.baselines import torch_stack

    return {
        length: min(torch_stack.prefill_ms(SINGLE_SHAPE, 1, length, SINGLE_ROUNDS).values())
        for length in SINGLE_LENGTHS
    }


def table(theirs: dict[str, float]) -> Rows:
    baselines = (f"with {name}, ms" for name in theirs)
    yield "prefill", *baselines, "fnllm, ms", "fnllm, TFLOP/s", "speed"
    ms = prefill_ms(shared_engine.engine(SHAPE), BATCH, LENGTH)
    rate = roofline.prefill_flops(SHAPE, [LENGTH] * BATCH) / ms / 1e9
    yield f"{SHAPE}, {BATCH} x {LENGTH}", *theirs.values(), ms, rate, min(theirs.values()) / ms


def first_token_table(theirs: dict[int, float]) -> Rows:
    yield f"first token, {SINGLE_SHAPE}", "baseline, ms", "fnllm, ms", "behind by, ms"
    with decode_timing.start(SINGLE_SHAPE) as engine:
        for length, base in theirs.items():
            ms = prefill_ms(engine, 1, length, SINGLE_ROUNDS)
            yield f"a prompt of {length:,}", base, ms, ms - base


def prefill_ms(engine: fnllm.Engine, batch: int, length: int, rounds: int = ROUNDS) -> float:
    """The median time of `generate` to the first tokens of new prompts."""
    params = fnllm.SamplingParams(max_tokens=1, temperature=0)
    rng = np.random.default_rng(length)  # With one seed, a longer prompt would hit a shorter one.

    def once() -> float:
        prompts = rng.integers(engine.vocab_size, size=(batch, length)).tolist()
        began = time.perf_counter()
        engine.generate(prompts, params, progress=False)
        return 1e3 * (time.perf_counter() - began)

    once()
    return statistics.median(once() for _ in range(rounds))
