"""The kernels that other accelerators and float32 get, beside transformers' `generate`."""

import contextlib
import functools
import statistics
import timeit

import numpy as np

import fnllm
from experiments.benchmark import decode_timing
from experiments.benchmark.tables import Rows
from fnllm.runtime.aot import compile_all

SHAPE, CONTEXT, STEPS = "Qwen3-0.6B", 512, 32
DTYPES, BATCHES = ("bfloat16", "float32"), (1, 16)
# Without bursts, and with prompts that are computed one by one, only these sizes of step occur.
BUCKETS = 8, 16, CONTEXT
OPTIONS = {
    "kernels": "xla",
    "num_scheduler_steps": 1,
    "max_num_batched_tokens": CONTEXT,
    "kv_cache_memory_bytes": "4GiB",
    "host_cache_bytes": 0,
}

Times = dict[tuple[str, int], tuple[float, float]]  # Of a prefill and of a decode step, in seconds.


def baseline() -> Times:
    from experiments.benchmark.baselines import hf_transformers

    batches = [_prompts(x) for x in BATCHES]
    return {
        (dtype, batch): times
        for dtype in DTYPES
        for batch, times in zip(
            BATCHES, hf_transformers.greedy_seconds(SHAPE, dtype, batches, STEPS), strict=True
        )
    }


def table(theirs: Times) -> Rows:
    yield f"{SHAPE}, xla kernels", "transformers, ms", "fnllm, ms", "speed"
    with contextlib.ExitStack() as stack:
        start = functools.partial(decode_timing.start, SHAPE, **OPTIONS)
        engines = {x: stack.enter_context(start(dtype=x)) for x in DTYPES}
        programs = [x._core.model_runner.executables for x in engines.values()]
        compile_all(x.forward(tokens, False) for tokens in BUCKETS for x in programs)
        for dtype, engine in engines.items():
            prompts = _prompts(max(BATCHES))
            ours = statistics.median(_seconds(engine, [x], 1) for x in prompts)
            yield _row(f"{dtype}, a prompt of {CONTEXT}", theirs[dtype, 1][0], ours)
            for batch in BATCHES:
                cached = [[*x, 0] for x in prompts[:batch]]  # So even the first step is a decode.
                ours = statistics.median(_seconds(engine, cached, STEPS) for _ in range(3)) / STEPS
                name = f"{dtype}, decode step, {batch} x {CONTEXT}"
                yield _row(name, theirs[dtype, batch][1], ours)


def _row(name: str, theirs: float, ours: float) -> tuple[str, float, float, float]:
    return name, 1e3 * theirs, 1e3 * ours, theirs / ours


def _seconds(engine: fnllm.Engine, prompts: list[list[int]], tokens: int) -> float:
    params = fnllm.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    return timeit.timeit(lambda: engine.generate(prompts, params, progress=False), number=1)


def _prompts(batch: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(0, 40_000, (batch, CONTEXT)).tolist()
