"""Two replicas with a core each, beside one Engine on one core. Everything shares those two."""

import functools
import statistics
import time
from typing import Any

import numpy as np
import psutil

import fnllm
from experiments.benchmark import processes
from experiments.benchmark.end_to_end.cpu import MODEL, ROUNDS
from experiments.benchmark.tables import Rows

REQUESTS, PROMPT, OUTPUT = 64, 32, 64
WORK = {"`generate`": False, "streams, a token at a time": True}


def table() -> Rows:
    yield (
        *("64 requests, 32 tokens in and 64 out", "one Engine, tokens/s", "two replicas, tokens/s"),
        *("ratio", "the Engine's own process, % of a core"),
    )
    jobs = {str(x): functools.partial(measure, x) for x in (1, 2)}
    results = dict(processes.in_turn(jobs, FNLLM_CPU_THREADS="1"))
    for name in WORK:
        (one, _), (two, share) = results["1"][name], results["2"][name]
        yield name, one, two, two / one, 100 * share


def measure(replicas: int) -> dict[str, tuple[float, float]]:
    """For each kind of work, the output tokens a second and this process's share of a core."""
    own = psutil.Process()
    for thread in own.threads():  # Ray's processes inherit it.
        psutil.Process(thread.id).cpu_affinity(own.cpu_affinity()[:replicas])
    rng, results = np.random.default_rng(0), {}
    with fnllm.Engine(MODEL, data_parallel_size=replicas) as engine:
        engine.warm_up()
        for name, streams in WORK.items():
            prompts = rng.integers(100, 40_000, (ROUNDS, REQUESTS, PROMPT)).tolist()
            rates, shares = zip(*(_round(engine, x, streams) for x in prompts), strict=True)
            results[name] = statistics.median(rates), statistics.median(shares)
    return results


def _round(engine: fnllm.Engine, prompts: list[Any], streams: bool) -> tuple[float, float]:
    params = fnllm.SamplingParams(max_tokens=OUTPUT, ignore_eos=True, seed=0)
    began, used = time.perf_counter(), time.process_time()
    if streams:
        for x in prompts:
            engine.submit(x, params)
        tokens = 0
        while engine.busy:
            tokens += sum(len(x.token_ids) for x in engine.step())
    else:
        tokens = sum(len(x.token_ids) for x in engine.generate(prompts, params, progress=False))
    seconds = time.perf_counter() - began
    return tokens / seconds, (time.process_time() - used) / seconds
