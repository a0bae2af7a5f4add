"""The workload of nano-vllm's benchmark, end to end, beside its roofline and transformers."""

import time

import numpy as np

import fnllm
from experiments.benchmark import roofline, shared_engine
from experiments.benchmark.tables import Rows

SHAPE, REQUESTS, SHORTEST, LONGEST, TEMPERATURE = shared_engine.SMALL, 256, 100, 1024, 0.6


def workload() -> tuple[list[list[int]], list[int]]:
    """The prompts, and the length of each one's output."""
    rng = np.random.default_rng(0)
    lengths, outputs = rng.integers(SHORTEST, LONGEST + 1, (2, REQUESTS)).tolist()
    return [rng.integers(10_000, size=n).tolist() for n in lengths], outputs


def baseline() -> dict[str, float]:
    from experiments.benchmark.baselines import hf_transformers

    return hf_transformers.extrapolated_seconds(SHAPE, *workload(), TEMPERATURE)


def table(theirs: dict[str, float]) -> Rows:
    prompts, outputs = workload()
    lengths, tokens = [len(x) for x in prompts], sum(outputs)
    bandwidth, rate = roofline.read_bandwidth(), roofline.matmul_rate()
    least = roofline.prefill_flops(SHAPE, lengths) / rate
    least += roofline.decode_bytes(SHAPE, lengths, outputs) / bandwidth

    def figures(seconds: float) -> tuple[float, ...]:
        return seconds, tokens / seconds, 100 * least / seconds

    title = f"{sum(lengths):,} tokens in, {tokens:,} out"
    yield title, "seconds", "output tokens/s", "of the roofline, %", "speed"
    yield f"roofline at {bandwidth / 1e12:.2f} TB/s and {rate / 1e12:.0f} TFLOP/s", *figures(least)
    for name, seconds in theirs.items():
        yield f"transformers, {name}, extrapolated", *figures(seconds)
    # A program's first run is slow. Short outputs that end at as many times reach the same sizes.
    _seconds(prompts, [1 + n // 16 for n in outputs])
    seconds = _seconds(prompts, outputs)
    yield "fnllm, end to end", *figures(seconds), min(theirs.values()) / seconds


def _seconds(prompts: list[list[int]], outputs: list[int]) -> float:
    engine = shared_engine.engine(SHAPE)
    engine.warm_up()
    params = [
        fnllm.SamplingParams(max_tokens=n, temperature=TEMPERATURE, ignore_eos=True, seed=i)
        for i, n in enumerate(outputs)
    ]
    began = time.perf_counter()
    outs = engine.generate(prompts, params, progress=False)
    seconds = time.perf_counter() - began
    if [len(x.token_ids) for x in outs] != outputs or any(x.cached_tokens for x in outs):
        raise RuntimeError("the requests did not do the intended work")
    return seconds
